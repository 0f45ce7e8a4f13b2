"""The report of a continual-learning project."""

from typing import Any

from logitbank.pipeline.report.figures import accuracy_figure, weights_figure
from logitbank.pipeline.report.report import Metrics, Report, task_metrics
from logitbank.pipeline.report.results import PREDICTIONS, Results
from logitbank.pipeline.report.splits import with_overlap
from logitbank.pipeline.report.tables import SCORES, all_tables


def continual_report(results: Results) -> Report:
    curves = results.averages("accuracy").groupby(["method", "step"], sort=False).mean()
    plotted = curves.reset_index()
    scored = not results.summary.empty
    if results.short_notice:
        plotted["note"] = results.short_notice
    return Report(
        tables=all_tables(results),
        frames={
            "summary": with_overlap(results.summary, results.splits),
            "validation": with_overlap(results.validation, results.splits),
            "weights": results.weights,
            "predictions": results.predictions[PREDICTIONS],
            "accuracy": plotted,
        },
        documents={"accuracy.vega": _plot_template(results.short_notice)},
        metrics={method: _metrics(results, method) for method in results.methods},
        splits=results.splits,
        synthetic=results.synthetic,
        notices=results.notices,
        metrics_notices=results.metrics_notices,
        template="continual.html.jinja",
        page_values={
            "scored": scored,
            "methods": results.methods,
            "seeds": results.summary.seed.nunique(),
            "accuracy_figure": accuracy_figure(results) if scored else None,
            "weights_figure": weights_figure(results) if scored else None,
        },
    )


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
