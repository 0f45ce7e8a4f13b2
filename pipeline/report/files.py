"""The result files: CSV tables, and the metrics and plot that DVC reads."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from logitbank.cache.files import write_bytes, write_json
from logitbank.pipeline.report.page import render_page
from logitbank.pipeline.report.results import Results

# What a spreadsheet would run as a formula. A signed number is left as it is.
FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?$)[=+\-@\t\r]")


def write_results(results: Results, folder: Path) -> None:
    tables = {
        "summary": results.summary,
        "validation": results.validation,
        "weights": results.weights,
        "predictions": results.predictions,
    }
    for name, table in tables.items():
        write_csv(folder / f"{name}.csv", table)
    scores = {score: results.final(score).mean(axis=1) for score in ("accuracy", "macro_f1")}
    metrics = pd.DataFrame(scores).round(4).to_dict("index")
    write_json(folder / "metrics.json", {"synthetic": metrics} if results.synthetic else metrics)
    curves = results.by_step("accuracy").melt(value_name="accuracy", ignore_index=False)
    write_csv(folder / "accuracy.csv", curves.reset_index())
    write_json(folder / "accuracy.vega.json", _plot_template(results.synthetic))
    write_bytes(folder / "report.html", render_page(results).encode())


def write_csv(path: Path, table: pd.DataFrame) -> None:
    safe = table.map(_as_text).rename(columns=_as_text)
    write_bytes(path, safe.to_csv(index=False, lineterminator="\n").encode())


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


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
