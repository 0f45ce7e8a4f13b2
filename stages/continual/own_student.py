"""The student that a project's params.yaml names, where it is the user's own."""

from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.settings import StudentSettings
from logitbank.pipeline.students.own import OWN_STUDENTS, OwnStudent, find_student
from logitbank.stages.continual.params import OwnStudentParams
from logitbank.stages.project.params import checked


def own_student(params: OwnStudentParams, root: Path) -> OwnStudent:
    """This runs the files in students/."""
    try:
        student, source = find_student(params.kind, root / OWN_STUDENTS)
    except LogitbankError as error:
        raise LogitbankError(
            f"Mend params.yaml or {OWN_STUDENTS}/:\n  student.kind: {error}"
        ) from None
    # `init` wrote those of our students, and a user who changes only `kind` leaves them behind.
    left_behind = StudentSettings().model_dump(exclude=set(student.Settings.model_fields)).items()
    given = params.model_dump(exclude={"kind"})
    own = {name: value for name, value in given.items() if (name, value) not in left_behind}
    settings = checked(student.Settings, own, "student")
    return OwnStudent(params.kind, source, settings.model_dump(mode="json"), student)
