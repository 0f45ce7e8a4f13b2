"""Tables published in several files: one for each split, or questions and answers apart."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import UNLABELLED, grouped
from logitbank.pipeline.data.splits.columns import (
    below_common_folder,
    column_splits,
    require_none_held_out,
)
from logitbank.pipeline.data.splits.groups import without_idle_split
from logitbank.pipeline.data.tables.cells import (
    SPLIT_NAMES,
    is_unlabelled,
    split_of_folder,
    splits_in,
)
from logitbank.pipeline.data.tables.table import Record
from logitbank.pipeline.importers.table.options import DRAWN

REMEDY = "Say which it holds, with --split train=FILE, val=FILE or test=FILE."
# The column that each half's id is put in, whatever the file calls it.
ID = "question_id"
Tables = dict[Path, list[Record]]


def with_file_splits(
    tables: Mapping[Path, list[Record]], chosen: Mapping[Path, str]
) -> tuple[list[Record], list[str]]:
    """All the records, and what to tell the user. `chosen` has the splits that the user gave."""
    named = {
        file: {chosen[file.resolve()]} if file.resolve() in chosen else splits
        for file, splits in zip(tables, _named_splits(list(tables)), strict=True)
    }
    # Training files alone divide nothing, and leave the split to the rows or to a draw.
    if not chosen and all(splits in ({"train"}, {UNLABELLED}) for splits in named.values()):
        named = {file: splits & {UNLABELLED} for file, splits in named.items()}
    records, notes, unsplit = [], [], []
    for file, listed in tables.items():
        splits = named[file] - {DRAWN}
        if splits and file.resolve() not in chosen and (marked := _marked(file, listed, splits)):
            listed = marked
        elif len(splits) > 1:
            raise LogitbankError(f"The name of {file} may stand for two splits. {REMEDY}")
        elif splits:
            (split,) = splits
            listed = [r if is_unlabelled(r.cells) else r.with_cell("split", split) for r in listed]
            notes.append(f"The rows of {file.name} are {split} rows.")
        elif (
            len(tables) > 1 and any(named.values()) and (marked := _marked(file, listed, {"train"}))
        ):
            listed = marked
        elif "split" not in listed[0].cells:
            unsplit.append(file)
        records += listed
    is_divided = any("split" in r.cells and not is_unlabelled(r.cells) for r in records)
    if unsplit and is_divided:
        raise LogitbankError(f"The other files give their split, but not {unsplit[0]}. {REMEDY}")
    if len(tables) == 1 and notes and not chosen:
        notes[0] += " To draw a split instead, give --split drawn=FILE."
    return records, notes


def _named_splits(files: Sequence[Path]) -> list[set[str]]:
    """The splits that each file's name speaks of, or else the folders that tell it apart."""
    paths = below_common_folder([file.resolve().as_posix() for file in files])
    found = [[splits_in(name) for name in (Path(p[-1]).stem, *p[-2::-1])] for p in paths]
    return [
        next(filter(None, by_part), _beside_other_splits(file.resolve().parent))
        for by_part, file in zip(found, files, strict=True)
    ]


def _beside_other_splits(folder: Path) -> set[str]:
    """The folder's split, if other splits lie beside it. A lone `test` may be a scratch folder."""
    if not (split := split_of_folder(folder.name)):
        return set()
    others = {split_of_folder(path.name) for path in folder.parent.iterdir() if path.is_dir()}
    return {split} if others - {split, None} else set()


def _marked(file: Path, records: list[Record], named: set[str]) -> list[Record]:
    """The records with the splits that a column gives them, or an empty list if none does."""
    records = without_idle_split(records)
    labelled = [record for record in records if not is_unlabelled(record.cells)]
    if not labelled:
        return records
    if not any(record.cells.get("split") for record in labelled):
        if not (given := column_splits(labelled)):
            require_none_held_out(labelled, [named == {"train"}] * len(labelled))
            return []
        splits = iter(given[1])
        records = [
            r if is_unlabelled(r.cells) else r.with_cell("split", next(splits)) for r in records
        ]
    for record in records:
        if (
            "train" not in named
            and SPLIT_NAMES.get(record.cells.get("split", "").lower()) == "train"
        ):
            raise LogitbankError(
                f"The name of {file} says {min(named)}, but {record.where} is marked as train. "
                f"{REMEDY} To go by the marks, give --split drawn=FILE."
            )
    return records


