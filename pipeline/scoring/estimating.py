"""What a teacher pass would score, and about how long it would take. Nothing is kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from logitbank.cache.bank import Bank
from logitbank.cache.keys import digest
from logitbank.pipeline.data.rows import Row, in_fixed_order
from logitbank.pipeline.scoring.filling import TeacherPass
from logitbank.pipeline.scoring.jobs import HalvingTeacher, has_gpu, whole_frames
from logitbank.pipeline.teachers.base import TeacherSpec

# A timing probe takes whole frames, and doubles them until it fills a call or runs this long.
PROBE_SECONDS = 4.0


@dataclass(frozen=True)
class Estimate:
    """A line of the plan. `seconds` is None where it was not timed."""

    stage: str
    unit: str
    cached: int
    to_do: int
    seconds: float | None


class Planner:
    """With `probes`, a little of the missing work is done on this machine, and timed."""

    def __init__(self, bank: Bank, probes: bool) -> None:
        self.bank, self._probes = bank, probes
        self._loaded: dict[str, HalvingTeacher] = {}
        self._loading: dict[str, float] = {}

    def estimate(
        self, stage: str, unit: str, total: int, to_do: int, seconds: Callable[[], float]
    ) -> Estimate:
        """`seconds` is the timing probe. It says how long what is to do would take."""
        if not to_do:
            return Estimate(stage, unit, total, 0, 0.0)
        return Estimate(stage, unit, total - to_do, to_do, seconds() if self._probes else None)

    def teacher_pass(self, stage: str, wanted: TeacherPass) -> Estimate:
        misses = wanted.banked(self.bank).misses()
        hits = wanted.hits(misses)

        def seconds() -> float:
            total = 0.0
            for miss in misses:
                rows = in_fixed_order(wanted.rows[n] for n in miss.positions)
                total += self._seconds(wanted.spec, rows, miss.labels)
            return total + self._loading[wanted.fingerprint]

        return self.estimate(stage, wanted.unit, hits.scored + hits.reused, hits.scored, seconds)

    def _seconds(self, spec: TeacherSpec, rows: Sequence[Row], labels: Sequence[str]) -> float:
        from logitbank.pipeline.runtime.device import seconds

        if (key := digest(spec.recipe)) not in self._loaded:
            # One model at a time, as in the run itself. The first call is always slow.
            self._loaded.clear()
            self._loading[key] = seconds(
                lambda: self._loaded.update({key: HalvingTeacher(spec.load())})
            )
            self._loaded[key].score(rows[:1], labels[:1])
        size, most = 1, spec.call_size.rows_for(len(labels), has_gpu())
        some_labels = labels[: spec.call_size.answers]
        while True:
            sample = next(whole_frames(rows, size, spec.call_size.frame_rows))
            spent = seconds(partial(self._loaded[key].score, sample, some_labels))
            if len(sample) >= min(most, len(rows)) or spent >= PROBE_SECONDS:
                return spent * len(rows) / len(sample) * len(labels) / len(some_labels)
            size = min(most, 2 * len(sample))
