"""A study: its params, the models that they name, and its files under work/."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.conversations import Conversation
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import Task, read_task
from logitbank.pipeline.generation.clients import Client, find_client
from logitbank.pipeline.lvlm.conversations.files import read_conversations
from logitbank.pipeline.lvlm.grounding.run import BASELINES, WITH_REPLIES, find_vit
from logitbank.pipeline.lvlm.tuning.run import in_split
from logitbank.pipeline.runtime.model_files import ModelFiles
from logitbank.pipeline.teachers.encoder import EncoderSpec
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.stages.lvlm.params import ClientParams, LvlmParams
from logitbank.stages.project.git import keep_out_of_git
from logitbank.stages.project.layout import PARAMS, WORK
from logitbank.stages.project.params import checked, is_study, load_yaml
from logitbank.stages.project.places import locate, used_bank

CONVERSATIONS, ADAPTERS, GROUNDING = WORK / "conversations", WORK / "adapters", WORK / "grounding"
REPLIES, EVALUATION = WORK / "replies", WORK / "evaluation"
SAID, SCORES = REPLIES / "said.json", EVALUATION / "scores.json"
# In each output that a language model wrote: its replies, as the bank keeps them.
BANKED = "banked.json"
NO_REPLIES = "no model"
log = logging.getLogger(__name__)


class LvlmProject:
    def __init__(self, params: LvlmParams, bank: Bank, root: Path = Path()) -> None:
        self.params, self.bank, self.root = params, bank, root

    @classmethod
    def open(cls, bank: Path | None = None) -> Self:
        if not is_study():
            raise LogitbankError(
                "Give a TASK, or go to the folder of a project from `logitbank init --preset lvlm`."
            )
        return cls(study_params(), used_bank(bank, {}))

    def locate(self, name: str) -> str:
        return locate(name, self.root)

    @cached_property
    def tasks(self) -> dict[str, Task]:
        (name, main), *others = (
            (task.name, read_task(self.locate(task.path), self.bank)) for task in self.params.tasks
        )
        return {name: main} | {name: as_outside(task, main) for name, task in others}

    @property
    def main(self) -> Task:
        return self.tasks[self.params.tasks[0].name]

    def held_out(self) -> Iterator[tuple[str, str, list[Row]]]:
        """Each task's name, split and rows. An outside set is only ever tested on."""
        for n, (name, task) in enumerate(self.tasks.items()):
            if n == 0 and (rows := [row for row in task.rows if row.split == "val"]):
                yield name, "val", rows
            yield name, "test", task.split("test")

    def written_file(self, number: int) -> Path:
        return self.root / CONVERSATIONS / f"task-{number}.json"

    def own_conversations(self, name: str) -> list[Conversation]:
        file = next(task.conversations for task in self.params.tasks if task.name == name)
        folder = self.tasks[name].folder
        return read_conversations(Path(self.locate(file)), folder, self.bank) if file else []

    def conversations(self, name: str, split: str, written: bool = True) -> list[Conversation]:
        """The user's own, and unless `written` is false, the writer's."""
        task, talks = self.tasks[name], self.own_conversations(name)
        if written:
            file = needed(
                self.written_file(list(self.tasks).index(name) + 1), "write-conversations"
            )
            talks += read_conversations(file, task.folder, self.bank)
        if task is self.main:
            return in_split(talks, (row for t in self.tasks.values() for row in t.rows), split)
        return in_split(talks, task.rows, split, otherwise="test")

    def vlm(self, model: str | None = None) -> VlmSpec:
        vlm = self.params.vlm
        return VlmSpec.find(self.locate(model or vlm.model), vlm.prompt, vlm.precision, self.bank)

    def adapter_folder(self, kind: str) -> Path:
        return self.root / ADAPTERS / kind

    def models(self) -> dict[str, VlmSpec]:
        """The tuned models and their rivals."""
        folders = {
            k: str(needed(self.adapter_folder(k), "tune-lvlm")) for k in self.params.adapters
        }
        named = folders | {name: name for name in self.params.rivals}
        return {name: self.vlm(model) for name, model in named.items()}

    def encoder(self) -> EncoderSpec:
        features = self.params.features
        return EncoderSpec.find(self.locate(features.encoder), features.grid, self.bank)

    def vit(self) -> ModelFiles | None:
        settings = self.params.grounding
        return find_vit(settings.encoder and self.locate(settings.encoder), settings, self.bank)

    def groundings(self) -> dict[tuple[str, str], Path]:
        """The folder of each grounding model, by whose replies it reads and by its design."""
        folders = {(str(k), d): f"{k}-{d}" for k in self.params.adapters for d in WITH_REPLIES}
        folders |= {(NO_REPLIES, design): design for design in BASELINES}
        return {key: self.root / GROUNDING / name for key, name in folders.items()}

    def client(self, params: ClientParams, send_images: bool = False) -> Client | None:
        if not params.model:
            return None
        model = params.model if params.endpoint else self.locate(params.model)
        return find_client(model, params.endpoint, self.bank, send_images)


def as_outside(task: Task, main: Task) -> Task:
    """Its test rows, or all if it marks no split, less those on images that are trained on."""
    rows = task.split("test") if task.marks_splits else task.rows
    trained_on = {row.image_key for row in main.rows if row.split == "train"}
    kept = [replace(row, split="test") for row in rows if row.image_key not in trained_on]
    if not kept:
        raise LogitbankError(f"Every test image of {task.folder} is trained on. Take it out.")
    how = task.how_split if task.marks_splits else "Every row is a test row, as no split is given."
    if len(kept) < len(rows):
        how += f" Rows on images that are trained on are left out ({len(rows) - len(kept):,})."
        log.warning(
            "Leaving out %d rows of %s: their images are trained on",
            len(rows) - len(kept),
            task.folder.name,
        )
    return replace(task, rows=kept, how_split=how, obstacle="")


def keep_inputs_out_of_git(params: LvlmParams, root: Path = Path()) -> None:
    others = [params.vlm.model, *params.rivals, *(task.conversations for task in params.tasks)]
    keep_out_of_git(root, [task.path for task in params.tasks], others)


def study_params(root: Path = Path()) -> LvlmParams:
    return checked(LvlmParams, load_yaml(root / PARAMS))


def needed(path: Path, command: str) -> Path:
    if not path.exists():
        raise LogitbankError(f"{path} is missing. Run `logitbank {command}` or `dvc repro`.")
    return path
