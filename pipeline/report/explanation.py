"""One row, as each teacher and the student see it: Figure 6 of the LMT++ paper."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL.Image import Image

from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.report.figures import drawing

ANSWERS_SHOWN = 12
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
    with drawing():
        figure = Figure(figsize=(5.5 + 2.3 * table.shape[1], 4.2), layout="constrained")
        picture, *panels = figure.subplots(
            1, 1 + table.shape[1], width_ratios=[1.7] + [1] * table.shape[1]
        )
        figure.suptitle(f"{row.question}  True answer: {row.answer}{note}")
        picture.imshow(image)
        picture.set_axis_off()
        colours = ["tab:green" if answer == row.answer else "tab:gray" for answer in table.index]
        for panel, name in zip(panels, table.columns, strict=True):
            panel.barh(range(len(table)), table[name].fillna(0), color=colours)
            for place in np.flatnonzero(table[name].isna()):
                panel.text(0, place, " not known", va="center", fontsize=7, color="tab:gray")
            labels = table.index if panel is panels[0] else [""] * len(table)
            panel.set_yticks(range(len(table)), labels)
            panel.set_ylim(len(table) - 0.5, -0.5)
            panel.set_xlabel("probability" if name == MIX else "logit")
            panel.set_title(name.replace(", ", "\n"), fontsize=10)
        figure.savefig(out, dpi=130)
