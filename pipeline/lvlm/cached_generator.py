"""A VLM's replies, each asked for only once, and the answers that they give."""

import logging
import uuid
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from logitbank.cache.bank import Bank
from logitbank.cache.keys import digest
from logitbank.cache.replies import Address
from logitbank.cache.values import Reply, Values
from logitbank.pipeline.data.conversations import Turn, asking, content_of, images_in, subject_of
from logitbank.pipeline.data.rows import Row, answer_name, as_stored, grouped, pieces
from logitbank.pipeline.data.task import origin
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.fill import fill, note_origins
from logitbank.pipeline.scoring.jobs import loaded, unload
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.tower import BankedEmbeddings
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.versions import VERSIONS
from logitbank.pipeline.vlm.adapters.adapter import Adapter

if TYPE_CHECKING:
    from logitbank.pipeline.vlm.model import LoadedVlm
    from logitbank.pipeline.vlm.replies import PlainGenerator, TrieGenerator

SHORT_TOKENS, LONG_TOKENS = 24, 256
FRAMES_AT_ONCE = 16
Turns = Sequence[Turn]
log = logging.getLogger(__name__)


class Said(NamedTuple):
    reply: str
    answer: str  # the known one that the reply counts as


def generator_for(
    spec: VlmSpec, vlm: "LoadedVlm", embeddings: Mapping[str, Values] | None = None
) -> "TrieGenerator | PlainGenerator":
    from logitbank.pipeline.vlm.images import ImageEncoder
    from logitbank.pipeline.vlm.replies import PlainGenerator, TrieGenerator

    if spec.scorer == "decoder":
        return TrieGenerator(vlm, ImageEncoder(vlm, embeddings))
    return PlainGenerator(vlm)


def as_tuned(model: str, bank: Bank | None) -> VlmSpec:
    """The model's spec. An adapter runs at the precision that it was tuned at."""
    precision = Adapter(model).about["precision"] if Adapter.is_at(model) else "float32"
    return VlmSpec.find(model, precision=precision, memo=bank)


def named_answer(reply: str, known: Sequence[str]) -> str | None:
    """The known answer that the reply spells, if it spells one."""
    (label,) = as_stored([answer_name(reply)], known)
    return label if label in known else None


@dataclass(frozen=True)
class ReplyJob:
    load_id: str  # the jobs that have the same one share a loaded model
    spec: VlmSpec
    histories: Sequence[Turns]
    most_tokens: int
    embeddings: Mapping[str, Values]
    frames: int

    def run(self) -> list[Reply]:
        with loaded(self.load_id, self.spec.loaded) as vlm:
            generator = generator_for(self.spec, vlm, self.embeddings)
            return generator.reply(self.histories, self.most_tokens)


class CachedGenerator:
    """A VLM's replies through the bank. The model is loaded only if the bank lacks one."""

    def __init__(self, spec: VlmSpec, bank: Bank, workers: Workers | None = None) -> None:
        self.spec, self._bank, self._workers = spec, bank, workers or Workers()
        self._load_id, self._is_loaded = uuid.uuid4().hex, False
        weakref.finalize(self, unload, self._load_id)

    def release(self) -> None:
        """Let go of the model, wherever it was loaded."""
        if self._is_loaded:
            self._workers.everywhere(unload, self._load_id)
            self._is_loaded = False

    def short_replies(self, rows: Sequence[Row]) -> list[str]:
        return self.replies([asking(row, self.spec.prompt) for row in rows], SHORT_TOKENS)

    def answers(self, rows: Sequence[Row], known: Sequence[str]) -> list[Said]:
        """Each row's reply, and the known answer that it names, or else the one with the lowest V.

        An untuned model is then not marked down for its wording.
        """
        replies = self.short_replies(rows)
        named = [named_answer(reply, known) for reply in replies]
        vague = [row for row, name in zip(rows, named, strict=True) if name is None]
        addresses = [self._address(asking(row, self.spec.prompt), known) for row in vague]
        likeliest = self._bank.replies.once(
            addresses, lambda missing: self._likeliest([vague[n] for n in missing], known)
        )
        stand_ins = {row.key: reply.text for row, reply in zip(vague, likeliest, strict=True)}
        return [
            Said(reply, name or stand_ins[row.key])
            for row, reply, name in zip(rows, replies, named, strict=True)
        ]

    def replies(self, histories: Sequence[Turns], most_tokens: int = LONG_TOKENS) -> list[str]:
        if frames := self.lacking(histories, most_tokens):
            self._generate(frames, most_tokens)
        addresses = [self._address(turns, most_tokens) for turns in histories]
        return [reply.text for reply in self._bank.replies.once(addresses, lambda _: ())]

    def lacking(self, histories: Sequence[Turns], most_tokens: int) -> list[list[Turns]]:
        """The distinct chat histories with no reply in the bank, by frame, in a fixed order."""
        addresses = [self._address(turns, most_tokens) for turns in histories]
        found = zip(histories, addresses, self._bank.replies.find(addresses), strict=True)
        missing = {(subject_of(turns), at.entry): turns for turns, at, reply in found if not reply}
        return list(grouped((missing[key] for key in sorted(missing)), subject_of).values())

    def _generate(self, frames: list[list[Turns]], most_tokens: int) -> None:
        self._bank.require_writable()
        images = [row for frame in frames for turns in frame for row in images_in(turns)]
        note_origins(self._bank, images)
        if not (self._is_loaded or self._workers.in_process):
            log.info("Loading %s on %s", self.spec.name, self._workers.devices())
        self._is_loaded, embeddings = True, BankedEmbeddings(self.spec, self._bank)
        if is_banked := self.spec.scorer == "decoder":
            embeddings.fill(images, self._workers, self._load_id)

        def job_of(some: list[list[Turns]]) -> ReplyJob:
            histories = [turns for frame in some for turns in frame]
            keys = {row.image_key for turns in histories for row in images_in(turns) if is_banked}
            known = {key: embeddings[key] for key in keys}
            return ReplyJob(self._load_id, self.spec, histories, most_tokens, known, len(some))

        jobs = map(job_of, pieces(frames, FRAMES_AT_ONCE))
        with progress(f"{self.spec.name} replies", len(frames), "frames") as done:
            for job, replies in self._workers.map(ReplyJob.run, jobs):
                addresses = [self._address(turns, most_tokens) for turns in job.histories]
                self._bank.replies.once(addresses, partial(map, replies.__getitem__))
                done(job.frames)

    def _likeliest(self, rows: Sequence[Row], known: Sequence[str]) -> list[Reply]:
        # Scoring loads the model itself, and there may be no room for two.
        self.release()
        best: dict[str, int] = {}
        for folder in {row.folder for row in rows}:
            of_task = [row for row in rows if row.folder == folder]
            cells, _ = fill(TeacherPass(self.spec, of_task, known), self._bank, self._workers)
            best.update(zip(cells.keys, cells.read().argmin(1), strict=True))
        return [Reply(known[best[row.key]]) for row in rows]

    def _address(self, turns: Turns, limit: int | Sequence[str]) -> Address:
        """Where a reply is banked. `limit` is its most tokens, or the answers that it may be."""
        return Address(
            record=digest([self.spec.recipe, VERSIONS["replying"], subject_of(turns)]),
            entry=digest([content_of(turns), limit]),
            origins=frozenset(origin(row.folder, "all") for row in images_in(turns)),
        )
