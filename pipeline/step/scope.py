"""Fitting a student's scope: what its task's rows are like, and its temperature on each task."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np

from logitbank.cache.features import Features
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.methods.rehearsal import common
from logitbank.pipeline.portable.known_images import Floats, KnownImages
from logitbank.pipeline.portable.known_questions import KnownQuestions, fragments, gist_hash
from logitbank.pipeline.portable.scope import Scope, softened
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.own import OwnStudent
from logitbank.pipeline.training.inputs import Validation

FOLDS = 5
# The shares of a held-out group's images and questions that the limits are set to refuse.
REFUSED_IMAGES, REFUSED_QUESTIONS = 0.01, 0.03
# A question's text is kept if it was asked of this many images, and a hash if of this many.
LISTED_IMAGES, HASHED_IMAGES = 5, 2
# Fewer images cannot say what a task looks like, and more add nothing.
FEWEST_IMAGES, MOST_IMAGES = 5, 2000
# A stray image is this many times as far as the median one, or as the next nearer one.
STRAY_FACTOR, STRAY_GAP = 2, 1.2
# Strays are left out of what is known, unless over this share makes them a part of the task.
MOST_STRAYS = 0.05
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

    folds = list(_folds(frames))
    measured = [frame for _, out in folds for frame in out]
    by_fold = [KnownImages.of(means(rest)).distances(means(out)) for rest, out in folds]
    distances = np.concatenate(by_fold).clip(1e-6)
    # A black frame or two in the training videos must not widen the limit to let anything in.
    few = int(MOST_STRAYS * len(frames))
    is_usual = distances <= _farthest_usual(distances, few)
    if (~is_usual).sum() <= few:
        measured = list(compress(measured, is_usual))
    return replace(KnownImages.of(means(measured)), limit=_limit(distances[is_usual]))


def _farthest_usual(distances: Floats, few: int) -> float:
    """Beyond it are the strays. A gap counts only if at most a `few` images lie beyond it."""
    last = np.sort(distances)[-few - 1 :]
    before_gaps = last[:-1][last[1:] > STRAY_GAP * last[:-1]]
    return float(before_gaps.min(initial=STRAY_FACTOR * np.median(distances)))


def _limit(distances: Floats) -> float:
    """The distance that nearly all new images stay within, from those of held-out ones."""
    from scipy.special import stdtrit

    seen = np.quantile(distances, 1 - REFUSED_IMAGES, method="higher")
    # A few images do not show the tail, so it is also at least a log-normal prediction bound.
    logs, count = np.log(distances), len(distances)
    reach = stdtrit(count - 1, 1 - REFUSED_IMAGES) * np.sqrt(1 + 1 / count)
    return max(1.0, float(seen), float(np.exp(logs.mean() + reach * logs.std(ddof=1))))


def _known_questions(rows: Sequence[Row]) -> KnownQuestions:
    """A task has a fixed set of questions if nearly every row's is asked of other images."""
    question = attrgetter("question")
    repeated = set(common(rows, question, HASHED_IMAGES + 1))
    if sum(row.question not in repeated for row in rows) > REFUSED_QUESTIONS * len(rows):
        return _free_text(rows)
    listed = common(rows, question, LISTED_IMAGES)
    rarer = set(common(rows, question, HASHED_IMAGES)) - set(listed)
    return KnownQuestions(listed, rarer=sorted(map(gist_hash, rarer)))


def _free_text(rows: Sequence[Row]) -> KnownQuestions:
    of_text = {text: set(fragments(text)) for text in {row.question for row in rows}}

    def known_in(some: Sequence[Row]) -> KnownQuestions:
        listed, images = common(some, attrgetter("question"), LISTED_IMAGES), Counter[int]()
        # The words of a template say nothing of what else the student can answer.
        templates = set(listed)
        for frame in by_frame(row for row in some if row.question not in templates):
            images.update({fragment for row in frame for fragment in of_text[row.question]})
        met = sorted(fragment for fragment, count in images.items() if count >= HASHED_IMAGES)
        return KnownQuestions(listed, fragments=met)

    shares: list[float] = []
    for rest, out in _folds(rows):
        known = known_in(rest)
        shares += [known.is_listed(row.question) or known.share_known(row.question) for row in out]
    least = np.quantile(shares or [1.0], REFUSED_QUESTIONS, method="lower")
    return replace(known_in(rows), least_share=max(float(least), LEAST_SHARE))


def _folds(rows: Sequence[Row]) -> Iterator[tuple[list[Row], list[Row]]]:
    """Each fold's other rows and its own. A fold has whole groups, or else a stretch of images."""
    # A group that is nearly the whole task would be measured against almost nothing.
    is_grouped = len(rows) - max(Counter(row.group for row in rows).values()) >= FEWEST_IMAGES
    units = [(row.group if is_grouped else "") or row.image for row in rows]
    ordered = sorted(set(units))
    folds = {unit: n * FOLDS // len(ordered) for n, unit in enumerate(ordered)}
    for fold in sorted(set(folds.values())) if len(ordered) > 1 else ():
        rest = [row for row, unit in zip(rows, units, strict=True) if folds[unit] != fold]
        yield rest, [row for row, unit in zip(rows, units, strict=True) if folds[unit] == fold]
