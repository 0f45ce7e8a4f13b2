"""Fitting a student's scope: what its task's rows are like, and its temperature on each task."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from operator import attrgetter
from typing import Any

import numpy as np

from logitbank.cache.features import Features
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.methods.rehearsal import common
from logitbank.pipeline.portable.known_images import KnownImages
from logitbank.pipeline.portable.known_questions import KnownQuestions, fragments
from logitbank.pipeline.portable.scope import Scope, softened
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.own import OwnStudent
from logitbank.pipeline.training.inputs import Validation

FOLDS = 5
# The shares of a held-out group's images and questions that the limits are set to refuse.
REFUSED_IMAGES, REFUSED_QUESTIONS = 0.01, 0.03
# A question's text is kept if it was asked of this many images, and a fragment's hash likewise.
LISTED_IMAGES, FRAGMENT_IMAGES = 5, 2
# Fewer images cannot say what a task looks like, and more add nothing.
FEWEST_IMAGES, MOST_IMAGES = 5, 2000
# However unusual a task's own questions are, a question must share this much with them.
LEAST_SHARE = 0.3
TEMPERATURES = np.geomspace(1 / 8, 128, 121)


class ScopeFitter:
    """Fits the scope of each of a step's students."""

    def __init__(
        self, rows: Sequence[Row], features: Features, validation: Mapping[int, Validation]
    ) -> None:
        """`rows` are the task's training rows. `validation` has each step's, by its number."""
        self._validation = {n: (one.rows, Features(one.features)) for n, one in validation.items()}
        # What the task is like, which is the same for all of them.
        self.task: dict[str, Any] = {"questions": asdict(_known_questions(rows))}
        frames = sorted((frame[0] for frame in by_frame(rows)), key=attrgetter("image_key"))
        if len(frames) >= FEWEST_IMAGES:
            self.task["images"] = _known_images(frames[:MOST_IMAGES], features).record

    def fit(self, student: Checkpoint, parent: Checkpoint | None) -> Scope:
        """The parent's scope with this task. Without validation rows, a temperature stays."""
        from logitbank.pipeline.students.factory import load_student, logits_of, speed_up
        from logitbank.pipeline.training.trainer import repeatable

        earlier = parent.scope.record.get("tasks", [{}] * parent.about["step"]) if parent else []
        tasks = [dict(task) for task in (*earlier, self.task)]
        with repeatable(isinstance(student.settings, OwnStudent)):
            network = speed_up(load_student(student))
            for step, (rows, features) in self._validation.items():
                logits = logits_of(network, rows, features)
                said = [student.answers[n] for n in logits.argmax(1)]
                is_right = [row.truth_for(one) == one for row, one in zip(rows, said, strict=True)]
                tasks[step - 1]["temperature"] = fitted_temperature(logits, is_right)
        return Scope({"tasks": tasks})


def fitted_temperature(logits: Values, is_right: Sequence[bool]) -> float:
    """The temperature at which the likeliest answer's probability best says whether it is right.

    Unlike the likelihood of the true answers, this also counts those that the student never met.
    """

    def loss(temperature: float) -> float:
        confidence = softened(logits, temperature).max(1)
        likelihoods = np.where(is_right, confidence, 1 - confidence).clip(1e-6)
        # A standard normal prior on its logarithm, or a few right rows would make it certain.
        return -np.log(likelihoods).sum() + np.log(temperature) ** 2 / 2

    return round(float(min(TEMPERATURES, key=loss)), 3)


def _known_images(frames: Sequence[Row], features: Features) -> KnownImages:
    def means(some: Sequence[Row]) -> Values:
        return features.mean_patches([frame.image_key for frame in some])

    distances = [KnownImages.of(means(rest)).distances(means(out)) for rest, out in _folds(frames)]
    limit = np.quantile(np.concatenate(distances), 1 - REFUSED_IMAGES, method="higher")
    return replace(KnownImages.of(means(frames)), limit=max(1.0, float(limit)))


def _known_questions(rows: Sequence[Row]) -> KnownQuestions:
    """A task is in free text unless nearly all its rows ask a question that can be listed."""
    listed = KnownQuestions(common(rows, attrgetter("question"), LISTED_IMAGES))
    if _least_share([(listed, rows)]) > 1:
        return listed
    of_text = {text: set(fragments(text)) for text in {row.question for row in rows}}

    def known_in(some: Sequence[Row]) -> KnownQuestions:
        images = Counter[int]()
        for frame in by_frame(some):
            images.update({fragment for row in frame for fragment in of_text[row.question]})
        met = sorted(fragment for fragment, count in images.items() if count >= FRAGMENT_IMAGES)
        return KnownQuestions(common(some, attrgetter("question"), LISTED_IMAGES), met)

    least = _least_share((known_in(rest), out) for rest, out in _folds(rows))
    return replace(known_in(rows), least_share=min(1.0, max(least, LEAST_SHARE)))


def _least_share(trials: Iterable[tuple[KnownQuestions, Sequence[Row]]]) -> float:
    """The share of known fragments that nearly all the rows reach. A listed one's is infinite."""
    shares: list[float] = []
    for known, rows in trials:
        for text, count in Counter(row.question for row in rows).items():
            shares += count * [np.inf if known.is_listed(text) else known.share_known(text)]
    return sorted(shares)[int(REFUSED_QUESTIONS * len(shares))] if shares else 1.0


def _folds(rows: Sequence[Row]) -> Iterator[tuple[list[Row], list[Row]]]:
    """Each fold's other rows and its own. A fold has whole groups, or a stretch of the only one."""
    is_grouped = len({row.group for row in rows}) > 1
    units = [(row.group if is_grouped else "") or row.image for row in rows]
    ordered = sorted(set(units))
    folds = {unit: n * FOLDS // len(ordered) for n, unit in enumerate(ordered)}
    for fold in sorted(set(folds.values())) if len(ordered) > 1 else ():
        rest = [row for row, unit in zip(rows, units, strict=True) if folds[unit] != fold]
        yield rest, [row for row, unit in zip(rows, units, strict=True) if folds[unit] == fold]
