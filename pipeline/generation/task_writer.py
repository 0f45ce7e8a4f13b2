"""From passages to a task of model-labelled rows."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import write_bytes
from logitbank.cache.keys import file_digest
from logitbank.pipeline.data.images.stills import copy_of
from logitbank.pipeline.data.splits.draw import splits_by_group
from logitbank.pipeline.data.task import new_task, origin, write_rows
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.generation.client import (
    REFUSED,
    REMEDY,
    Asked,
    Client,
    Refusal,
    cached_replies,
    has_failed,
)
from logitbank.pipeline.generation.pairs import (
    REQUEST,
    Candidate,
    Examples,
    candidates,
    conversation,
)
from logitbank.pipeline.generation.passages import Passage

REJECTED = "rejected.jsonl"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Counts:
    """What was kept and rejected. Its fields are the keys of `generate-qa --json`."""

    replies: int
    usable_replies: int
    rows: int
    rejected: dict[str, int]  # by reason


def generate_task(
    passages: Sequence[Passage],
    client: Client,
    examples: Examples,
    labels: Sequence[str],
    out: Path,
    bank: Bank,
) -> Counts:
    """Write the task, and return the counts of what was kept and rejected."""
    source = origin(out, "all")
    asked = [Asked(conversation(p.text, examples, labels), source, REQUEST) for p in passages]
    replies = cached_replies(client, asked, bank, "passages")
    accepted, rejected = [], []
    for passage, reply in zip(passages, replies, strict=True):
        found = list(candidates(reply.text, reply.ended, passage.text, examples, labels))
        if good := [pair for pair in found if not pair.fault]:
            accepted.append((passage, good))
        context = {"source_text": passage.text, "reply": reply.text}
        fault = REFUSED if isinstance(reply, Refusal) else "no pair in the reply"
        for pair in found or [Candidate("", "", fault)]:
            if pair.fault:
                rejected.append(asdict(pair) | context)
    if failed := sum(has_failed(client, REQUEST, reply) for reply in replies):
        log.warning(
            "%s refused, empty or cut off. Running this command again asks only for those.",
            counted(failed, "reply was", "replies were"),
        )

    counts = Counts(
        replies=len(passages),
        usable_replies=len(accepted),
        rows=sum(len(passage.images) * len(pairs) for passage, pairs in accepted),
        rejected=dict(Counter(record["fault"] for record in rejected)),
    )
    review = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in rejected).encode()
    note = {"labels": "model-labelled", "model": client.name, **asdict(counts)}
    with new_task(out, note) as draft:
        write_bytes(draft / REJECTED, review)
        if accepted:
            write_rows(draft, _rows(accepted, client.name, draft))
        elif (out / "qa.csv").exists():
            raise LogitbankError(
                f"No reply was usable ({counts.rejected}), so {out} is unchanged. {REMEDY}"
            )
    if not accepted:
        raise LogitbankError(f"No reply was usable: see {out / REJECTED}. {REMEDY}")
    return counts


def _rows(
    accepted: Sequence[tuple[Passage, list[Candidate]]], model: str, draft: Path
) -> list[dict[str, str]]:
    given = {passage.group: passage.split for passage, _ in accepted if passage.split}
    splits = given | splits_by_group({passage.group for passage, _ in accepted} - given.keys())
    rows = []
    (draft / "images").mkdir()
    for passage, pairs in accepted:
        for source in passage.images:
            content, suffix = copy_of(source)
            image = f"images/{source.stem}-{file_digest(source)[:8]}{suffix or source.suffix}"
            (draft / image).write_bytes(content)
            about = {"split": passage.split or splits[passage.group], "group": passage.group}
            about |= {"labelled_by": f"model-labelled: {model}", "source_text": passage.text}
            rows += [
                {"image": image, "question": p.question, "answer": p.answer, **about} for p in pairs
            ]
    return rows
