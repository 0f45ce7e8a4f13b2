"""The report of an `lvlm` project."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from logitbank.pipeline.data.boxes import boxes_of, iou
from logitbank.pipeline.data.images.pictures import PREDICTED, TRUE, with_boxes
from logitbank.pipeline.data.images.stills import bare_jpeg, load_image
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.splits.overlap import SplitRecord
from logitbank.pipeline.data.tables.cells import CORNERS
from logitbank.pipeline.report.report import Metrics, Report, separate_metrics, task_metrics
from logitbank.pipeline.report.results import FLOOR, SYNTHETIC
from logitbank.pipeline.report.splits import overlap_notices, splits_table, with_overlap
from logitbank.pipeline.report.table import Cell, Table, with_notices

COLUMNS = ["adapter", "aligned", "task", "accuracy", "macro_f1", "miou"]
ALIGNED = {"unaligned": False, "aligned": True}
PICTURES, PICTURE_SIDE = 12, 320


@dataclass(frozen=True, kw_only=True)
class Record:
    """What one model did on one split of one task."""

    model: str
    task: str
    split: str


@dataclass(frozen=True, kw_only=True)
class ReplyScores(Record):
    accuracy: float
    macro_f1: float
    named: float | None = None
    said: Sequence[tuple[str, str]] = ()  # each row's reply, and the answer that it counts as


@dataclass(frozen=True, kw_only=True)
class BoxScores(Record):
    design: str
    accuracy: float
    macro_f1: float
    miou: float | None = None
    plus_one_iou: float | None = None
    boxes: Sequence[Sequence[float]] = ()


@dataclass(frozen=True, kw_only=True)
class Verdict(Record):
    kind: str
    score: float | None
    judged: int
    unreadable: int


@dataclass(frozen=True)
class Cost:
    parameters: int
    seconds: float | None


@dataclass(frozen=True)
class Evaluation:
    """What the stage `evaluate-lvlm` has written."""

    replies: Sequence[ReplyScores]
    boxes: Sequence[BoxScores]
    verdicts: Sequence[Verdict]
    judge: str | None
    costs: Mapping[str, Cost]
    synthetic: bool
    splits: Mapping[str, SplitRecord]

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """The record of a scores file. An older one does not say how the tasks were split."""
        known = saved.get("splits", {})
        splits = {reply["task"]: known.get(reply["task"], {}) for reply in saved["replies"]}
        return TypeAdapter(cls).validate_python({**saved, "splits": splits})

    @property
    def notices(self) -> list[str]:
        """What a reader must know before reading any number."""
        return [*([SYNTHETIC] if self.synthetic else []), *overlap_notices(self.splits)]

    @property
    def metrics_notices(self) -> list[str]:
        if not self.ablation("val").empty:
            return []
        return ["metrics.json has no val_ metrics, as the first task has no validation rows."]

    def metrics(self) -> dict[str, Metrics]:
        """Each model's metrics, task by task, as all tasks but the first are outside sets."""
        metrics: dict[str, Metrics] = {}
        # Validation first: these are the ones to choose between experiments by.
        for split in ("val", "test"):
            for _, lines in self.ablation(split).groupby(["adapter", "aligned"], sort=False):
                first, by_task = lines.iloc[0], lines.set_index("task")[COLUMNS[3:]].astype(float)
                name = f"{first.adapter}-aligned" if first.aligned else first.adapter
                metrics.setdefault(name, {}).update(
                    separate_metrics(split, by_task)
                    if len(by_task) > 1
                    else task_metrics(split, by_task, [first.task])
                )
        return metrics

    def ablation(self, split: str) -> pd.DataFrame:
        """Each adapter with and without the alignment, which can move only the boxes."""
        lines = [
            (box.model, ALIGNED[box.design], box.task, reply.accuracy, reply.macro_f1, box.miou)
            for reply, box in self.replies_and_boxes(split)
        ]
        return pd.DataFrame(lines, columns=COLUMNS)

    def replies_and_boxes(self, split: str) -> list[tuple[ReplyScores, BoxScores]]:
        """The boxes of each design that reads a model's replies, with those replies."""
        replies = {(r.model, r.task): r for r in self.replies if r.split == split}
        boxes = [box for box in self.boxes if box.split == split and box.design in ALIGNED]
        return [(replies[box.model, box.task], box) for box in boxes]

    def tables(self) -> dict[str, Table]:
        tables = [self._tuning(), self._grounding(), self._judged(), self._costs()]
        return with_notices(tables, self.notices) | {"splits": splits_table(self.splits)}

    def _tuning(self) -> Table:
        note = (
            "On test rows. “none” is the untuned model. A reply that is none of the training "
            "answers counts as the answer with the lowest V; “Named” is the share that were one."
        )
        header = ["Model", "Task", "Accuracy", "Macro F1", "Named"]
        rows = _cells(self.replies, "model", "task", "accuracy", "macro_f1", "named")
        return Table("tuning", "Tuning", note, header, rows)

    def _grounding(self) -> Table:
        note = (
            "On test rows. “cat-vil” and “gvle” read the question alone. Accuracy and F1 here are "
            "the class head's. mIoU is over the rows that have a box. The plus-one score is the "
            "papers' formula, which is not an IoU."
        )
        header = ["Replies of", "Design", "Task", "mIoU", "Plus-one", "Accuracy", "Macro F1"]
        names = "model", "design", "task", "miou", "plus_one_iou", "accuracy", "macro_f1"
        return Table("grounding", "Grounding", note, header, _cells(self.boxes, *names))

    def _judged(self) -> Table:
        note = (
            f"100 × the model's mean mark ÷ the references', as marked by {self.judge}. Scores of "
            "different judges cannot be compared: do not set these beside the paper's GPT-4 score."
        )
        header = ["Model", "Task", "Kind", "Score", "Judged", "Unreadable"]
        rows = _cells(self.verdicts, "model", "task", "kind", "score", "judged", "unreadable")
        return Table("judge", "Judge score", note, header, rows, not_shares=["Score"])

    def _costs(self) -> Table:
        note = "Training alone, without the frozen models' passes. A resumed run has no time."
        rows: list[list[str | int]] = [
            [name, cost.parameters, "" if cost.seconds is None else round(cost.seconds)]
            for name, cost in self.costs.items()
        ]
        return Table("cost", "Cost", note, ["Model", "Trained parameters", "Seconds"], rows)


