"""Caching the frozen teachers of one step that is trained from Python."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.store import Store
from logitbank.pipeline.data.rows import Row, in_split
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.teacher_choice import (
    adapter_of,
    find_teacher,
    for_task,
    require_no_test_rows_met,
    spelled_for,
    step_passes,
)
from logitbank.pipeline.settings import DistillSettings, ShortlistSettings, TeacherChoice, checked
from logitbank.pipeline.teachers.base import FrozenTeacher
from logitbank.pipeline.teachers.own import Function
from logitbank.pipeline.training.frozen_teachers import cache_pass
from logitbank.pipeline.training.targets import CachedTeacher
from logitbank.pipeline.training.transfer import transfer_reading

AnyTeacher = str | Path | Store | Function | Mapping[str, Any] | TeacherChoice


class StepTeachers:
    def __init__(self, tasks: Sequence[Task], bank: Bank, folder: Path) -> None:
        """The step learns the last of the tasks. Its stores are written into `folder`."""
        self._tasks, self._bank = tasks, bank
        self._train, self._val = tasks[-1].split("train"), in_split(tasks[-1].rows, "val")
        self._paths = (folder / f"teacher-{n}.zarr" for n in count())

    def of(
        self, teacher: AnyTeacher, answers: Iterable[str], reading: DistillSettings
    ) -> CachedTeacher:
        """Its scores for the training rows."""
        return self._cached(*self._found(teacher), sorted(answers), reading)[0]

    def on(self, teacher: AnyTeacher, rows: Sequence[Row]) -> tuple[CachedTeacher, Store]:
        """The same of a transfer teacher, and its scores for the transfer rows."""
        (spec, shortlist), answers = self._found(teacher), self._tasks[-1].answers()
        cached, wanted = self._cached(
            spec, shortlist, answers, transfer_reading(spec.recipe["kind"])
        )
        return cached, self._store(spec, wanted.on(rows), answers)

    def _found(self, teacher: AnyTeacher) -> tuple[FrozenTeacher, ShortlistSettings]:
        if isinstance(teacher, Mapping):
            teacher = checked(TeacherChoice, teacher, source="a teacher's entry")
        if isinstance(teacher, TeacherChoice):
            given = teacher.model, teacher.prompt, teacher.precision, self._bank
            spec = find_teacher(*given, fitted=teacher.fitted, image_tokens=teacher.image_tokens)
        else:
            spec = find_teacher(teacher, memo=self._bank)
        rows = [row for task in self._tasks for row in task.rows]
        require_no_test_rows_met(spec, rows, self._bank)
        if (adapter := adapter_of(spec)) and adapter.tuned_on(self._train):
            adapter.require_unseen(self._val, in_split(rows, "train"), "val rows")
        shortlist = teacher if isinstance(teacher, TeacherChoice) else ShortlistSettings()
        return for_task(spec, self._train), shortlist

    def _cached(
        self,
        spec: FrozenTeacher,
        shortlist: ShortlistSettings,
        answers: Sequence[str],
        reading: DistillSettings,
    ) -> tuple[CachedTeacher, TeacherPass]:
        spelled = {answer: answer for answer in answers}
        passes = step_passes(spec, self._train, self._val, spelled, shortlist)
        store, *others = (self._store(spec, own, answers) for own in passes)
        validation = (others[0], self._val) if others else None
        return CachedTeacher(store, self._train, spelled, reading, validation), passes[0]

    def _store(self, spec: FrozenTeacher, wanted: TeacherPass, answers: Sequence[str]) -> Store:
        if wanted.banked(self._bank).misses():
            spec.check(wanted.rows, wanted.labels)
        spelled, path = (
            spelled_for(spec.answers, {name: name for name in answers}),
            next(self._paths),
        )
        cache_pass(wanted, path, self._bank, spellings=spelled)
        return Store(path)
