"""Each record's video or patient: one spelling of its name, and the column that holds it."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images.stills import VIDEO_SUFFIXES
from logitbank.pipeline.data.rows import tidy
from logitbank.pipeline.data.splits.columns import given_splits
from logitbank.pipeline.data.tables.cells import (
    BOOLEANS,
    NO_GROUP,
    OPTIONAL,
    is_unlabelled,
    squashed,
)
from logitbank.pipeline.data.tables.table import Record, other_columns

SURE = "video|vid|clip|recording|patient|participant|case"
# These name a kind as often as an instance: a cholecystectomy, a T2 sequence, a CT study.
DOUBTFUL = "procedure|surgery|operation|sequence|seq|study|subject|series|exam|scan|session|group"
PREFIX = "(source|src|original|anon|anonymi[sz]ed)?"
ID = "(id|uid|uuid|identifier|instanceuid)"
LABEL = "(s|no|nr|num|number|idx|index|key|code|name|file|filename|path|folder|url)?"
SURE_COLUMN = re.compile(
    rf"{PREFIX}(({SURE}){LABEL}|({SURE}|{DOUBTFUL}|pat){ID}|id({SURE}|{DOUBTFUL})|pid|mrn)"
)
DOUBTFUL_COLUMN = re.compile(rf"{PREFIX}({DOUBTFUL})(?!code){LABEL}")
# Words that say as much within any longer name, such as `patient id (anon)`.
LOOSE_COLUMN = re.compile(
    rf"\b(({SURE}|{DOUBTFUL}|pt|op|animal) ?({ID}|hash|pseudonym)|(video|clip) ?(title|source)"
    r"|accession( ?(no|number))?$|(hospital|animal) ?(no|number))\b"
)
# Each lies within those before it.
LEVELS = (
    "pat|particip|subject|animal|hospital|group|^pt|^pid|mrn",
    "case|procedure|surgery|^op|study|exam|session|accession",
    r"vid|recording|^v\d",
)
PART = len(LEVELS)
MOST_KINDS, MOST_RUNS_OF_A_GROUP = 10, 3
# A number or a letter of its own, as in P07 or "case B", but not an MRI weighting.
IDENTIFIER = re.compile(r"(?!t[12](?!\d))(.*\d.*|(.*[ _-])?[a-z])", re.IGNORECASE)
# The words of a group's name that say only what kind of thing it is.
KIND_WORDS = {
    *("video", "videos", "vid", "recording", "patient", "patients", "pat", "pt", "p"),
    *("case", "subject", "participant", "id"),
}
WORD_OR_NUMBER = re.compile(r"\d+|[^\d\s_.,:;#/\\()\[\]-]+")


@lru_cache(maxsize=2**16)
def group_key(name: str) -> str:
    """What a group is known by. It is the same for VID74, vid74.mp4, Video_074, 74 and 74.0."""
    name = tidy(unicodedata.normalize("NFKC", name)).casefold()
    stem, suffix = posixpath.splitext(name)
    is_idle = suffix in VIDEO_SUFFIXES or (suffix == ".0" and stem.isdigit())
    parts = WORD_OR_NUMBER.findall(stem if is_idle else name)
    telling = [part for part in parts if part not in KIND_WORDS] or parts
    return " ".join(part.lstrip("0") or "0" if part.isdigit() else part for part in telling) or name


def one_spelling(names: Iterable[str]) -> dict[str, str]:
    """For each name, the spelling that stands for its group. A cell such as NA names no group."""
    spellings: dict[str, str] = {}
    chosen: dict[str, str] = {}
    for name in sorted(set(names)):
        is_none = tidy(name).lower() in NO_GROUP
        spellings[name] = "" if is_none else chosen.setdefault(group_key(name), tidy(name))
    return spellings


def _in_one_spelling(cells: Sequence[str]) -> list[str]:
    spellings = one_spelling(cells)
    return [spellings[cell] for cell in cells]


def _given_groups(records: Sequence[Record]) -> tuple[str, list[str]] | None:
    """The column's name and each record's group. Of nested columns, the coarsest counts."""
    images = [record.cells["image"] for record in records]
    named = {
        name: _in_one_spelling(values)
        for name, values in other_columns(records).items()
        if is_plain(name) or LOOSE_COLUMN.search(re.sub(r"[\W_]+", " ", name))
    }
    found = {name: values for name, values in named.items() if _holds_groups(name, values, images)}
    found = {name: values for name, values in found.items() if not _gives_way(name, found)}
    if not found:
        return None
    coarsest = min(found, key=lambda name: _fineness(found[name], found.values()))
    groups = found.pop(coarsest)
    for name, finer in found.items():
        parents = values_by(finer, groups)
        if divided := next((value for value, wholes in parents.items() if len(wholes) > 1), None):
            raise LogitbankError(
                f"Both `{coarsest}` and `{name}` look like the column of videos or patients, and "
                f"neither lies within the other: see the {name} {divided!r}. Name the one whose "
                "rows must stay together `group`."
            )
        groups = [
            min(parents.get(value, {f"{name} {value}"})) if value and not group else group
            for group, value in zip(groups, finer, strict=True)
        ]
    return coarsest, groups


def _groups_beside(labelled: Sequence[Record], frames: Sequence[Record], column: str) -> list[str]:
    """The unlabelled frames' groups, where those of the labelled records come from `column`.

    A frame that names a video is in the group that the labelled rows put that video in.
    """
    groups = [record.cells.get("group", "") for record in labelled]
    finer = {n: values for n, values in other_columns(labelled).items() if is_plain(n)}
    wholes = {
        group_key(name): within.pop()
        for values in finer.values()
        for name, within in values_by(_in_one_spelling(values), groups).items()
        # A bare number may as well be a patient's as a video's.
        if len(within) == 1 and not name.isdigit()
    }
    wholes |= {group_key(group): group for group in groups}
    found = []
    for frame in frames:
        cells = frame.cells.get("group", ""), frame.others.get(column, "")
        named = next((tidy(cell) for cell in cells if cell.lower() not in NO_GROUP), "")
        clues = [named] if named else [frame.others.get(name, "") for name in finer]
        matches = filter(None, (wholes.get(group_key(clue)) for clue in clues))
        found.append(next(matches, named))
    return found


def is_plain(name: str) -> bool:
    """Whether the column's whole name is a usual one for a video or a patient."""
    return bool(SURE_COLUMN.fullmatch(squashed(name)) or DOUBTFUL_COLUMN.fullmatch(squashed(name)))


