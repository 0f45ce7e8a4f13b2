"""The report's figures, at the size of a paper's text width."""

import io
import textwrap
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from logitbank.pipeline.report.results import FLOOR, Results

MARKERS = "os^Dv"
DASHES = ("-", "--", ":", "-.")
WIDTH = 6.5  # inches


@dataclass(frozen=True)
class Drawing:
    svg: bytes
    pdf: bytes


def drawing() -> AbstractContextManager[None]:
    """No `$` in a user's text is read as mathematics, and the same data gives the same bytes."""
    return matplotlib.rc_context(
        {
            "text.parse_math": False,
            "svg.hashsalt": "logitbank",
            # Publishers refuse matplotlib's usual Type 3 fonts.
            "pdf.fonttype": 42,
            "font.size": 8,
            "axes.spines.top": False,
            "axes.spines.right": False,
        }
    )


def all_figures(results: Results) -> dict[str, Drawing]:
    drawers = {"accuracy": accuracy_figure, "weights": weights_figure, "epochs": epochs_figure}
    drawn = {} if results.summary.empty else {name: draw(results) for name, draw in drawers.items()}
    return {name: figure for name, figure in drawn.items() if figure}


def accuracy_figure(results: Results) -> Drawing | None:
    with drawing():
        figure = Figure(figsize=(WIDTH, 3.0), layout="constrained")
        axes = figure.subplots()
        _lines(axes, results, results.averages("accuracy"))
        floor = results.floor_by_step("accuracy")
        axes.plot(floor.index, floor, color="black", linestyle=":", label=FLOOR)
        axes.set_ylabel("mean test accuracy on the tasks so far")
        return _drawn(figure, [axes], results)


def weights_figure(results: Results) -> Drawing | None:
    taught = results.taught.set_index(["method", "seed", "step"])
    taught = taught[taught.alpha < 1]
    if taught.empty:
        return None
    with drawing():
        figure = Figure(figsize=(WIDTH, 2.6), layout="constrained")
        panels = figure.subplots(1, 2, sharey=True)
        titles = {"beta": "β, past students", "chi": "χ, the VLM"}
        for axes, (column, title) in zip(panels, titles.items(), strict=True):
            _lines(axes, results, taught[column])
            axes.set_title(title)
        return _drawn(figure, panels, results)


def epochs_figure(results: Results) -> Drawing | None:
    """A row of panels for each series, and a column for each step."""
    means = results.epochs.groupby(["series", "step", "method", "epoch"], sort=False).value.mean()
    if means.empty:
        return None
    series, steps = (list(means.index.unique(level)) for level in ("series", "step"))
    with drawing():
        figure = Figure(figsize=(WIDTH, 0.7 + 1.2 * len(series)), layout="constrained")
        panels = figure.subplots(len(series), len(steps), sharex="col", sharey="row", squeeze=False)
        for (name, step, method), own in means.groupby(["series", "step", "method"], sort=False):
            n = results.every_method.index(str(method))
            style = {
                "color": _colour(n),
                "linestyle": DASHES[n // 10 % len(DASHES)],
                "linewidth": 1,
            }
            axes = panels[series.index(name), steps.index(step)]
            axes.plot(own.index.get_level_values("epoch"), own, label=method, **style)
        for axes, name in zip(panels[:, 0], series, strict=True):
            axes.set_ylabel(textwrap.fill(name, 16))
        for top, bottom, step in zip(panels[0], panels[-1], steps, strict=True):
            top.set_title(f"step {step}")
            bottom.set_xlabel("epoch")
            bottom.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        return _drawn(figure, panels.flat, results)


def _colour(method: int) -> tuple[float, ...]:
    return matplotlib.colormaps["tab10"](method % 10)


def _lines(axes: Axes, results: Results, values: "pd.Series[float]") -> None:
    """One line for each method, with the standard deviation over seeds."""
    for method, own in values.groupby("method", sort=False):
        n, by_step = results.every_method.index(str(method)), own.groupby("step")
        colour, marker = _colour(n), MARKERS[n // 10 % len(MARKERS)]
        mean, spread = by_step.mean(), by_step.std().fillna(0)
        axes.errorbar(
            mean.index, mean, spread, capsize=2, label=method, color=colour, marker=marker
        )
    axes.set(xlabel="step", xticks=values.index.unique("step"))


def _drawn(figure: Figure, panels: Iterable[Axes], results: Results) -> Drawing:
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in panels)
    lines = {label: line for own in pairs for line, label in own}
    figure.legend(lines.values(), lines, loc="outside right upper", frameon=False)
    if results.short_notice:
        figure.suptitle(results.short_notice, fontsize="medium")
    svg, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    # The layout is settled now, and working it out again would double the time.
    figure.set_layout_engine("none")
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Drawing(svg.getvalue(), pdf.getvalue())
