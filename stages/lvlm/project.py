"""An `lvlm` project: its params, the models that they name, and its files under work/."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.pipeline.data.conversations import Conversation, Exchange, asking, content_of
from logitbank.pipeline.data.rows import Row, by_frame, in_split
from logitbank.pipeline.data.task import Task, read_task
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.generation.client import Client, find_client
from logitbank.pipeline.lvlm.cached_generator import SHORT_TOKENS, CachedGenerator
from logitbank.pipeline.lvlm.conversations.files import read_conversations
from logitbank.pipeline.lvlm.conversations.judge import to_judge
from logitbank.pipeline.lvlm.grounding.checkpoint import BASELINES, WITH_REPLIES
from logitbank.pipeline.lvlm.grounding.run import find_vit
from logitbank.pipeline.lvlm.tuning.run import Tuning, conversations_in
from logitbank.pipeline.runtime.model_files import ModelFiles
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.teachers.encoders import EncoderSpec
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.adapters.adapter import Adapter
from logitbank.stages.lvlm.params import ClientParams, LvlmParams
from logitbank.stages.project.common_stages import ProjectStage
from logitbank.stages.project.layout import WORK
from logitbank.stages.project.project import Project
from logitbank.stages.project.stage import PERSIST

CONVERSATIONS, ADAPTERS, GROUNDING = WORK / "conversations", WORK / "adapters", WORK / "grounding"
REPLIES = WORK / "replies"
# In each output that a language model wrote: its replies, as the bank keeps them.
BANKED = "banked.json"
NO_REPLIES = "no model"
log = logging.getLogger(__name__)


class LvlmProject(Project[LvlmParams]):
    @cached_property
    def tasks(self) -> dict[str, Task]:
        (name, main), *others = (
            (task.name, read_task(self.locate(task.path), self.bank).labelled_only())
            for task in self.params.tasks
        )
        return {name: main} | {name: as_outside(task, main) for name, task in others}

    @property
    def main(self) -> Task:
        return self.tasks[self.params.tasks[0].name]

    def held_out(self) -> Iterator[tuple[str, str, list[Row]]]:
        """Each task's name, split and rows. An outside set is only ever tested on."""
        for n, (name, task) in enumerate(self.tasks.items()):
            if n == 0 and (rows := in_split(task.rows, "val")):
                yield name, "val", rows
            yield name, "test", task.split("test")

    @cached_property
    def content(self) -> str:
        """A digest of the tasks and of the user's conversations."""
        parts = []
        for name, task in self.tasks.items():
            rows = [
                [r.image, r.key, r.answer, r.split, r.box, r.group, *r.also_accepted]
                for r in task.rows
            ]
            said = [[content_of(t.turns), t.kind, t.split] for t in self._users_conversations(name)]
            parts.append([name, rows, asdict(task.split_record), said])
        return digest(parts)

    @property
    def held_out_rows(self) -> list[Row]:
        return [row for *_, rows in self.held_out() for row in rows]

    @property
    def used_rows(self) -> list[Row]:
        return [*self.main.split("train"), *self.held_out_rows]

    def written_file(self, number: int) -> Path:
        return self.root / CONVERSATIONS / f"task-{number}.json"

    def _users_conversations(self, name: str) -> list[Conversation]:
        file = next(task.conversations for task in self.params.tasks if task.name == name)
        folder = self.tasks[name].folder
        return read_conversations(Path(self.locate(file)), folder, self.bank) if file else []

    def conversations(self, name: str, split: str, written: bool = True) -> list[Conversation]:
        """A split's conversations: the user's, and unless `written` is false, the writer's."""
        task, conversations = self.tasks[name], self._users_conversations(name)
        if written:
            file = needed(
                self.written_file(list(self.tasks).index(name) + 1), "write-conversations"
            )
            conversations += read_conversations(file, task.folder, self.bank)
        if task is self.main:
            return conversations_in(
                conversations, [row for t in self.tasks.values() for row in t.rows], split
            )
        return conversations_in(conversations, task.rows, split, otherwise="test")

    def vlm(self, model: str | None = None) -> VlmSpec:
        vlm = self.params.vlm
        found = self.find_vlm(self.locate(model or vlm.model), vlm.prompt, vlm.precision, self.bank)
        return found.capped(vlm.image_tokens)

    def adapter_folder(self, kind: str) -> Path:
        return self.root / ADAPTERS / kind

    def tunings(self, written: bool = True) -> list[Tuning]:
        params, base, rows = self.params, self.vlm(), self.main.split("train")
        conversations = self.conversations(params.tasks[0].name, "train", written)
        return [
            Tuning(base, k, params.tuning, params.seed, rows, conversations)
            for k in params.adapters
        ]

    def foreseen_tunings(self) -> Iterator[tuple[Tuning, Adapter | None]]:
        """For `plan`: each kind's tuning, and its adapter if that is in work/ or in the bank."""
        for tuning in self.tunings(written=self.written_file(1).exists()):
            yield tuning, tuning.kept(self.adapter_folder(tuning.kind), self.bank.run(tuning.key))

    def unasked(self, rows: Sequence[Row]) -> Iterator[tuple[str, CachedGenerator, int]]:
        """For `plan`: each kind of adapter, and how many of these frames it has yet to answer."""
        self.bank.replies.adopt(self.root / REPLIES / BANKED)
        for tuning, adapter in self.foreseen_tunings():
            generator = CachedGenerator(replace(tuning.base, adapter=adapter), self.bank)
            asked = [asking(row, tuning.base.prompt) for row in rows]
            is_ready = adapter or tuning.kind == "none"
            frames = generator.lacking(asked, SHORT_TOKENS) if is_ready else by_frame(rows)
            yield tuning.kind, generator, len(frames)

    def judged_exchanges(self) -> dict[str, list[Exchange]]:
        prompt = self.params.vlm.prompt
        return {
            name: to_judge(task.split("test"), self.conversations(name, "test"), prompt)
            for name, task in self.tasks.items()
            if self.params.judge.model
        }

    def generators(self, workers: Workers | None = None) -> dict[str, CachedGenerator]:
        """A generator for each tuned model and rival. The replies in work/ are banked first."""
        self.bank.replies.adopt(self.root / REPLIES / BANKED)
        folders = {
            k: str(needed(self.adapter_folder(k), "tune-lvlm")) for k in self.params.adapters
        }
        named = folders | {name: name for name in self.params.rivals}
        return {
            name: CachedGenerator(self.vlm(model), self.bank, workers)
            for name, model in named.items()
        }

    def encoder(self) -> EncoderSpec:
        return self._encoder

    @cached_property
    def _encoder(self) -> EncoderSpec:
        given = self.params.features
        return EncoderSpec.find(self.locate(given.encoder), given.grid, self.bank, given.size)

    def vit(self) -> ModelFiles | None:
        settings = self.params.grounding
        encoder = self.locate(settings.encoder) if settings.encoder else None
        return find_vit(encoder, settings, self.bank)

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


