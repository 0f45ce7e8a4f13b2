"""What `--top` and the banked vision tower save, against our own full pass."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median

import numpy as np

from logitbank.cache.errors import LogitbankError
from logitbank.cache.shortlist import Known, Shortlist
from logitbank.cache.values import Values
from logitbank.pipeline.bench.models import loaded_instructblip
from logitbank.pipeline.bench.scorers import TOLERANCE
from logitbank.pipeline.bench.timing import Figure, interleaved, ratios
from logitbank.pipeline.bench.workload import Workload, made_up_answers
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.teachers.decoder_scorer import DecoderScorer
from logitbank.pipeline.teachers.instructblip_scorer import InstructBlipScorer
from logitbank.pipeline.teachers.trie_scorer import TrieScorer
from logitbank.pipeline.teachers.vlm import VlmSpec

TOP, ROWS = 10, 32


def top(work: Workload) -> Iterator[Figure]:
    spec, many = VlmSpec.find(work.decoder), made_up_answers(40 if work.size == "tiny" else 1000)
    rows, answers = work.rows(ROWS // 4 * work.scale, 4), many[:500]
    if work.task:
        task = read_task(work.task)
        rows, answers = _some_frames(task.split("train")), list(work.labels or task.answers())
    title = f"{spec.name}, {len(answers):,} {'' if work.task else 'made-up '}answers"
    yield _against_full(title, DecoderScorer(spec.loaded()), rows, answers, work.rounds)
    scorer = InstructBlipScorer(loaded_instructblip(work.size, work.offline))
    title = f"InstructBLIP ({work.size}), {len(many):,} made-up answers"
    yield _against_full(title, scorer, work.rows(ROWS // 4 * work.scale, 4), many, work.rounds)


def searching(
    scorer: TrieScorer, rows: Sequence[Row], answers: Sequence[str]
) -> Callable[[], Values]:
    """The search of rows of which nothing is known. It gives V, infinite off the shortlist."""

    def search() -> Values:
        nothing = np.full((len(rows), len(answers)), np.nan, np.float32)
        floors = np.full_like(nothing, -np.inf)
        known = Known.of(nothing, floors, Shortlist(TOP), np.arange(len(rows)))
        return known.with_found(*scorer.score_lacking(rows, answers, known)).shortlisted()[0]

    return search


def _some_frames(rows: Sequence[Row]) -> list[Row]:
    """Whole frames, in the order of their keys, which is as good as a random one."""
    chosen: list[Row] = []
    for frame in sorted(by_frame(rows), key=lambda frame: frame[0].image_key):
        if len(chosen) < ROWS:
            chosen += {row.key: row for row in frame}.values()
    return chosen


def _against_full(
    title: str, scorer: TrieScorer, rows: Sequence[Row], answers: Sequence[str], rounds: int
) -> Figure:
    search, results = searching(scorer, rows, answers), list[Values]()
    scorer.score(rows[:1], answers)
    full, searched = interleaved(
        rounds,
        lambda: results.append(scorer.score(rows, answers)),
        lambda: results.append(search()),
    )
    exact, found = results[:2]
    best = (np.sort(values)[:, :TOP] for values in (found, exact))
    difference = max(np.abs(np.subtract(*best)).max(), np.abs(found - exact)[found < np.inf].max())
    if not difference <= TOLERANCE:
        raise LogitbankError(f"{title}: the best scores differ by {difference} nats.")
    note = f"{median(searched) / len(rows):.3g} s a row against {median(full) / len(rows):.3g}"
    note += f", {len(rows)} rows of {len(by_frame(rows))} frames; within {difference:.0e} nats"
    return Figure(
        f"`--top {TOP}` against the full pass: {title}", ratios(full, searched), "×", note
    )
