"""A VLM's replies, each asked for only once, and the answers that they give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from logitbank.cache.bank import Bank
from logitbank.cache.keys import digest
from logitbank.cache.replies import Address
from logitbank.cache.values import Reply
from logitbank.pipeline.data.conversations import Turn, asking, content_of, images_in, subject_of
from logitbank.pipeline.data.rows import Row, answer_name, pieces
from logitbank.pipeline.data.task import origin
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.scoring.filling import TeacherPass, fill, note_origins
from logitbank.pipeline.scoring.image_embeddings import BankedEmbeddings
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.versions import VERSIONS
from logitbank.pipeline.vlm.adapter import Adapter

if TYPE_CHECKING:
    from logitbank.pipeline.vlm.generators import PlainGenerator, TrieGenerator
    from logitbank.pipeline.vlm.model import LoadedVlm

SHORT_TOKENS, LONG_TOKENS = 24, 256
FRAMES_AT_ONCE = 16
Turns = Sequence[Turn]


@dataclass(frozen=True)
class Said:
    reply: str
    answer: str


def generator_for(
    spec: VlmSpec, vlm: "LoadedVlm", embeddings: BankedEmbeddings | None = None
) -> "TrieGenerator | PlainGenerator":
    from logitbank.pipeline.vlm.generators import PlainGenerator, TrieGenerator
    from logitbank.pipeline.vlm.image_encoder import ImageEncoder

    if spec.scorer == "decoder":
        return TrieGenerator(vlm, ImageEncoder(vlm, embeddings))
    return PlainGenerator(vlm)


def as_tuned(model: str, bank: Bank | None) -> VlmSpec:
    """An adapter runs at the precision that it was tuned at."""
    precision = Adapter(model).about["precision"] if Adapter.is_at(model) else "float32"
    return VlmSpec.find(model, precision=precision, memo=bank)


def named_answer(reply: str, known: Sequence[str]) -> str | None:
    name = answer_name(reply)
    return next((form for form in (name, name.rstrip(".! ")) if form in known), None)


class CachedGenerator:
    """The model is loaded only if the bank lacks a reply."""

    def __init__(self, spec: VlmSpec, bank: Bank) -> None:
        self.spec, self._bank = spec, bank
        self._vlm: LoadedVlm | None = None

    def short_replies(self, rows: Sequence[Row]) -> list[str]:
        return self.replies([asking(row, self.spec.prompt) for row in rows], SHORT_TOKENS)

    def answers(self, rows: Sequence[Row], known: Sequence[str]) -> list[Said]:
        """Where a reply is none of the known answers, the one with the lowest V stands in.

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
        frames: dict[str, list[Turns]] = {}
        for subject, entry in sorted(missing):
            frames.setdefault(subject, []).append(missing[subject, entry])
        return list(frames.values())

    def _generate(self, frames: list[list[Turns]], most_tokens: int) -> None:
        self._bank.require_writable()
        images = [row for frame in frames for turns in frame for row in images_in(turns)]
        note_origins(self._bank, images)
        self._vlm = self._vlm or self.spec.loaded()
        embeddings = BankedEmbeddings(self.spec, self._bank)
        generator = generator_for(self.spec, self._vlm, embeddings)
        if self.spec.scorer == "decoder":
            embeddings.filled(self._vlm, images)

        def ask(histories: list[Turns]) -> None:
            self._bank.replies.once(
                [self._address(turns, most_tokens) for turns in histories],
                lambda missing: generator.reply([histories[n] for n in missing], most_tokens),
            )

        with progress(f"{self.spec.name} replies", len(frames), "frames") as done:
            for some in pieces(frames, FRAMES_AT_ONCE):
                ask([turns for frame in some for turns in frame])
                done(len(some))

    def _likeliest(self, rows: Sequence[Row], known: Sequence[str]) -> list[Reply]:
        # Scoring loads the model itself, and there may be no room for two.
        self._vlm = None
        best: dict[str, int] = {}
        for folder in {row.folder for row in rows}:
            own = [row for row in rows if row.folder == folder]
            cells, _ = fill(TeacherPass(self.spec, own, known), self._bank)
            best.update(zip(cells.keys, cells.read().argmin(1), strict=True))
        return [Reply(known[best[row.key]]) for row in rows]

    def _address(self, turns: Turns, limit: int | Sequence[str]) -> Address:
        """`limit` is the most tokens that the reply may have, or the answers that it may be."""
        return Address(
            record=digest([self.spec.recipe, VERSIONS["replying"], subject_of(turns)]),
            entry=digest([content_of(turns), limit]),
            origins=frozenset(origin(row.folder, "all") for row in images_in(turns)),
        )
