"""A step's frozen teachers: what params.yaml says of each, and where its scores lie."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.pipeline.data.rows import Row, in_split
from logitbank.pipeline.data.task import set_without_images
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.teacher_choice import expected_description, is_store
from logitbank.pipeline.settings import DistillSettings, TeacherChoice
from logitbank.pipeline.step.builder import read_teacher, read_transfer_teacher
from logitbank.pipeline.step.teachers import (
    StepRows,
    StepTeacher,
    StorePaths,
    TaskRows,
    TeacherStores,
    find_chosen,
    for_step,
)
from logitbank.pipeline.teachers.base import TeacherRequest, TeacherSpec
from logitbank.pipeline.teachers.fitted import FittedSpec
from logitbank.pipeline.teachers.own import is_own_file
from logitbank.pipeline.teachers.vlm import BARE_QUESTION
from logitbank.pipeline.training.targets import CachedTeacher
from logitbank.stages.continual.step import Step, steps_of


@dataclass(frozen=True)
class ListedTeacher:
    """A teacher that params.yaml lists for a step's training rows, as LMT++ has them."""

    step: Step
    number: int  # among the step's teachers, from 1
    choice: TeacherChoice
    command = "cache-llm"

    @property
    def model(self) -> str:
        return self.step.project.locate_teacher(self.choice.model)

    @property
    def is_imported(self) -> bool:
        """Whether its scores came with the task, as is the default for one without images."""
        has_no_images = set_without_images(self.step.task_folder) is not None
        by_default = has_no_images and self.number == 1 and not is_store(self.model)
        return self.model == IMPORTED or by_default

    @property
    def is_tested(self) -> bool:
        """Whether it scores the test rows too, for the report."""
        return self.step.project.params.teacher.tested and not self.is_imported

    @property
    def folder(self) -> Path:
        return self.step.vlm_store.parent

    @property
    def paths(self) -> StorePaths:
        return StorePaths.numbered(self.folder, self.number)

    @property
    def taught_stores(self) -> list[Path]:
        """The stores whose cells go with the step's training rows."""
        return [self.paths.train]

    @property
    def is_published(self) -> bool:
        with suppress(LogitbankError):
            return bool(self._opened(self.paths.train))
        return False

    def answers(self) -> dict[str, str]:
        """Each answer that it is asked about, and the text that a VLM scores for it."""
        return self.step.spelled_answers()

    def transfer_rows(self) -> Sequence[Row]:
        return ()

    def found(self, model: str) -> TeacherSpec:
        """The teacher with this model, before it is fitted. This runs a user's own teacher."""
        project, choice = self.step.project, self.choice.model_copy(update={"model": model})
        spec = find_chosen(choice, project.bank, project.find_teacher)
        is_old = project.frozen.get("old_sizes")
        return spec.at_old_size() if is_old and isinstance(spec, FittedSpec) else spec

    @cached_property
    def ready(self) -> StepTeacher:
        step = self.step
        rows = StepRows(step.rows("train"), step.rows("val"), partial(_every_task, step))
        spec = for_step(self.found(self.model), rows)
        return StepTeacher(self.choice, spec, rows, self.answers(), self.transfer_rows())

    def passes(self) -> dict[Path, TeacherPass]:
        return self.ready.passes(self.paths)

    def test_pass(self) -> TeacherPass | None:
        """Its pass over the test rows. None if that is not wanted, or its store lacks them."""
        if not (self.is_tested and (rows := self.step.rows("test"))):
            return None
        wanted = self.ready.training_pass.on(rows)
        if is_store(self.model) and not {*wanted.keys} <= {*Store(self.model).keys}:
            return None
        return wanted

    def stores(self) -> TeacherStores:
        """What its stage has published."""
        paths, validation = self.paths, None
        if paths.validation.exists():
            validation = self._opened(paths.validation), self.step.rows("val")
        transfer = self._opened(paths.transfer) if self.transfer_rows() else None
        return TeacherStores(self._opened(paths.train), self.answers(), validation, transfer)

    def for_report(self) -> CachedTeacher:
        """Its stores, read with the default `distill`, so that a change there reruns no teacher."""
        return read_teacher(self.stores(), self.step.rows("train"), DistillSettings())

    def _opened(self, path: Path) -> Store:
        """The store, verified. No teacher is loaded, so it is known by its name and settings."""
        store = Store(path)
        store.verify()
        if self.is_imported and not is_own_file(self.model):
            return store
        choice = self.choice
        request = TeacherRequest(self.model, choice.prompt, choice.precision)
        wanted = expected_description(request, choice.fitted, store.teacher["kind"])
        # Only the model's config could say whether it is one that gets the bare question.
        if choice.prompt is None and store.teacher.get("prompt") == BARE_QUESTION:
            wanted["prompt"] = BARE_QUESTION
        if choice.image_tokens and "image_tokens" in store.teacher:
            wanted["image_tokens"] = choice.image_tokens
        takes_shortlist = store.quantity == "loss" and not is_store(self.model)
        has_other_shortlist = takes_shortlist and store.shortlist != choice.shortlist
        if has_other_shortlist or not wanted.items() <= store.teacher.items():
            raise LogitbankError(
                f"{path} was made with another prompt, model, precision or shortlist. "
                f"Run `logitbank {self.command} --step {self.step.number}`."
            )
        return store


class TransferTeacher(ListedTeacher):
    """A teacher of the transfer rows. Its scores on the labelled rows serve to weigh it."""

    command = "cache-transfer"

    @property
    def is_imported(self) -> bool:
        return False

    @property
    def is_tested(self) -> bool:
        return self.step.project.params.transfer_settings.tested

    @property
    def folder(self) -> Path:
        return self.step.transfer_features.parent

    @property
    def taught_stores(self) -> list[Path]:
        return [self.paths.train, self.paths.transfer]

    def answers(self) -> dict[str, str]:
        answers = {row.answer for row in self.step.rows("train")}.union(
            self.step.possible_answers()
        )
        spellings = self.step.project.params.teacher.spellings
        return {answer: spellings.get(answer, answer) for answer in sorted(answers)}

    def transfer_rows(self) -> Sequence[Row]:
        return self.step.transfer_rows

    def for_report(self) -> CachedTeacher:
        return read_transfer_teacher(self.stores(), self.step.rows("train"))


def teachers_of(step: Step) -> list[ListedTeacher]:
    """The teachers of the step's training rows. Step 1 has none."""
    choices = step.project.params.teachers_of(step.task) if step.number > 1 else []
    return [ListedTeacher(step, number, choice) for number, choice in enumerate(choices, 1)]


def transfer_teachers_of(step: Step) -> list[TransferTeacher]:
    choices = step.project.params.transfer_teachers_of(step.task) if step.has_transfer else []
    return [TransferTeacher(step, number, choice) for number, choice in enumerate(choices, 1)]


def _every_task(step: Step) -> list[TaskRows]:
    """The project's tasks as they are now, for the leak check of this step's teachers."""
    tasks = []
    for other in (listed.foreseen for listed in steps_of(step.project)):
        rows = other.rows_with_unlabelled(other.splits)
        # Retired training rows may have shared the test rows' images, and can no longer say so.
        shared = [replace(row, question="") for row in in_split(rows, "test") if other.task.retired]
        tasks.append(TaskRows(other.task.name, rows, other.number > step.number, shared))
    return tasks
