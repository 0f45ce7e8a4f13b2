"""What a worker does with a job: load the teacher once, and score within the memory it has."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from logitbank.cache.errors import LogitbankError
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, by_frame, pieces
from logitbank.pipeline.teachers.base import Teacher, TeacherSpec

Model = TypeVar("Model")


@dataclass(frozen=True)
class ScoringJob:
    load_id: str  # the jobs that have the same one share a loaded teacher
    spec: TeacherSpec
    rows: Sequence[Row]
    answers: Sequence[str]
    upcoming: Sequence[Row] = ()


class HalvingTeacher:
    """Out of GPU memory, halves the rows of a call, then its answers, and stays at that size."""

    def __init__(self, teacher: Teacher) -> None:
        self.teacher = teacher
        self._most_rows = self._most_answers = 2**31

    def expect(self, rows: Sequence[Row]) -> None:
        if expect := getattr(self.teacher, "expect", None):
            expect(rows)

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        import torch

        while True:
            try:
                return np.concatenate(
                    [self._across(some, answers) for some in pieces(rows, self._most_rows)]
                )
            except torch.OutOfMemoryError:
                self._halve(len(rows), len(answers))
            # Outside the handler, whose traceback holds on to the failed call's tensors.
            torch.cuda.empty_cache()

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


def score_job(job: ScoringJob) -> Values:
    with loaded(job.load_id, lambda: HalvingTeacher(job.spec.load())) as teacher:
        teacher.expect([*job.rows, *job.upcoming])
        values = teacher.score(job.rows, job.answers).astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        row, answer = np.argwhere(~np.isfinite(values))[0][:2]
        raise LogitbankError(
            f"{job.spec.name} gave a score that is not finite for {job.rows[row].image}, "
            f"{job.rows[row].question!r}, {job.answers[answer]!r}. Check its weights and precision."
        )
    return values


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
