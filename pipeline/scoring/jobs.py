"""What a worker does with a job: load the teacher once, and score within the memory it has."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from logitbank.cache.errors import LogitbankError
from logitbank.cache.shortlist import Known
from logitbank.cache.sparse import SparseCells
from logitbank.cache.values import Mask, Values
from logitbank.pipeline.data.rows import Row, by_frame, grouped, pieces
from logitbank.pipeline.teachers.base import Teacher, TeacherSpec

if TYPE_CHECKING:
    from logitbank.pipeline.teachers.trie_scorer import TrieScorer

Model = TypeVar("Model")
Result = TypeVar("Result")


@dataclass(frozen=True)
class ScoringJob:
    load_id: str  # the jobs that have the same one share a loaded teacher
    spec: TeacherSpec
    rows: Sequence[Row]
    answers: Sequence[str]
    known: Known | None = None  # with this, only the cells that it lacks are scored
    gives_images: bool = False  # the vision tower's output, for the bank to keep
    upcoming: Sequence[Row] = ()

    @property
    def cell_count(self) -> int:
        if self.known:
            return int(self.known.counts_to_score().sum())
        return len(self.rows) * len(self.answers)


@dataclass(frozen=True)
class Scored:
    cells: Values | SparseCells  # for a job with `known`, those that are news
    images: dict[str, Values]
    seconds: float  # that the scoring took, once the teacher was loaded


class HalvingTeacher:
    """Out of GPU memory, halves the rows of a call, then its answers, and stays at that size."""

    def __init__(self, teacher: Teacher) -> None:
        self.teacher = teacher
        self._most_rows = self._most_answers = 2**31

    def expect(self, rows: Sequence[Row]) -> None:
        if expect := getattr(self.teacher, "expect", None):
            expect(rows)

    def run(self, job: ScoringJob) -> Values | SparseCells:
        if not (known := job.known):
            values = self.score(job.rows, job.answers).astype(np.float32, copy=False)
            _require_finite(job, ~np.isfinite(values))
            return values
        # A search takes all the answers, and keeps to its own budget of nodes.
        answers = 1 if hasattr(self.teacher, "score_lacking") else job.spec.call_size.answers
        parts = self._in_parts(
            job.rows,
            min(answers, len(job.answers)),
            lambda part: self._lacking(job, part, known[part]),
        )
        found, floors = map(np.concatenate, zip(*parts, strict=True))
        after = known.with_found(found, floors)
        _require_finite(job, np.isnan(found) | after.lacking)
        return after.news_since(known)

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        parts = self._in_parts(rows, len(answers), lambda part: self._across(rows[part], answers))
        return np.concatenate(parts)

    def _in_parts(
        self, rows: Sequence[Row], answers: int, work: Callable[[slice], Result]
    ) -> list[Result]:
        import torch

        while True:
            try:
                size = self._most_rows
                return [work(slice(start, start + size)) for start in range(0, len(rows), size)]
            except torch.OutOfMemoryError:
                self._halve(len(rows), answers)
            # Outside the handler, whose traceback holds on to the failed call's tensors.
            torch.cuda.empty_cache()

    def _lacking(self, job: ScoringJob, part: slice, known: Known) -> tuple[Values, Values]:
        rows = job.rows[part]
        if score_lacking := getattr(self.teacher, "score_lacking", None):
            return score_lacking(rows, job.answers, known)
        # Any other teacher can rule nothing out.
        found = np.full(known.values.shape, np.inf, np.float32)
        for places in grouped(
            range(len(rows)), lambda n: known.lacking[n].tobytes().hex()
        ).values():
            lacking = np.flatnonzero(known.lacking[places[0]]).tolist()
            for columns in pieces(lacking, job.spec.call_size.answers):
                cells = [rows[n] for n in places], [job.answers[n] for n in columns]
                found[np.ix_(places, columns)] = self._across(*cells)
        return found, np.full(len(rows), -np.inf, np.float32)

    def _across(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        parts = [self.teacher.score(rows, some) for some in pieces(answers, self._most_answers)]
        return np.concatenate(parts, axis=1)

    def _halve(self, rows: int, answers: int) -> None:
        rows, answers = min(rows, self._most_rows), min(answers, self._most_answers)
        if rows > 1:
            self._most_rows = rows // 2
        elif answers > 1:
            self._most_answers = answers // 2
        else:
            raise LogitbankError(
                "The GPU has too little memory for one row and one answer. "
                "Use the precision bfloat16, a smaller teacher or a larger GPU."
            ) from None


_loaded: dict[str, Any] = {}
# A worker may have several threads, but one model and one GPU.
_one_at_a_time = threading.Lock()


@contextmanager
def loaded(load_id: str, load: Callable[[], Model]) -> Iterator[Model]:
    """This process's model, which stays for the next job with this id, until `unload`."""
    with _one_at_a_time:
        if load_id not in _loaded:
            _loaded[load_id] = load()
        yield _loaded[load_id]


def score_job(job: ScoringJob) -> Scored:
    with loaded(job.load_id, lambda: HalvingTeacher(job.spec.load())) as halving:
        started = time.monotonic()
        halving.expect([*job.rows, *job.upcoming])
        if not job.gives_images:
            return Scored(halving.run(job), {}, time.monotonic() - started)
        encoder = cast("TrieScorer", halving.teacher).encoder
        encoder.encoded = {}
        cells = halving.run(job)
        images, encoder.encoded = encoder.encoded, None
        values = {key: image.values for key, image in images.items()}
        return Scored(cells, values, time.monotonic() - started)


def _require_finite(job: ScoringJob, faulty: Mask) -> None:
    if faulty.any():
        row, answer = np.argwhere(faulty)[0][:2]
        raise LogitbankError(
            f"{job.spec.name} gave a score that is not finite for {job.rows[row].image}, "
            f"{job.rows[row].question!r}, {job.answers[answer]!r}. Check its weights and precision."
        )


def unload(load_id: str) -> None:
    _loaded.pop(load_id, None)


def has_gpu() -> bool:
    from logitbank.pipeline.runtime.gpu import has_usable_gpu

    return has_usable_gpu()


def whole_frames(rows: Sequence[Row], size: int, frame_rows: int) -> Iterator[list[Row]]:
    """Groups of at least `size` rows that divide no frame of up to `frame_rows`."""
    group: list[Row] = []
    for frame in by_frame(rows):
        for part in pieces(frame, frame_rows):
            group += part
            if len(group) >= size:
                yield group
                group = []
    if group:
        yield group
