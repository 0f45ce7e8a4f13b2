"""What a worker does with a job: load the teacher once and score, and how its cells are saved."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.shortlist import Known, SparseCells, joined
from logitbank.cache.values import Mask, Values
from logitbank.pipeline.data.rows import Row, by_frame, grouped, pieces
from logitbank.pipeline.teachers.base import Teacher, TeacherSpec, TowerOutput

# What a crash can lose, beyond the jobs that are running.
SAVE_EVERY_SECONDS = 10.0
SHARD_VALUES = 2**20
Cells = Values | SparseCells
Model = TypeVar("Model")
Result = TypeVar("Result")
_loaded: dict[str, Any] = {}
# A worker may have several threads, but one model and one GPU.
_one_at_a_time = threading.Lock()


class ShardWriter:
    """Gathers finished jobs into shards, and saves what it holds however the run ends."""

    def __init__(self, bank: Bank, fingerprint: str, origin: str) -> None:
        self._bank, self._partition, self._origin = bank, bank.partition(fingerprint), origin
        self._held: dict[tuple[tuple[str, ...], type], tuple[list[str], list[Cells], float]] = {}
        self._size, self._saved, self._first_place = 0, time.monotonic(), 0

    def add(self, keys: list[str], labels: Sequence[str], cells: Cells, seconds: float) -> None:
        """`seconds` is the time that these cells took to score."""
        kind = tuple(labels), type(cells)
        held_keys, held_cells, held_seconds = self._held.get(kind, ([], [], 0.0))
        # One assignment, so that Ctrl-C cannot leave keys without their values.
        self._held[kind] = held_keys + keys, [*held_cells, cells], held_seconds + seconds
        self._size += cells.size
        if self._size >= SHARD_VALUES or time.monotonic() - self._saved >= SAVE_EVERY_SECONDS:
            self._save()
            # Only the shards that it wrote, as its caller may still be reading the earlier ones.
            self._bank.compact(self._partition, since=self._first_place)

    def _save(self) -> None:
        for kind, (keys, parts, seconds) in list(self._held.items()):
            place = self._partition.add(keys, kind[0], joined(parts), self._origin, seconds)
            self._first_place = self._first_place or place
            del self._held[kind]
        self._size, self._saved = 0, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._save()


@dataclass(frozen=True)
class ScoringJob:
    """The rows × answers that a worker scores in one go."""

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
    cells: Values | SparseCells  # for a job with `known`, only what it did not know
    images: dict[str, Values]  # for a job that `gives_images`, by image key
    seconds: float  # the time that scoring took, once the teacher was loaded


class HalvingTeacher:
    """Calls a teacher. If the GPU's memory runs out, it halves the rows, then the answers."""

    def __init__(self, teacher: Teacher) -> None:
        self.teacher = teacher
        self._most_rows = self._most_answers = 2**31

    def run(self, job: ScoringJob) -> tuple[Cells, TowerOutput]:
        """The job's cells, and what the vision tower gave on the way."""
        rows, answers = job.rows, job.answers
        if not (known := job.known):
            parts = self._in_parts(rows, len(answers), lambda at: self._across(rows[at], answers))
            values, towers = zip(*parts, strict=True)
            cells = np.concatenate(values).astype(np.float32, copy=False)
            _require_finite(job, ~np.isfinite(cells))
            return cells, _merged(towers)
        # A search takes all the answers, and keeps to its own budget of nodes.
        at_once = 1 if self.teacher.can_search else min(job.spec.call_size.answers, len(answers))
        searched = self._in_parts(rows, at_once, lambda at: self._lacking(job, at, known[at]))
        values, floors, towers = zip(*searched, strict=True)
        found = np.concatenate(values)
        after = known.with_found(found, np.concatenate(floors))
        _require_finite(job, np.isnan(found) | after.lacking)
        return after.news_since(known), _merged(towers)

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        parts = self._in_parts(rows, len(answers), lambda at: self._across(rows[at], answers))
        return np.concatenate([values for values, _ in parts])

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

    def _lacking(
        self, job: ScoringJob, part: slice, known: Known
    ) -> tuple[Values, Values, TowerOutput]:
        rows = job.rows[part]
        if self.teacher.can_search:
            return self.teacher.score_lacking(rows, job.answers, known)
        # Any other teacher can rule nothing out.
        found = np.full(known.values.shape, np.inf, np.float32)
        for places in grouped(
            range(len(rows)), lambda n: known.lacking[n].tobytes().hex()
        ).values():
            lacking = np.flatnonzero(known.lacking[places[0]]).tolist()
            for columns in pieces(lacking, job.spec.call_size.answers):
                cells = [rows[n] for n in places], [job.answers[n] for n in columns]
                found[np.ix_(places, columns)] = self._across(*cells)[0]
        return found, np.full(len(rows), -np.inf, np.float32), {}

    def _across(self, rows: Sequence[Row], answers: Sequence[str]) -> tuple[Values, TowerOutput]:
        groups = pieces(answers, self._most_answers)
        parts = [self.teacher.score_with_tower(rows, some) for some in groups]
        values, towers = zip(*parts, strict=True)
        return np.concatenate(values, axis=1), _merged(towers)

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
        halving.teacher.expect([*job.rows, *job.upcoming])
        cells, tower = halving.run(job)
        images = {key: image.values for key, image in tower.items()} if job.gives_images else {}
        return Scored(cells, images, time.monotonic() - started)


def _merged(parts: Sequence[TowerOutput]) -> TowerOutput:
    return {key: image for part in parts for key, image in part.items()}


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
    from logitbank.pipeline.runtime.device import has_usable_gpu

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
