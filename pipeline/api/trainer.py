"""Training students step by step, as a project's stages do, with no project."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from logitbank.cache.artifact import TEXT_ENCODER_FOLDER
from logitbank.cache.bank import Bank
from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import holds_only, publishing, require_replaceable, scratch_in, share
from logitbank.cache.keys import digest
from logitbank.cache.store import Store
from logitbank.pipeline.api.epochs import Epoch, finished_with_callback
from logitbank.pipeline.api.history import HISTORY, History, PastStep
from logitbank.pipeline.api.model import Model
from logitbank.pipeline.data.check import require_no_leaks
from logitbank.pipeline.data.rows import Row, in_split
from logitbank.pipeline.data.task import Task, read_task, scan_task
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.methods import METHODS, Method, require_control
from logitbank.pipeline.portable.scope import Scope
from logitbank.pipeline.runtime.process import borrowed_process
from logitbank.pipeline.scoring.features import Encoders
from logitbank.pipeline.settings import (
    POOLING_KINDS,
    STUDENT_KINDS,
    DistillSettings,
    FeatureSettings,
    StudentSettings,
    TeacherChoice,
    TrainSettings,
    TransferSettings,
    checked,
    layered,
    student_kind_for,
    unknown,
)
from logitbank.pipeline.step.builder import EncodedRows, Learner, RunBuilder
from logitbank.pipeline.step.scope import ScopeFitter
from logitbank.pipeline.step.teachers import (
    DirectChoice,
    StepRows,
    StepTeacher,
    StorePaths,
    TeacherStores,
    find_chosen,
    for_step,
)
from logitbank.pipeline.students.checkpoint import Checkpoint, include_scope
from logitbank.pipeline.students.own import OWN_STUDENTS, Architecture, own_student
from logitbank.pipeline.teachers.encoders import TextEncoderSpec, include_encoder
from logitbank.pipeline.teachers.own import Function, is_own_file
from logitbank.pipeline.teachers.own_encoder import find_encoder
from logitbank.pipeline.training.inputs import Validation
from logitbank.pipeline.training.transfer import transfer_rows

AnyTeacher = str | Path | Store | Function | Mapping[str, Any] | TeacherChoice
Section = Mapping[str, Any] | None
SOURCE = "the arguments of Trainer"
log = logging.getLogger(__name__)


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
        on_epoch: Callable[[Epoch], object] | None = None,
    ) -> None:
        """For a student of your own, `code` is its file, or a folder of such files.

        `on_epoch` is called with each `Epoch`, also those that the bank has from an earlier call.
        """
        if not (on_epoch is None or callable(on_epoch)):
            raise LogitbankError(f"Mend {SOURCE}: `on_epoch` is a function that takes an `Epoch`.")
        self._on_epoch = on_epoch
        self._given_method = _named(method)
        self._method, self._seed = _keyed(self._given_method), seed
        self._code, self._bank = Path(code).expanduser().absolute(), Bank(bank)
        self._given_student, self._given_training = dict(student or {}), dict(train or {})
        # The task may yet choose the other pooling student, which takes the same options.
        kind = self._student_and_training(None, answers=0)[0].kind
        self._distill = checked(DistillSettings, distill or {}, "distill", source=SOURCE)
        # There is only one method, so `distill` is meant for it, whatever its defaults are.
        layers = self._method.defaults_for(kind), {"distill": distill or {}}, options or {}
        options = layered(*layers)
        self._options = checked(self._method.Options, options, "options", source=SOURCE)
        features = dict(features or {})
        # Settings hold only text, so a module goes by its name there.
        module = features["encoder"] if callable(features.get("encoder")) else None
        features |= {} if module is None else {"encoder": type(module).__name__}
        self._features = checked(FeatureSettings, features, "features", source=SOURCE)
        self._encoder = self._features.encoder if module is None else module
        self._features.require_read_by(kind)
        self._transfer = checked(TransferSettings, transfer or {}, "transfer", source=SOURCE)

    def __repr__(self) -> str:
        return f"<Trainer of {self._method.name}, seed {self._seed}>"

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
        counts = history.answer_counts + Counter(row.answer for row in task.split("train"))
        listed: list[Any] = list(teachers) if isinstance(teachers, list | tuple) else [teachers]
        self._bank.require_writable()
        with scratch_in(self._bank.root, "step") as scratch:
            # Deleting a step's bank must remove its task's data, so no other bank may keep any.
            is_shared = all(self._bank.run(step.run).exists() for step in history.steps)
            old_bank = self._bank if is_shared else Bank(scratch / "bank")
            tasks = [*_earlier_tasks(history, task, old_bank), task]
            require_no_leaks(tasks)
            checkpoint, scope = self._train(tasks, history, counts, listed, scratch, old_bank)
        step = PastStep(out, checkpoint.run, task.folder)
        self._publish(checkpoint, scope, History([*history.steps, step], counts), out)
        # A copy, so that the model goes on answering while the user trains their module.
        is_own = callable(self._encoder) or is_own_file(self._encoder)
        return Model(out, [self._code, deepcopy(self._encoder)] if is_own else self._code)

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

    def _student_and_training(
        self, parent: Checkpoint | None, answers: int
    ) -> tuple[Architecture, TrainSettings]:
        """The settings given, with the rest from the parent or the defaults for these answers."""
        kind, inherited = student_kind_for(answers), {}
        if parent and parent.settings.kind in POOLING_KINDS:
            kind, inherited = parent.settings.kind, parent.about["student"]
        given = {"kind": kind} | self._given_student
        if given["kind"] in POOLING_KINDS:
            given = inherited | given
        student = _student(given, self._code)
        if parent and parent.settings != student:
            raise LogitbankError(
                f"{parent.folder} has other student settings or code: {parent.about['student']}. "
                "Give each step the same `student`."
            )
        training = TrainSettings.defaults_for(given["kind"]) | self._given_training
        return student, checked(TrainSettings, training, "train", source=SOURCE)

    def _train(
        self,
        tasks: Sequence[Task],
        history: History,
        counts: Counter[str],
        teachers: Sequence[AnyTeacher],
        scratch: Path,
        old_bank: Bank,
    ) -> tuple[Checkpoint, Scope]:
        """Learn the last of the tasks. What is made of the earlier ones goes into `old_bank`."""
        task, method, bank = tasks[-1], self._method, self._bank
        students = [step.student for step in history.steps]
        parent = Checkpoint(students[-1]) if students else None
        student, training = self._student_and_training(parent, len(counts))
        encoders, pairs = self._encoders(parent), list[Row]()
        if method.transfer_source:
            pairs = transfer_rows(task.with_unlabelled, self._transfer)
        asked = {*task.answers(), *task.possible_answers}
        banks, without_views = [*[old_bank] * len(tasks[:-1]), bank], replace(encoders, views=0)

        def old_tasks() -> Iterator[EncodedRows]:
            for n, step in enumerate(history.steps):
                old_rows = read_task(step.task, old_bank).split("train")
                yield _encoded(old_rows, scratch / f"old-{n}.h5", encoders, old_bank)

        rows, features = _encoded(task.split("train"), scratch / "features.h5", encoders, bank)
        validation = {
            one.folder: Validation(*_encoded(val, scratch / f"val-{n}.h5", without_views, banks[n]))
            for n, one in enumerate(tasks)
            if (val := in_split(one.rows, "val"))
        }
        builder = RunBuilder(
            rows=rows,
            features_file=features,
            answer_counts=counts,
            student=student,
            training=training,
            distill=self._distill,
            views=self._features.views,
            validation=list(validation.values()),
            encoder=lambda: encoders.images,
            frozen_teachers=lambda: self._stores(teachers, tasks, counts, scratch / "vlm"),
            old_tasks=lambda: list(old_tasks()),
            unlabelled=lambda: _encoded(
                task.unlabelled, scratch / "unlabelled.h5", encoders.images_only, bank
            ),
            transfer_rows=lambda: _encoded(pairs, scratch / "transfer.h5", encoders, bank),
            transfer_teachers=lambda: self._stores(
                teachers or self._transfer.teachers, tasks, asked, scratch, pairs
            ),
        )
        learner = Learner(method, self._options, self._seed, students, scratch / "past")
        builder.cache_past_students(learner, bank)
        run, callback = builder.run(learner, builder.weights(learner)), self._on_epoch
        checkpoint = finished_with_callback(run, bank, callback) if callback else run.finished(bank)
        folders = [*(step.task for step in history.steps), task.folder]
        by_step = {n: validation[one] for n, one in enumerate(folders, 1) if one in validation}
        return checkpoint, ScopeFitter(rows, builder.features, by_step).fit(checkpoint, parent)

    def _stores(
        self,
        teachers: Sequence[AnyTeacher],
        tasks: Sequence[Task],
        answers: Iterable[str],
        folder: Path,
        pairs: Sequence[Row] = (),
    ) -> list[TeacherStores]:
        """Cache the teachers of the last task into `folder`, with any transfer rows `pairs`."""
        bank, earlier = self._bank, [row for task in tasks[:-1] for row in task.rows]
        rows = StepRows.outside_project(tasks[-1].rows, bank, earlier)
        spelled, stores = {answer: answer for answer in sorted(answers)}, []
        for number, choice in enumerate(map(_choice, teachers), 1):
            spec = for_step(find_chosen(choice, bank), rows)
            teacher = StepTeacher(choice, spec, rows, spelled, pairs)
            stores.append(teacher.write_stores(StorePaths.numbered(folder, number), bank))
        return stores

    def _encoders(self, parent: Checkpoint | None) -> Encoders:
        given, bank, images, text = self._features, self._bank, None, None
        if given.encoder != IMPORTED:
            used = parent.about["features"]["encoder"] if parent else {}
            # The parent may be from a release that had another default.
            grid = given.grid if "grid" in given.model_fields_set else used.get("grid", given.grid)
            images = find_encoder(
                self._encoder, grid, bank, given.size, given.tuned_blocks, given.precision
            )
            images = images.as_used_by(used, given.size)
        if given.text_encoder:
            earlier = parent.text_encoder if parent else None
            text = TextEncoderSpec.find(given.text_encoder, bank).cased_as(earlier)
        return Encoders(images, text, given.views)

    def _publish(self, checkpoint: Checkpoint, scope: Scope, history: History, out: Path) -> None:
        given = self._features
        with publishing(out) as draft:
            checkpoint.copy_into(draft)
            checkpoint.include_experts(draft, share)
            include_scope(draft, scope)
            include_encoder(draft, checkpoint.about["features"]["encoder"], given.encoder)
            if checkpoint.text_encoder and given.text_encoder:
                text = checkpoint.text_encoder, given.text_encoder
                include_encoder(draft, *text, TEXT_ENCODER_FOLDER)
            history.save(draft)


def _encoded(rows: list[Row], file: Path, encoders: Encoders, bank: Bank) -> EncodedRows:
    """The rows, and the file that now has their features."""
    if rows:
        encoders.write(rows, file, bank)
    return rows, file


def _earlier_tasks(history: History, task: Task, bank: Bank) -> list[Task]:
    """The other tasks that the student has learnt, as far as they are still on disk."""
    earlier = [scan_task(step.task, bank) for step in history.steps if step.task != task.folder]
    for gone in (old.folder for old in earlier if not old.rows):
        log.warning("Warning: %s cannot be read, so no overlap with it can be found.", gone)
    return [old for old in earlier if old.rows]


def _choice(teacher: AnyTeacher) -> TeacherChoice:
    if isinstance(teacher, Mapping):
        return checked(TeacherChoice, teacher, source="a teacher's entry")
    return teacher if isinstance(teacher, TeacherChoice) else DirectChoice(model=teacher)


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
    if section["kind"] in STUDENT_KINDS:
        return checked(StudentSettings, section, "student", source=SOURCE)
    return own_student(section, code, SOURCE)


def _require_room(out: Path, history: History) -> None:
    if out in [step.student for step in history.steps]:
        raise LogitbankError(f"{out} holds an earlier step's student. Give each step a folder.")
    is_ours = (out / HISTORY).is_file() and holds_only(out, {HISTORY, *Checkpoint.members})
    require_replaceable(out, "a student that `train_step` wrote", is_ours)