def level(name: str) -> int:
    """What a column or a name in a path stands for: 0 for a patient, up to PART for a clip."""
    words = squashed(name).removesuffix("path")
    return next((n for n, nouns in enumerate(LEVELS) if re.search(nouns, words)), PART)


def _gives_way(name: str, columns: dict[str, list[str]]) -> bool:
    """Whether to ignore a column: another has a plainer name, or restarts its numbering."""
    values = columns[name]
    if not is_plain(name) and any(is_plain(c) and level(c) <= level(name) for c in columns):
        return True
    may_restart = level(name) == PART or all(value.isdigit() for value in values if value)
    return may_restart and any(
        level(other) < level(name) and is_divided(values, columns[other]) for other in columns
    )


def _holds_groups(name: str, values: list[str], images: list[str]) -> bool:
    """Whether the column's values name videos or patients, and are no flags, kinds or counts."""
    distinct = set(values) - {""}
    words = {value.lower() for value in distinct if not value.isdigit()}
    if not distinct or (words and words <= BOOLEANS.keys()):
        return False
    if len(set(values)) == 1:  # A task of one video has VID74 throughout, not `all`, 0 or -1.
        return bool(SURE_COLUMN.fullmatch(squashed(name)) and re.match(r"[^-]*[1-9]", values[0]))
    of_image = values_by(images, values)
    if 2 * sum(len(beside) > 1 for beside in of_image.values()) > len(of_image):
        return False  # It numbers the questions.
    word = squashed(name)
    if DOUBTFUL_COLUMN.fullmatch(word) and not SURE_COLUMN.fullmatch(word):
        if len(distinct) >= len(of_image) or not all(map(IDENTIFIER.fullmatch, distinct)):
            return False
    elif not re.fullmatch("case|clip|.*(s|source)", word):
        return True
    return not _is_kind_or_count(word, values, images)


