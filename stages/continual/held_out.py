"""What a task's cached teachers say of its held-out rows. No teacher scores anything here."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from logitbank.cache.errors import LogitbankError
from logitbank.cache.matrix import whole
from logitbank.cache.store import Store
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.stages.continual.step import Step
from logitbank.stages.continual.teachers import (
    ListedTeacher,
    TransferTeacher,
    teachers_of,
    transfer_teachers_of,
)


@dataclass(frozen=True)
class TeacherAnswers:
    """A teacher's logits, read as the report reads them, on those rows that the bank has."""

    name: str
    answers: Sequence[str] = ()
    logits: dict[str, Values] = field(default_factory=dict)  # by the row's key
    gap: str = ""  # a sentence on why some rows lack them

    def best(self, row: Row) -> str | None:
        return self.answers[int(self.logits[row.key].argmax())] if row.key in self.logits else None


def names_of(teachers: Sequence[ListedTeacher]) -> list[str]:
    """What to call a stage's published teachers. One model may teach twice, with two prompts."""
    models = [Store(teacher.paths.train).teacher["name"] for teacher in teachers]
    return [
        (model if models.count(model) == 1 else f"{model} ({teacher.number})")
        + (", transfer teacher" if isinstance(teacher, TransferTeacher) else "")
        for teacher, model in zip(teachers, models, strict=True)
    ]


def teacher_answers(task: Step, rows: Sequence[Row]) -> list[TeacherAnswers]:
    """Of each frozen and transfer teacher that has taught this task."""
    found = []
    for listed in (teachers_of(task), transfer_teachers_of(task)):
        cached = [teacher for teacher in listed if teacher.paths.train.exists()]
        for teacher, name in zip(cached, names_of(cached), strict=True):
            try:
                found.append(_banked(teacher, name, rows))
            except LogitbankError as error:
                found.append(TeacherAnswers(name, gap=f"{name} cannot be read: {error}"))
    return found


def _banked(teacher: ListedTeacher, name: str, rows: Sequence[Row]) -> TeacherAnswers:
    if teacher.is_imported:
        return TeacherAnswers(name, gap=f"{name} came with scores for training rows only.")
    read, wanted = teacher.for_report(), teacher.ready.training_pass
    if wanted.fingerprint != read.store.fingerprint:
        raise LogitbankError("it has changed since it was cached. Run `dvc repro`.")
    bank = teacher.step.project.bank
    misses = wanted.on(rows).banked(bank).misses()
    lacking = {rows[n].key for miss in misses for n in miss.positions}
    known = [row for row in rows if row.key not in lacking]
    gap = f"{name} has no cached answers to {'some of ' if known else ''}these rows."
    gap += f" {_remedy(teacher, rows[0].split)}"
    if not known:
        return TeacherAnswers(name, gap=gap)
    targets = read.targets_in(wanted.on(known).banked(bank), known)
    logits = dict(zip((row.key for row in known), whole(targets.logits), strict=True))
    return TeacherAnswers(name, targets.answers, logits, gap if lacking else "")


def _remedy(teacher: ListedTeacher, split: str) -> str:
    if split != "test":
        return "A project tests its teachers on the test rows alone."
    if teacher.step.frozen:
        return "Its step is frozen."
    if not teacher.is_tested:
        return "Set its `tested` to true in params.yaml, and run `dvc repro`."
    return f"Run `logitbank {teacher.command} --step {teacher.step.number}`."
