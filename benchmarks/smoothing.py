"""Choose how to smooth on a task's training videos, or try the default on its test videos.

The task's groups are videos, and the number that ends an image's name is its second.
"""

import argparse
import math
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import pandas as pd

from logitbank.pipeline.api import Model, Row, Smoother, Trainer, read_task
from logitbank.pipeline.data.rows import grouped
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.portable.answer import Answer

PATIENCES, ODDS = (5, 10, 20, 40), (2, 4, 8, 16)
HALF_LIVES, DURATIONS = (2, 4, 8, 16), (10, 100, 1000)


@dataclass
class Video:
    truths: list[str]
    answers: list[Answer]
    seconds: list[int]


class MovingAverage:
    """A rival: the likeliest answer by an exponential moving average of the probabilities."""

    def __init__(self, half_life: float) -> None:
        self._half_life, self._time, self._sums = half_life, 0.0, dict[str, float]()

    def update(self, answer: Answer, time: float) -> str:
        kept, self._time = 0.5 ** ((time - self._time) / self._half_life), time
        self._sums = {name: kept * self._sums.get(name, 0) + p for name, p in answer.items()}
        return max(self._sums, key=self._sums.__getitem__)


class MarkovFilter:
    """A rival: a hidden Markov model, in which the answer is drawn anew after a mean `duration`."""

    def __init__(self, duration: float) -> None:
        self._duration, self._time, self._belief = duration, -math.inf, dict[str, float]()

    def update(self, answer: Answer, time: float) -> str:
        kept, self._time = math.exp((self._time - time) / self._duration), time
        drawn = (1 - kept) / len(answer)
        joint = {name: (kept * self._belief.get(name, 0) + drawn) * p for name, p in answer.items()}
        total = sum(joint.values())
        self._belief = {name: value / total for name, value in joint.items()}
        return max(joint, key=joint.__getitem__)


class Unsmoothed:
    def update(self, answer: Answer, _: float) -> str | None:
        return answer.answer


def second_of(row: Row) -> int:
    return int(re.findall(r"\d+", Path(row.image).stem)[-1])


def videos_of(model: Model, rows: Sequence[Row], question: str, abstains: bool) -> list[Video]:
    asked = sorted((row for row in rows if row.question == question), key=second_of)
    videos = []
    for frames in grouped(asked, lambda row: row.group).values():
        answers = [
            Answer(
                {name[2:-1]: p for name, p in line.items() if name.startswith("p(")},
                line["abstained"] if abstains else "",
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


def scores(videos: Sequence[Video], start: Callable[[], Any]) -> dict[str, float]:
    """An abstention counts as wrong, and changes are counted between the answered frames."""
    found: dict[str, float] = {}
    for spacing in ("in order", "at their times"):
        right = changes = 0
        for video in videos:
            times = range(len(video.answers)) if spacing == "in order" else video.seconds
            said = list(map(start().update, video.answers, times))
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
    ways: dict[str, Callable[[], Any]] = {"none": Unsmoothed}
    if given.test:
        videos = videos_of(Model(given.test), task.split("test"), given.question, abstains=True)
        ways["the default"] = Smoother
    else:
        videos = unseen_videos(task, given.question, given.seeds)
        for patience, odds in product(PATIENCES, ODDS):
            ways[f"patience {patience}, odds {odds}"] = partial(Smoother, patience, odds)
        ways |= {f"average, half-life {n}": partial(MovingAverage, n) for n in HALF_LIVES}
        ways |= {f"Markov, duration {n}": partial(MarkovFilter, n) for n in DURATIONS}
    answers = [answer for video in videos for answer in video.answers]
    true_changes = sum(a != b for video in videos for a, b in pairwise(video.truths))
    abstained = sum(bool(answer.abstained) for answer in answers)
    print(f"Frames: {len(answers)}. Abstained on: {abstained}. True changes: {true_changes}.")
    table = {name: scores(videos, start) for name, start in ways.items()}
    print(pd.DataFrame.from_dict(table, orient="index").to_string())


if __name__ == "__main__":
    main()
