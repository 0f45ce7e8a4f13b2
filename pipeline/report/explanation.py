"""One row, as each teacher and the student see it: Figure 6 of the LMT++ paper."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure
from PIL.Image import Image

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.report.figures import drawing, fonts_for

ANSWERS_SHOWN, PANELS_A_ROW = 12, 6
TITLE_LENGTH, LABEL_LENGTH = 56, 26  # characters in a line
MIX = "weighted mix"


@dataclass(frozen=True)
class TeacherLogits:
    name: str
    weight: float
    logits: "pd.Series[float]"


def logits_table(
    teachers: Sequence[TeacherLogits], student: "pd.Series[float]", temperature: float
) -> pd.DataFrame:
    """Answers × each model's logits. An answer that a teacher does not know is empty.

    The mix is the weighted mean of the teachers' softened distributions, as probabilities.
    """
    columns = {f"{t.name}, weight {t.weight:.3f}": t.logits for t in teachers}
    if total := sum(teacher.weight for teacher in teachers):
        mix = pd.Series(0.0, student.index)
        for teacher in teachers:
            chances = np.exp((teacher.logits - teacher.logits.max()) / temperature)
            mix = mix.add(teacher.weight / total * chances / chances.sum(), fill_value=0)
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