def joined(questions: Tables, answers: Tables, chosen: Mapping[Path, str]) -> Tables:
    """Each question with its answer, under the file that tells their split.

    Ids may start again in each split, so the files of two splits are never joined. `chosen` has
    the splits that the user gave. A question or an answer without its other half gets a fault.
    """
    files = list(questions | answers)
    splits = {
        file: splits_in(chosen[file.resolve()]) if file.resolve() in chosen else named
        for file, named in zip(files, _named_splits(files), strict=True)
    }
    by_id = {file: _by_id(file, records) for file, records in answers.items()}
    tables: Tables = {}
    # For each answer, by its file and id, the file of its question.
    taken: dict[tuple[Path, str], Path] = {}
    # For each file, the table that its first joined row went into.
    homes: dict[Path, Path] = {}
    alone: list[tuple[Path, Record]] = []
    for file, records in questions.items():
        partners = [
            f for f in answers if splits[f] & splits[file] or not (splits[f] and splits[file])
        ]
        for key, question in _by_id(file, records).items():
            if not (found := [partner for partner in partners if key in by_id[partner]]):
                alone.append((file, _alone(file, question, "answer")))
                continue
            partner = found[0]
            if len(found) > 1 or taken.setdefault((partner, key), file) != file:
                rivals = found if len(found) > 1 else [taken[partner, key], file]
                raise LogitbankError(
                    f"Both {rivals[0]} and {rivals[1]} have the id {key}. Say which files belong "
                    "together, by giving each with --split train=FILE, val=FILE or test=FILE."
                )
            home = partner if splits[partner] and not splits[file] else file
            homes = {file: home, partner: home} | homes
            record = _merged(file, question, partner, by_id[partner][key])
            tables.setdefault(home, []).append(record)
    if stray := next((file for file in files if file not in homes), None):
        raise LogitbankError(
            f"{stray} has only questions or only answers, and no other file of its split has "
            "the same ids. Give that file too, or leave this one out."
        )
    for file, listed in by_id.items():
        unasked = (record for key, record in listed.items() if (file, key) not in taken)
        alone += [(file, _alone(file, record, "question")) for record in unasked]
    for file, record in alone:
        tables[homes[file]].append(record)
    return tables


def _by_id(file: Path, records: list[Record]) -> dict[str, Record]:
    by_id = grouped(records, lambda record: record.others[ID])
    for key, (first, *others) in by_id.items():
        if others or not key:
            what = f"the id {key} of {first.where} again" if key else "no id"
            where = (others[0] if key else first).where
            raise LogitbankError(f"{file}, {where}, has {what}, so it cannot be joined.")
    return {key: record for key, (record,) in by_id.items()}


def _merged(file: Path, question: Record, answers_file: Path, answer: Record) -> Record:
    """One record from both halves, which must agree where both name the image or the split."""
    for name, cell in answer.cells.items():
        if cell and (asked := question.cells.get(name)) and asked != cell:
            raise LogitbankError(
                f"{file}, {question.where}, and {answers_file}, {answer.where}, have one id, but "
                f"the {name} is {asked!r} in one and {cell!r} in the other."
            )
    cells = answer.cells | {name: cell for name, cell in question.cells.items() if cell}
    return Record(
        question.line,
        question.cells | cells,
        question.fault or answer.fault,
        answer.others | question.others,
        f"{file}, {question.unit}",
    )


def _alone(file: Path, record: Record, lacking: str) -> Record:
    fault = f"no {lacking} has the id {record.others[ID]}"
    return replace(record, fault=record.fault or fault, unit=f"{file}, {record.unit}")
