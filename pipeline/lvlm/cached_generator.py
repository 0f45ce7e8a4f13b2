"""A VLM's replies, each asked for only once, and the answers that they give."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from logitbank.cache.bank import Bank
from logitbank.cache.keys import digest
from logitbank.pipeline.data.conversations import Turn, asking, content_of, images_in, subject_of
from logitbank.pipeline.data.rows import Row, answer_name, pieces
from logitbank.pipeline.data.task import origin, origin_of
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.filling import fill, note_origins
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.versions import VERSIONS
from logitbank.pipeline.vlm.adapter import Adapter

if TYPE_CHECKING:
    from logitbank.pipeline.vlm.generators import PlainGenerator, TrieGenerator

SHORT_TOKENS, LONG_TOKENS = 24, 256
FRAMES_AT_ONCE = 16
Talk = Sequence[Turn]


@dataclass(frozen=True)
class Said:
    reply: str
    answer: str


def generator_for(spec: VlmSpec) -> "TrieGenerator | PlainGenerator":
    from logitbank.pipeline.vlm.generators import PlainGenerator, TrieGenerator
    from logitbank.pipeline.vlm.image_encoder import ImageEncoder

    vlm = spec.loaded()
    return (
        TrieGenerator(vlm, ImageEncoder(vlm, spec.seen))
        if spec.scorer == "decoder"
        else PlainGenerator(vlm)
    )


def as_tuned(model: str, bank: Bank | None) -> VlmSpec:
    """An adapter runs at the precision that it was tuned at."""
    precision = Adapter(model).about["precision"] if Adapter.is_at(model) else "float32"
    return VlmSpec.find(model, precision=precision, bank=bank)


def named_answer(reply: str, known: Sequence[str]) -> str | None:
    name = answer_name(reply)
    return next((form for form in (name, name.rstrip(".! ")) if form in known), None)


class CachedGenerator:
    """The model is loaded only if the bank lacks a reply."""

    def __init__(self, spec: VlmSpec, bank: Bank) -> None:
        self.spec, self._bank = spec, bank
        self._records: dict[str, dict[str, Any]] = {}

    def short_replies(self, rows: Sequence[Row]) -> list[str]:
        return self.replies([asking(row, self.spec.prompt) for row in rows], SHORT_TOKENS)

    def answers(self, rows: Sequence[Row], known: Sequence[str]) -> list[Said]:
        """Where a reply is none of the known answers, the one with the lowest V stands in.

        An untuned model is then not marked down for its wording.
        """
        replies = self.short_replies(rows)
        named = [named_answer(reply, known) for reply in replies]
        likeliest: dict[str, str] = {}
        if vague := [row for row, name in zip(rows, named, strict=True) if name is None]:
            # One copy of the model at a time.
            vars(self).pop("_generator", None)
            for folder in {row.folder for row in vague}:
                own = [row for row in vague if row.folder == folder]
                cells, _ = fill(self._bank, self.spec, own, known, origin_of(own), Workers())
                best = zip(own, cells.read().argmin(1), strict=True)
                likeliest |= {row.key: known[n] for row, n in best}
        return [
            Said(reply, name or likeliest[row.key])
            for row, reply, name in zip(rows, replies, named, strict=True)
        ]

    def replies(self, talks: Sequence[Talk], most_tokens: int = LONG_TOKENS) -> list[str]:
        if lacking := self.lacking(talks, most_tokens):
            self._bank.require_writable()
            note_origins(self._bank, (row for talk in talks for row in images_in(talk)))
            self._bank_embeddings([talk for own in lacking.values() for talk in own.values()])
            with progress(f"{self.spec.name} replies", len(lacking), "frames") as done:
                for some in pieces(lacking.items(), FRAMES_AT_ONCE):
                    self._ask(dict(some), most_tokens)
                    done(len(some))
        return [self._kept(subject_of(talk))["replies"][_key(talk, most_tokens)] for talk in talks]

    def lacking(self, talks: Sequence[Talk], most_tokens: int) -> dict[str, dict[str, Talk]]:
        """The talks with no reply in the bank, by frame and key, in a fixed order."""
        frames: dict[str, dict[str, Talk]] = {}
        keyed = {(subject_of(talk), _key(talk, most_tokens)): talk for talk in talks}
        for subject, key in sorted(keyed):
            if key not in self._kept(subject)["replies"]:
                frames.setdefault(subject, {})[key] = keyed[subject, key]
        return frames

    @cached_property
    def _generator(self) -> "TrieGenerator | PlainGenerator":
        return generator_for(self.spec)

    def _bank_embeddings(self, talks: Sequence[Talk]) -> None:
        from logitbank.pipeline.scoring.image_embeddings import bank_embeddings

        if images := getattr(self._generator, "images", None):
            bank_embeddings(images, (row for talk in talks for row in images_in(talk)))

    def _ask(self, frames: dict[str, dict[str, Talk]], most_tokens: int) -> None:
        talks = {key: talk for own in frames.values() for key, talk in own.items()}
        written = self._generator.reply(list(talks.values()), most_tokens)
        replies = {key: text for key, (text, _) in zip(talks, written, strict=True)}
        for subject, own in frames.items():
            kept = self._kept(subject)
            sources = {origin(row.folder, "all") for t in own.values() for row in images_in(t)}
            record = {
                "replies": kept["replies"] | {key: replies[key] for key in own},
                "origins": sorted(sources.union(kept["origins"])),
            }
            self._bank.replies.put(self._record_key(subject), record)
            self._records[subject] = record

    def _record_key(self, subject: str) -> str:
        return digest([self.spec.recipe, VERSIONS["replying"], subject])

    def _kept(self, subject: str) -> dict[str, Any]:
        if subject not in self._records:
            record = self._bank.replies.get(self._record_key(subject))
            self._records[subject] = record or {"replies": {}, "origins": []}
        return self._records[subject]


def _key(talk: Talk, most_tokens: int) -> str:
    return digest([content_of(talk), most_tokens])
