"""The report's figures, at the size of a paper's text width."""

import io
import math
import textwrap
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import chain, cycle

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.ticker import MaxNLocator

from logitbank.pipeline.report.results import FLOOR, Results

MARKERS = "os^Dv"
DASHES = ("-", "--", ":", "-.")
WIDTH = 6.5  # inches
FONT = "DejaVu Sans"  # which comes with matplotlib
STEPS_A_ROW = 5  # of panels


@dataclass(frozen=True)
class Drawing:
    svg: bytes
    pdf: bytes


def fonts_for(text: str) -> tuple[list[str], str]:
    """The font families that this text needs, and its characters that no installed font has."""
    families, lacking = [FONT], {ord(c) for c in text if c.isprintable()}
    lacking -= FT2Font(font_manager.findfont(FONT)).get_charmap().keys()
    # Not matplotlib's own list, which misses every font that was installed after its first run.
    files = font_manager.findSystemFonts() if lacking else []
    for file in sorted(files, key=lambda file: ("Regular" not in file, file)):
        # Some fonts cannot be read or scaled. The one that is a last resort has only boxes.
        with suppress(OSError, RuntimeError):
            font = FT2Font(file)
            if "LastResort" not in file and (found := lacking & font.get_charmap().keys()):
                font_manager.fontManager.addfont(file)
                families.append(font.family_name)
                lacking -= found
    return families, "".join(map(chr, sorted(lacking)))


def drawing(text: str) -> AbstractContextManager[None]:
    """Settings for a figure with this text. No `$` is mathematics, and the bytes are repeatable."""
    families, _ = fonts_for(text)
    return matplotlib.rc_context(
        {
            "text.parse_math": False,
            "svg.hashsalt": "logitbank",
            # Publishers refuse matplotlib's usual Type 3 fonts, but not every font has another way.
            "pdf.fonttype": 42 if families == [FONT] else 3,
            "font.family": families,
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
    with drawing("".join(results.every_method)):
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
    with drawing("".join(results.every_method)):
        figure = Figure(figsize=(WIDTH, 2.6), layout="constrained")
        panels = figure.subplots(1, 2, sharey=True)
        titles = {"beta": "β, past students", "chi": "χ, the VLM"}
        for axes, (column, title) in zip(panels, titles.items(), strict=True):
            _lines(axes, results, taught[column])
            axes.set_title(title)
        return _drawn(figure, panels, results)


def epochs_figure(results: Results) -> Drawing | None:
    """A panel for each series and step. Many steps go on in further blocks, one below the other."""
    means = results.epochs.groupby(["series", "step", "method", "epoch"], sort=False).value.mean()
    if means.empty:
        return None
    series, steps = list(means.index.unique("series")), sorted(means.index.unique("step"))
    blocks, columns = math.ceil(len(steps) / STEPS_A_ROW), min(len(steps), STEPS_A_ROW)
    with drawing("".join(results.every_method)):
        height = blocks * (0.7 + 1.2 * len(series))
        figure = Figure(figsize=(WIDTH, height), layout="constrained")
        grid = figure.subplots(blocks * len(series), columns, sharey="row", squeeze=False)
        # The panels of each step, from top to bottom. The last block may have some to spare.
        stacks = [stack for block in np.split(grid, blocks) for stack in block.T]
        for (name, step, method), curve in means.groupby(["series", "step", "method"], sort=False):
            n = results.every_method.index(str(method))
            style = {
                "color": _colour(n),
                "linestyle": DASHES[n // 10 % len(DASHES)],
                "linewidth": 1,
            }
            axes = stacks[steps.index(step)][series.index(name)]
            axes.plot(curve.index.get_level_values("epoch"), curve, label=method, **style)
        for axes, name in zip(grid[:, 0], cycle(series)):
            axes.set_ylabel(textwrap.fill(name, 16))
        for stack, step in zip(stacks, steps, strict=False):
            *upper, bottom = stack
            stack[0].set_title(f"step {step}")
            bottom.set_xlabel("epoch")
            bottom.xaxis.set_major_locator(MaxNLocator(3, integer=True))
            for axes in upper:
                axes.sharex(bottom)
                axes.tick_params(labelbottom=False)
        for axes in chain(*stacks[len(steps) :]):
            axes.set_visible(False)
        return _drawn(figure, grid.flat, results)


def _colour(method: int) -> tuple[float, ...]:
    return matplotlib.colormaps["tab10"](method % 10)


def _lines(axes: Axes, results: Results, values: "pd.Series[float]") -> None:
    """One line for each method, with the standard deviation over seeds."""
    for method, own in values.groupby("method", sort=False):
        n, by_step = results.every_method.index(str(method)), own.groupby("step")
        colour, marker = _colour(n), MARKERS[n // 10 % len(MARKERS)]
        mean, spread = by_step.mean(), by_step.std().fillna(0)
        axes.errorbar(
            mean.index, mean, spread, capsize=2, label=method, color=colour, marker=marker, ms=3
        )
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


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
