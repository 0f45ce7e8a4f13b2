"""Trying a frozen teacher: its accuracy on banked training rows, beside the question-only floor.

A pass takes the frames in the order of their keys, which are digests. So its first frames are a
random sample, and trying the teacher on them costs no cell that the pass would not score anyway.
"""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.bank import Bank
from logitbank.pipeline.data.candidates import Candidates
from logitbank.pipeline.data.rows import Row, answers_named, by_frame, grouped, in_fixed_order
from logitbank.pipeline.data.scores import Floor
from logitbank.pipeline.scoring import jobs
from logitbank.pipeline.scoring.estimate import Trial, Verdict
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.settings import DistillSettings, FittedSettings
from logitbank.pipeline.teachers.fitted import folds_of
from logitbank.pipeline.training.targets import Reading, Targets

# A sample has at least this many rows and frames, if the task does.
SAMPLE_ROWS, SAMPLE_FRAMES = 100, 24
# With fewer frames there is no verdict. No trial reads more than the most.
FEWEST_FRAMES, MOST_FRAMES = 8, 500
TAILS = (0.025, 0.975)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TeacherTrial:
    """The trial of the teacher of a pass, on those of its rows that are labelled training rows."""

    wanted: TeacherPass
    spellings: Mapping[str, str] | None = None  # some answers' labels
    readings: Sequence[DistillSettings] = (DistillSettings(),)
    takes_best: bool = False  # of the readings, as a transfer teacher does

    @cached_property
    def frames(self) -> list[list[Row]]:
        """The rows of each frame, in the order in which the pass scores them."""
        labelled = (row for row in self.wanted.rows if row.split == "train" and row.answer)
        return by_frame(in_fixed_order(labelled))

    @cached_property
    def sample(self) -> list[Row]:
        rows: list[Row] = []
        for number, frame in enumerate(self.frames):
            if len(rows) >= SAMPLE_ROWS and number >= SAMPLE_FRAMES:
                break
            rows += frame
        return rows

    def first_rows(self, frames: int) -> list[Row]:
        return [row for frame in self.frames[:frames] for row in frame]

    def results(self, bank: Bank) -> list[Trial]:
        """A result for each distinct reading, or none if the bank has no row's cells."""
        if not (rows := banked_rows(self.wanted.on(self.first_rows(MOST_FRAMES)), bank)):
            return []
        scores = self.wanted.on(rows).banked(bank).read()
        guesses = zip(rows, map(self._floor_guesses.get, rows), strict=True)
        floor = np.array([guess in (row.answer, *row.also_accepted) for row, guess in guesses])
        frames = np.unique([row.image_key for row in rows], return_inverse=True)[1]
        spec, results = self.wanted.spec, []
        is_tuned = spec.tuned_adapter and spec.tuned_adapter.tuned_on(rows)
        for words, settings in {self._in_words(each): each for each in self.readings}.items():
            reading = self._reading(rows, scores, settings)
            right = Targets(reading.answers, reading.logits(rows, scores)).is_right(rows)
            verdict = "tuned" if is_tuned else _verdict(right.astype(float) - floor, frames)
            measured = float(right.mean()), _interval(right, frames), float(floor.mean())
            results.append(Trial(spec.name, words, len(rows), *measured, verdict))
        best = sorted(results, key=lambda result: -result.accuracy)[:1]
        return best if self.takes_best else results

    @cached_property
    def _floor_guesses(self) -> dict[Row, str]:
        """Each row's guess, from the folds that it is not in, as a fitted teacher's are."""
        training, guesses = self.first_rows(len(self.frames)), dict[Row, str]()
        folds = folds_of(training, FittedSettings().folds)
        for fold, rows in grouped(training, lambda row: str(folds[row.key])).items():
            floor = Floor.of([row for row in training if str(folds[row.key]) != fold])
            guesses.update(zip(rows, floor.guesses(rows), strict=True))
        return guesses

    def _reading(
        self, rows: Sequence[Row], scores: NDArray[np.float32], settings: DistillSettings
    ) -> Reading:
        """The reading that training will make, but with any means taken from these rows."""
        spec, labels = self.wanted.spec, self.wanted.labels
        answers, tokens = answers_named(labels, self.spellings), None
        if spec.quantity == "loss":
            is_counted = settings.transform == "normalised" and spec.counts_tokens
            counts = spec.token_counts(labels) if is_counted else {}
            tokens = np.array([counts.get(label, 1) for label in labels], np.float32)
        reading = Reading.fit(rows, scores, answers, settings, tokens)
        if not reading.candidates:
            return reading
        return replace(reading, candidates=Candidates(self.first_rows(len(self.frames)), answers))

    def _in_words(self, settings: DistillSettings) -> str:
        """All of a reading that can change the teacher's best answer."""
        spec = self.wanted.spec
        is_narrowed = self.wanted.candidates or settings.candidates == "question"
        among = "among the question's answers" if is_narrowed else "among all answers"
        if spec.quantity == "loss":
            return f"read as `{settings.transform}` {among}"
        return f"out of fold, {among}" if spec.fitting else among


