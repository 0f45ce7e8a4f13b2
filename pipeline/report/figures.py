"""The report's figures, as SVG."""

import base64
import io
from contextlib import AbstractContextManager

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from logitbank.pipeline.report.results import FLOOR, Results

MARKERS = "os^Dv"


def drawing() -> AbstractContextManager[None]:
    """No `$` in a user's text is read as mathematics, and the same data gives the same bytes."""
    return matplotlib.rc_context(
        {
            "text.parse_math": False,
            "svg.hashsalt": "logitbank",
            "axes.spines.top": False,
            "axes.spines.right": False,
        }
    )


def accuracy_figure(results: Results) -> str:
    with drawing():
        figure = Figure(figsize=(9, 4.4), layout="constrained")
        axes = figure.subplots()
        _lines(axes, results, results.averages("accuracy"))
        floor = results.floor_by_step("accuracy")
        axes.plot(floor.index, floor, color="black", linestyle=":", label=FLOOR)
        axes.set_ylabel("mean test accuracy on the tasks so far")
        return _svg(figure, axes, results)


def weights_figure(results: Results) -> str | None:
    taught = results.taught.set_index(["method", "seed", "step"])
    taught = taught[taught.alpha < 1]
    if taught.empty:
        return None
    with drawing():
        figure = Figure(figsize=(9, 3.4), layout="constrained")
        panels = figure.subplots(1, 2, sharey=True)
        titles = {"beta": "β, past students", "chi": "χ, the VLM"}
        for axes, (column, title) in zip(panels, titles.items(), strict=True):
            _lines(axes, results, taught[column])
            axes.set_title(title)
        return _svg(figure, panels[0], results)


def _lines(axes: Axes, results: Results, values: "pd.Series[float]") -> None:
    """One line for each method, with the standard deviation over seeds."""
    colours = matplotlib.colormaps["tab10"]
    for method, own in values.groupby("method", sort=False):
        n, by_step = list(results.methods).index(str(method)), own.groupby("step")
        colour, marker = colours(n % 10), MARKERS[n // 10 % len(MARKERS)]
        mean, spread = by_step.mean(), by_step.std().fillna(0)
        axes.errorbar(
            mean.index, mean, spread, capsize=2, label=method, color=colour, marker=marker
        )
    axes.set(xlabel="step", xticks=values.index.unique("step"))


def _svg(figure: Figure, labelled: Axes, results: Results) -> str:
    figure.legend(*labelled.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    if results.short_notice:
        figure.suptitle(results.short_notice)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return base64.b64encode(picture.getvalue()).decode()
