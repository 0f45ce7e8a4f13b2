"""The report of a continual-learning project."""

from typing import Any

from logitbank.pipeline.report import questions
from logitbank.pipeline.report.continual_tables import all_tables
from logitbank.pipeline.report.figures import all_figures
from logitbank.pipeline.report.findings import findings
from logitbank.pipeline.report.report import Metrics, Report, task_metrics
from logitbank.pipeline.report.results import PREDICTIONS, SCORES, Results
from logitbank.pipeline.report.splits import with_overlap


def continual_report(results: Results) -> Report:
    curves = results.averages("accuracy").groupby(["method", "step"], sort=False).mean()
    plotted = curves.reset_index()
    quotable = questions.quotable(results)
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
            "measures": with_overlap(results.measures, results.splits),
            "epochs": results.epochs,
            "recall": with_overlap(questions.recall(quotable), results.splits),
            "confusion": with_overlap(questions.confusion(quotable), results.splits),
        },
        documents={
            "accuracy.vega": _plot_template(results.short_notice),
            "epochs.vega": _epochs_template(),
        },
        figures=all_figures(results),
        metrics={method: _metrics(results, method) for method in results.methods},
        splits=results.splits,
        synthetic=results.synthetic,
        notices=results.notices,
        metrics_notices=results.metrics_notices,
        template="continual.html.jinja",
        page_values={
            "findings": findings(results),
            "has_steps": len(results.splits) > 1 and not results.summary.empty,
            "methods": results.every_method,
            "shown_run": results.name_of_run(results.shown_run),
            "confusions": questions.confusions(questions.of_run(quotable, results.shown_run)),
        },
    )


def _metrics(results: Results, method: str) -> Metrics:
    metrics: Metrics = {}
    for split, scores in results.after_last_task.items():
        by_task = scores[scores.method == method].groupby("task", sort=False)[list(SCORES)].mean()
        metrics |= task_metrics(split, by_task, results.splits)
    last = results.labels[results.labels.step == len(results.splits)]
    for name, scores in last[last.method == method].groupby("split", sort=False):
        by_task = scores.groupby("task", sort=False)[["mean_ap"]].mean()
        metrics |= task_metrics(str(name), by_task, results.splits)
    return metrics


def _plot_template(notice: str) -> dict[str, Any]:
    """A Vega-Lite plot with a line for each method. DVC's templates would join them into one."""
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


def _epochs_template() -> dict[str, Any]:
    template = _plot_template("")
    template["encoding"] |= {
        "x": {"field": "epoch", "type": "quantitative"},
        "y": {"field": "value", "type": "quantitative", "aggregate": "mean", "title": None},
        "row": {"field": "series", "type": "nominal", "title": None},
        "column": {"field": "step", "type": "ordinal"},
    }
    shape = {"width": 180, "height": 120, "resolve": {"scale": {"y": "independent"}}}
    return template | shape | {"title": "Each epoch, as the mean over seeds", "mark": "line"}
