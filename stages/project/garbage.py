"""Finding what in a bank no project uses."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.bank import Bank
from logitbank.cache.batch import Batch
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import SCRATCH_SUFFIX, is_abandoned, remove, size_of
from logitbank.cache.keys import digest, key_array
from logitbank.cache.store import Store
from logitbank.pipeline import token_counts
from logitbank.pipeline.checkpoint import Checkpoint
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.lvlm.grounding import Grounded
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.stages.project.layout import PARAMS
from logitbank.stages.project.params import is_study
from logitbank.stages.project.project import Project
from logitbank.stages.project.stores import banked_keys
from logitbank.stages.study.study import ADAPTERS, GROUNDING, Study, study_params

# An interrupted run has published nothing, so only its age tells whether it will be resumed.
RECENT_RUN_SECONDS = 7 * 24 * 3600


@dataclass
class Usage:
    """What the stages of the bank's projects read."""

    projects: list[Path] = field(default_factory=list)
    fingerprints: set[str] = field(default_factory=set)
    keys: set[str] = field(default_factory=set)
    runs: set[str] = field(default_factory=set)

    def add(self, project: Project, bank: Bank) -> None:
        self.projects.append(project.root)
        params = project.params
        if params.features.encoder != IMPORTED:
            self.fingerprints.add(digest(project.encoder(bank).recipe))
        for step in project.steps:
            # Also while no method uses them: they are the costliest thing in the bank.
            if step.number > 1 and not step.has_imported_teacher and not step.frozen:
                self._add_vlm(step.teacher(bank))
            for split in step.splits:
                self.keys |= banked_keys(step, split)
            for folder in step.models.glob("*/seed-*"):
                student = Checkpoint(folder)
                self.runs.update([student.run, student.about["start"]])
            self.fingerprints.update(
                Store(path).fingerprint for path in step.folder.rglob("*.zarr")
            )

    def add_study(self, study: Study) -> None:
        self.projects.append(study.root)
        self.fingerprints.add(digest(study.encoder().recipe))
        for task in study.tasks.values():
            self.keys.update(key for row in task.rows for key in (row.key, row.image_key))
        adapters = sorted((study.root / ADAPTERS).glob("[!.]*"))
        for name in [None, *study.params.rivals, *(str(folder.resolve()) for folder in adapters)]:
            self._add_vlm(study.vlm(name))
        self.runs.update(Grounded(path).run for path in (study.root / GROUNDING).glob("[!.]*"))

    def _add_vlm(self, spec: VlmSpec) -> None:
        self.fingerprints.update([digest(spec.recipe), spec.vision_fingerprint])
        if spec.adapter:
            self.runs.add(spec.adapter.run)
            self.keys.update(spec.adapter.about["held_images"])


class Garbage:
    def __init__(self, bank: Bank) -> None:
        self._bank, self.usage = bank, Usage()
        for root in sorted({*bank.projects(), Path.cwd()}):
            if is_study(root):
                self.usage.add_study(Study(study_params(root), bank, root))
            elif (root / PARAMS).exists():
                self.usage.add(Project.open(root), bank)
        if not self.usage.projects:
            raise LogitbankError(
                f"No project has run on {bank.root}, so nothing tells what is in use. "
                "Run `dvc repro` in a project, or delete the folder to free all of it."
            )
        keys = key_array([token_counts.KEY, *self.usage.keys])
        self.batches = {
            batch.path
            for shelf in bank.shelves()
            for batch in shelf.batches()
            if shelf.folder.name not in self.usage.fingerprints
            or not np.isin(batch.keys, keys).any()
        }
        self.runs = [run for run in bank.kept("runs") if run.name not in self.usage.runs]
        long_ago = time.time() - RECENT_RUN_SECONDS
        self.leftovers = [
            *(p for p in bank.kept("unfinished") if p.stat().st_mtime < long_ago),
            *filter(is_abandoned, bank.root.rglob(f".*{SCRATCH_SUFFIX}")),
        ]

    def sizes(self) -> dict[str, tuple[int, int]]:
        """The count and the bytes of each kind."""
        kinds = {"batches": [*self.batches], "students": self.runs, "leftovers": self.leftovers}
        return {kind: (len(paths), sum(map(size_of, paths))) for kind, paths in kinds.items()}

    def free(self) -> None:
        for shelf in self._bank.shelves():
            shelf.discard(self._unwanted)
        for path in [*self.runs, *self.leftovers]:
            remove(path)

    def _unwanted(self, batch: Batch) -> NDArray[np.bool_]:
        return np.full(len(batch.keys), batch.path in self.batches)
