"""Training students step by step, as a project's stages do, with no project."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, Self

from logitbank.cache.bank import Bank
from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import holds_only, publishing, require_replaceable, scratch_in
from logitbank.cache.keys import digest
from logitbank.cache.trained_model import TEXT_ENCODER_FOLDER
from logitbank.pipeline.api.history import HISTORY, History, PastStep
from logitbank.pipeline.api.model import Model
from logitbank.pipeline.api.teachers import AnyTeacher, StepTeachers
from logitbank.pipeline.data.leaks import require_no_leaks
from logitbank.pipeline.data.rows import Row, in_split
from logitbank.pipeline.data.task import Task, read_task, scan_task
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.methods import METHODS, Method, require_control
from logitbank.pipeline.runtime.process import borrowed_process
from logitbank.pipeline.scoring.encoders import Encoders
from logitbank.pipeline.settings import (
    FREE_TEXT,
    NEW_PROJECT,
    POOLING,
    STUDENT_KINDS,
    DistillSettings,
    FeatureSettings,
    StudentSettings,
    TrainSettings,
    TransferSettings,
    checked,
    unknown,
)
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.own import OWN_STUDENTS, Architecture, own_student
from logitbank.pipeline.teachers.encoder import EncoderSpec, include_encoder
from logitbank.pipeline.teachers.text_encoder import TextEncoderSpec
from logitbank.pipeline.training.builder import Learner, RunBuilder
from logitbank.pipeline.training.inputs import Validation
from logitbank.pipeline.training.transfer import CachedTransfer, transfer_rows

Section = Mapping[str, Any] | None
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
        transfer: Section = None,
        bank: Path | str | None = None,
    ) -> None:
        """For a student of your own, `code` is its file, or a folder of such files."""
        self._given_method = _named(method)
        self._method, self._seed = _keyed(self._given_method), seed
        self._code, self._bank = Path(code).expanduser().absolute(), Bank(bank)
        self._student = _student(student or {}, self._code)
        options = self._method.defaults_for(self._student.kind) | dict(options or {})
        self._options = checked(self._method.Options, options, "options", source=SOURCE)
        features = NEW_PROJECT["features"] | dict(features or {})
        self._features = checked(FeatureSettings, features, "features", source=SOURCE)
        self._features.require_read_by(self._student.kind)
        train = NEW_PROJECT["train"] | dict(train or {})
        self._training = checked(TrainSettings, train, "train", source=SOURCE)
        self._transfer = checked(TransferSettings, transfer or {}, "transfer", source=SOURCE)
        self._distill = checked(DistillSettings, distill or {}, "distill", source=SOURCE)

    @borrowed_process()
    def control(self, control: str | type[Method]) -> Self:
        """A trainer for one of this method's controls, with this one's seed and every setting."""
        method, found = self._given_method, _named(control)
        if found.name not in (names := vars(method).get("controls", ())):
            raise LogitbankError(f"{method.name}: {unknown('control', found.name, list(names))}")
        require_control(found, found.name, method)
        trainer = copy(self)
        trainer._given_method, trainer._method = found, _keyed(found)
        return trainer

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

        `teachers` are frozen ones, each as a name, an object or an entry of params.yaml. A method
        of the LMT++ family asks them from step 2 on. `lmt-transfer` asks them at every step, in
        place of those under `transfer`.
        Whatever the bank has is not computed again, the training included.
        """
        task = task if isinstance(task, Task) else read_task(task, self._bank)
        out, history = Path(out).expanduser().resolve(), self._history(after)
        _require_room(out, history)
        earlier = [scan_task(step.task, self._bank) for step in history.steps]
        tasks = [own for own in earlier if own.rows and own.folder != task.folder] + [task]
        require_no_leaks(tasks)
        counts = history.answer_counts + Counter(row.answer for row in task.split("train"))
        listed: list[Any] = list(teachers) if isinstance(teachers, list | tuple) else [teachers]
        self._bank.require_writable()
        with scratch_in(self._bank.root, "step") as scratch:
            checkpoint = self._train(tasks, history, listed, scratch)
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

    def _train(
        self, tasks: Sequence[Task], history: History, teachers: Sequence[AnyTeacher], scratch: Path
    ) -> Checkpoint:
        """On the last of the tasks."""
        task, method, bank = tasks[-1], self._method, self._bank
        counts = history.answer_counts + Counter(row.answer for row in task.split("train"))
        cached = StepTeachers(tasks, bank, scratch)
        is_taught = method.uses_vlm and bool(history.steps)
        frozen = [cached.of(own, counts, self._distill) for own in (teachers if is_taught else ())]
        rows, features = self._encoded(task.split("train"), scratch / "features.h5")
        settings = self._student, self._training, self._distill
        validation = [
            Validation(*self._encoded(val, scratch / f"val-{n}.h5", has_views=False))
            for n, own in enumerate(tasks)
            if self._training.validates and (val := in_split(own.rows, "val"))
        ]
        builder = RunBuilder(
            rows, features, counts, *settings, views=self._features.views, validation=validation
        )
        students = [step.student for step in history.steps]
        learner = Learner(method, self._options, self._seed, students, scratch / "past")
        builder.cache_past_students(learner, bank)
        old_tasks = [
            self._encoded(read_task(step.task, bank).split("train"), scratch / f"old-{n}.h5")
            for n, step in enumerate(history.steps if method.reads_old_rows else [])
        ]
        transfer = None
        if method.transfer_source:
            pairs = transfer_rows(task.with_unlabelled, self._transfer.questions_per_frame)
            asked = (teachers or self._transfer.teachers) if pairs else ()
            taught = [
                cached.on(own, pairs) for own in asked if method.transfer_source == "teachers"
            ]
            transfer = CachedTransfer(*self._encoded(pairs, scratch / "transfer.h5"), taught)
        return builder.run(learner, frozen, old_tasks, transfer).finished(bank)

    def _encoded(
        self, rows: list[Row], file: Path, has_views: bool = True
    ) -> tuple[list[Row], Path]:
        """The rows, and the file that now has their features."""
        given, bank, images = self._features, self._bank, None
        if given.encoder != IMPORTED:
            images = EncoderSpec.find(given.encoder, given.grid, bank, given.size)
        text = TextEncoderSpec.find(given.text_encoder, bank) if given.text_encoder else None
        if rows:
            Encoders(images, text, given.views if has_views else 0).write(rows, file, bank)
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