def _is_kind_or_count(word: str, values: list[str], images: list[str]) -> bool:
    """Whether a column holds kinds, such as an elective `case`, or counts of `clips`."""
    distinct = set(values) - {""}
    if len(distinct) > MOST_KINDS:
        return False
    if not all(map(IDENTIFIER.fullmatch, distinct)):
        return bool(re.search("case|source", word))
    by_image = [value for _, value in sorted(zip(images, values, strict=True))]
    runs = min(len(list(groupby(filter(None, order)))) for order in (values, by_image))
    # A real video's rows lie together, while a count changes from row to row.
    is_scattered = runs > MOST_RUNS_OF_A_GROUP * len(distinct)
    return is_scattered and all(len(value) == 1 for value in distinct)


def _fineness(values: list[str], columns: Iterable[list[str]]) -> tuple[int, int]:
    """How fine a column is: how many columns it divides, and then how many values it has."""
    return sum(is_divided(column, values) for column in columns), len(set(values))


def is_divided(column: list[str], by: list[str]) -> bool:
    """Whether rows that share a value in `column` ever differ in `by`."""
    return any(len(beside) > 1 for beside in values_by(column, by).values())


def values_by(keys: list[str], values: list[str]) -> dict[str, set[str]]:
    """The values that stand beside each key in two columns. Empty cells say nothing."""
    found = defaultdict(set)
    for key, value in zip(keys, values, strict=True):
        if key and value:
            found[key].add(value)
    return dict(found)


@dataclass(frozen=True)
class SplitSources:
    """Where a table's split and its groups come from. Each is empty if the table has none."""

    split: str = ""  # in words, such as "the column `fold`"
    group_column: str = ""

    @property
    def group(self) -> str:
        """Where the groups come from, in words."""
        return f"the column `{self.group_column}`" if self.group_column else ""


def with_splits_and_groups(records: Sequence[Record]) -> tuple[list[Record], SplitSources]:
    """The records with `split` and `group` cells. Columns with those very names always count.

    Unlabelled records have no say in where these come from.
    """
    records = without_idle_split(records)
    frames = [record for record in records if is_unlabelled(record.cells)]
    labelled = [record for record in records if not is_unlabelled(record.cells)]
    labelled, sources = _with_splits_and_groups(labelled)
    if frames and labelled:
        frames = _filled(frames, "group", _groups_beside(labelled, frames, sources.group_column))
    filled = {True: iter(frames), False: iter(labelled)}
    return [next(filled[is_unlabelled(record.cells)]) for record in records], sources


def without_idle_split(records: Sequence[Record]) -> list[Record]:
    """The records, without a column `split` if that marks only the unlabelled rows."""
    marked = [record for record in records if record.cells.get("split")]
    if not (marked and all(is_unlabelled(record.cells) for record in marked)):
        return list(records)
    return [r if is_unlabelled(r.cells) else _without(r, "split") for r in records]


def _with_splits_and_groups(records: Sequence[Record]) -> tuple[list[Record], SplitSources]:
    sound = [record for record in records if _is_whole(record)]
    if not sound:
        return list(records), SplitSources()
    split, column = "", ""
    if "split" in sound[0].cells:
        split = "the column `split`"
    elif given := given_splits(sound):
        split, splits = given
        sound = _filled(sound, "split", splits)
    cells = [record.cells.get("group", "") for record in sound]
    named = _in_one_spelling(cells)
    if any(named):
        column = "group"
    elif given := _given_groups(sound):
        column, named = given
    if named != cells:
        sound = _filled(sound, "group", named)
    filled = iter(sound)
    return [next(filled) if _is_whole(r) else r for r in records], SplitSources(split, column)


def _is_whole(record: Record) -> bool:
    """Whether the record has every required cell, as a line of totals does not."""
    required = (cell for name, cell in record.cells.items() if name not in OPTIONAL)
    return not record.fault and all(required)


def _without(record: Record, name: str) -> Record:
    return replace(record, cells={key: cell for key, cell in record.cells.items() if key != name})


def _filled(records: list[Record], name: str, values: list[str]) -> list[Record]:
    return [record.with_cell(name, value) for record, value in zip(records, values, strict=True)]
