"""Radiology VQA sets: VQA-RAD and SLAKE, which are JSON tables, and VQA-Med 2019."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import answer_name, tidy
from logitbank.pipeline.data.tables.cells import ALSO_ACCEPTED, REQUIRED, TYPE, image_of, splits_in
from logitbank.pipeline.data.tables.table import Record, read_table, require_sound
from logitbank.pipeline.data.text import read_fields
from logitbank.pipeline.importers.datasets.source import Frame, Pair, Source
from logitbank.pipeline.importers.layout import by_name, find, find_images, find_one, find_some

ORIGINAL_VQA_RAD = "VQA_RAD*Dataset*Public.json"
# In the original release, the test rows are those whose `phrase_type` starts with this.
TEST_PHRASE = "test_"
SLAKE_FILES = {"train": "train.json", "val": "validat*.json", "test": "test.json"}
# VQA-Med's files.
CATEGORY_FILES, WHOLE_FILES = "C[1234]_*_*.txt", "All_QA_Pairs_*.txt"
TEST_FILE = "*Test_Questions_w_Ref_Answers.txt"
# In a test answer, the part that may be left out.
OPTIONAL_PART = re.compile(r"\([^()]*\)")


def read_vqa_rad(root: Path) -> Source:
    """VQA-RAD in the split that papers use, or else in its smaller original release."""
    first = find_one(root, "trainset.json", ORIGINAL_VQA_RAD)
    images = by_name(find_images(root, "synpic*"))
    if first.name == "trainset.json":
        files = {"train": first, "test": find_one(root, "testset.json")}
        return _source_of({split: _records(f, "image_name") for split, f in files.items()}, images)
    splits: dict[str, list[Record]] = {"train": [], "test": []}
    for record in _records(first, "image_name"):
        is_test = record.others.get("phrase_type", "").startswith(TEST_PHRASE)
        splits["test" if is_test else "train"].append(record)
    source = _source_of(splits, images)
    source.notes.append("This is the original release. Papers train on trainset.json's 3,064 rows.")
    return source


def read_slake(root: Path) -> Source:
    """SLAKE, in English and in Chinese, without the mask that lies beside each image."""
    files = {split: find_one(root, name) for split, name in SLAKE_FILES.items()}
    images = by_name(find_images(root, "source.*"), lambda path: f"{path.parent.name}/source")
    return _source_of({split: _records(file, "img_name") for split, file in files.items()}, images)


def _records(file: Path, image: str) -> list[Record]:
    records = []
    for record in read_table(file, (image, *REQUIRED[1:])):
        require_sound(file, record, [image])
        cells = {**record.cells, "image": record.cells[image]}
        records.append(replace(record, cells=cells, unit=f"{file.name}, {record.unit}"))
    return records


def _source_of(splits: Mapping[str, list[Record]], images: Mapping[str, Path]) -> Source:
    pairs: dict[tuple[str, str], list[Pair]] = {}
    blank = []
    for split, records in splits.items():
        for record in records:
            question, answer = record.cells["question"], record.cells["answer"]
            if not (question and answer):
                blank.append(record.where)
                continue
            columns = {name: tidy(cell) for name, cell in record.others.items()}
            columns = {TYPE: answer_name(columns.pop("answer_type", "")), **columns}
            name = posixpath.splitext(image_of(record.cells))[0]
            pairs.setdefault((split, name), []).append(Pair(question, answer, columns=columns))
    frames = [
        Frame(name, asked, split, "", images.get(name)) for (split, name), asked in pairs.items()
    ]
    left_out = {"rows with an empty question or answer": blank}
    return Source(frames, list(images.values()), image_path="{}.jpg".format, left_out=left_out)


def read_vqa_med(root: Path) -> Source:
    """VQA-Med 2019, whose four categories of question become the rows' types."""
    find_some(root, CATEGORY_FILES, WHOLE_FILES, TEST_FILE)
    by_category = find(root, CATEGORY_FILES)
    whole = [] if by_category else find(root, WHOLE_FILES)
    pairs: dict[tuple[str, str], list[Pair]] = {}
    for file in whole or by_category:
        if len(splits := splits_in(file.stem)) != 1:
            raise LogitbankError(f"The name of {file} must end in _train or _val, as published.")
        (split,) = splits
        category = "" if whole else file.stem.split("_")[1].lower()
        for name, question, answer in read_fields(file, 3):
            pair = Pair(question, answer, columns={TYPE: category})
            pairs.setdefault((split, name), []).append(pair)
    for file in find(root, TEST_FILE):
        for name, category, question, answers in read_fields(file, 4):
            first, *others = _accepted(answers)
            columns = {TYPE: category, ALSO_ACCEPTED: "#".join(others)}
            pairs.setdefault(("test", name), []).append(Pair(question, first, columns=columns))

    images = by_name(find_images(root))
    frames = [
        Frame(name, asked, split, name, images.get(name))
        for (split, name), asked in sorted(pairs.items())
    ]
    notes = ["Only test rows have a type, as no files by category were found."] if whole else []
    return Source(frames, list(images.values()), notes, image_path="{}.jpg".format)


def _accepted(answers: str) -> list[str]:
    listed = answers.split("#")
    shorter = [tidy(OPTIONAL_PART.sub("", answer)) for answer in listed]
    return list(dict.fromkeys(filter(None, [*listed, *shorter])))
