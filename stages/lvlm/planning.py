"""What `dvc repro` would do in a study. Its writer, its judge and its rivals are left out."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from logitbank.cache.artifact import Artifact
from logitbank.pipeline.data.conversations import asking
from logitbank.pipeline.data.rows import by_frame
from logitbank.pipeline.lvlm.cached_generator import SHORT_TOKENS, CachedGenerator
from logitbank.pipeline.lvlm.grounding.run import (
    Examples,
    Grounding,
    GroundingCheckpoint,
    training_order,
)
from logitbank.pipeline.lvlm.tuning.run import Tuning
from logitbank.pipeline.scoring.estimating import Item, Planner
from logitbank.pipeline.vlm.adapter import Adapter
from logitbank.stages.lvlm.project import BANKED, NO_REPLIES, REPLIES, LvlmProject

Saved = TypeVar("Saved", bound=Artifact)


def plan_study(study: LvlmProject, planner: Planner) -> Iterator[Item]:
    params, base, bank, training = study.params, study.vlm(), study.bank, study.main.split("train")
    rows = [*training, *(row for _, _, own in study.held_out() for row in own)]
    frames, written = by_frame(rows), study.written_file(1).exists()
    talks = study.conversations(params.tasks[0].name, "train", written)
    tunings = [
        Tuning(base, k, params.tuning, params.seed, training, talks) for k in params.adapters
    ]
    tuned = {
        tuning.kind: _kept(Adapter, tuning.key, study.adapter_folder(tuning.kind), study)
        for tuning in tunings
    }
    bank.replies.adopt(REPLIES / BANKED)
    asked = [asking(row, base.prompt) for row in rows]
    unasked = {
        kind: len(
            CachedGenerator(replace(base, adapter=adapter), bank).lacking(asked, SHORT_TOKENS)
        )
        if adapter or kind == "none"
        else len(frames)
        for kind, adapter in tuned.items()
    }
    to_tune = [tuning for tuning in tunings if tuning.kind != "none" and not tuned[tuning.kind]]
    seen = {
        key.decode()
        for shard in bank.partition(base.vision_fingerprint).shards()
        for key in shard.keys
    }
    needed = frames if any(unasked.values()) else []
    unseen = sum(frame[0].image_key not in seen for frame in needed)

    rates: dict[str, float] = {}
    if planner.trial and needed:
        from logitbank.pipeline.lvlm.timing_probes import seconds_a_frame

        rates = seconds_a_frame(base, frames[:2], to_tune)

    def item(stage: str, unit: str, total: int, to_do: int, rate: str) -> Item:
        seconds = to_do * rates[rate] if rate in rates else None
        return Item(stage, unit, total - to_do, to_do, seconds if to_do else 0.0)

    yield item("vision tower", "images", len(frames), unseen, "seeing")
    for tuning in (tuning for tuning in tunings if tuning.kind != "none"):
        passes = len(tuning.frames) * params.tuning.epochs
        to_do = 0 if tuned[tuning.kind] else passes
        yield item(f"tune-lvlm: {tuning.kind}", "frames × epochs", passes, to_do, tuning.kind)
    for kind, count in unasked.items():
        yield item(f"cache-replies: {kind}", "frames", len(frames), count, "replying")
    yield (features := planner.features("train-grounding: features", study.encoder(), rows))
    ready: dict[str, Adapter | None] = {NO_REPLIES: None} | {
        k: a for k, a in tuned.items() if not unasked[k]
    }
    total = len(study.groundings())
    to_train = total if features.to_do else total - _grounded(study, ready)
    if planner.trial and to_train:
        from logitbank.pipeline.lvlm.timing_probes import seconds_a_grounding

        rates["grounding"] = seconds_a_grounding(params.grounding, params.features.grid, training)
    yield item("train-grounding", "models", total, to_train, "grounding")


def _grounded(study: LvlmProject, ready: Mapping[str, Adapter | None]) -> int:
    """How many grounding models are trained, of those whose replies are all in the bank."""
    params, encoder, rows = study.params, study.encoder(), training_order(study.main.split("train"))
    examples, count = Examples.of(rows, encoder, study.bank), 0
    base, vit = study.vlm(), study.vit()
    for (model, design), folder in study.groundings().items():
        if model in ready:
            generator = CachedGenerator(replace(base, adapter=ready[model]), study.bank)
            taught = (
                examples.with_replies(generator.short_replies(rows))
                if model != NO_REPLIES
                else examples
            )
            key = Grounding(design, params.grounding, params.seed, taught, encoder, vit).key
            count += bool(_kept(GroundingCheckpoint, key, folder, study))
    return count


def _kept(kind: type[Saved], key: str, published: Path, study: LvlmProject) -> Saved | None:
    found = map(kind.whole, [published, study.bank.run(key)])
    return next((saved for saved in found if saved and saved.run == key), None)
