"""A project: its params, and the methods, models and bank that they name."""

from functools import cached_property
from pathlib import Path
from typing import Any, Self

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.methods import Method, with_own_methods
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.settings import unknown
from logitbank.pipeline.teachers.encoder import EncoderSpec
from logitbank.stages.continual.frozen import STEPS, read_frozen, still_known, with_frozen_values
from logitbank.stages.continual.step import Step
from logitbank.stages.project.git import keep_out_of_git
from logitbank.stages.project.layout import OWN_METHODS, PARAMS
from logitbank.stages.project.params import Params, checked, is_study, load_yaml
from logitbank.stages.project.places import locate, used_bank


class Project:
    """Making one runs none of the user's code. Asking for its methods or options does."""

    def __init__(self, params: Params, root: Path = Path()) -> None:
        self.params, self.root = params, root
        self.frozen = read_frozen(root) if params.frozen_steps else {}
        if self.frozen:
            recorded = {**self.frozen, "train": self._frozen_train()}
            sections = {
                name: with_frozen_values(getattr(params, name), recorded[name])
                for name in ("student", "train", "distill")
            }
            self.params = params.model_copy(update=sections)

    @classmethod
    def open(cls, root: Path = Path()) -> Self:
        if not (root / PARAMS).is_file():
            raise LogitbankError(
                f"There is no {PARAMS} here. Go to a project's folder, or run `logitbank init`."
            )
        if is_study(root):
            raise LogitbankError(
                "This is an `lvlm` project, and that command is for continual learning. "
                "Here, edit params.yaml and run `dvc repro`."
            )
        project = cls.unchecked(root)
        project.check_methods()
        return project

    @classmethod
    def unchecked(cls, root: Path) -> Self:
        """With its methods' files not yet run, and so with their names and options unchecked."""
        return cls(checked(Params, load_yaml(root / PARAMS)), root)

    def check_methods(self) -> None:
        known = list(self.options)
        named = (*self.params.methods, *self.params.options)
        if typos := [name for name in named if name not in known]:
            raise LogitbankError(f"Mend params.yaml: {unknown('method', typos[0], known)}")

    @cached_property
    def methods(self) -> list[type[Method]]:
        return [self._known_methods[name] for name in self.params.methods]

    @cached_property
    def options(self) -> dict[str, Any]:
        given, options = self.params.options, {}
        for name, method in self._known_methods.items():
            frozen = still_known(self.frozen.get(f"options.{name}", {}), method.Options)
            own = frozen | given.get(method.varies or name, {}) | given.get(name, {})
            options[name] = checked(method.Options, own, "options", name)
        return options

    @property
    def uses_vlm(self) -> bool:
        return any(method.uses_vlm for method in self.methods)

    @property
    def steps(self) -> list[Step]:
        return [Step(self, number) for number in self.params.steps]

    @property
    def runs(self) -> list[tuple[type[Method], int]]:
        return [(method, seed) for method in self.methods for seed in self.params.seeds]

    def step(self, number: int) -> Step:
        """A step whose stages may run."""
        if number not in self.params.steps:
            raise LogitbankError(
                f"There is no step {number}: the last is {len(self.params.tasks)}."
            )
        if number in self.params.frozen_steps:
            raise LogitbankError(f"Step {number} is frozen: it would need a retired task's rows.")
        return Step(self, number)

    def locate(self, name: str) -> str:
        return locate(name, self.root)

    def bank(self, root: Path | None = None) -> Bank:
        tasks = {step.task.name: step.task_folder for step in self.steps if not step.frozen}
        return used_bank(root, tasks)

    def keep_inputs_out_of_git(self) -> None:
        params = self.params
        models = [params.teacher.model, params.features.encoder, *(t.teacher for t in params.tasks)]
        keep_out_of_git(self.root, [task.path for task in params.tasks], models)

    def encoder(self, bank: Bank) -> EncoderSpec:
        features = self.params.features
        return EncoderSpec.find(self.locate(features.encoder), features.grid, bank)

    def workers(self, count: int | None = None, scheduler: str | None = None) -> Workers:
        if count or scheduler:
            return Workers(count or 1, scheduler)
        return Workers(self.params.compute.workers, self.params.compute.scheduler)

    @cached_property
    def _known_methods(self) -> dict[str, type[Method]]:
        return with_own_methods(self.root / OWN_METHODS)

    def _frozen_train(self) -> dict[str, Any]:
        """The section `train`, from the frozen steps that had no value of their own."""
        return {
            name: value
            for task, recorded in zip(self.params.tasks, self.frozen[STEPS], strict=False)
            for name, value in recorded.items()
            if getattr(task, name, None) is None
        }
