"""The stages of a study that write, tune, ask and train."""

import logging
from collections.abc import Sequence
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_json, write_bytes, write_json
from logitbank.cache.keys import digest
from logitbank.pipeline.data.conversations import Exchange, content_of
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.lvlm.cached_generator import CachedGenerator, Said
from logitbank.pipeline.lvlm.conversations.files import as_json
from logitbank.pipeline.lvlm.conversations.judging import to_judge
from logitbank.pipeline.lvlm.conversations.writing import write_about
from logitbank.pipeline.lvlm.grounding.run import (
    Examples,
    Grounding,
    GroundingCheckpoint,
    training_order,
)
from logitbank.pipeline.lvlm.tuning.run import Tuning
from logitbank.pipeline.vlm.adapter import Adapter
from logitbank.stages.continual.step import keep_only
from logitbank.stages.lvlm.project import (
    ADAPTERS,
    BANKED,
    CONVERSATIONS,
    GROUNDING,
    NO_REPLIES,
    REPLIES,
    SAID,
    LvlmProject,
    needed,
)

log = logging.getLogger(__name__)


def write_conversations(study: LvlmProject) -> None:
    with study.bank.replies.carried_in(CONVERSATIONS / BANKED):
        _write_conversations(study)


def _write_conversations(study: LvlmProject) -> None:
    settings = study.params.writer
    writer = study.client(settings, settings.send_images)
    files = [study.written_file(n + 1) for n in range(len(study.tasks))]
    for file, (name, task) in zip(files, study.tasks.items(), strict=True):
        rows = [row for row in task.rows if row.split != "val"]
        talks = write_about(rows, settings.kinds, writer, study.bank) if writer else []
        write_bytes(file, as_json(talks, "qwen-vl", task.folder))
        log.info("%s: %d model-labelled conversations", name, len(talks))
    keep_only(CONVERSATIONS, [*files, CONVERSATIONS / BANKED])


def tune(study: LvlmProject) -> None:
    params, base, rows = study.params, study.vlm(), study.main.split("train")
    talks = study.conversations(params.tasks[0].name, "train")
    for folder in ADAPTERS.glob("[!.]*"):
        Adapter.adopt(folder, study.bank)
    for kind in params.adapters:
        adapter = Tuning(base, kind, params.tuning, params.seed, rows, talks).finished(study.bank)
        adapter.publish(study.adapter_folder(kind), base.files.pinned_name)
    keep_only(ADAPTERS, [study.adapter_folder(kind) for kind in params.adapters])


def judged_exchanges(study: LvlmProject) -> dict[str, list[Exchange]]:
    prompt = study.params.vlm.prompt
    return {
        name: to_judge(task.split("test"), study.conversations(name, "test"), prompt)
        for name, task in study.tasks.items()
        if study.params.judge.model
    }


def cache_replies(study: LvlmProject) -> None:
    with study.bank.replies.carried_in(REPLIES / BANKED):
        _cache_replies(study)


def _cache_replies(study: LvlmProject) -> None:
    """The training rows' too, for the grounding models to train on."""
    record, exchanges = {}, [e for own in judged_exchanges(study).values() for e in own]
    training, known = study.main.split("train"), study.main.answers()
    held_out = [row for _, _, rows in study.held_out() for row in rows]
    for name, spec in study.models().items():
        model, said = CachedGenerator(spec, study.bank), dict[str, list[str]]()
        if name in study.params.adapters:
            replies = model.short_replies(training)
            said = {row.key: [reply, ""] for row, reply in zip(training, replies, strict=True)}
        long = model.replies([exchange.turns for exchange in exchanges])
        said |= {_key(e): [reply, ""] for e, reply in zip(exchanges, long, strict=True)}
        answers = zip(held_out, model.answers(held_out, known), strict=True)
        record[name] = said | {row.key: [own.reply, own.answer] for row, own in answers}
    write_json(SAID, record)


class CachedReplies:
    def __init__(self) -> None:
        self._record: dict[str, Any] = read_json(needed(SAID, "cache-replies"))

    def said(self, model: str, asked: Sequence[Row] | Sequence[Exchange]) -> list[Said]:
        if model == NO_REPLIES:
            return len(asked) * [Said("", "")]
        try:
            return [Said(*self._record[model][_key(one)]) for one in asked]
        except KeyError:
            raise LogitbankError(f"{SAID} is out of date. Run `dvc repro`.") from None

    def texts(self, model: str, asked: Sequence[Row] | Sequence[Exchange]) -> list[str]:
        return [said.reply for said in self.said(model, asked)]


def train_grounding(study: LvlmProject) -> None:
    params, bank, cached = study.params, study.bank, CachedReplies()
    encoder, vit, rows = study.encoder(), study.vit(), training_order(study.main.split("train"))
    examples = Examples.of(rows, encoder, bank)
    for folder in GROUNDING.glob("[!.]*"):
        GroundingCheckpoint.adopt(folder, bank)
    for (model, design), folder in study.groundings().items():
        taught = examples.with_replies(cached.texts(model, rows))
        trained = Grounding(design, params.grounding, params.seed, taught, encoder, vit)
        adapter = None if model == NO_REPLIES else Adapter(study.adapter_folder(model))
        trained.finished(bank).publish(folder, encoder, adapter)
    keep_only(GROUNDING, list(study.groundings().values()))


def _key(asked: Row | Exchange) -> str:
    return asked.key if isinstance(asked, Row) else digest(content_of(asked.turns))
