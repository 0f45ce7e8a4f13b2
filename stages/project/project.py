"""A project: its params, and the methods, models and bank that they name."""

from pathlib import Path
from typing import Any, Self

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.encoder import EncoderSpec
from logitbank.pipeline.methods import Method, with_own_methods
from logitbank.pipeline.settings import unknown
from logitbank.pipeline.workers import Workers
from logitbank.stages.project.layout import OWN_METHODS, PARAMS
from logitbank.stages.project.params import Params, checked, is_study, load_yaml
from logitbank.stages.project.places import locate, used_bank
from logitbank.stages.project.step import Step


class Project:
    def __init__(self, params: Params, root: Path = Path()) -> None:
        self.params, self.root = params, root
        known = with_own_methods(root / OWN_METHODS)
        if typos := [name for name in (*params.methods, *params.options) if name not in known]:
            raise LogitbankError(f"Mend params.yaml: {unknown('method', typos[0], list(known))}")
        self.methods = [known[name] for name in params.methods]

        def given(name: str | None) -> dict[str, Any]:
            return params.options.get(name or "", {})

        self.options = {
            name: checked(method.Options, given(method.varies) | given(name), "options", name)
            for name, method in known.items()
        }
        self.uses_vlm = any(method.uses_vlm for method in self.methods)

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
        return cls(checked(Params, load_yaml(root / PARAMS)), root)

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
        return used_bank(root)

    def encoder(self, bank: Bank) -> EncoderSpec:
        features = self.params.features
        return EncoderSpec.find(self.locate(features.encoder), features.grid, bank)

    def workers(self, count: int | None = None, scheduler: str | None = None) -> Workers:
        if count or scheduler:
            return Workers(count or 1, scheduler)
        return Workers(self.params.compute.workers, self.params.compute.scheduler)
