"""Finding the split that a table gives without a `split` column: in another, or in folder names."""

import posixpath
import re
import shlex
from collections.abc import Sequence

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.tables.cells import (
    BOOLEANS,
    HELD_OUT,
    SHORT_NAMES,
    SPLIT_NAMES,
    WORD,
    split_of_folder,
    splits_in,
    squashed,
)
from logitbank.pipeline.data.tables.table import Record, other_columns

SPLIT_COLUMN = re.compile(
    r"(data|dataset|official|original)?(sub)?(set|split|partition|fold|kfold|cvfold)s?"
    r"(name|id|type)?|train(val)?test(split)?|.*split(v?\d+)?"
)
# Not `is_valid`, which as often says whether the row is sound.
FLAG_COLUMN = re.compile(
    r"(?:is|in|for)(train|val|test)(?:ing|idation)?(?:set|image)?|(train|val|test)(?:set|flag)?"
    r"|(?:is)?(?:hold|held)out"
)
MOST_FOLDS = 20
# A value of more words is prose, in which `test` is a word like any other.
LONGEST_MARK = 4
# Words that mark held-out rows with no more evidence, as `testing` and `leak test` do not.
HELD_OUT_CODE = re.compile(r"test(?!ing).*|val|validation|(hold|held)out")
HELD_OUT_PHRASE = re.compile(
    r"(hold|held) ?out|(internal|external|independent|final|unseen) (test|val)"
    r"|(test|val)\w* (set|cohort|split|data|fold)"
)
# Columns in which `urease_test` is a test that a patient had, and `Val` is a person.
PROCEDURE_OR_PERSON = re.compile(
    r"procedure|exam(?!ple)|investigation|diagnosis|finding|modality"
    r"|annotator|reader|rater|reviewer|surgeon|operator|author"
)
RENAME = "If it is not the split, take the column out, or add one named `split`."


def given_splits(records: Sequence[Record]) -> tuple[str, list[str]] | None:
    """Where the split is from, in words, and each record's."""
    if given := column_splits(records):
        return given
    for source, read in (("the images' folders", _folder_splits), ("the images", _file_splits)):
        if splits := read(records):
            require_none_held_out(records, [split == "train" for split in splits])
            return f"the names of {source}", splits
    require_none_held_out(records, [True] * len(records))
    for name, values in other_columns(records).items():
        if _may_be_split(name, set(values) - {""}):
            raise LogitbankError(
                f"The column `{name}` looks like a split, but does not say which rows are for "
                f"testing. Write train, val or test in it. {RENAME}"
            )
    return None


def column_splits(records: Sequence[Record]) -> tuple[str, list[str]] | None:
    """Which of the records' other columns gives the split, in words, and each record's split."""
    columns = other_columns(records)
    found = {
        f"the column `{name}`": _spelled_splits(name, values, records)
        for name, values in columns.items()
        if _spells_splits(name, values)
    }
    found |= _flagged_splits(columns, records)
    # One value divides nothing. It counts only where it keeps the rows from being trained on.
    dividing = {source: splits for source, splits in found.items() if len(set(splits)) > 1}
    found = dividing or {source: splits for source, splits in found.items() if splits[0] != "train"}
    return _agreed(found, records) if found else None


def require_none_held_out(records: Sequence[Record], may_train: Sequence[bool]) -> None:
    """Refuse to train on a row that another column holds out, as with `test_reworded`."""
    groups = [record.cells.get("group", "") for record in records]
    for name, values in (other_columns(records) | {"group": groups}).items():
        marks = _held_out_marks(name, set(values))
        for record, value, trains in zip(records, values, may_train, strict=True):
            if trains and value in marks:
                raise LogitbankError(
                    f"The column `{name}` seems to hold rows out, as {record.where} has "
                    f"{value!r}. If it means something else, reword such values, take the column "
                    "out, or add one named `split`. Only if it is the split, use `logitbank "
                    f"import table` with {_options(name, values)}."
                )


def _held_out_marks(name: str, values: set[str]) -> set[str]:
    """The values of a column that speak of validating or testing, if they mark a split."""
    is_few = len(values) <= MOST_FOLDS
    longest = LONGEST_MARK if is_few else 1
    named = {value: splits_in(value) for value in values if len(value.split()) <= longest}
    if not (marks := {value for value, splits in named.items() if splits & {"val", "test"}}):
        return marks
    if any(splits == {"train"} for splits in named.values()):
        return marks
    words = {value: [word.lower() for word in WORD.findall(value)] for value in values}
    plain = {tuple(words[value]) for value in values - marks if words[value]}
    may_be_split = is_few and not PROCEDURE_OR_PERSON.search(squashed(name))
    is_split = may_be_split and any(
        # `Testing (plain)` beside `plain`, but not `stress test` beside `stress`.
        tuple(words[mark][1:]) in plain
        or HELD_OUT_PHRASE.search(" ".join(words[mark]))
        or (" " not in mark and any(map(HELD_OUT_CODE.fullmatch, words[mark])))
        for mark in marks
    )
    return marks if is_split else set()


def _options(name: str, values: list[str]) -> str:
    """The options of `import table` that make the column the split."""
    options = ["--column", f"split={name}"]
    for value in (distinct := list(dict.fromkeys(values)))[:MOST_FOLDS]:
        splits = splits_in(value) or {"train"}
        options += ["--value", f"split:{value}={min(splits) if len(splits) == 1 else 'SPLIT'}"]
    return shlex.join(options) + (" and so on" if len(distinct) > MOST_FOLDS else "")


