"""Choose how to smooth on a task's training videos, or try the default on its test videos.

The task's groups are videos, and the number that ends an image's name is its second.
"""

import argparse
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import pandas as pd

from logitbank.pipeline.api import Model, Row, Smoother, Trainer, read_task
from logitbank.pipeline.data.rows import grouped
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.portable.answer import Answer

Update = Callable[[Answer, float], str | None]
LASTS = (10, 30, 100, 300, 1000, 3000)
HALF_LIVES = (1, 2, 4, 8, 16, 32)


@dataclass
class Video:
    truths: list[str]
    answers: list[Answer]
    seconds: list[int]


class MovingAverage:
    """The rival: the likeliest answer by an exponential moving average of the probabilities."""

    def __init__(self, half_life: float) -> None:
        self._half_life, self._time, self._sums = half_life, 0.0, dict[str, float]()

    def update(self, answer: Answer, time: float) -> str:
        kept, self._time = 0.5 ** ((time - self._time) / self._half_life), time
        self._sums = {name: kept * self._sums.get(name, 0) + p for name, p in answer.items()}
        return max(self._sums, key=self._sums.__getitem__)


def second_of(row: Row) -> int:
    return int(re.findall(r"\d+", Path(row.image).stem)[-1])


def videos_of(model: Model, rows: Sequence[Row], question: str, abstains: bool) -> list[Video]:
    asked = sorted((row for row in rows if row.question == question), key=second_of)
    videos = []
    for frames in grouped(asked, lambda row: row.group).values():
        answers = [
            Answer(
                {name[2:-1]: p for name, p in line.items() if name.startswith("p(")},
                line.get("abstained", "") if abstains else "",
            )
            for line in model.predict(frames).to_dict("records")
        ]
        videos.append(Video([row.answer for row in frames], answers, list(map(second_of, frames))))
    return videos


def unseen_videos(task: Task, question: str, seeds: int) -> list[Video]:
    """Each training video, answered by students that trained on the others."""
    known, videos = [row for row in task.rows if row.split != "test"], []
    for name, rows in grouped(known, lambda row: row.group).items():
        others = replace(task, rows=[row for row in known if row.group != name])
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as folder:
                model = Trainer("lmt-recall", seed=seed).train_step(others, Path(folder, "student"))
                videos += videos_of(model, rows, question, abstains=False)
    return videos


def scores(videos: Sequence[Video], start: Callable[[], Update]) -> dict[str, float]:
    """An abstention counts as wrong, and changes are counted between the answered frames."""
    found: dict[str, float] = {}
    for spacing in ("in order", "at their times"):
        right = changes = 0
        for video in videos:
            times = range(len(video.answers)) if spacing == "in order" else video.seconds
            said = list(map(start(), video.answers, times))
            right += sum(a == b for a, b in zip(said, video.truths, strict=True))
            changes += sum(a != b for a, b in pairwise(filter(None, said)))
        found[f"accuracy {spacing}"] = round(right / sum(len(v.truths) for v in videos), 3)
        found[f"changes {spacing}"] = changes
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path)
    parser.add_argument("--question", default="What is the surgical phase?")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--test", type=Path, help="a student, to try on the test videos")
    given = parser.parse_args()
    task = read_task(given.task)
    ways: dict[str, Callable[[], Update]] = {"none": lambda: lambda answer, _: answer.answer}
    if given.test:
        videos = videos_of(Model(given.test), task.split("test"), given.question, abstains=True)
        ways["the default"] = lambda: Smoother().update
    else:
        videos = unseen_videos(task, given.question, given.seeds)
        ways |= {f"lasts {n}": partial(lambda n: Smoother(n).update, n) for n in LASTS}
        ways |= {f"average {n}": partial(lambda n: MovingAverage(n).update, n) for n in HALF_LIVES}
    answers = [answer for video in videos for answer in video.answers]
    true_changes = sum(a != b for video in videos for a, b in pairwise(video.truths))
    abstained = sum(bool(answer.abstained) for answer in answers)
    print(f"Frames: {len(answers)}. Abstained on: {abstained}. True changes: {true_changes}.")
    table = {name: scores(videos, start) for name, start in ways.items()}
    print(pd.DataFrame.from_dict(table, orient="index").to_string())


if __name__ == "__main__":
    main()
