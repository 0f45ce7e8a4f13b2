"""Letting a task's data go."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.bank import Bank
from logitbank.cache.batch import Batch
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import SCRATCH_SUFFIX, is_abandoned, read_json, remove, write_json
from logitbank.cache.keys import key_array
from logitbank.pipeline.data.rows import SPLITS
from logitbank.pipeline.data.task import origin
from logitbank.stages.project import dvc_cache
from logitbank.stages.project.frozen import FROZEN, frozen_settings, require_frozen_settings
from logitbank.stages.project.graph import stages, write_graph
from logitbank.stages.project.layout import BANKS, PARAMS, RESULTS, WORK
from logitbank.stages.project.params import load_yaml, save_yaml
from logitbank.stages.project.project import Project
from logitbank.stages.project.step import Step
from logitbank.stages.project.stores import banked_keys


@dataclass(frozen=True)
class Retirement:
    """All that retiring some splits of one task removes. Making it changes nothing."""

    step: Step
    splits: tuple[str, ...]
    banks: list[Bank]
    files: list[Path]
    cached: list[Path]
    keys: NDArray[np.bytes_]
    live_keys: NDArray[np.bytes_]

    def unwanted(self, batch: Batch) -> NDArray[np.bool_]:
        """By key, and by origin too, for rows that were once in the task and are no longer."""
        origins = [origin(self.step.task_folder, split) for split in (*self.splits, "all")]
        ours = np.isin(batch.keys, self.keys) | (batch.origin in origins)
        return ours & ~np.isin(batch.keys, self.live_keys)

    def banked_rows(self, bank: Bank) -> int:
        batches = (batch for shelf in bank.shelves() for batch in shelf.batches())
        return sum(int(self.unwanted(batch).sum()) for batch in batches)

    def carry_out(self) -> None:
        """In an order that a second attempt can finish: the rows that name the rest go last."""
        project, document = self.step.project, load_yaml(PARAMS)
        everything = len(self.splits) > 1 or self.step.task.retired == "all"
        document["tasks"][self.step.number - 1]["retired"] = "all" if everything else "training"
        last = max([self.step.number, *project.params.frozen_steps])
        write_json(FROZEN, frozen_settings(project, last))
        save_yaml(PARAMS, document)
        write_graph(Project.open())
        for shelf in (shelf for bank in self.banks for shelf in bank.shelves()):
            shelf.discard(self.unwanted)
        for path in [*self.cached, *self.files]:
            remove(path)


def plan_retirement(step: Step, with_held_out: bool) -> Retirement:
    project = step.project
    splits = SPLITS if with_held_out else SPLITS[:1]
    require_frozen_settings(project)
    if keeping := [method.name for method in project.methods if not method.exemplar_free]:
        raise LogitbankError(
            f"The method {keeping[0]} needs the rows of old tasks. Take it out of `methods` in "
            "params.yaml, and run `dvc repro` before you retire one."
        )
    if not step.frozen:
        _require_finished(step)
    gone: set[str] = set()
    live: set[str] = set()
    for other in project.steps:
        for split in SPLITS:
            going = other.number == step.number and split in splits
            (gone if going else live).update(banked_keys(other, split))
    banks = [Bank(root) for root in map(Path, read_json(BANKS)) if root.exists()]
    files = [
        *(path for bank in banks for path in _files_in_bank(bank, step, gone)),
        *[RESULTS / "predictions.csv"] * with_held_out,
        # What steps left behind that params.yaml no longer has may be this task's.
        *sorted(set(WORK.glob("step-*")) - {other.folder for other in project.steps}),
        *(step.folder / split for split in splits),
    ]
    return Retirement(
        step,
        splits,
        banks,
        [path for path in files if path.exists()],
        dvc_cache.derived_from(step, splits, gone),
        key_array(list(gone)),
        key_array(list(live)),
    )


def _files_in_bank(bank: Bank, step: Step, keys: set[str]) -> Iterator[Path]:
    """Half-written files, digests, replay buffers, and the replies of `generate-qa`."""
    yield from filter(is_abandoned, bank.root.rglob(f".*{SCRATCH_SUFFIX}"))
    yield bank.memo(step.task_folder)
    for run in (*bank.kept("runs"), *bank.kept("unfinished")):
        notes = run.glob("*.json")
        if any(keys.intersection(read_json(file).get("held_images", ())) for file in notes):
            yield run
    for reply in bank.kept("replies"):
        if origin(step.task_folder, "all") in read_json(reply)["origins"]:
            yield reply


def _require_finished(step: Step) -> None:
    unfrozen = [earlier for earlier in step.so_far if not earlier.frozen]
    suffixes = tuple(f"-{earlier.number}" for earlier in unfrozen)
    names = [name for name in stages(step.project) if name.endswith(suffixes)]
    if behind := dvc_cache.out_of_date(names):
        raise LogitbankError(
            f"The stage {behind[0]} is not up to date, and could never run once {step.task.name} "
            "is retired. Run `dvc repro` first."
        )
