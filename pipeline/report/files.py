"""The result files: CSV tables, and the metrics and plot that DVC reads."""

from pathlib import Path
from typing import Any

from logitbank.cache.files import write_bytes, write_json
from logitbank.pipeline.report.metrics import Metrics, task_metrics, write_metrics
from logitbank.pipeline.report.page import render_page
from logitbank.pipeline.report.results import PREDICTIONS, Results
from logitbank.pipeline.report.splits import with_overlap
from logitbank.pipeline.report.table import csv_text, write_tables
from logitbank.pipeline.report.tables import SCORES, all_tables


def write_results(results: Results, folder: Path) -> None:
    curves = results.averages("accuracy").groupby(["method", "step"], sort=False).mean()
    plotted = curves.reset_index()
    if results.short_notice:
        plotted["note"] = results.short_notice
    frames = {
        "summary": with_overlap(results.summary, results.splits),
        "validation": with_overlap(results.validation, results.splits),
        "weights": results.weights,
        "predictions": results.predictions[PREDICTIONS],
        "accuracy": plotted,
    }
    for name, frame in frames.items():
        write_bytes(folder / f"{name}.csv", csv_text(frame).encode())
    metrics = {method: _metrics(results, method) for method in results.methods}
    write_metrics(metrics, results.splits, results.synthetic, folder)
    write_json(folder / "accuracy.vega.json", _plot_template(results.short_notice))

    tables = all_tables(results)
    write_tables(tables, folder / "tables")
    write_bytes(folder / "report.html", render_page(results, tables).encode())


def _metrics(results: Results, method: str) -> Metrics:
    metrics: Metrics = {}
    for split, scores in results.after_last_task.items():
        by_task = scores[scores.method == method].groupby("task", sort=False)[list(SCORES)].mean()
        metrics |= task_metrics(split, by_task, results.splits)
    return metrics


def _plot_template(notice: str) -> dict[str, Any]:
    """DVC's own templates colour by revision, and would join all methods into one line."""
    title = "Mean test accuracy over the tasks so far"
    return {
        "$schema": "https://vega.github.io/schema/vega-lite/v5.json",
        "data": {"values": "<DVC_METRIC_DATA>"},
        "title": f"{title} ({notice})" if notice else title,
        "width": 400,
        "height": 300,
        "mark": {"type": "line", "point": True},
        "encoding": {
            "x": {"field": "step", "type": "quantitative", "axis": {"tickMinStep": 1}},
            "y": {"field": "accuracy", "type": "quantitative"},
            "color": {"field": "method", "type": "nominal"},
            "strokeDash": {"field": "rev", "type": "nominal"},
        },
    }
