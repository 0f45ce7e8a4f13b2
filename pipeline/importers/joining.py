"""Questions and answers that are published apart, as VQAv2's are, joined on the question's id."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import grouped
from logitbank.pipeline.data.split_names import splits_in
from logitbank.pipeline.data.table import Record
from logitbank.pipeline.importers.file_splits import named_splits

# The column that each half's id is put in, whatever the file calls it.
ID = "question_id"
Tables = dict[Path, list[Record]]


def joined(questions: Tables, answers: Tables, chosen: Mapping[Path, str]) -> Tables:
    """Each question with its answer, under the file that tells their split.

    Ids may start again in each split, so the files of two splits are never joined. `chosen` has
    the splits that the user gave. A question or an answer without its other half gets a fault.
    """
    files = list(questions | answers)
    splits = {
        file: splits_in(chosen[file.resolve()]) if file.resolve() in chosen else named
        for file, named in zip(files, named_splits(files), strict=True)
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
    """Where both halves name the image or the split, they must agree."""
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
