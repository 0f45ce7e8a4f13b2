"""Transfer rows: a task's frames paired with its questions, where no true answer is known."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest, question_key
from logitbank.cache.matrix import blocks, changed, matrix_digest
from logitbank.cache.store import Store
from logitbank.pipeline.data.rows import UNLABELLED, Row, by_frame, in_fixed_order, in_split
from logitbank.pipeline.settings import DistillSettings, TransferSettings
from logitbank.pipeline.training.targets import CachedTeacher, Targets
from logitbank.pipeline.weights import shares_by_accuracy

# 2⁶⁴ divided by the golden ratio. Multiplying by it carries every bit into the high ones.
GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Transfer:
    """A run's transfer rows, in fixed order, and each teacher's share and logits for them."""

    rows: Sequence[Row]
    features: Path  # the student's, of all these rows
    temperature: float
    # With none, the student is to label the rows for itself.
    teachers: Sequence[tuple[float, Targets]] = ()

    @cached_property
    def key(self) -> str:
        teachers = [
            [share, list(targets.answers), matrix_digest(targets.logits)]
            for share, targets in self.teachers
        ]
        return digest([[row.key for row in self.rows], self.temperature, teachers])


@dataclass(frozen=True)
class CachedTransfer:
    """A step's transfer rows, with what is cached for them."""

    rows: Sequence[Row]
    features: Path
    # Each teacher, as it did on the labelled rows, and its store of the transfer rows.
    teachers: Sequence[tuple[CachedTeacher, Store]] = ()

    @cached_property
    def targets(self) -> list[tuple[float, Targets]]:
        """Each teacher's share and logits. The shares go by accuracy, as those of χ do."""
        for teacher, _ in self.teachers:
            if teacher.fault:
                name = teacher.store.teacher["name"]
                raise LogitbankError(f"{name} {teacher.fault}, so it has nothing to teach.")
        shares = shares_by_accuracy([teacher.accuracy for teacher, _ in self.teachers])
        return [
            (round(share, 12), aligned(teacher, teacher.targets_for(store, self.rows)))
            for share, (teacher, store) in zip(shares, self.teachers, strict=True)
        ]

    def for_run(self, source: str, temperature: float) -> Transfer | None:
        """What a run with this `transfer_source` trains on, or None if there are no rows."""
        if not self.rows:
            return None
        is_taught = source == "teachers"
        if is_taught and not self.teachers:
            raise LogitbankError("The transfer rows need a frozen teacher, at every step.")
        targets = self.targets if is_taught else []
        return Transfer(self.rows, self.features.resolve(), temperature, targets)


def transfer_readings(quantity: str) -> list[DistillSettings]:
    """The readings among which a teacher that is not fitted takes its best, the plainest first."""
    readings = [
        DistillSettings(transform=transform, candidates=candidates)
        for transform in ("negative", "centred")
        for candidates in ("all", "question")
    ]
    return readings[:2] if quantity == "logits" else readings


def best_read(read: Callable[[DistillSettings], CachedTeacher]) -> CachedTeacher:
    """The teacher, calibrated, in the reading that is right on most of the labelled rows.

    One that knows the domain is best taken at its word, and any other needs its bias removed. In a
    tie the plainer reading wins. A fitted teacher has learnt from these rows, and is left as it is.
    """
    as_it_is = read(DistillSettings())
    if as_it_is.is_fitted:
        return as_it_is
    readings = transfer_readings(as_it_is.store.quantity)
    best = max(readings, key=lambda reading: read(reading).accuracy)
    return read(best.model_copy(update={"calibrate": True}))


def aligned(teacher: CachedTeacher, targets: Targets) -> Targets:
    """The targets, with each answer about as common as it is in the labelled rows.

    A general VLM has favourite words that the task seldom uses. Each answer's probability is
    multiplied by the count of its rows, and divided by the count that the teacher expects in them.
    This is ReMixMatch's distribution alignment. One is added to both counts, so that a rare answer
    hardly moves. A fitted teacher has learnt these counts already.
    """
    from scipy.special import softmax

    if teacher.is_fitted:
        return targets
    counts = Counter(row.answer for row in teacher.rows)
    found = np.array([counts[answer] for answer in targets.answers])
    expected = sum(softmax(some, 1).sum(0, np.float64) for some in blocks(teacher.targets.logits))
    # Rounded, so that the last bit of a logarithm does not differ between machines.
    shift = np.log((found + 1) / (expected + 1)).round(3).astype(np.float32)
    return replace(targets, logits=changed(targets.logits, lambda _, logits: logits + shift))


def transfer_rows(rows: Sequence[Row], settings: TransferSettings) -> list[Row]:
    """A task's transfer rows, from its training frames and its unlabelled ones.

    An unlabelled frame that came with questions is asked those. Any other frame is paired with
    some of the questions that these frames have. A pair that has a true answer is left out, in
    whichever split that is, unless the settings ask for the training rows.
    """
    usable = [*in_split(rows, "train"), *in_split(rows, UNLABELLED)]
    asked = Counter(row.question for row in usable if row.question)
    questions, labelled, pairs = sorted(asked), {row.key for row in rows if row.answer}, []
    if settings.training_rows:
        labelled -= {row.key for row in usable if row.answer}
    rates = np.array([asked[question] for question in questions])
    seeds = np.array([_number(question_key(question)) for question in questions], np.uint64)
    for frame in by_frame(usable):
        chosen = {row.question for row in frame} - {""}
        if frame[0].answer or not chosen:
            # Weighted sampling without replacement: the earliest of exponential waiting times.
            times = -np.log(_uniform(seeds ^ np.uint64(_number(frame[0].image_key)))) / rates
            chosen.update(questions[n] for n in times.argsort()[: settings.questions_per_frame])
        pairs += [replace(frame[0], question=question, answer="", box=None) for question in chosen]
    return in_fixed_order(row for row in pairs if row.key not in labelled)


def _number(key: str) -> int:
    return int(key[:16], 16)


def _uniform(seeds: NDArray[np.uint64]) -> NDArray[np.float64]:
    """A draw for each pair that depends on that pair alone, so that a new one moves no other."""
    for _ in range(2):
        seeds = (seeds ^ (seeds >> np.uint64(32))) * GOLDEN_RATIO
    return (seeds + 0.5) / 2**64