class LvlmStage(ProjectStage):
    """A stage of an `lvlm` project. It loops over adapters and tasks, so the graph is fixed."""

    project: LvlmProject
    reads: ClassVar[Sequence[Path]] = ()
    writes: ClassVar[Path]
    marks: ClassVar[Mapping[str, bool]] = PERSIST

    def deps(self) -> list[Path]:
        return list(self.reads)

    def outs(self) -> list[Path]:
        return [self.writes]

    def stamps(self) -> dict[Path, object]:
        """The usual stamps, each with the tasks' digest, as every stage reads the tasks."""
        return {path: [self.project.content, stamp] for path, stamp in super().stamps().items()}


def as_outside(task: Task, main: Task) -> Task:
    """A task as an outside test set.

    It keeps its test rows, or all if it marks no split, but none on an image that is trained on.
    """
    rows = task.split("test") if task.marks_splits else task.rows
    trained_on = {row.image_key for row in main.rows if row.split == "train"}
    kept = [replace(row, split="test") for row in rows if row.image_key not in trained_on]
    if not kept:
        raise LogitbankError(f"Every test image of {task.folder} is trained on. Take it out.")
    how = task.how_split if task.marks_splits else "Every row is a test row, as no split is given."
    if len(kept) < len(rows):
        how += f" Rows on images that are trained on are left out ({len(rows) - len(kept):,})."
        log.warning(
            "Leaving out %s of %s: their images are trained on",
            counted(len(rows) - len(kept), "row"),
            task.folder.name,
        )
    return replace(task, rows=kept, how_split=how, obstacle="")


def needed(path: Path, command: str) -> Path:
    if not path.exists():
        raise LogitbankError(f"{path} is missing. Run `logitbank {command}` or `dvc repro`.")
    return path
