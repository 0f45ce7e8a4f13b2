"""Students of the user's own. A checkpoint names one, and never holds its code."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.defaults import OWN_ENCODERS
from logitbank.pipeline.runtime.own_code import blaming, load_own_file
from logitbank.pipeline.settings import (
    FREE_TEXT,
    POOLING,
    STUDENT_KINDS,
    Settings,
    StudentSettings,
    checked,
    unknown,
)

if TYPE_CHECKING:
    from logitbank.pipeline.students.base import Student

OWN_STUDENTS = Path("students")
ARGUMENTS = ("settings", "patches", "features", "answers", "question_width")


@dataclass(frozen=True)
class OwnStudent:
    """The settings of a user's student, as `StudentSettings` are those of a built-in one."""

    kind: str
    source: str  # a digest of its file, and of the project's files that it imports
    settings: dict[str, Any] = field(hash=False)  # as JSON, with the defaults filled in
    # No checkpoint holds the class, so it is here only if the user has named its file.
    code: "type[Student] | None" = field(default=None, compare=False)

    def model_dump(self) -> dict[str, Any]:
        """What keys its runs and its logits, and what its checkpoints record."""
        return {"kind": self.kind, "source": self.source, "settings": self.settings}


Architecture = StudentSettings | OwnStudent


def own_student(section: Mapping[str, Any], place: Path, source: str = "params.yaml") -> OwnStudent:
    """The student that a `student` section of `source` names. This runs the code in `place`."""
    try:
        student, code = find_student(section["kind"], place)
    except LogitbankError as error:
        raise LogitbankError(f"Mend {source} or {place.name}:\n  student.kind: {error}") from None
    # A user who changes only `kind` leaves behind the settings that `init` wrote.
    declared = set(student.Settings.model_fields)
    built_in = POOLING, FREE_TEXT, StudentSettings(kind="light")
    left_behind = [pair for kind in built_in for pair in kind.model_dump(exclude=declared).items()]
    given = {name: value for name, value in section.items() if (name, value) not in left_behind}
    kind = given.pop("kind")
    settings = checked(student.Settings, given, "student", source=source)
    return OwnStudent(kind, code, settings.model_dump(mode="json"), student)


def find_student(kind: str, *places: Path) -> tuple["type[Student]", str]:
    """The class of this kind in some files or folders of them, and the digest of its source."""
    each = ([place] if place.is_file() else sorted(place.glob("[!._]*.py")) for place in places)
    found: dict[str, tuple[type[Student], str]] = {}
    for file in dict.fromkeys(file.resolve() for files in each for file in files):
        for student, source in _defined_in(file):
            if student.kind in (*found, *STUDENT_KINDS):
                raise LogitbankError(
                    f"{file} names a student {student.kind!r}, as another is named. "
                    "Give it a `kind` of its own."
                )
            found[student.kind] = student, source
    if kind not in found:
        hint = unknown("student", kind, [*STUDENT_KINDS, *found])
        where = " or ".join(map(str, places))
        raise LogitbankError(f"No class in {where} has `kind = {kind!r}`: {hint}")
    _require_usable(found[kind][0])
    return found[kind]


def _defined_in(file: Path) -> list[tuple["type[Student]", str]]:
    from logitbank.pipeline.students.base import Student

    # The files that the user names for a checkpoint may include an encoder's.
    is_in_project = file.parent.name in (OWN_STUDENTS.name, OWN_ENCODERS.name)
    with blaming(file.name):
        module, source = load_own_file(file, project=file.parents[1 if is_in_project else 0])
    return [
        (found, source)
        for found in dict.fromkeys(one for one in vars(module).values() if isinstance(one, type))
        if issubclass(found, Student)
        if found.__module__ == module.__name__ and "kind" in vars(found)
    ]


def _require_usable(student: "type[Student]") -> None:
    from logitbank.pipeline.students.base import Student
    from logitbank.pipeline.students.pooling import PoolingStudent

    name = f"The student {student.kind}"
    try:
        inspect.signature(student).bind(*ARGUMENTS)
    except TypeError:
        raise LogitbankError(f"{name} needs `__init__(self, {', '.join(ARGUMENTS)})`.") from None
    if student.represent is Student.represent:
        raise LogitbankError(f"{name} needs `represent(self, patches, questions)`.")
    if student.forward is not Student.forward or (
        issubclass(student, PoolingStudent) and student.represent is not PoolingStudent.represent
    ):
        raise LogitbankError(
            f"{name} has code that would never be called. Derive it from `Student` itself, and put "
            "its network in `represent`, not in `forward`."
        )
    if not (isinstance(student.Settings, type) and issubclass(student.Settings, Settings)):
        raise LogitbankError(f"{name} needs `Settings` that derive from `Student.Settings`.")
