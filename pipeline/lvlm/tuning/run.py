"""Stage one: what an adapter is tuned on. A finished one is kept in the bank, by content."""

import logging
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain
from operator import methodcaller
from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.pipeline.data.conversations import (
    Conversation,
    Exchange,
    content_of,
    images_in,
    subject_of,
)
from logitbank.pipeline.data.rows import SPLITS, Row, grouped, in_split
from logitbank.pipeline.data.splits.likeness import repeats
from logitbank.pipeline.lvlm.optimiser import Fit
from logitbank.pipeline.lvlm.settings import AdamWSettings, TuningSettings
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.fill import note_origins
from logitbank.pipeline.scoring.jobs import unload
from logitbank.pipeline.scoring.tower import BankedEmbeddings
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.training.once import TrainedOnce
from logitbank.pipeline.versions import training_code
from logitbank.pipeline.vlm.adapters.adapter import Adapter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning(TrainedOnce[Adapter]):
    base: VlmSpec
    kind: str
    settings: TuningSettings
    seed: int
    rows: Sequence[Row]
    conversations: Sequence[Conversation]
    result = Adapter

    def __post_init__(self) -> None:
        require_tunable(self.base)
        if not self.rows and not self.conversations:
            raise LogitbankError("There is nothing to tune on: no training row or conversation.")

    @cached_property
    def frames(self) -> list[list[Exchange]]:
        """What is said about each image, in an order that depends on content alone."""
        exchanges = [Exchange.of(row, self.base.prompt) for row in self.rows]
        exchanges += [
            exchange for conversation in self.conversations for exchange in conversation.exchanges()
        ]
        frames = grouped(sorted(exchanges, key=_identity), lambda said: subject_of(said.turns))
        return [frames[key] for key in sorted(frames)]

    @property
    def images(self) -> list[Row]:
        shown = (images_in(conversation.turns) for conversation in self.conversations)
        return [*self.rows, *chain.from_iterable(shown)]

    @cached_property
    def about(self) -> dict[str, Any]:
        tuned = self.kind != "none"
        keys = {row.key for row in self.rows}.union(
            *(conversation.rows for conversation in self.conversations)
        )
        return {
            **tuning_record(self.base, self.kind, self.settings, self.seed),
            "answers": sorted({row.answer for row in self.rows}),
            "held_images": sorted({row.image_key for row in self.images if tuned}),
            "held_rows": sorted(keys) if tuned else [],
        }

    @cached_property
    def key(self) -> str:
        said = [[_identity(exchange) for exchange in frame] for frame in self.frames]
        return digest([training_code("tuning", "tuning"), self.base.recipe, self.about, said])

    def train(self, out: Path, bank: Bank) -> dict[str, Any]:
        note_origins(bank, self.images)
        if self.kind == "none":
            return self.about
        from logitbank.pipeline.lvlm.tuning.trainer import tune

        unfinished, shape = bank.unfinished(self.key), self.settings.shape(self.kind)
        fit = Fit(self.kind, self.settings, self.seed, unfinished, self.about["held_images"])
        embeddings = BankedEmbeddings(self.base, bank)
        ran = tune(self.base, shape, self.frames, embeddings, fit, self.settings.checkpointing, out)
        signatures = {row.image_key: row.signature for row in self.images}
        return self.about | {"signatures": dict(sorted(signatures.items()))} | ran


def tune_all(tunings: Sequence[Tuning], bank: Bank, workers: Workers) -> list[Adapter]:
    """Each tuning's adapter. Workers share the vision tower's pass, and then tune one each."""
    new = [one for one in tunings if one.kind != "none" and not one.kept(bank.run(one.key))]
    if new and not workers.in_process:
        log.info("Tuning on %s", workers.devices())
        bank.require_writable()
        load_id = uuid.uuid4().hex
        try:
            for tuning in new:
                note_origins(bank, tuning.images)
                BankedEmbeddings(tuning.base, bank).fill(tuning.images, workers, load_id)
        finally:
            workers.everywhere(unload, load_id)
        list(workers.map(methodcaller("finished", bank), new))
    return [tuning.finished(bank) for tuning in tunings]


def tuning_record(base: VlmSpec, kind: str, settings: TuningSettings, seed: int) -> dict[str, Any]:
    """What an adapter says of how it was tuned, apart from its data."""
    return {
        "base": base.files.digests,
        "precision": base.precision,
        "prompt": base.prompt,
        "shape": asdict(settings.shape(kind)),
        "training": settings.model_dump(include=set(AdamWSettings.model_fields)),
        "seed": seed,
        **({"image_tokens": base.image_tokens} if base.image_tokens else {}),
    }


def require_tunable(base: VlmSpec) -> None:
    if base.adapter or base.peft:
        raise LogitbankError(f"{base.name} is tuned already. Name the model that it came from.")
    if base.scorer != "decoder" or base.files.config.get("model_type") == "gemma3":
        raise LogitbankError(
            f"{base.name} cannot be tuned. Choose Qwen2-VL, Qwen2.5-VL, Qwen3-VL, SmolVLM, "
            "Idefics3 or LLaVA with Llama, with its chat template."
        )
    if base.precision not in ("float32", "bfloat16"):
        raise LogitbankError("Tuning needs the precision float32 or bfloat16.")


def conversations_in(
    conversations: Iterable[Conversation], rows: Sequence[Row], split: str, otherwise: str = "train"
) -> list[Conversation]:
    """The conversations of a split. One about a held-out image is held out, whatever it says.

    Those to be trained on are refused if their other images repeat the test images.
    """
    splits: dict[str, set[str]] = {}
    for row in rows:
        splits.setdefault(row.image_key, set()).add(row.split)

    def split_of(conversation: Conversation) -> str:
        found = {s for row in images_in(conversation.turns) for s in splits.get(row.image_key, ())}
        return next((s for s in reversed(SPLITS) if s in found | {conversation.split}), otherwise)

    chosen = [conversation for conversation in conversations if split_of(conversation) == split]
    outside = [row for c in chosen for row in images_in(c.turns) if row.image_key not in splits]
    if split == "train" and (pairs := repeats(in_split(rows, "test"), outside)):
        raise LogitbankError(
            f"The conversations' images repeat test images, so scores would be too high: "
            f"{pairs[0][1].image} is nearly the same as {pairs[0][0].image}. Leave out the "
            "conversations about test videos and patients, or give them the `split` test."
        )
    return chosen


def _identity(exchange: Exchange) -> str:
    return digest([content_of(exchange.turns), exchange.reply])