def lvlm_report(found: Evaluation, test_rows: Mapping[str, Sequence[Row]]) -> Report:
    predictions = _predictions(found, test_rows)
    return Report(
        tables=found.tables(),
        frames={
            "validation": with_overlap(found.ablation("val"), found.splits),
            "lvlm": with_overlap(found.ablation("test"), found.splits),
            "predictions": predictions.drop(columns="row"),
        },
        metrics=found.metrics(),
        splits=found.splits,
        synthetic=found.synthetic,
        notices=found.notices,
        metrics_notices=found.metrics_notices,
        template="lvlm.html.jinja",
        page_values={"gallery": _gallery(predictions)},
    )


def _cells(records: Sequence[Record], *names: str) -> list[list[Cell]]:
    """These fields of each test record, task by task, with the floor last."""
    tasks = list(dict.fromkeys(record.task for record in records))
    tested = sorted(
        (record for record in records if record.split == "test"),
        key=lambda record: (tasks.index(record.task), record.model == FLOOR),
    )
    rows = map(attrgetter(*names), tested)
    return [[math.nan if cell is None else cell for cell in row] for row in rows]


def _predictions(found: Evaluation, test_rows: Mapping[str, Sequence[Row]]) -> pd.DataFrame:
    lines = []
    for replies, drawn in found.replies_and_boxes("test"):
        about = drawn.model, ALIGNED[drawn.design], drawn.task
        for row, said, box in zip(test_rows[drawn.task], replies.said, drawn.boxes, strict=True):
            lines.append(
                [*about, row.image, row.question, row.truth_for(said[1]), *said, *box, row]
            )
    names = ["image", "question", "answer", "reply", "predicted", *(f"{c}_share" for c in CORNERS)]
    return pd.DataFrame(lines, columns=[*COLUMNS[:3], *names, "row"])


def _gallery(predictions: pd.DataFrame) -> list[dict[str, Any]]:
    """Each task's pictures of the last adapter's boxes, chosen by key and not by how it did."""
    gallery = []
    for task, of_task in predictions[predictions.aligned.astype(bool)].groupby("task", sort=False):
        adapter = of_task.adapter.iloc[-1]
        lines = of_task[of_task.adapter == adapter].to_dict("records")
        boxed = sorted((line for line in lines if line["row"].box), key=lambda n: n["row"].key)
        pictures = [_picture(line) for line in boxed[:PICTURES]]
        gallery.append({"task": task, "adapter": adapter, "pictures": pictures})
    return gallery


def _picture(line: Mapping[Any, Any]) -> dict[str, Any]:
    truth = boxes_of([line["row"]])[0]
    guess = np.array([line[f"{corner}_share"] for corner in CORNERS], np.float32)
    image = load_image(line["row"])
    image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    sides = 2 * image.size
    drawn = [((truth * sides).tolist(), TRUE, ""), ((guess * sides).tolist(), PREDICTED, "")]
    jpeg = bare_jpeg(with_boxes(image, drawn), quality=85)
    return {**line, "iou": iou(truth, guess), "jpeg": jpeg}
