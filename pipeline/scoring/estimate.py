"""What a teacher pass would score, and about how long it would take. Nothing is kept."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from logitbank.cache.bank import Bank
from logitbank.pipeline.scoring.jobs import HalvingTeacher, ScoringJob, has_gpu, whole_frames
from logitbank.pipeline.scoring.passes import TeacherPass, jobs_for
from logitbank.pipeline.scoring.tower import with_banked_tower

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
    """Estimates the work that the bank lacks. With `probes`, it does and times a little of it."""

    def __init__(self, bank: Bank, probes: bool) -> None:
        self.bank, self._probes = bank, probes
        self._loaded: dict[str, HalvingTeacher] = {}
        self._loading: dict[str, float] = {}

    def estimate(
        self, stage: str, unit: str, total: int, to_do: int, seconds: Callable[[], float]
    ) -> Estimate:
        """A line of the plan. `seconds` times the work to do, and is called only with `probes`."""
        if not to_do:
            return Estimate(stage, unit, total, 0, 0.0)
        return Estimate(stage, unit, total - to_do, to_do, seconds() if self._probes else None)

    def teacher_pass(self, stage: str, wanted: TeacherPass) -> Estimate:
        hits = wanted.hits(cells := wanted.banked(self.bank))

        def seconds() -> float:
            if wanted.spec.stored_at:
                return 0.0
            blank = ScoringJob("", with_banked_tower(wanted.spec, self.bank), (), ())
            jobs = (next(jobs_for(blank, wanted, cells, m, has_gpu())) for m in cells.misses())
            paces = [self._seconds_a_cell(job) for job in jobs]
            total = sum(pace * miss.cells for pace, miss in zip(paces, cells.misses(), strict=True))
            return total + self._loading[wanted.fingerprint]

        return self.estimate(stage, wanted.unit, hits.scored + hits.reused, hits.scored, seconds)

    def _seconds_a_cell(self, job: ScoringJob) -> float:
        from logitbank.pipeline.runtime.device import seconds

        if (key := job.spec.fingerprint) not in self._loaded:
            # One model at a time, as in the run itself. The first call is always slow.
            self._loaded.clear()
            self._loading[key] = seconds(
                lambda: self._loaded.update({key: HalvingTeacher(job.spec.load())})
            )
            self._loaded[key].score(job.rows[:1], job.answers[:1])
        size = 1
        while True:
            count = len(next(whole_frames(job.rows, size, job.spec.call_size.frame_rows)))
            sample = replace(job, rows=job.rows[:count], known=job.known and job.known[:count])
            spent = seconds(partial(self._loaded[key].run, sample))
            if sample.cell_count and (count == len(job.rows) or spent >= PROBE_SECONDS):
                return spent / sample.cell_count
            size = 2 * count
