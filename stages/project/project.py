"""A project: its params, and the methods, models and bank that they name."""

from pathlib import Path
from typing import Any, Self

from logitbank.cache.bank import Bank, project_home
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_json, write_json
from logitbank.pipeline.encoder import EncoderSpec
from logitbank.pipeline.methods import Method, with_own_methods
from logitbank.pipeline.settings import unknown
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.workers import Workers
from logitbank.stages.project.layout import BANKS, OWN_METHODS, PARAMS
from logitbank.stages.project.params import Params, checked, load_yaml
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
        """A folder named in params.yaml. A DVC experiment's copy holds no untracked ones."""
        for base in (self.root, project_home()):
            if (found := base / Path(name).expanduser()).is_dir():
                return str(found)
        return name

    def bank(self, root: Path | None = None) -> Bank:
        """Noted on both sides: `gc` spares a bank's projects, and `retire` cleans each bank."""
        bank, home = Bank(root), project_home()
        bank.register(home)
        noted = read_json(home / BANKS) if (home / BANKS).exists() else []
        # The project's own bank is noted by its place in it, so that a copy cleans its own.
        inside = bank.root.is_relative_to(home.resolve())
        place = str(bank.root.relative_to(home.resolve()) if inside else bank.root)
        if place not in noted:
            write_json(home / BANKS, [*noted, place])
        return bank

    def teacher(self, bank: Bank) -> VlmSpec:
        teacher = self.params.teacher
        return VlmSpec.find(self.locate(teacher.model), teacher.prompt, teacher.precision, bank)

    def encoder(self, bank: Bank) -> EncoderSpec:
        features = self.params.features
        return EncoderSpec.find(self.locate(features.encoder), features.grid, bank)

    def workers(self, count: int | None = None, scheduler: str | None = None) -> Workers:
        if count or scheduler:
            return Workers(count or 1, scheduler)
        return Workers(self.params.compute.workers, self.params.compute.scheduler)
