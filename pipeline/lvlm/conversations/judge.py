"""The judge score: a language model marks each reply beside its reference, by LLaVA's protocol."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.conversations import USER, Conversation, Exchange, subject_of
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.data.task import origin
from logitbank.pipeline.generation.client import (
    THINKING,
    Asked,
    Client,
    LocalClient,
    Request,
    cached_replies,
    has_failed,
    usable_text,
)
from logitbank.pipeline.lvlm.conversations.writer import facts_of

OVERALL = "all"
BRIEF = """Two assistants replied to a question about a surgical image. You cannot see the image, \
but its labels follow, with boxes in thousandths of its size.

Labels:
{facts}

The conversation so far, which ends with the question:
{asked}

First assistant:
{reference}

Second assistant:
{reply}

Mark each assistant from 1 to 10 for how helpful, relevant, accurate and detailed its reply is. \
Their order must not sway you. On the first line write only the two marks, the first assistant's \
and then the second's, with a space between them. Give your reasons below that line."""
MARKS = re.compile(r"[*_ ]*(\d+(?:\.\d+)?)(?:/10)?[,;*_ ]+(\d+(?:\.\d+)?)(?:/10)?[.*_ ]*")
log = logging.getLogger(__name__)


def to_judge(
    rows: Sequence[Row], conversations: Sequence[Conversation], prompt: str
) -> list[Exchange]:
    """Each reply of the conversations, or without any, each row's answer."""
    exchanges = [
        exchange for conversation in conversations for exchange in conversation.exchanges()
    ]
    return exchanges or [Exchange.of(row, prompt) for row in rows]


def judge_label(judge: Client) -> str:
    return f"the local judge {judge.name}" if isinstance(judge, LocalClient) else judge.name


def marks_in(verdict: str) -> tuple[float, float] | None:
    first_line = THINKING.sub("", verdict).strip().partition("\n")[0].strip()
    if found := MARKS.fullmatch(first_line):
        marks = float(found[1]), float(found[2])
        return marks if all(1 <= mark <= 10 for mark in marks) else None
    return None


# Only the first line is read, but a model that thinks aloud needs room to reach it.
REQUEST = Request(tokens=256, temperature=0.2, suffices=marks_in)


def judge_scores(
    judge: Client,
    rows: Sequence[Row],
    exchanges: Sequence[Exchange],
    replies: Sequence[str],
    bank: Bank,
) -> dict[str, dict[str, Any]]:
    """Overall and for each kind: 100 × the replies' mean mark ÷ the references'."""
    shown = {subject_of(exchange.turns) for exchange in exchanges}
    frames = by_frame(row for row in rows if row.image_key in shown)
    facts = {frame[0].image_key: facts_of(frame) for frame in frames}
    briefs = (
        BRIEF.format(
            facts=facts.get(subject_of(exchange.turns), "None."),
            asked="\n".join(f"{turn.role}: {turn.text}" for turn in exchange.turns),
            reference=exchange.reply,
            reply=reply,
        )
        for exchange, reply in zip(exchanges, replies, strict=True)
    )
    asked = [
        Asked([{"role": USER, "content": brief}], origin(rows[0].folder, "all"), REQUEST)
        for brief in briefs
    ]
    verdicts = cached_replies(judge, asked, bank, "verdicts")
    marks: dict[str, list[tuple[float, float] | None]] = {OVERALL: []}
    for exchange, verdict in zip(exchanges, verdicts, strict=True):
        # Cut off in its first line, "8 10" could be read as "8 1".
        found = marks_in(usable_text(*verdict))
        for kind in {OVERALL, exchange.kind}:
            marks.setdefault(kind, []).append(found)
    if failed := sum(has_failed(judge, REQUEST, verdict) for verdict in verdicts):
        finding = (
            f"{failed} of {len(exchanges)} verdicts of {judge.name} were refused, empty or cut off"
        )
        if failed == len(exchanges):
            raise LogitbankError(f"{finding}. Mend the server or choose another, and run again.")
        log.warning("%s. Running this command again asks only for those.", finding)
    return {kind: _score(of_kind) for kind, of_kind in marks.items()}


def _score(marks: list[tuple[float, float] | None]) -> dict[str, Any]:
    """The judge score. LLaVA counts an unreadable verdict as −1; here it is left out."""
    read = [pair for pair in marks if pair]
    score = 100 * sum(mark for _, mark in read) / sum(ref for ref, _ in read) if read else None
    return {"score": score, "judged": len(read), "unreadable": len(marks) - len(read)}
