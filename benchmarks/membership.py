"""How well a student tells the images that it was trained on from others of the same task.

From each task's training images, 100 are drawn to train on and 100 to leave out. An image's score
is the mean log-probability that the student gives to the true answers of its questions. The AUC is
the chance that a trained image scores above one that was left out, so 0.5 gives nothing away.
"""

import argparse
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from logitbank.pipeline.api import Model, Trainer, make_task, read_task
from logitbank.pipeline.data.rows import Row, by_frame

IMAGES = 100
# For an answer that the student has never met.
LEAST_CHANCE = 1e-9
Frames = Sequence[Sequence[Row]]


def scores(model: Model, frames: Frames, bank: Path) -> NDArray[np.float64]:
    rows = [row for frame in frames for row in frame]
    lines = model.predict(rows, bank=bank).to_dict("records")
    chances = [line.get(f"p({row.answer})", 0) for row, line in zip(rows, lines, strict=True)]
    ends = np.cumsum([len(frame) for frame in frames])[:-1]
    parts = np.split(np.log(np.maximum(chances, LEAST_CHANCE)), ends)
    return np.array([part.mean() for part in parts])


def auc(model: Model, frames: Frames, bank: Path) -> float:
    """The chance that a trained frame, which is in the first half, outscores one of the rest."""
    trained, others = np.split(scores(model, frames, bank), 2)
    return float((1 + np.sign(trained[:, None] - others).mean()) / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, nargs="+", help="the tasks of a stream, in order")
    parser.add_argument("--bank", type=Path, default=Path(".logitbank"))
    given = parser.parse_args()
    frames = [by_frame(read_task(task).split("train")) for task in given.tasks]
    drawn = [random.Random(0).sample(task, 2 * IMAGES) for task in frames]
    print("| Method | Task | Student of that step | Last student |\n|---|---|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        tasks = []
        for folder, sample in zip(given.tasks, drawn, strict=True):
            table = [
                {
                    "image": row.path,
                    "question": row.question,
                    "answer": row.answer,
                    "split": "train",
                }
                for frame in sample[:IMAGES]
                for row in frame
            ]
            tasks.append(make_task(table, Path(scratch, folder.name)))
        for method in ("ft", "lmt-recall"):
            trainer, models = Trainer(method, bank=given.bank), list[Model]()
            for step, task in enumerate(tasks):
                out, after = Path(scratch, f"{method}-{step}"), models[-1] if models else None
                models.append(trainer.train_step(task, out, after=after))
            for folder, sample, model in zip(given.tasks, drawn, models, strict=True):
                then, last = (auc(student, sample, given.bank) for student in (model, models[-1]))
                print(f"| `{method}` | {folder.name} | {then:.3f} | {last:.3f} |", flush=True)


if __name__ == "__main__":
    main()
