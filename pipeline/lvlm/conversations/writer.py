"""Having a language model write conversations about a task's frames, from their labels."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, product
from typing import Final

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.values import Reply
from logitbank.pipeline.data.boxes import boxes_of
from logitbank.pipeline.data.conversations import ASSISTANT, USER, Conversation, Turn
from logitbank.pipeline.data.rows import Row, by_frame, in_fixed_order, in_split
from logitbank.pipeline.data.tables.chat_records import IMAGE_MARK
from logitbank.pipeline.data.task import origin
from logitbank.pipeline.defaults import ConversationKind
from logitbank.pipeline.generation.client import (
    REFUSED,
    REMEDY,
    THINKING,
    Asked,
    Client,
    Messages,
    Refusal,
    Request,
    cached_replies,
)

DESCRIPTION: Final = "detailed description"
REPLY_TOKENS = 512
SETTING = (
    "Below are the labels of a surgical image: questions, their answers, and boxes as "
    "(left,top),(right,bottom) in thousandths of the image. Write as one who is looking at the "
    "image. State nothing that the labels or the image do not show, and mention neither the "
    "labels nor their numbers. "
)
FORM = 'Write each question as a line "Q: ...", and its answer as a line "A: ...".'
EXAMPLE_FACTS = (
    "Where is the stapler? right-top, in the box (610,40),(980,420)\n"
    "What is the state of the stapler? idle\nWhat organ is being operated on? bowel"
)
# Each kind's instruction, and its reply for the example.
KINDS: dict[ConversationKind, tuple[str, str]] = {
    "conversation": (
        f"Write a conversation of two to four short questions and answers. {FORM}",
        "Q: Which organ is in view?\nA: The bowel is.\nQ: Is any instrument near it?\n"
        "A: Yes, a stapler at the upper right, which is not in use.",
    ),
    DESCRIPTION: (
        "Describe the scene in one detailed paragraph.",
        "The view is of an operation on the bowel. A stapler reaches in from the upper right and "
        "takes up much of that corner. It is idle, and holds no tissue.",
    ),
    "complex reasoning": (
        f"Write one question that takes reasoning, and an answer that argues its case. {FORM}",
        "Q: Is the bowel being divided at this moment?\nA: It is not. The stapler at the upper "
        "right is the instrument that could divide it, and that is idle.",
    ),
}
REQUESTS_TO_DESCRIBE = (
    "Describe this surgical scene in detail.",
    "What can be seen in this image? Be thorough.",
    "Give a full account of the instruments and tissue in view.",
)
SPEAKER = re.compile(r"(?im)(?:^|(?<=[?.!]) )[ \d.)*_\-]*(Q|A)(?:uestion|nswer)? ?\d*[*_ ]*:[*_ ]*")
log = logging.getLogger(__name__)


def facts_of(rows: Sequence[Row]) -> str:
    """A frame's labels, for a model to read."""
    rows = in_fixed_order(rows)
    lines = []
    for row, box in zip(rows, boxes_of(rows), strict=True):
        place = ", in the box ({},{}),({},{})"
        corners = place.format(*(min(999, round(1000 * c)) for c in box)) if row.box else ""
        lines.append(f"{row.question} {row.answer}{corners}")
    return "\n".join(dict.fromkeys(lines))


def write_about(
    rows: Sequence[Row], kinds: Sequence[ConversationKind], client: Client, bank: Bank
) -> list[Conversation]:
    """One conversation of each kind for each frame and split, but for unusable replies."""
    splits = sorted({row.split for row in rows})
    frames = [frame for split in splits for frame in by_frame(in_split(rows, split))]
    jobs = list(product(zip(frames, map(facts_of, frames), strict=True), kinds))
    asked = [
        Asked(
            _messages(kind, facts),
            origin(row.folder, "all"),
            Request(REPLY_TOKENS, image=row if client.takes_images else None),
        )
        for ((row, *_), facts), kind in jobs
    ]
    replies = cached_replies(client, asked, bank, "replies")
    conversations, rejected = [], Counter[str]()
    for ((frame, _), kind), reply in zip(jobs, replies, strict=True):
        row = frame[0]
        pairs = _pairs(kind, THINKING.sub("", reply.text).strip(), row)
        if fault := _fault(kind, reply, pairs):
            rejected[fault] += 1
        else:
            name = f"{row.image_key[:12]}-{row.split}-{kind.replace(' ', '-')}"
            label = f"model-labelled: {client.name}"
            keys = tuple(sorted({labelled.key for labelled in frame}))
            conversations.append(
                Conversation(name, _turns(row, pairs), kind, row.split, label, keys)
            )
    for fault, count in rejected.items():
        log.warning("Rejected %d of %d replies: %s", count, len(jobs), fault)
    if not conversations:
        raise LogitbankError(f"No reply of {client.name} was usable. {REMEDY}")
    return conversations


def _messages(kind: ConversationKind, facts: str) -> Messages:
    instruction, example = KINDS[kind]
    return [
        {"role": USER, "content": f"{SETTING}{instruction}\n\nLabels:\n{EXAMPLE_FACTS}"},
        {"role": ASSISTANT, "content": example},
        {"role": USER, "content": f"Now another image. {instruction}\n\nLabels:\n{facts}"},
    ]


def _pairs(kind: str, reply: str, row: Row) -> list[tuple[str, str]]:
    if kind == DESCRIPTION:
        asked = REQUESTS_TO_DESCRIBE[int(row.image_key, 16) % len(REQUESTS_TO_DESCRIBE)]
        return [(asked, reply)] if reply else []
    _, *parts = SPEAKER.split(reply)
    said = [(who.upper(), text.strip()) for who, text in zip(parts[::2], parts[1::2], strict=True)]
    pairs = {
        question: answer
        for (first, question), (second, answer) in pairwise(said)
        if (first, second) == ("Q", "A") and question and answer
    }
    return list(pairs.items())[: None if kind == "conversation" else 1]


def _fault(kind: ConversationKind, reply: Reply, pairs: list[tuple[str, str]]) -> str | None:
    faults = {
        REFUSED: isinstance(reply, Refusal),
        "cut off": not reply.ended,
        "not in the form asked for": not pairs,
        "holds an image mark": IMAGE_MARK.search(reply.text),
        "copied from the example": any(len(a) > 40 and a in KINDS[kind][1] for _, a in pairs),
    }
    return next((name for name, holds in faults.items() if holds), None)


def _turns(image: Row, pairs: list[tuple[str, str]]) -> tuple[Turn, ...]:
    turns: list[Turn] = []
    for question, answer in pairs:
        turns += [
            Turn(USER, (question,) if turns else (image, question)),
            Turn(ASSISTANT, (answer,)),
        ]
    return tuple(turns)
