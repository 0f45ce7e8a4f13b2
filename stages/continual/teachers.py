"""A step's frozen teachers: what params.yaml says of each, and where its scores lie."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.pipeline.data.task import set_without_images
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.runtime.model_files import short_name
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.teacher_choice import (
    adapter_of,
    for_task,
    is_own_file,
    is_store,
    spelled_for,
    step_passes,
)
from logitbank.pipeline.settings import (
    DistillSettings,
    FittedSettings,
    TeacherChoice,
)
from logitbank.pipeline.teachers.base import FrozenTeacher
from logitbank.pipeline.teachers.contrastive import contrastive_prompt
from logitbank.pipeline.teachers.fitted import FITTED, fitted_name
from logitbank.pipeline.teachers.vlm import prompt_for
from logitbank.pipeline.training.targets import CachedTeacher
from logitbank.pipeline.training.transfer import transfer_reading
from logitbank.pipeline.vlm.adapters.adapter import Adapter
from logitbank.stages.continual.step import Step, steps_of


def require_fair(adapter: Adapter, step: Step) -> None:
    steps = [other.foreseen for other in steps_of(step.project)]
    rows = {other.number: other.rows_with_unlabelled(other.splits) for other in steps}
    so_far = [row for n in range(1, step.number + 1) for row in rows[n] if row.split == "train"]
    for other in steps:
        own, name = rows[other.number], other.task.name
        tested = [row for row in own if row.split == "test"]
        # Retired training rows may have shared these images, and can no longer say so.
        shared = [replace(row, question="") for row in tested if other.task.retired]
        adapter.require_unseen(tested, so_far + shared, f"test rows of {name}")
        if other.number > step.number:
            adapter.require_unseen(own, so_far, f"rows of the later task {name}")
    if adapter.tuned_on(step.rows("train")):
        adapter.require_unseen(step.rows("val"), so_far, f"validation rows of {step.task.name}")


@dataclass(frozen=True)
class StepTeacher:
    """One that teaches on the training rows, as in LMT++."""

    step: Step
    number: int  # among the step's teachers, from 1
    choice: TeacherChoice
    command = "cache-llm"

    @property
    def model(self) -> str:
        return self.step.project.locate_teacher(self.choice.model)

    @property
    def is_imported(self) -> bool:
        """Without images, a task has the scores that came with it, unless a store is named."""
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
    def store(self) -> Path:
        return self._numbered(self.step.vlm_store.name)

    @property
    def validation_store(self) -> Path:
        """It is there only for a teacher that was tuned on the step's training rows."""
        return self._numbered(self.step.validation_store.name)

    @property
    def taught_stores(self) -> list[Path]:
        """Those whose cells go with the step's training rows."""
        return [self.store]

    @property
    def is_published(self) -> bool:
        with suppress(LogitbankError):
            return bool(self.opened(self.store))
        return False

    def answers(self) -> dict[str, str]:
        """Each answer that it is asked about, and the text that a VLM scores for it."""
        return self.step.spelled_answers()

    def spec(self) -> FrozenTeacher:
        """For a teacher of the user's own, this runs their code."""
        return for_task(self.found(self.model), self.step.rows("train"))

    def found(self, model: str) -> FrozenTeacher:
        """The teacher, before it is fitted on any rows."""
        project, choice = self.step.project, self.choice
        given = model, choice.prompt, choice.precision, project.bank
        return project.find_teacher(*given, fitted=choice.fitted, image_tokens=choice.image_tokens)

    def passes(self) -> dict[Path, TeacherPass]:
        """What each of its stores is to hold."""
        step, spec = self.step, self.spec()
        if adapter := adapter_of(spec):
            require_fair(adapter, step)
        passes = step_passes(
            spec, step.rows("train"), step.rows("val"), self.answers(), self.choice
        )
        return dict(zip((self.store, self.validation_store), passes, strict=False))

    def test_pass(self) -> TeacherPass | None:
        """None if it is not to be tested, or cannot be, as a store without those rows."""
        if not (self.is_tested and (rows := self.step.rows("test"))):
            return None
        wanted = self.passes()[self.store].on(rows)
        if is_store(self.model) and not {*wanted.keys} <= {*Store(self.model).keys}:
            return None
        return wanted

    def spellings(self) -> dict[str, str]:
        return spelled_for(self.spec().answers, self.answers())

    def cached(self, reading: DistillSettings | None = None) -> CachedTeacher:
        """With its scores read as the project's `distill` says, unless `reading` is given."""
        step, validation = self.step, None
        if self.validation_store.exists():
            validation = self.opened(self.validation_store), step.rows("val")
        store, reading = self.opened(self.store), reading or step.project.params.distill
        return CachedTeacher(store, step.rows("train"), self.answers(), reading, validation)

    def opened(self, path: Path) -> Store:
        """A whole store. No teacher is loaded, so it is known by its name and settings."""
        store = Store(path)
        store.verify()
        wanted = self._recipe_for(store.teacher["kind"])
        if self.choice.image_tokens and "image_tokens" in store.teacher:
            wanted["image_tokens"] = self.choice.image_tokens
        is_cut_alike = store.teacher["kind"] != "vlm" or is_store(self.model)
        is_cut_alike |= store.shortlist == self.choice.shortlist
        if not is_cut_alike or any(store.teacher.get(k) != v for k, v in wanted.items()):
            raise LogitbankError(
                f"{path} was made with another prompt, model, precision or shortlist. "
                f"Run `logitbank {self.command} --step {self.step.number}`."
            )
        return store

    def _recipe_for(self, kind: str) -> dict[str, object]:
        """The part of a store's recipe that params.yaml tells."""
        model, prompt, fitted = self.model, self.choice.prompt, self.choice.fitted
        if is_own_file(model):
            return {"name": Path(model).stem}
        if self.is_imported or is_store(model):
            return {}
        if fitted or kind == FITTED:
            settings = (fitted or FittedSettings()).model_dump()
            return {"name": fitted_name(short_name(model)), "settings": settings}
        prompt = contrastive_prompt(prompt) if kind == "contrastive" else prompt_for(model, prompt)
        return {"name": short_name(model), "prompt": prompt, "precision": self.choice.precision}

    def _numbered(self, name: str) -> Path:
        path = self.folder / name
        return path if self.number == 1 else path.with_stem(f"{path.stem}-{self.number}")


