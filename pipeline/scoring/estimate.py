"""What a teacher pass would score, about how long it would take, and how good the teacher is."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from logitbank.cache.bank import Bank
from logitbank.pipeline.data.rows import Row, grouped
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.scoring.fill import fill
from logitbank.pipeline.scoring.jobs import ScoringJob
from logitbank.pipeline.scoring.passes import TeacherPass

# Once a teacher has scored for this long, `plan` makes do with the part of a sample that it has.
TRIAL_SECONDS = 30.0
Verdict = Literal["above", "below", "unclear", "tuned"]
VERDICTS: dict[Verdict, str] = {
    "above": "It is above the floor.",
    "below": "Warning: it is below the floor, so it is unlikely to help. Try another teacher, "
    "prompt or `distill` reading, or fit heads on it.",
    "unclear": "These rows do not tell it apart from the floor.",
    "tuned": "It was tuned on these rows, so that says little about new ones.",
}


@dataclass(frozen=True)
class Trial:
    """A frozen teacher's accuracy on some training rows, beside the question-only floor's."""

    teacher: str
    reading: str  # how its scores became answers, in words
    rows: int
    accuracy: float
    interval: tuple[float, float]  # at 95%
    floor: float
    verdict: Verdict

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"{self.teacher} is right on {self.accuracy:.0%} ({low:.0%} to {high:.0%}) of "
            f"{counted(self.rows, 'training row')}, {self.reading}.\n"
            f"The question alone is right on {self.floor:.0%}. {VERDICTS[self.verdict]}"
        )


@dataclass(frozen=True)
class Estimate:
    """A line of the plan. `seconds` is None where it was not timed.

    `bytes` is what the bank will gain by images' features or by students, where that was tried.
    """

    stage: str
    unit: str
    cached: int
    to_do: int
    seconds: float | None
    trials: Sequence[Trial] = ()
    bytes: int | None = None


class Planner:
    """Estimates the work that the bank lacks. With `probes`, it does and times a little of it."""

    def __init__(self, bank: Bank, probes: bool) -> None:
        self.bank, self._probes = bank, probes
        self.scores = probes and bank.writable  # what it scores, it keeps

    def estimate(
        self, stage: str, unit: str, total: int, to_do: int, seconds: Callable[[], float | None]
    ) -> Estimate:
        """A line of the plan. `seconds` times the work to do, and is called only with `probes`."""
        if not to_do:
            return Estimate(stage, unit, total, 0, 0.0)
        return Estimate(stage, unit, total - to_do, to_do, seconds() if self._probes else None)

    def teacher_pass(self, stage: str, wanted: TeacherPass, sample: Sequence[Row] = ()) -> Estimate:
        """What is left of the pass once it has been begun, and taken to the end of `sample`."""
        loading, pace = (0.0, 0.0) if wanted.spec.stored_at else self._begin(wanted, sample)
        hits = wanted.hits(banked := wanted.banked(self.bank))
        seconds = None if pace is None else loading + pace * hits.scored
        total = hits.scored + hits.reused
        found = self.estimate(stage, wanted.unit, total, hits.scored, lambda: seconds)
        if wanted.unit == "images" and hits.scored and hits.reused:
            first = int(banked.banked()[0][0])
            return replace(found, bytes=hits.scored * banked.read(first, first + 1).nbytes)
        return found

    def training(
        self, stage: str, unit: str, total: int, to_do: int, cost: Callable[[], tuple[float, int]]
    ) -> Estimate:
        """A line for models that are to be trained. `cost` gives their seconds and their bytes."""
        if not (to_do and self._probes):
            return self.estimate(stage, unit, total, to_do, lambda: None)
        seconds, size = cost()
        return Estimate(stage, unit, total - to_do, to_do, seconds, bytes=size)

    def _begin(self, wanted: TeacherPass, sample: Sequence[Row]) -> tuple[float, float | None]:
        """Run the pass's first jobs, and return the seconds that loading and each cell took."""
        if not self.scores:
            return 0.0, None
        # A run scores each of these by itself, and the last bits of a score depend on its batch.
        parts = grouped(wanted.rows, lambda row: f"{row.split} {bool(row.answer)}").values()
        not_held_out = [rows for rows in parts if rows[0].split not in ("val", "test")]
        passes = [wanted.on(rows) for rows in not_held_out or parts]
        last_frame, cells, seconds = max((row.image_key for row in sample), default=""), 0, 0.0

        def is_enough(job: ScoringJob, spent: float) -> bool:
            nonlocal cells, seconds
            cells, seconds = cells + job.cell_count, seconds + spent
            goes_on = job.upcoming and job.upcoming[0].image_key <= last_frame
            return seconds >= TRIAL_SECONDS or not goes_on

        for part in passes:
            if part.spec.needs_check and part.banked(self.bank).misses():
                part.spec.check(part.rows, part.labels)
            started = time.monotonic()
            fill(part, self.bank, watch=is_enough)
            if cells:
                return time.monotonic() - started - seconds, seconds / cells
        # Only held-out rows are left, which go at the pace that the bank noted for the others.
        banked = passes[0].banked(self.bank) if passes else None
        noted = banked and banked.seconds()
        return 0.0, noted / banked.cell_count() if banked and noted else None
