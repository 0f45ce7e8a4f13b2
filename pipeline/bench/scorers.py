"""The fast scorers against their baselines. Needs only torch and transformers."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import median

import numpy as np

from logitbank.cache.errors import LogitbankError
from logitbank.cache.values import Values
from logitbank.pipeline.bench.baselines import LavisScorer
from logitbank.pipeline.bench.models import loaded_instructblip
from logitbank.pipeline.bench.timing import Figure, Products, interleaved, peak_flops, ratios
from logitbank.pipeline.bench.workload import Workload
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.defaults import PAPER_ANSWERS
from logitbank.pipeline.runtime.device import best_device, seconds
from logitbank.pipeline.teachers.base import Teacher
from logitbank.pipeline.teachers.row_scorers import CopiedCacheScorer, PlainScorer
from logitbank.pipeline.teachers.trie_scorers import DecoderScorer, InstructBlipScorer
from logitbank.pipeline.teachers.vlm import VlmSpec

TOLERANCE = 2e-3


def instructblip(work: Workload) -> Iterator[Figure]:
    vlm = loaded_instructblip(work.size, work.offline)
    fast, few, many = InstructBlipScorer(vlm), PAPER_ANSWERS, work.answers
    frames = work.scale * (1 if work.size == "true" else 3)
    six, one = work.rows(frames, 6), work.rows(4 * frames, 1)
    baseline_rows = work.scale * (2 if work.size == "true" else 4)
    name = f"InstructBLIP ({work.size})"
    sizes = [(n * work.scale, 22 * n * work.scale) for n in (1, 2, 4)]
    for rows, answers, asked in ((six, few, 6), (six, many, 6), (one, few, 1)):
        baselines = {f"{n} rows and {p} pairs": LavisScorer(vlm, n, p) for n, p in sizes}
        title = f"{name} against the LAVIS way, {len(answers)} answers, {asked} a frame"
        yield race(title, fast, baselines, rows, answers, work.rounds, baseline_rows)
    title, plain = f"{name} against the plain scorer, 22 answers", {"": PlainScorer(vlm)}
    yield race(title, fast, plain, six, few, work.rounds, 1)
    yield share_of_peak(name, fast, six, few, work.rounds)


def decoder(work: Workload) -> Iterator[Figure]:
    spec = VlmSpec.find(work.decoder)
    if spec.scorer != "decoder":
        raise LogitbankError(f"{spec.name} is not a decoder-only model with a fast scorer.")
    vlm, rows, answers = spec.loaded(), work.rows(4 * work.scale, 4), work.answers
    fast = DecoderScorer(vlm)
    baselines = {f"{n} answers": CopiedCacheScorer(vlm, n) for n in (13, 26, len(answers))}
    title = f"{spec.name} against a copied prompt cache, {len(answers)} answers, 4 a frame"
    yield race(title, fast, baselines, rows, answers, work.rounds, 2 * work.scale)
    title, plain = f"{spec.name} against the plain scorer, 4 answers", {"": PlainScorer(vlm)}
    yield race(title, fast, plain, rows, answers[:4], work.rounds, 1)
    title = f"{spec.name} by the general decoder path against the plain scorer, 22 answers"
    general, some = CopiedCacheScorer(vlm), rows[: 2 * work.scale]
    yield race(title, general, plain, some, PAPER_ANSWERS, work.rounds, 1)
    yield share_of_peak(spec.name, fast, rows, answers, work.rounds)


def race(
    title: str,
    fast: Teacher,
    baselines: Mapping[str, Teacher],
    rows: Sequence[Row],
    answers: Sequence[str],
    rounds: int,
    baseline_rows: int,
) -> Figure:
    """Time `fast` against the quickest baseline, which shares no work and so needs few rows."""
    few_rows, found = rows[:baseline_rows], list[Values]()

    def by(baseline: Teacher) -> None:
        found.append(baseline.score(few_rows, answers))

    expected, best = fast.score(rows, answers), next(iter(baselines))
    if len(baselines) > 1:
        best = min(baselines, key=lambda name: seconds(partial(by, baselines[name])))
    ours, theirs = interleaved(
        rounds, partial(fast.score, rows, answers), partial(by, baselines[best])
    )
    difference = max(np.abs(scores - expected[: len(scores)]).max() for scores in found)
    ours, theirs = [t / len(rows) for t in ours], [t / len(few_rows) for t in theirs]
    note = f"{median(ours):.3g} s a row against {median(theirs):.3g}"
    if best:
        note += f" ({best} a pass)"
    return Figure(title, ratios(theirs, ours), "×", f"{note}; {agreement(title, difference)}")


def agreement(title: str, difference: float) -> str:
    """How far two scorers' scores differ, in words. It raises if that is more than rounding."""
    if not difference <= TOLERANCE:
        raise LogitbankError(f"{title}: the scores differ by {difference} nats.")
    return f"within {difference:.0e} nats"


def share_of_peak(
    name: str, fast: Teacher, rows: Sequence[Row], answers: Sequence[str], rounds: int
) -> Figure:
    score = partial(fast.score, rows, answers)
    with Products() as counted:
        whole = seconds(score)
    measured = [(peak_flops(), seconds(score)) for _ in range(rounds)]
    peak = max(flops for flops, _ in measured)
    note = f"of {peak / 1e9:,.0f} GFLOP/s, at {counted.flops / len(rows) / 1e9:.3g} GFLOP a row"
    if best_device().type == "cpu":
        shares = counted.seconds / whole, counted.attention_seconds / whole
        note += "; {:.0%} of the time is products, and {:.0%} fused attention".format(*shares)
    values = [100 * counted.flops / spent / peak for _, spent in measured]
    return Figure(f"{name}: share of the matrix-product peak", values, "%", note)
