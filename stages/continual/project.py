"""A continual-learning project: its params, and the methods and tasks that they name."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import Task, scan_task
from logitbank.pipeline.defaults import IMPORTED, OWN_ENCODERS
from logitbank.pipeline.methods import Method, controlled_methods, with_own_methods
from logitbank.pipeline.scoring.features import Encoders
from logitbank.pipeline.settings import StudentSettings, checked, layered, unknown
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.own import OWN_STUDENTS, Architecture, own_student
from logitbank.pipeline.teachers.encoders import TextEncoderSpec
from logitbank.pipeline.teachers.own_encoder import AnyEncoderSpec, find_encoder
from logitbank.stages.continual import migration
from logitbank.stages.continual.frozen_settings import read_frozen, still_known
from logitbank.stages.continual.params import ContinualParams, TaskParams
from logitbank.stages.project.layout import OWN_METHODS, PARAMS, RESULTS, WORK, own_files
from logitbank.stages.project.project import Project


@dataclass(eq=False)
class ContinualProject(Project[ContinualParams]):
    """A project with steps. Asking for its student, methods or options runs the user's code."""

    given_work: Path | None = None  # a trial's folder, in place of work/

    def __post_init__(self) -> None:
        super().__post_init__()
        self.work = self.given_work or self.root / WORK
        self.frozen = read_frozen(self.root) if self.params.frozen_steps else {}
        self._find_text_encoder = cache(TextEncoderSpec.find)
        self._scanned: dict[str, Task] = {}
        self._student: Architecture | None = None
        self._encoder: AnyEncoderSpec | None = None

    def task_folders(self) -> dict[str, Path]:
        live = self.params.tasks[self.params.frozen_steps :]
        return {task.name: self.folder_of(task) for task in live}

    def plots(self) -> dict[str, dict[str, str]]:
        axes = {"accuracy": {"x": "step", "y": "accuracy"}, "epochs": {"x": "epoch", "y": "value"}}
        return {
            f"{RESULTS}/{name}.csv": {**columns, "template": f"{RESULTS}/{name}.vega.json"}
            for name, columns in axes.items()
        }

    def unused_sections(self) -> set[str]:
        distils = self.uses_vlm or any(method.past_steps(2) for method in self.methods)
        uses = {"teacher": self.uses_vlm, "transfer": self.transfer_sources, "distill": distils}
        return {section for section, is_used in uses.items() if not is_used}

    def migrate(self) -> list[str]:
        return migration.migrate(self.root / PARAMS, self.params)

    def require_migrated(self) -> None:
        migration.require_migrated(self.root / PARAMS)

    def require_known_names(self) -> None:
        # Before the methods, as the folder that was loaded last is the one left to import from.
        self._load_student()
        known = list(self.options)
        named = (*self.params.methods, *self.params.options, *self.params.display_names)
        if typos := [name for name in named if name not in known]:
            raise LogitbankError(f"Mend params.yaml: {unknown('method', typos[0], known)}")

    def text_encoder(self) -> TextEncoderSpec | None:
        """The encoder of questions, if any. It keeps the letter case that frozen students saw."""
        if not (name := self.params.features.text_encoder):
            return None
        spec = self._find_text_encoder(self.locate(name), self.bank)
        student = self._frozen_student() if spec.lower_case else None
        return spec.cased_as(student.text_encoder) if student else spec

    def encoder(self) -> AnyEncoderSpec:
        """The encoder of images, as frozen students had it. This runs one of the user's own."""
        if not self._encoder:
            given = self.params.features
            model = self.locate_encoder(given.encoder)
            spec = find_encoder(
                model, given.grid, self.bank, given.size, given.tuned_blocks, given.precision
            )
            if spec.size and (student := self._frozen_student()):
                spec = spec.as_used_by(student.about["features"]["encoder"], given.size)
            self._encoder = spec
        return self._encoder

    def _frozen_student(self) -> Checkpoint | None:
        frozen = self.work.glob("step-1/models/*/seed-*") if self.frozen else ()
        return Checkpoint(student) if (student := min(frozen, default=None)) else None

    def encoders(self) -> Encoders:
        is_imported = self.params.features.encoder == IMPORTED
        images = None if is_imported else self.encoder()
        return Encoders(images, self.text_encoder(), self.params.features.views)

    @property
    def student(self) -> Architecture:
        return self._load_student()

    @cached_property
    def methods(self) -> list[type[Method]]:
        return [self._known_methods[name] for name in self.params.methods]

    @cached_property
    def options(self) -> dict[str, Any]:
        """Each known method's options: its defaults, then its frozen values, then params.yaml's."""
        options = {}
        # A method before its subclasses, so that a mistake is named where it was written.
        for method in sorted(self._known_methods.values(), key=lambda method: len(method.__mro__)):
            name = method.name
            values = method.defaults_for(self.params.student.kind)
            taught = self.taught_method(method).name
            for section in (taught, name):
                values |= still_known(self.frozen.get(f"options.{section}", {}), method.Options)
            for section in self.option_sources(method):
                values = layered(values, self.params.options.get(section, {}))
            options[name] = checked(method.Options, values, "options", name)
        return options

    def option_sources(self, method: type[Method]) -> list[str]:
        """The sections under `options` that a method takes, of which a later one wins."""
        taught = self.taught_method(method).name
        return [method.varies or taught, taught, method.name]

    def taught_method(self, method: type[Method]) -> type[Method]:
        """The method that this one is a control of, or itself if it is no control."""
        return self._controlled.get(method.name, method)

    @property
    def unmatched_controls(self) -> dict[str, str]:
        """The listed controls whose settings are not their method's, each with that method.

        They differ from it in more than one thing, and so count as baselines.
        """
        taught = {method.name: self.taught_method(method).name for method in self.methods}
        return {
            name: other
            for name, other in taught.items()
            if self.settings_of(name) != self.settings_of(other)
        }

    def settings_of(self, name: str) -> dict[str, Any]:
        """A method's options, with the whole of the `distill` that it has."""
        distill = self.options[name].distill_over(self.params.distill)
        return self.options[name].model_dump() | {"distill": distill.model_dump()}

    @property
    def controls(self) -> dict[str, list[str]]:
        """Each listed method that has controls, with their names, listed or not."""
        return {
            method.name: [name for name in method.controls if name not in self.unmatched_controls]
            for method in self.methods
            if method in self._controlled.values()
        }

    @property
    def code_of_methods(self) -> dict[str, object]:
        return {method.name: method.code() for method in self.methods}

    @property
    def uses_vlm(self) -> bool:
        return any(method.uses_vlm for method in self.methods)

    @property
    def transfer_sources(self) -> set[str]:
        """Whose logits on the transfer rows the methods need: `teachers`, `student` or both."""
        return {method.transfer_source for method in self.methods if method.transfer_source}

    @property
    def runs(self) -> list[tuple[type[Method], int]]:
        return [(method, seed) for method in self.methods for seed in self.params.seeds]

    def chosen_run(self, name: str | None, seed: int | None) -> tuple[type[Method], int]:
        """One of `runs`. By default it has the first method, or the first seed."""
        params = self.params
        name, seed = name or params.methods[0], params.seeds[0] if seed is None else seed
        if name not in params.methods or seed not in params.seeds:
            raise LogitbankError(f"params.yaml lists no run of {name} with seed {seed}.")
        return self._known_methods[name], seed

    def folder_of(self, task: TaskParams) -> Path:
        return Path(self.locate(task.path)).expanduser().resolve()

    def locate_teacher(self, name: str) -> str:
        return self._first_of(own_files(name), name)

    def locate_encoder(self, name: str) -> str:
        return self._first_of(own_files(name, [OWN_ENCODERS]), name)

    def _first_of(self, files: list[Path], name: str) -> str:
        """The first of the files that exists, or else the model of this name."""
        located = (self.locate(str(file)) for file in files)
        return next((file for file in located if Path(file).is_file()), self.locate(name))

    def withheld(self, task: TaskParams) -> list[Row]:
        """Rows that are left out of `scanned`, and whose pairs may still not be trained on."""
        return []

    def scanned(self, task: TaskParams) -> Task:
        """The task as it is now in its folder, with any problems. It is read once."""
        if task.name not in self._scanned:
            self._scanned[task.name] = scan_task(self.folder_of(task), self.bank)
        return self._scanned[task.name]

    def _load_student(self) -> Architecture:
        given = self.params.student
        if isinstance(given, StudentSettings):
            return given
        self._student = self._student or own_student(given.model_dump(), self.root / OWN_STUDENTS)
        return self._student

    @cached_property
    def _known_methods(self) -> dict[str, type[Method]]:
        return with_own_methods(self.root / OWN_METHODS)

    @cached_property
    def _controlled(self) -> dict[str, type[Method]]:
        return controlled_methods(self._known_methods)
