"""What a bank's projects use, going by their params.yaml and tasks. None of their code is run."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from logitbank.cache.artifact import Artifact
from logitbank.cache.bank import Bank
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.keys import digest
from logitbank.cache.store import Store
from logitbank.pipeline.data.task import scan_task
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.lvlm.grounding.run import GroundingCheckpoint
from logitbank.pipeline.lvlm.tuning.run import tuning_record
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.teachers.past_student import StudentSpec
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.adapter import Adapter, Trained
from logitbank.stages.continual.project import Project
from logitbank.stages.continual.step import Step
from logitbank.stages.lvlm.project import ADAPTERS, GROUNDING, LvlmProject, study_params
from logitbank.stages.project.layout import PARAMS
from logitbank.stages.project.params import is_study
from logitbank.stages.project.pins import as_last_used

Saved = TypeVar("Saved", bound=Artifact)


@dataclass
class Usage:
    """Of one project: these teachers' cells on these rows, and all that is under `whole`."""

    bank: Bank
    teachers: set[str] = field(default_factory=set)
    rows: set[str] = field(default_factory=set)
    whole: set[str] = field(default_factory=set)  # runs, and teachers whose rows cannot be told
    _lacks_rows: bool = False

    @classmethod
    def of(cls, root: Path, bank: Bank) -> "Usage":
        usage = cls(bank)
        if not (root / PARAMS).exists():
            # It may have moved, or be on a disk that is unplugged.
            if (used := bank.register.used(root)) is None:
                raise LogitbankError("It is not there. If it has moved, run `logitbank gc` in it.")
            usage.whole = used
        elif is_study(root):
            usage._add_study(LvlmProject(study_params(root), bank, root))
        else:
            usage._add_project(Project.unchecked(root))
        if usage._lacks_rows:
            usage.whole |= usage.teachers
        return usage

    def _add_project(self, project: Project) -> None:
        if project.params.features.encoder != IMPORTED:
            self.teachers.add(digest(project.encoder(self.bank).recipe))
        for step in project.steps:
            if not step.frozen:
                self._add_task(step.task_folder)
                # Also while no method uses them: they are the costliest thing in the bank.
                if step.number > 1 and not step.has_imported_teacher:
                    name, teacher = (
                        as_last_used(step.teacher_name, self.bank),
                        project.params.teacher,
                    )
                    self._add_vlm(VlmSpec.find(name, teacher.prompt, teacher.precision, self.bank))
            self._add_outputs(step)
            for student in self._students(step):
                self.whole.update(filter(None, [student.run, student.about["start"]]))
                self.whole.add(digest(StudentSpec(student, Path(), None).recipe))

    def _add_outputs(self, step: Step) -> None:
        with suppress(LogitbankError):
            for split in step.splits:
                self.rows.update(k for row in step.rows(split) for k in (row.key, row.image_key))
        for path in step.folder.rglob("*.zarr"):
            with suppress(DamageError):
                used = self.whole if path.is_relative_to(step.past_stores) else self.teachers
                used.add(Store(path).fingerprint)
        if step.frozen and step.features("test").exists():
            self.teachers.add(Features(step.features("test")).fingerprint)

    def _students(self, step: Step) -> Iterator[Checkpoint]:
        """Those in work/. In place of one that is not there, each banked one that could be it."""
        params = step.project.params
        published = list(_opened(Checkpoint, sorted(step.models.glob("*/seed-*"))))
        yield from published
        lacking = {(method, seed) for method in params.methods for seed in params.seeds}
        lacking -= {
            (s.about["method"], s.about["seed"]) for s in published if s.settings == params.student
        }
        for student in _opened(Checkpoint, self.bank.kept("runs") if lacking else []):
            about = student.about
            is_like = about["step"] == step.number and student.settings == params.student
            if is_like and (about["method"], about["seed"]) in lacking:
                yield student

    def _add_study(self, study: LvlmProject) -> None:
        """A banked model that was trained on its images counts, whatever work/ holds."""
        self.teachers.add(digest(study.encoder().recipe))
        for task in study.params.tasks:
            self._add_task(Path(study.locate(task.path)))
        names = map(study.locate, [study.params.vlm.model, *study.params.rivals])
        base, *rivals = (study.vlm(as_last_used(name, self.bank)) for name in names)
        runs = self.bank.kept("runs")
        for spec in [base, *rivals]:
            self._add_vlm(spec)
        published = [
            *(study.root / ADAPTERS).glob("[!.]*"),
            *(study.root / GROUNDING).glob("[!.]*"),
        ]
        for adapter in _opened(Adapter, [*published, *runs]):
            if adapter.folder in published or self._is_asked_for(adapter, study, base):
                self._add_vlm(replace(base, adapter=adapter))
        for grounded in _opened(GroundingCheckpoint, [*published, *runs]):
            settings = study.params.grounding.model_dump(exclude={"encoder"})
            is_like = grounded.about["settings"] == settings and self._has_met(grounded)
            if grounded.folder in published or is_like:
                self.whole.add(grounded.run)

    def _is_asked_for(self, adapter: Adapter, study: LvlmProject, base: VlmSpec) -> bool:
        params, kind = study.params, adapter.shape.kind
        if kind not in params.adapters or (adapter.tuned and not self._has_met(adapter)):
            return False
        wanted = tuning_record(base, kind, params.tuning, params.seed)
        return digest(wanted) == digest({name: adapter.about[name] for name in wanted})

    def _has_met(self, model: Trained) -> bool:
        return self._lacks_rows or not self.rows.isdisjoint(model.about["held_images"])

    def _add_task(self, folder: Path) -> None:
        task = scan_task(folder, self.bank)
        self.rows.update(key for row in task.rows for key in (row.key, row.image_key))
        self._lacks_rows |= bool(task.problems)

    def _add_vlm(self, spec: VlmSpec) -> None:
        self.teachers.update([digest(spec.recipe), spec.vision_fingerprint])
        if spec.adapter:
            self.whole.add(spec.adapter.run)
            self.rows.update(spec.adapter.about["held_images"])


def _opened(kind: type[Saved], folders: list[Path]) -> Iterator[Saved]:
    for folder in filter(kind.is_at, folders):
        with suppress(DamageError):
            yield kind(folder)
