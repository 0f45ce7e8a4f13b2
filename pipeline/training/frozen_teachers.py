"""Caching, planning and testing any frozen teacher, including one that must be fitted first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from logitbank.cache.bank import Bank
from logitbank.cache.store import Store
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.estimate import Estimate, Planner
from logitbank.pipeline.scoring.passes import HitCounts, TeacherPass
from logitbank.pipeline.scoring.publish import adopt_rows, cache_scores
from logitbank.pipeline.training.fitted_heads import head_runs, ready, state_passes


def cache_pass(
    wanted: TeacherPass,
    out: Path,
    bank: Bank,
    workers: Workers | None = None,
    spellings: Mapping[str, str] | None = None,
) -> HitCounts:
    """Write the wanted cells to the store `out`. No head is fitted if the bank has them all."""
    spec, workers = wanted.spec, workers or Workers()
    if spec.stored_at and Store(spec.stored_at).shortlist:
        # Its `score` could not say which answers were ruled out.
        adopt_rows(Store, spec.stored_at, wanted.rows, bank)
    if spec.fitting:
        Store.require_room(out)
        adopt_rows(Store, out, wanted.rows, bank)
        if wanted.banked(bank).misses():
            with ready(spec, wanted.rows, bank, workers) as able:
                return cache_scores(replace(wanted, spec=able), out, bank, workers, spellings)
    return cache_scores(wanted, out, bank, workers, spellings)


def estimates(planner: Planner, stage: str, wanted: TeacherPass) -> Iterator[Estimate]:
    """Of a fitted teacher, the states and the heads. Its own scoring is slight beside those."""
    spec = wanted.spec
    if not (fitting := spec.fitting):
        yield planner.teacher_pass(stage, wanted)
        return
    is_banked = not wanted.banked(planner.bank).misses()
    for states in state_passes(spec, wanted.rows):
        whole = Estimate(stage, states.unit, len(states.rows), 0, 0.0)
        yield whole if is_banked else planner.teacher_pass(stage, states)
    runs = head_runs(spec)
    to_do = [run for run in runs if not (is_banked or run.kept(planner.bank.run(run.key)))]

    def seconds() -> float:
        from logitbank.pipeline.training.timing_probe import seconds_a_row

        student, training = runs[0].student, runs[0].training
        a_row = seconds_a_row(student, fitting.patches, training.batch_size, False)
        return a_row * training.epochs * sum(len(run.rows) for run in to_do)

    yield planner.estimate(stage, "heads", len(runs), len(to_do), seconds)


def seconds_spent(passes: Sequence[TeacherPass], bank: Bank) -> float | None:
    """What these cells cost to score, a fitted teacher's states included, if the bank knows."""
    if passes:
        rows = [row for wanted in passes for row in wanted.rows]
        passes = [*passes, *state_passes(passes[0].spec, rows)]
    banked = [wanted.banked(bank) for wanted in passes]
    times = [None if cells.misses() else cells.seconds() for cells in banked]
    return None if None in times else sum(filter(None, times))
