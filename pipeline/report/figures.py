"""The report's figures, at the size of a paper's text width, and the picture of `explain`."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import chain, cycle
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.ticker import MaxNLocator
from PIL.Image import Image

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.report.calibration import (
    accuracy_by_share,
    reliability,
    with_probabilities,
)
from logitbank.pipeline.report.results import FLOOR, Results
from logitbank.pipeline.report.table import shown

MARKERS = "os^Dv"
DASHES = ("-", "--", ":", "-.")
WIDTH = 6.5  # inches
FONT = "DejaVu Sans"  # which comes with matplotlib
STEPS_A_ROW = 5  # of panels
ANSWERS_SHOWN, PANELS_A_ROW = 12, 6
TITLE_LENGTH, LABEL_LENGTH = 56, 26  # characters in a line
MIX = "weighted mix"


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
    drawers = {"final": final_figure, "accuracy": accuracy_figure, "weights": weights_figure}
    drawers |= {"epochs": epochs_figure, "calibration": calibration_figure}
    drawn = {} if results.summary.empty else {name: draw(results) for name, draw in drawers.items()}
    return {name: figure for name, figure in drawn.items() if figure}


def final_figure(results: Results) -> Drawing | None:
    """A bar for each method, one column wide."""
    by_method = results.final("accuracy").groupby("method")
    means = by_method.mean()[list(results.methods)].sort_values(kind="stable")
    names = [textwrap.fill(shown(results.named(method)), 30, max_lines=2) for method in means.index]
    with drawing("".join(names)):
        bar = 0.1 + 0.13 * max(name.count("\n") + 1 for name in names)
        figure = Figure(figsize=(WIDTH / 2, 1 + bar * len(means)), layout="constrained")
        axes = figure.subplots()
        colours = [_colour(results.every_method.index(method)) for method in means.index]
        spreads = by_method.std()[means.index].fillna(0)
        axes.barh(range(len(means)), means, xerr=spreads, color=colours, tick_label=names)
        values = axes.secondary_yaxis("right")
        values.set_yticks(range(len(means)), list(map(shown, means)))
        values.tick_params(length=0)
        values.spines["right"].set_visible(False)
        floor = results.floor_by_step("accuracy")[results.last_step]
        axes.axvline(floor, color="black", linestyle=":", label=FLOOR)
        axes.set(xlim=(0, 1), xlabel="final test accuracy")
        return _drawn(figure, [axes], results, "outside lower right")


def calibration_figure(results: Results) -> Drawing | None:
    lines = with_probabilities(results)
    if lines.empty:
        return None
    with drawing("".join(map(results.display_name, results.every_method))):
        figure = Figure(figsize=(WIDTH, 2.7), layout="constrained")
        left, right = panels = figure.subplots(1, 2, sharey=True)
        left.plot([0, 1], [0, 1], color="black", linestyle=":", linewidth=1)
        for method, own in lines.groupby("method", sort=False):
            style = _curve_style(results.every_method.index(str(method)))
            bins, curve = reliability(own), accuracy_by_share(own)
            bins = bins[bins.rows >= len(own) / 100]
            left.plot(bins.probability, bins.accuracy, label=method, **style)
            sizes = 60 * bins.rows / len(own)
            left.scatter(bins.probability, bins.accuracy, sizes, color=style["color"])
            # One point for each per cent keeps the file small. The first few rows are only noise.
            points = curve[curve.share >= 0.05].groupby(curve.share.round(2)).last()
            right.plot(points.share, points.accuracy, marker=".", markersize=2, **style)
        left.set(xlabel="probability of the prediction", ylabel="test accuracy")
        right.set(xlabel="share of rows answered", xlim=(0, 1.03))
        return _drawn(figure, panels, results)


def accuracy_figure(results: Results) -> Drawing | None:
    with drawing("".join(map(results.display_name, results.every_method))):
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
    with drawing("".join(map(results.display_name, results.every_method))):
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
    with drawing("".join(map(results.display_name, results.every_method))):
        height = blocks * (0.7 + 1.2 * len(series))
        figure = Figure(figsize=(WIDTH, height), layout="constrained")
        grid = figure.subplots(blocks * len(series), columns, sharey="row", squeeze=False)
        # The panels of each step, from top to bottom. The last block may have some to spare.
        stacks = [stack for block in np.split(grid, blocks) for stack in block.T]
        for (name, step, method), curve in means.groupby(["series", "step", "method"], sort=False):
            style = _curve_style(results.every_method.index(str(method)))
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


def _curve_style(method: int) -> dict[str, Any]:
    dashes = DASHES[method // 10 % len(DASHES)]
    return {"color": _colour(method), "linestyle": dashes, "linewidth": 1}


def _lines(axes: Axes, results: Results, values: "pd.Series[float]") -> None:
    """One line for each method, with the standard deviation over seeds."""
    for method, of_method in values.groupby("method", sort=False):
        n, by_step = results.every_method.index(str(method)), of_method.groupby("step")
        colour, marker = _colour(n), MARKERS[n // 10 % len(MARKERS)]
        mean, spread = by_step.mean(), by_step.std().fillna(0)
        axes.errorbar(
            mean.index, mean, spread, capsize=2, label=method, color=colour, marker=marker, ms=3
        )
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def _drawn(
    figure: Figure, panels: Iterable[Axes], results: Results, legend: Any = "outside right upper"
) -> Drawing:
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in panels)
    lines = {label: line for of_panel in pairs for line, label in of_panel}
    names = [textwrap.fill(results.display_name(label), LABEL_LENGTH) for label in lines]
    figure.legend(lines.values(), names, loc=legend, frameon=False)
    if results.short_notice:
        figure.suptitle(results.short_notice, fontsize="medium")
    svg, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    # The layout is settled now, and working it out again would double the time.
    figure.set_layout_engine("none")
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Drawing(svg.getvalue(), pdf.getvalue())


@dataclass(frozen=True)
class TeacherLogits:
    name: str
    weight: float | None  # None where it did not teach this row
    logits: "pd.Series[float]"


def logits_table(
    teachers: Sequence[TeacherLogits], student: "pd.Series[float]", temperature: float
) -> pd.DataFrame:
    """Answers × each model's logits. An answer that a teacher does not know is empty.

    The mix is the weighted mean of the teachers' softened distributions, as probabilities.
    """
    columns = {
        t.name if t.weight is None else f"{t.name}, weight {t.weight:.3f}": t.logits
        for t in teachers
    }
    weighted = [(teacher.weight, teacher.logits) for teacher in teachers if teacher.weight]
    if total := sum(weight for weight, _ in weighted):
        mix = pd.Series(0.0, student.index)
        for weight, logits in weighted:
            chances = np.exp((logits - logits.max()) / temperature)
            mix = mix.add(weight / total * chances / chances.sum(), fill_value=0)
        columns[MIX] = mix
    return pd.DataFrame({**columns, "student": student}).reindex(student.index)


def leading_answers(table: pd.DataFrame, truth: str) -> pd.DataFrame:
    """The true answer, and those that some model ranks highest."""
    ranks = table.rank(ascending=False, method="first").min(axis=1).where(table.index != truth, 0)
    return table.loc[ranks.sort_values(kind="stable").index[:ANSWERS_SHOWN]]


def draw_explanation(table: pd.DataFrame, row: Row, image: Image, note: str, out: str) -> None:
    title = f"{textwrap.fill(f'{row.question}  True answer: {row.answer}', TITLE_LENGTH)}{note}"
    text = "".join([title, *table.index, *table.columns])
    if (lacking := fonts_for(text)[1]) and not out.endswith(".svg"):
        raise LogitbankError(
            f"No installed font has the characters {lacking[:10]}. Install one, such as Noto Sans "
            "(fonts-noto-cjk for Chinese on Debian), or give --out a name that ends in .svg."
        )
    # An SVG file can leave its text to the fonts of whoever views it.
    with drawing(text), rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        explanation_figure(table, row.answer, image, title).savefig(out, dpi=130)


def explanation_figure(table: pd.DataFrame, truth: str, image: Image, title: str) -> Figure:
    """The image, and beside it a panel of bars for each column of the table."""
    rows, columns = math.ceil(table.shape[1] / PANELS_A_ROW), min(table.shape[1], PANELS_A_ROW)
    figure = Figure(figsize=(5.5 + 2.3 * columns, 0.6 + 3.6 * rows), layout="constrained")
    figure.suptitle(title)
    grid = figure.add_gridspec(rows, 1 + columns, width_ratios=[1.7] + [1] * columns)
    picture = figure.add_subplot(grid[0, 0])
    picture.imshow(image)
    picture.set_axis_off()
    colours = ["tab:green" if answer == truth else "tab:gray" for answer in table.index]
    labels = [textwrap.fill(answer, LABEL_LENGTH, max_lines=2) for answer in table.index]
    for n, name in enumerate(table.columns):
        panel = figure.add_subplot(grid[n // columns, 1 + n % columns])
        values = table[name].where(np.isfinite(table[name]))
        # Zero means nothing for logits, which may all be below it. So bars start under the lowest.
        start = 0 if name == MIX else values.min() - (0.05 * (values.max() - values.min()) or 1)
        start = np.nan_to_num(start)
        panel.barh(range(len(table)), (values - start).fillna(0), left=start, color=colours)
        for place in np.flatnonzero(table[name].isna()).tolist():
            panel.text(start, place, " not known", va="center", fontsize=7, color="tab:gray")
        panel.set_yticks(range(len(table)), [""] * len(table) if n % columns else labels)
        panel.set_ylim(len(table) - 0.5, -0.5)
        panel.set_xlabel("probability" if name == MIX else "logit")
        lines = (textwrap.fill(part, LABEL_LENGTH, max_lines=3) for part in name.split(", "))
        panel.set_title("\n".join(lines), fontsize=9)
    return figure
