"""The report of an `lvlm` project."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from logitbank.pipeline.data.images.stills import bare_jpeg, load_image
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.splits.overlap import SplitRecord
from logitbank.pipeline.data.tables.cells import CORNERS
from logitbank.pipeline.lvlm.boxes import PREDICTED, TRUE, boxes_of, iou, with_boxes
from logitbank.pipeline.report.report import Metrics, Report, separate_metrics, task_metrics
from logitbank.pipeline.report.results import FLOOR, SYNTHETIC
from logitbank.pipeline.report.splits import overlap_notices, splits_table, with_overlap
from logitbank.pipeline.report.table import Table, with_notices

COLUMNS = ["adapter", "aligned", "task", "accuracy", "macro_f1", "miou"]
ALIGNED = {"unaligned": False, "aligned": True}
PICTURES, PICTURE_SIDE = 12, 320
Record = Mapping[str, Any]


@dataclass(frozen=True)
class Evaluation:
    """Records have a `model` and a `task`, and those of boxes a `design` too."""

    replies: Sequence[Record]
    boxes: Sequence[Record]
    verdicts: Sequence[Record]
    judge: str | None
    costs: Mapping[str, Record]
    synthetic: bool
    splits: Mapping[str, SplitRecord]

    @classmethod
    def from_json(cls, saved: Record) -> Self:
        tasks = dict.fromkeys(record["task"] for record in saved["replies"])
        splits = {task: SplitRecord(**saved.get("splits", {}).get(task, {})) for task in tasks}
        return cls(**{**saved, "splits": splits})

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
        """Tasks are never averaged: the first is trained on, and the others are outside sets."""
        metrics: dict[str, Metrics] = {}
        # Validation first: these are the ones to choose between experiments by.
        for split in ("val", "test"):
            for _, own in self.ablation(split).groupby(["adapter", "aligned"], sort=False):
                first, by_task = own.iloc[0], own.set_index("task")[COLUMNS[3:]].astype(float)
                name = f"{first.adapter}-aligned" if first.aligned else first.adapter
                metrics.setdefault(name, {}).update(
                    separate_metrics(split, by_task)
                    if len(by_task) > 1
                    else task_metrics(split, by_task, [first.task])
                )
        return metrics

    def ablation(self, split: str) -> pd.DataFrame:
        return pd.DataFrame(self.ablation_records(split), columns=COLUMNS)

    def ablation_records(self, split: str) -> list[Record]:
        """Accuracy is the VLM's own, so the alignment can only move the boxes."""
        said = {(r["model"], r["task"]): r for r in self.replies if r["split"] == split}
        return [
            {**box, **said[box["model"], box["task"]]}
            | {"adapter": box["model"], "aligned": ALIGNED[box["design"]]}
            for box in self.boxes
            if box["split"] == split and box["design"] in ALIGNED
        ]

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
            [name, cost["parameters"], "" if cost["seconds"] is None else round(cost["seconds"])]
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


def _cells(records: Sequence[Record], *names: str) -> list[list[Any]]:
    tasks = list(dict.fromkeys(record["task"] for record in records))
    tested = sorted(
        (record for record in records if record["split"] == "test"),
        key=lambda record: (tasks.index(record["task"]), record["model"] == FLOOR),
    )
    return [[math.nan if r.get(name) is None else r[name] for name in names] for r in tested]


def _predictions(found: Evaluation, test_rows: Mapping[str, Sequence[Row]]) -> pd.DataFrame:
    lines = []
    for record in found.ablation_records("test"):
        about = [record[name] for name in COLUMNS[:3]]
        rows = test_rows[record["task"]]
        for row, said, box in zip(rows, record["said"], record["boxes"], strict=True):
            lines.append(
                [*about, row.image, row.question, row.truth_for(said[1]), *said, *box, row]
            )
    names = ["image", "question", "answer", "reply", "predicted", *(f"{c}_share" for c in CORNERS)]
    return pd.DataFrame(lines, columns=[*COLUMNS[:3], *names, "row"])


def _gallery(predictions: pd.DataFrame) -> list[dict[str, Any]]:
    """Of the last adapter, aligned. The rows go by their keys, and so not by how well it did."""
    gallery = []
    for task, own in predictions[predictions.aligned.astype(bool)].groupby("task", sort=False):
        lines = own[own.adapter == own.adapter.iloc[-1]].to_dict("records")
        boxed = sorted((line for line in lines if line["row"].box), key=lambda n: n["row"].key)
        pictures = [_picture(line) for line in boxed[:PICTURES]]
        gallery.append({"task": task, "adapter": own.adapter.iloc[-1], "pictures": pictures})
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
