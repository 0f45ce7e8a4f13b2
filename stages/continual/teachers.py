"""A step's frozen teachers: what params.yaml says of each, and where its stores are."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.pipeline.data.task import require_images, set_without_images
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.runtime.model_files import short_name
from logitbank.pipeline.scoring.choosing import is_own_file, is_store, step_passes
from logitbank.pipeline.scoring.filling import TeacherPass
from logitbank.pipeline.teachers.base import FrozenTeacher
from logitbank.pipeline.teachers.contrastive import contrastive_prompt
from logitbank.pipeline.teachers.vlm import prompt_for
from logitbank.pipeline.training.targets import CachedTeacher
from logitbank.stages.continual.params import TeacherChoice
from logitbank.stages.continual.step import Step


@dataclass(frozen=True)
class StepTeacher:
    step: Step
    number: int  # among the step's teachers, from 1
    choice: TeacherChoice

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
    def store(self) -> Path:
        return self._numbered(self.step.vlm_store)

    @property
    def validation_store(self) -> Path:
        """It is there only for a teacher that was tuned on the step's training rows."""
        return self._numbered(self.step.validation_store)

    @property
    def is_published(self) -> bool:
        with suppress(LogitbankError):
            return bool(self._opened(self.store))
        return False

    def spec(self, model: str | None = None) -> FrozenTeacher:
        """For a teacher of the user's own, this runs their code."""
        project, choice = self.step.project, self.choice
        return project.find_teacher(
            model or self.model, choice.prompt, choice.precision, project.bank
        )

    def passes(self) -> dict[Path, TeacherPass]:
        """What each of its stores is to hold."""
        step, spec = self.step, self.spec()
        if spec.reads_images:
            require_images(step.task_folder, f"{spec.name} needs them.")
        passes = step_passes(spec, step.rows("train"), step.rows("val"), step.spelled_answers())
        return dict(zip((self.store, self.validation_store), passes, strict=False))

    def cached(self) -> CachedTeacher:
        step, validation = self.step, None
        if self.validation_store.exists():
            validation = self._opened(self.validation_store), step.rows("val")
        store, distill = self._opened(self.store), step.project.params.distill
        return CachedTeacher(store, step.rows("train"), step.spelled_answers(), distill, validation)

    def _numbered(self, path: Path) -> Path:
        return path if self.number == 1 else path.with_stem(f"{path.stem}-{self.number}")

    def _opened(self, path: Path) -> Store:
        """A whole store. No teacher is loaded, so it is known by its name and settings."""
        store, model, prompt = Store(path), self.model, self.choice.prompt
        store.verify()
        wanted: dict[str, str] = {}
        if is_own_file(model):
            wanted = {"name": Path(model).stem}
        elif not (self.is_imported or is_store(model)):
            is_contrastive = store.teacher["kind"] == "contrastive"
            prompt = contrastive_prompt(prompt) if is_contrastive else prompt_for(model, prompt)
            wanted = {
                "name": short_name(model),
                "prompt": prompt,
                "precision": self.choice.precision,
            }
        if any(store.teacher.get(setting) != value for setting, value in wanted.items()):
            raise LogitbankError(
                f"{path} was made with another prompt, model or precision. "
                f"Run `logitbank cache-llm --step {self.step.number}`."
            )
        return store


def teachers_of(step: Step) -> list[StepTeacher]:
    """Step 1 has none."""
    choices = step.project.params.teachers_of(step.task) if step.number > 1 else []
    return [StepTeacher(step, number, choice) for number, choice in enumerate(choices, 1)]
