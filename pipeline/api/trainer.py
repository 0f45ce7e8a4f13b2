"""Training students step by step, as a project's stages do, with no project."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import holds_only, publishing, require_replaceable, scratch_in
from logitbank.cache.keys import digest
from logitbank.cache.store import Store
from logitbank.cache.trained_model import TEXT_ENCODER_FOLDER
from logitbank.pipeline.api.history import HISTORY, History, PastStep
from logitbank.pipeline.api.model import Model
from logitbank.pipeline.data.leaks import require_no_leaks
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import Task, read_task, require_images, scan_task
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.methods import METHODS, Method
from logitbank.pipeline.runtime.process import borrowed_process
from logitbank.pipeline.scoring.choosing import adapter_of, find_teacher, spelled_for, step_passes
from logitbank.pipeline.scoring.imported import copy_features
from logitbank.pipeline.scoring.publishing import cache_features, cache_scores, encode_questions
from logitbank.pipeline.settings import (
    STUDENT_KINDS,
    DistillSettings,
    FeatureSettings,
    StudentSettings,
    TrainSettings,
    checked,
    unknown,
)
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.own import OWN_STUDENTS, Architecture, own_student
from logitbank.pipeline.teachers.encoder import EncoderSpec, include_encoder
from logitbank.pipeline.teachers.own import Function
from logitbank.pipeline.teachers.text_encoder import TextEncoderSpec
from logitbank.pipeline.training.builder import Learner, RunBuilder
from logitbank.pipeline.training.targets import CachedTeacher

Section = Mapping[str, Any] | None
AnyTeacher = str | Path | Store | Function
SOURCE = "the arguments of Trainer"


class Trainer:
    """One method and seed. Each dictionary holds what that section of params.yaml does."""

    @borrowed_process()
    def __init__(
        self,
        method: str | type[Method] = "lmt++",
        *,
        seed: int = 0,
        options: Section = None,
        student: Section = None,
        code: Path | str = OWN_STUDENTS,
        features: Section = None,
        train: Section = None,
        distill: Section = None,
        bank: Path | str | None = None,
    ) -> None:
        """For a student of your own, `code` is its file, or a folder of such files."""
        self._method, self._seed = _method(method), seed
        self._code, self._bank = Path(code).expanduser().absolute(), Bank(bank)
        self._options = checked(self._method.Options, options or {}, "options", source=SOURCE)
        self._student = _student(student or {}, self._code)
        self._features = checked(FeatureSettings, features or {}, "features", source=SOURCE)
        self._features.require_read_by(self._student.kind)
        self._training = checked(TrainSettings, train or {}, "train", source=SOURCE)
        self._distill = checked(DistillSettings, distill or {}, "distill", source=SOURCE)

    @borrowed_process()
    def train_step(
        self,
        task: Task | Path | str,
        out: Path | str,
        *,
        after: Model | Path | str | None = None,
        teachers: AnyTeacher | Sequence[AnyTeacher] = (),
    ) -> Model:
        """Learn the task's training rows, going on from the student `after`, and save to `out`.

        `teachers` are frozen ones, which are asked from step 2 on if the method uses any.
        Whatever the bank has is not computed again, the training included.
        """
        task = task if isinstance(task, Task) else read_task(task, self._bank)
        out, history = Path(out).expanduser().resolve(), self._history(after)
        _require_room(out, history)
        earlier = [scan_task(step.task, self._bank) for step in history.steps]
        tasks = [own for own in earlier if own.rows and own.folder != task.folder] + [task]
        require_no_leaks(tasks)
        counts = history.answer_counts + Counter(row.answer for row in task.split("train"))
        is_taught = self._method.uses_vlm and bool(history.steps)
        listed: list[Any] = list(teachers) if isinstance(teachers, list | tuple) else [teachers]
        self._bank.require_writable()
        with scratch_in(self._bank.root, "step") as scratch:
            frozen = [
                self._cached(teacher, tasks, sorted(counts), scratch / f"teacher-{n}")
                for n, teacher in enumerate(listed if is_taught else [])
            ]
            checkpoint = self._train(task, history, counts, frozen, scratch)
        step = PastStep(out, checkpoint.run, task.folder)
        self._publish(checkpoint, History([*history.steps, step], counts), out)
        return Model(out, self._code)

    def _history(self, after: Model | Path | str | None) -> History:
        if after is None:
            return History()
        folder = after.folder if isinstance(after, Model) else Path(after).expanduser()
        history = History.of(folder.resolve())
        if (method := Checkpoint(folder).about["method"]) != self._method.name:
            raise LogitbankError(
                f"{folder} was trained by {method}, and lacks what {self._method.name} keeps from "
                "step to step. Train each step by one method."
            )
        return history

    def _cached(
        self, teacher: AnyTeacher, tasks: Sequence[Task], answers: Sequence[str], folder: Path
    ) -> CachedTeacher:
        """The teacher's scores for the last task's training rows."""
        spec, task = find_teacher(teacher, memo=self._bank), tasks[-1]
        train, val = task.split("train"), [row for row in task.rows if row.split == "val"]
        if spec.reads_images:
            require_images(task.folder, f"{spec.name} needs them.")
        if adapter := adapter_of(spec):
            rows = [row for own in tasks for row in own.rows]
            trained = [row for row in rows if row.split == "train"]
            tested = [row for row in rows if row.split == "test"]
            adapter.require_unseen(tested, trained, "test rows")
            adapter.require_unseen(val if adapter.tuned_on(train) else [], trained, "val rows")
        spelled, stores = {answer: answer for answer in answers}, []
        for n, wanted in enumerate(step_passes(spec, train, val, spelled)):
            if wanted.banked(self._bank).misses():
                spec.check(wanted.rows, wanted.labels)
            cells, path = (spec, wanted.rows, wanted.labels), folder / f"{n}.zarr"
            cache_scores(*cells, path, self._bank, spellings=spelled_for(spec.answers, spelled))
            stores.append(Store(path))
        validation = (stores[1], val) if len(stores) > 1 else None
        return CachedTeacher(stores[0], train, spelled, self._distill, validation)

    def _train(
        self,
        task: Task,
        history: History,
        counts: Counter[str],
        frozen: Sequence[CachedTeacher],
        scratch: Path,
    ) -> Checkpoint:
        rows, features = self._encoded(task, scratch / "features.h5")
        builder = RunBuilder(rows, features, counts, self._student, self._training, self._distill)
        students = [step.student for step in history.steps]
        learner = Learner(self._method, self._options, self._seed, students, scratch / "past")
        builder.cache_past_students(learner, self._bank)
        old_tasks = [
            self._encoded(read_task(step.task, self._bank), scratch / f"old-{n}.h5")
            for n, step in enumerate(history.steps if self._method.reads_old_rows else [])
        ]
        return builder.run(learner, frozen, old_tasks).finished(self._bank)

    def _encoded(self, task: Task, file: Path) -> tuple[list[Row], Path]:
        """The task's training rows, and the file that now has their features."""
        rows, given, bank, questions = task.split("train"), self._features, self._bank, None
        if given.text_encoder:
            questions = encode_questions(TextEncoderSpec.find(given.text_encoder, bank), rows, bank)
        if given.encoder == IMPORTED:
            copy_features(task.folder, rows, file, questions)
        else:
            require_images(task.folder, f"Give features={{'encoder': {IMPORTED!r}}}.")
            encoder = EncoderSpec.find(given.encoder, given.grid, bank, given.size)
            cache_features(encoder, rows, file, bank, questions=questions)
        return rows, file

    def _publish(self, checkpoint: Checkpoint, history: History, out: Path) -> None:
        given = self._features
        with publishing(out) as draft:
            checkpoint.copy_into(draft)
            include_encoder(draft, checkpoint.about["features"]["encoder"], given.encoder)
            if checkpoint.text_encoder and given.text_encoder:
                text = checkpoint.text_encoder, given.text_encoder
                include_encoder(draft, *text, TEXT_ENCODER_FOLDER)
            history.save(draft)


def _method(method: str | type[Method]) -> type[Method]:
    """A class of the user's may have no file, so all that it holds and uses keys its runs."""
    from logitbank.pipeline.runtime.object_state import StateReader

    if isinstance(method, str):
        if method not in METHODS:
            raise LogitbankError(f"Mend {SOURCE}: {unknown('method', method, list(METHODS))}")
        return METHODS[method]
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise LogitbankError(f"Mend {SOURCE}: `method` is a name, or a subclass of `Method`.")
    if method in METHODS.values():
        return method
    source = digest(StateReader(FileDigests(None), Path()).of(method))
    return type(method.__name__, (method,), {"source": source})


def _student(section: Mapping[str, Any], code: Path) -> Architecture:
    if section.get("kind", "light") in STUDENT_KINDS:
        return checked(StudentSettings, section, "student", source=SOURCE)
    return own_student(section, code, SOURCE)


def _require_room(out: Path, history: History) -> None:
    if out in [step.student for step in history.steps]:
        raise LogitbankError(f"{out} holds an earlier step's student. Give each step a folder.")
    is_ours = (out / HISTORY).is_file() and holds_only(out, {HISTORY, *Checkpoint.members})
    require_replaceable(out, "a student that `train_step` wrote", is_ours)
