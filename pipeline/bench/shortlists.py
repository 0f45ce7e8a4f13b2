"""What `--top` and the banked vision tower save, against our full pass and the plain scorer."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from statistics import median

import numpy as np

from logitbank.cache.bank import Bank
from logitbank.cache.shortlist import Known, Shortlist
from logitbank.cache.values import Values
from logitbank.pipeline.bench.models import loaded_instructblip
from logitbank.pipeline.bench.scorers import agreement
from logitbank.pipeline.bench.timing import Figure, interleaved, ratios
from logitbank.pipeline.bench.workload import Workload, made_up_answers
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.defaults import BLIP, PROMPT
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publish import cache_scores
from logitbank.pipeline.teachers.row_scorers import PlainScorer
from logitbank.pipeline.teachers.trie_scorers import (
    BlipScorer,
    DecoderScorer,
    InstructBlipScorer,
    TrieScorer,
)
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.model import LoadedVlm

TOP, ROWS = 10, 32
# The plain scorer is timed on this many cells, as one row's answers would take it minutes.
PLAIN_CELLS = 4
OTHER_PROMPT = "Answer briefly: {question} Short answer:"


def top(work: Workload) -> Iterator[Figure]:
    spec, many = VlmSpec.find(work.decoder), made_up_answers(40 if work.size == "tiny" else 1000)
    rows, answers, named = _to_search(work, many[:500])
    scorer: TrieScorer = DecoderScorer(spec.loaded())
    yield _against_full(f"{spec.name}, {named}", scorer, rows, answers, work.rounds)
    scorer = InstructBlipScorer(loaded_instructblip(work.size, work.offline))
    title = f"InstructBLIP ({work.size}), {len(many):,} made-up answers"
    yield _against_full(title, scorer, work.rows(ROWS // 4 * work.scale, 4), many, work.rounds)


def blip(work: Workload) -> Iterator[Figure]:
    """The search, tower included, against the plain scorer's time for a cell × the answers."""
    spec, (rows, answers, named) = VlmSpec.find(BLIP), _to_search(work, made_up_answers(500))
    title, vlm = f"`--top {TOP}` against the plain scorer: {spec.name}, {named}", spec.loaded()
    search, plain = searching(BlipScorer(vlm), rows, answers), PlainScorer(vlm)
    found, exact = search(), list[Values]()
    # The best answers of rows that are far apart. They are short, which favours the plain scorer.
    places = np.linspace(0, len(rows) - 1, PLAIN_CELLS, dtype=int)

    def score_cells() -> None:
        exact[:] = [plain.score([rows[n]], [answers[found[n].argmin()]]) for n in places]

    ours, theirs = interleaved(work.rounds, search, score_cells)
    within = agreement(title, np.abs(np.ravel(exact) - found[places].min(1)).max())
    a_row, a_cell = [t / len(rows) for t in ours], [t / PLAIN_CELLS for t in theirs]
    note = f"{median(a_row):.3g} s a row against {len(answers):,} × {median(a_cell):.3g}"
    note += f", {len(rows)} rows of {len(by_frame(rows))} frames; {within}"
    yield Figure(title, ratios([t * len(answers) for t in a_cell], a_row), "×", note)


def searching(
    scorer: TrieScorer, rows: Sequence[Row], answers: Sequence[str]
) -> Callable[[], Values]:
    """The search of rows of which nothing is known. It gives V, infinite off the shortlist."""

    def search() -> Values:
        nothing = np.full((len(rows), len(answers)), np.nan, np.float32)
        floors = np.full_like(nothing, -np.inf)
        known = Known.of(nothing, floors, Shortlist(TOP), np.arange(len(rows)))
        found, floors, _ = scorer.score_lacking(rows, answers, known)
        return known.with_found(found, floors).shortlisted()[0]

    return search


def _to_search(work: Workload, made_up: list[str]) -> tuple[list[Row], list[str], str]:
    """The rows and the answers, which are the task's if there is one, and the answers in words."""
    if not work.task:
        return work.rows(ROWS // 4 * work.scale, 4), made_up, f"{len(made_up):,} made-up answers"
    task = read_task(work.task)
    answers = list(work.labels or task.answers())
    return _some_frames(task.split("train")), answers, f"{len(answers):,} answers"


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
    note = f"{median(searched) / len(rows):.3g} s a row against {median(full) / len(rows):.3g}"
    note += f", {len(rows)} rows of {len(by_frame(rows))} frames; {agreement(title, difference)}"
    return Figure(
        f"`--top {TOP}` against the full pass: {title}", ratios(full, searched), "×", note
    )


def second_prompt(work: Workload) -> Iterator[Figure]:
    rows = work.rows((2 if work.size == "tiny" else 16) * work.scale, 4)
    specs = [_preloaded(VlmSpec.find(work.decoder, prompt)) for prompt in (PROMPT, OTHER_PROMPT)]

    def score(spec: VlmSpec, rounds: Iterator[int]) -> None:
        folder = work.folder / f"prompts-{next(rounds)}"
        cache_scores(TeacherPass(spec, rows, work.answers), folder / "out", Bank(folder / "bank"))

    first, second = interleaved(work.rounds, *(partial(score, spec, count()) for spec in specs))
    title = f"A second prompt against the first: {specs[0].name}, {len(work.answers)} answers"
    note = (
        f"{median(second):.3g} s against {median(first):.3g}, for {len(rows)} rows, loading aside"
    )
    yield Figure(title, ratios(first, second), "×", note)


def _preloaded(spec: VlmSpec) -> VlmSpec:
    vlm = spec.loaded()

    class Preloaded(VlmSpec):
        def loaded(self, for_tries: bool = True) -> LoadedVlm:
            return vlm

    return Preloaded(**vars(spec))
