"""A row, which is one question about one image, and the limits on a task's rows."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, get_args

from logitbank.cache.keys import question_key, row_key
from logitbank.pipeline.defaults import Split
from logitbank.pipeline.portable.words import tidy

SPLITS: tuple[str, ...] = get_args(Split)
# The split of a frame that has no answer. It is kept apart from held-out rows as `train` is.
UNLABELLED = "unlabelled"
Box = tuple[float, float, float, float]
Item = TypeVar("Item")
# Full stops and exclamation marks, also as Chinese, Hindi and Urdu write them.
STOPS = ".!\u2026\u3002\uff01\uff0e\uff61\u0964\u06d4"
# Its last dot is part of it, as in `e.g.` and `b.i.d.`.
ABBREVIATION = re.compile(r"\b[a-z]\.[a-z]\.$")
# Limits that are well above real use. Beyond them, the input is most likely a mistake.
MOST_QUESTION_CHARACTERS = 2_000
MOST_ANSWER_CHARACTERS = 500
MOST_ANSWERS = 20_000


@dataclass(frozen=True, slots=True)
class Row:
    folder: Path
    image: str
    image_key: str
    question: str
    answer: str = ""
    split: str = "train"
    group: str = ""
    box: Box | None = None  # in pixels
    line: int | None = None
    group_inferred: bool = False
    type: str = ""  # of the question, such as open or closed
    also_accepted: tuple[str, ...] = ()
    id: str = ""  # that its table gives it
    unit: str = "line"  # what `line` counts
    # What the image looks like, in a few bytes: see likeness.py. Empty if it is not known.
    signature: str = field(default="", repr=False)
    size: tuple[int, int] | None = None  # the image's width and height, if they are known
    key: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", row_key(self.image_key, self.question))

    @property
    def path(self) -> Path:
        return self.folder / self.image

    @property
    def where(self) -> str:
        return f"{self.unit} {self.line}"

    def truth_for(self, prediction: str) -> str:
        """The answer that a prediction is marked against: itself, if the row accepts it."""
        is_accepted = answer_name(prediction) in (self.answer, *self.also_accepted)
        return prediction if is_accepted else self.answer

    @property
    def question_key(self) -> str:
        return question_key(self.question)

    @property
    def bank_keys(self) -> tuple[str, ...]:
        """Every key that the bank may keep something of this row under."""
        return self.key, self.image_key, self.question_key


def answer_name(text: str) -> str:
    """What an answer is known by, across tasks and spellings."""
    return without_stop(tidy(text.lower().replace("_", " ")))


def without_stop(text: str) -> str:
    """The text without the marks that end it as a sentence, unless it has nothing else."""
    bare = text.rstrip(f" {STOPS}")
    with_dot = text[: len(bare) + 1]
    return with_dot if ABBREVIATION.search(with_dot) else bare or text


def counts_by_name(counts: Mapping[str, int]) -> Counter[str]:
    """Stored counts under their answers' names. Earlier releases kept `yes.` apart from `yes`."""
    merged = Counter[str]()
    for answer, count in counts.items():
        merged[answer_name(answer)] += count
    return merged


def as_stored(labels: Iterable[str], stored: Sequence[str]) -> list[str]:
    """Each label as a store or a student has it: the same text, or else with a full stop."""
    found = {without_stop(label): label for label in stored} | {label: label for label in stored}
    return [found.get(label, label) for label in labels]


def answers_named(labels: Iterable[str], spellings: Mapping[str, str] | None = None) -> list[str]:
    """The answer that each label stands for. `spellings` has some answers' labels."""
    answers = {label: answer for answer, label in (spellings or {}).items()}
    return [answers.get(label) or answer_name(label) for label in labels]


def grouped(items: Iterable[Item], key: Callable[[Item], str]) -> dict[str, list[Item]]:
    """The items by key, keys in order of first appearance."""
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def in_split(rows: Iterable[Row], split: str) -> list[Row]:
    return [row for row in rows if row.split == split]


def by_frame(rows: Iterable[Row]) -> list[list[Row]]:
    """The rows of each image together, images in order of first appearance."""
    return list(grouped(rows, lambda row: row.image_key).values())


def in_fixed_order(rows: Iterable[Row]) -> list[Row]:
    """An order that depends on content alone, so shuffling a task changes no result."""
    return sorted(rows, key=lambda row: (row.image_key, row.key, row.answer, row.box or ()))


def pieces(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while piece := list(itertools.islice(remaining, size)):
        yield piece
