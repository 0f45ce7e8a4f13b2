"""What `dvc repro` would do in a study. Its writer, its judge and its rivals are left out."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.conversations import asking
from logitbank.pipeline.data.rows import by_frame
from logitbank.pipeline.lvlm.adapter import Adapter
from logitbank.pipeline.lvlm.answering import SHORT_TOKENS, Answerer
from logitbank.pipeline.lvlm.tuning import Tuning
from logitbank.pipeline.planning import Item, Planner
from logitbank.stages.study.study import Study


def plan_study(study: Study, planner: Planner) -> Iterator[Item]:
    params, base, bank, training = study.params, study.vlm(), study.bank, study.main.split("train")
    rows = [*training, *(row for _, _, own in study.held_out() for row in own)]
    frames, talks = by_frame(rows), []
    with suppress(LogitbankError):
        talks = study.conversations(params.tasks[0].name, "train")
    tunings = [
        Tuning(base, k, params.tuning, params.seed, training, talks) for k in params.adapters
    ]
    tuned = {tuning.kind: _finished(study, tuning) for tuning in tunings}
    asked = [asking(row, base.prompt) for row in rows]
    unasked = {
        kind: len(Answerer(replace(base, adapter=adapter), bank).lacking(asked, SHORT_TOKENS))
        if adapter or kind == "none"
        else len(frames)
        for kind, adapter in tuned.items()
    }
    to_tune = [tuning for tuning in tunings if tuning.kind != "none" and not tuned[tuning.kind]]
    seen = {
        key.decode()
        for batch in bank.shelf(base.vision_fingerprint).batches()
        for key in batch.keys
    }
    needed = frames if any(unasked.values()) else []
    unseen = sum(frame[0].image_key not in seen for frame in needed)

    rates: dict[str, float] = {}
    if planner.trial and needed:
        from logitbank.pipeline.lvlm.trials import seconds_a_frame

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
    yield planner.features("train-grounding: features", study.encoder(), rows)


def _finished(study: Study, tuning: Tuning) -> Adapter | None:
    places = study.adapter_folder(tuning.kind), study.bank.run(tuning.key)
    return next((a for a in map(Adapter.whole, places) if a and a.run == tuning.key), None)