class TransferTeacher(StepTeacher):
    """One that teaches on the transfer rows. Its scores on labelled rows serve to weigh it."""

    command = "cache-transfer"

    @property
    def is_imported(self) -> bool:
        return False

    @property
    def is_tested(self) -> bool:
        return True

    @property
    def folder(self) -> Path:
        return self.step.transfer_features.parent

    @property
    def transfer_store(self) -> Path:
        return self._numbered("transfer.zarr")

    @property
    def taught_stores(self) -> list[Path]:
        return [self.store, self.transfer_store]

    def cached(self, reading: DistillSettings | None = None) -> CachedTeacher:
        return super().cached(transfer_reading(Store(self.store).teacher["kind"]))

    def answers(self) -> dict[str, str]:
        own = sorted({row.answer for row in self.step.rows("train")})
        spellings = self.step.project.params.teacher.spellings
        return {answer: spellings.get(answer, answer) for answer in own}

    def passes(self) -> dict[Path, TeacherPass]:
        passes = super().passes()
        if rows := self.step.transfer_rows:
            passes[self.transfer_store] = passes[self.store].on(rows)
        return passes


def teachers_of(step: Step) -> list[StepTeacher]:
    """Step 1 has none."""
    choices = step.project.params.teachers_of(step.task) if step.number > 1 else []
    return [StepTeacher(step, number, choice) for number, choice in enumerate(choices, 1)]


def transfer_teachers_of(step: Step) -> list[TransferTeacher]:
    choices = step.project.params.transfer_teachers_of(step.task) if step.has_transfer else []
    return [TransferTeacher(step, number, choice) for number, choice in enumerate(choices, 1)]
