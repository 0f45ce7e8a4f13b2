"""Asking for question-answer pairs by example, and sifting the reply."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import (
    MOST_ANSWER_CHARACTERS,
    MOST_QUESTION_CHARACTERS,
    answer_name,
    tidy,
)
from logitbank.pipeline.data.tables.table import sound_records
from logitbank.pipeline.generation.client import Messages, Request, usable_text

Examples = Mapping[str, Sequence[tuple[str, str]]]
EXAMPLES: Examples = {
    "A grasper lifts the gallbladder while the hook divides the tissue beneath it.": [
        ("Which organ is being lifted?", "gallbladder"),
        ("Is the hook being used?", "yes"),
    ],
    "The needle driver closes the bladder with a running suture. No clips are placed.": [
        ("What is the state of the needle driver?", "suturing"),
        ("Are clips being placed?", "no"),
    ],
    "Scissors enter from the left and cut the adhesions around the spleen.": [
        ("Which instrument is cutting the adhesions?", "scissors"),
        ("From which side do the scissors enter?", "left"),
    ],
}
ANSWER_WORDS = 5
# "Q: …" and "A: …", with whatever numbers, bullets and bold type a model likes to add.
PAIR = re.compile(
    r"\bQ(?:uestion)? ?\d*[*_ ]*:[*_ ]*(.+?)[\s*_\-]*\bA(?:nswer)? ?\d*[*_ ]*:[*_ ]*(.*)",
    re.IGNORECASE,
)
NEXT_QUESTION = re.compile(r" (?=Q(?:uestion)? ?\d*[*_ ]*:)", re.IGNORECASE)
REQUEST = Request(suffices=PAIR.search)


@dataclass(frozen=True)
class Candidate:
    question: str
    answer: str
    fault: str | None = None


def read_examples(path: Path) -> Examples:
    examples: dict[str, list[tuple[str, str]]] = {}
    for record in sound_records(path, ("description", "question", "answer")):
        description, question, answer = map(tidy, record.cells.values())
        examples.setdefault(description, []).append((question, answer))
    if not examples:
        raise LogitbankError(f"{path} has no examples.")
    return examples


def conversation(text: str, examples: Examples, labels: Sequence[str]) -> Messages:
    """The messages that ask for pairs. Examples are turns, which small models follow best."""
    rule = f"must be one of: {'; '.join(labels)}" if labels else "is one to three words"
    instruction = (
        "Write questions about a surgical image that its description answers, each as a line "
        f'"Q: ..." and then a line "A: ...". Ask only about what can be seen. An answer {rule}.\n\n'
    )
    allowed, messages = set(map(answer_name, labels)), []
    for description, pairs in examples.items():
        shown = [f"Q: {q}\nA: {a}" for q, a in pairs if not labels or answer_name(a) in allowed]
        if shown:
            messages.append({"role": "user", "content": f"Description: {description}"})
            messages.append({"role": "assistant", "content": "\n".join(shown)})
    messages.append({"role": "user", "content": f"Description: {text}"})
    # Not as a system turn, which some chat templates refuse.
    messages[0]["content"] = instruction + messages[0]["content"]
    return messages


def candidates(
    reply: str, ended: bool, text: str, examples: Examples, labels: Sequence[str]
) -> Iterator[Candidate]:
    """The reply's distinct pairs, each with the reason to reject it, if there is one."""
    whole = NEXT_QUESTION.sub("\n", usable_text(reply, ended))
    found = [(tidy(q).strip("*"), _spelled(a, labels)) for q, a in PAIR.findall(whole)]
    pairs = {(q.lower(), answer_name(a)): (q, a) for q, a in found}
    for question, answer in pairs.values():
        faults = {
            "not a question": not question.endswith(("?", "\uff1f", "\u061f")),
            "question too long": len(question) > MOST_QUESTION_CHARACTERS,
            "no answer": not answer_name(answer),
            "answer not on the list": bool(labels) and answer not in labels,
            "answer too long": not labels
            and (len(answer.split()) > ANSWER_WORDS or len(answer) > MOST_ANSWER_CHARACTERS),
            "two answers to one question": sum(q == question.lower() for q, _ in pairs) > 1,
            "copied from an example": _is_copied(question, answer, text, examples),
        }
        fault = next((name for name, holds in faults.items() if holds), None)
        yield Candidate(question, answer, fault)


def _spelled(answer: str, labels: Sequence[str]) -> str:
    """The answer without the model's punctuation, and as the user spells it."""
    names = [answer_name(answer), answer_name(answer_name(answer).strip("*\"' "))]
    return next((label for label in labels if answer_name(label) in names), names[1])


def _is_copied(question: str, answer: str, text: str, examples: Examples) -> bool:
    """Whether the pair is an example's, about things that this text does not mention."""

    def words(of: str) -> set[str]:
        return set(re.findall(r"\w{4,}", of.lower()))

    return any(
        (q.lower(), answer_name(a)) == (question.lower(), answer_name(answer))
        and words(f"{q} {a}") & words(description) - words(text)
        for description, pairs in examples.items()
        for q, a in pairs
    )
