"""Finding the column that names each row's video or patient, in a table without `group`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.cells import BOOLEANS, NO_VALUE, squashed
from logitbank.pipeline.data.rows import tidy
from logitbank.pipeline.data.table import Record, other_columns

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
# A number or a letter of its own, as in P07 or "case B", but not an MRI weighting.
IDENTIFIER = re.compile(r"(?!t[12](?!\d))(.*\d.*|(.*[ _-])?[a-z])", re.IGNORECASE)
WHOLE_NUMBER = re.compile(r"^0*(\d+)(\.0)?$")


def given_groups(records: Sequence[Record]) -> tuple[str, list[str]] | None:
    """The column's name and each record's group. Of nested columns, the coarsest counts."""
    images = [record.cells["image"] for record in records]
    named = {
        name: _one_spelling(values)
        for name, values in other_columns(records).items()
        if SURE_COLUMN.fullmatch(squashed(name)) or DOUBTFUL_COLUMN.fullmatch(squashed(name))
    }
    found = {name: values for name, values in named.items() if _holds_groups(name, values, images)}
    if not found:
        return None
    coarsest = min(found, key=lambda name: _fineness(found[name], found.values()))
    groups = found.pop(coarsest)
    for name, finer in found.items():
        parents = _values_by(finer, groups)
        if divided := next((value for value, own in parents.items() if len(own) > 1), None):
            raise LogitbankError(
                f"Both `{coarsest}` and `{name}` look like the column of videos or patients, and "
                f"neither lies within the other: see the {name} {divided!r}. Name the one whose "
                "rows must stay together `group`."
            )
        groups = [
            group or (value and min(parents.get(value, {f"{name} {value}"})))
            for group, value in zip(groups, finer, strict=True)
        ]
    return coarsest, groups


def _one_spelling(values: list[str]) -> list[str]:
    """Vid7 and VID7 are one video, as are 07, 7 and 7.0. NA is none."""
    keys = {value: WHOLE_NUMBER.sub(r"\1", tidy(value).lower()) for value in set(values)}
    spellings = {keys[value]: tidy(value) for value in sorted(keys, reverse=True)}
    spellings |= dict.fromkeys((*NO_VALUE, "-", "?", "unknown"), "")
    return [spellings[keys[value]] for value in values]


def _holds_groups(name: str, values: list[str], images: list[str]) -> bool:
    distinct = set(values) - {""}
    words = {value.lower() for value in distinct if not value.isdigit()}
    if not distinct or len(set(values)) < 2 or (words and words <= BOOLEANS.keys()):
        return False
    of_image = _values_by(images, values)
    if 2 * sum(len(own) > 1 for own in of_image.values()) > len(of_image):
        return False  # It numbers the questions.
    if SURE_COLUMN.fullmatch(squashed(name)):
        return True
    return len(distinct) < len(of_image) and all(map(IDENTIFIER.fullmatch, distinct))


def _fineness(values: list[str], columns: Iterable[list[str]]) -> tuple[int, int]:
    """How many columns it divides, and then its size, which empty cells would make too small."""
    divided = (any(len(own) > 1 for own in _values_by(c, values).values()) for c in columns)
    return sum(divided), len(set(values))


def _values_by(keys: list[str], values: list[str]) -> dict[str, set[str]]:
    found = defaultdict(set)
    for key, value in zip(keys, values, strict=True):
        if key and value:
            found[key].add(value)
    return dict(found)
