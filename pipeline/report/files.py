"""The result files: CSV tables, and the metrics and plot that DVC reads."""

from pathlib import Path
from typing import Any

from logitbank.cache.files import write_bytes, write_json
from logitbank.pipeline.report.page import render_page
from logitbank.pipeline.report.results import PREDICTIONS, Results
from logitbank.pipeline.report.table import csv_text, write_tables
from logitbank.pipeline.report.tables import SCORES, all_tables


def write_results(results: Results, folder: Path) -> None:
    curves = results.averages("accuracy").groupby(["method", "step"], sort=False).mean()
    frames = {
        "summary": results.summary,
        "validation": results.validation,
        "weights": results.weights,
        "predictions": results.predictions[PREDICTIONS],
        "accuracy": curves.reset_index(),
    }
    for name, frame in frames.items():
        write_bytes(folder / f"{name}.csv", csv_text(frame).encode())
    metrics: dict[str, dict[str, float]] = {method: {} for method in results.methods}
    # Validation first: these are the ones to choose between experiments by.
    for split, scores in (("val", results.validation), ("test", results.summary)):
        for method, own in scores[scores.step == scores.step.max()].groupby("method"):
            metrics[str(method)] |= {
                f"{split}_{name}": round(own[name].mean(), 4) for name in SCORES
            }
    write_json(folder / "metrics.json", {"synthetic": metrics} if results.synthetic else metrics)
    write_json(folder / "accuracy.vega.json", _plot_template(results.synthetic))

    tables = all_tables(results)
    write_tables(tables, folder / "tables")
    write_bytes(folder / "report.html", render_page(results, tables).encode())


def _plot_template(synthetic: bool) -> dict[str, Any]:
    """DVC's own templates colour by revision, and would join all methods into one line."""
    return {
        "$schema": "https://vega.github.io/schema/vega-lite/v5.json",
        "data": {"values": "<DVC_METRIC_DATA>"},
        "title": "Mean test accuracy over the tasks so far" + " (synthetic data)" * synthetic,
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