class Announcer:
    """Watches a pass, and logs its teacher's trial once, as soon as the bank has enough rows."""

    def __init__(self, trial: TeacherTrial, bank: Bank) -> None:
        self._trial, self._bank = trial, bank
        self._has_told, self._next_look = False, 0.0

    def __call__(self, job: jobs.ScoringJob, seconds: float) -> bool:
        if not self._has_told and time.monotonic() >= self._next_look:
            # The bank gets new cells no more often than this.
            self._next_look = time.monotonic() + jobs.SAVE_EVERY_SECONDS
            results = self._trial.results(self._bank)
            is_clear = any(result.verdict != "unclear" for result in results)
            if is_clear or any(result.rows >= len(self._trial.sample) for result in results):
                self._tell(results)
        return False

    def finish(self) -> None:
        """Log the trial of a pass that ended before it could."""
        if not self._has_told:
            self._tell(self._trial.results(self._bank))

    def _tell(self, results: Sequence[Trial]) -> None:
        self._has_told = True
        for result in results:
            log.log(logging.WARNING if result.verdict == "below" else logging.INFO, "%s", result)


def banked_rows(wanted: TeacherPass, bank: Bank) -> list[Row]:
    """Those of the pass's rows that lack no cell."""
    lacking = {wanted.keys[n] for miss in wanted.banked(bank).misses() for n in miss.positions}
    return [row for row, key in zip(wanted.rows, wanted.keys, strict=True) if key not in lacking]


def _variance(values: NDArray[np.float64], frames: NDArray[np.intp]) -> float:
    """The variance of the values' mean, where the rows of one frame are not independent."""
    sums = np.bincount(frames, values - values.mean())
    return float(sums @ sums) / len(values) ** 2 * len(sums) / max(1, len(sums) - 1)


def _interval(right: NDArray[np.bool_], frames: NDArray[np.intp]) -> tuple[float, float]:
    """Jeffreys' interval, for as many independent rows as would give so steady a mean."""
    from scipy.special import betaincinv

    share, variance = float(right.mean()), _variance(right.astype(float), frames)
    count = min(len(right), share * (1 - share) / variance) if variance else frames.max() + 1
    low, high = betaincinv(share * count + 0.5, (1 - share) * count + 0.5, TAILS)
    return min(share, float(low)), max(share, float(high))


def _verdict(gains: NDArray[np.float64], frames: NDArray[np.intp]) -> Verdict:
    """By Student's t over the frames. A row's gain is the teacher's mark less the floor's."""
    from scipy.special import stdtrit

    margin = stdtrit(frames.max(), TAILS[1]) * math.sqrt(_variance(gains, frames))
    if frames.max() + 1 < FEWEST_FRAMES or abs(gains.mean()) <= margin:
        return "unclear"
    return "above" if gains.mean() > 0 else "below"