def _named(method: str | type[Method]) -> type[Method]:
    if isinstance(method, str):
        if method not in METHODS:
            raise LogitbankError(f"Mend {SOURCE}: {unknown('method', method, list(METHODS))}")
        return METHODS[method]
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise LogitbankError(f"Mend {SOURCE}: `method` is a name, or a subclass of `Method`.")
    return method


def _keyed(method: type[Method]) -> type[Method]:
    """The method with its `source`. A user's class may have no file, so its contents stand in."""
    from logitbank.pipeline.runtime.object_state import StateReader

    if method in METHODS.values():
        return method
    source = digest(StateReader(FileDigests(None), Path()).of(method))
    return type(method.__name__, (method,), {"source": source})


def _student(section: Mapping[str, Any], code: Path) -> Architecture:
    for ours in (POOLING, FREE_TEXT):
        if section.get("kind", POOLING.kind) == ours.kind:
            section = ours.model_dump() | dict(section)
    if section["kind"] in STUDENT_KINDS:
        return checked(StudentSettings, section, "student", source=SOURCE)
    return own_student(section, code, SOURCE)


def _require_room(out: Path, history: History) -> None:
    if out in [step.student for step in history.steps]:
        raise LogitbankError(f"{out} holds an earlier step's student. Give each step a folder.")
    is_ours = (out / HISTORY).is_file() and holds_only(out, {HISTORY, *Checkpoint.members})
    require_replaceable(out, "a student that `train_step` wrote", is_ours)