def below_common_folder(images: Sequence[str]) -> list[list[str]]:
    """Each path's parts, less the folders that hold them all and so tell none apart."""
    paths = [posixpath.normpath(image.replace("\\", "/")).split("/") for image in images]
    shared = 0
    for names in zip(*(parts[:-1] for parts in paths), strict=False):
        if len(set(names)) > 1:
            break
        shared += 1
    return [parts[shared:] for parts in paths]


def _meaning(name: str, value: str) -> str:
    short = SHORT_NAMES.get(squashed(value)) if SPLIT_COLUMN.fullmatch(squashed(name)) else None
    return SPLIT_NAMES.get(squashed(value)) or split_of_folder(value) or short or ""


def _spells_splits(name: str, values: list[str]) -> bool:
    """Whether a column holds splits. Under a name such as `phase`, there must be no doubt."""
    spellings = {v for v in set(values) if _meaning(name, v) or squashed(v) in HELD_OUT}
    if SPLIT_COLUMN.fullmatch(squashed(name)):
        return bool(spellings)
    meanings = {_meaning(name, value) for value in spellings}
    spelled, filled = sum(value in spellings for value in values), sum(map(bool, values))
    return len(meanings) > 1 and 2 * spelled >= filled


def _may_be_split(name: str, values: set[str]) -> bool:
    """Whether a column holds folds 0 to 4 or subsets A and B. A `dataset` is rather a source."""
    if name == "test":
        return any(BOOLEANS.get(value.lower()) for value in values) and len(values) <= 2
    named = SPLIT_COLUMN.fullmatch(squashed(name)) and re.search("split|fold|part|sub", name)
    return bool(named) and 1 < len(values) <= MOST_FOLDS


def _spelled_splits(name: str, values: list[str], records: Sequence[Record]) -> list[str]:
    meanings = {value: _meaning(name, value) for value in set(values)}
    if odd := [n for n, value in enumerate(values) if not meanings[value]]:
        raise LogitbankError(
            f"The column `{name}` looks like the split, but {records[odd[0]].where} has "
            f"{values[odd[0]]!r}. Write train, val or test in each row ({len(odd):,} to mend). "
            f"{RENAME}"
        )
    return [meanings[value] for value in values]


def _flagged_splits(
    columns: dict[str, list[str]], records: Sequence[Record]
) -> dict[str, list[str]]:
    """The splits that columns such as `is_train` give. No flag means the split without one."""
    flags = {
        name: found[1] or found[2] or "test"
        for name, values in columns.items()
        if (found := FLAG_COLUMN.fullmatch(squashed(name)))
        and 2 * sum(value.lower() in BOOLEANS for value in values) >= max(1, sum(map(bool, values)))
    }
    # By itself, `test` may as well be a laboratory's result.
    if flags.keys() <= {"test"}:
        return {}
    source = f"the column{'s' if len(flags) > 1 else ''} " + " and ".join(f"`{n}`" for n in flags)
    unflagged = [split for split in ("train", "test", "val") if split not in flags.values()]
    splits: list[str] = []
    for record in records:
        said = {name: BOOLEANS.get(record.others[name].lower()) for name in flags}
        meant = [*{flags[name] for name in flags if said[name]}] or unflagged[:1]
        if None in said.values() or len(meant) != 1:
            raise LogitbankError(
                f"On {record.where}, no one split follows from {source}. Write true or false "
                f"in each row, and true at most once. {RENAME}"
            )
        splits.append(meant[0])
    return {source: splits}


def _agreed(found: dict[str, list[str]], records: Sequence[Record]) -> tuple[str, list[str]]:
    """The first source and its splits, which every other source must confirm."""
    (source, splits), *others = found.items()
    for other, theirs in others:
        for record, one, another in zip(records, splits, theirs, strict=True):
            if one != another:
                raise LogitbankError(
                    f"Both {source} and {other} look like the split, and {record.where} is "
                    f"{one} by one and {another} by the other. Give the right split in a column "
                    "named `split`."
                )
    return source, splits


def _first_split(names: list[str]) -> str:
    return next(filter(None, map(split_of_folder, names)), "")


def _file_splits(records: Sequence[Record]) -> list[str]:
    """The splits that names such as train_1.jpg give, if every image has one."""
    splits = []
    for record in records:
        words = re.findall(r"[a-z]+", posixpath.basename(record.cells["image"]).lower())
        if not (split := _first_split(words)):
            return []
        splits.append(split)
    return splits if len(set(splits)) > 1 else []


def _folder_splits(records: Sequence[Record]) -> list[str]:
    images = list(dict.fromkeys(record.cells["image"] for record in records))
    paths = below_common_folder(images)
    by_image = {image: _first_split(parts[:-1]) for image, parts in zip(images, paths, strict=True)}
    splits = [by_image[record.cells["image"]] for record in records]
    named = set(splits) - {""}
    if len(set(splits)) < 2 or (len(named) < 2 and "test" not in named):
        return []
    if "" in splits:
        stray = records[splits.index("")]
        raise LogitbankError(
            f"Folders named {' and '.join(sorted(named))} look like the split, but the image on "
            f"{stray.where} is in no such folder. Give the split in a column named `split`."
        )
    return splits
