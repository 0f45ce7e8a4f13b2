"""VQA-RAD and SLAKE, which are JSON tables beside a folder of images."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from logitbank.pipeline.data.rows import answer_name, tidy
from logitbank.pipeline.data.tables.cells import REQUIRED, TYPE, image_of
from logitbank.pipeline.data.tables.table import Record, read_table, require_sound
from logitbank.pipeline.importers.datasets.source import Frame, Pair, Source
from logitbank.pipeline.importers.layout import by_name, find_images, find_one

ORIGINAL_VQA_RAD = "VQA_RAD*Dataset*Public.json"
# In the original release, the test rows are those whose `phrase_type` starts with this.
TEST_PHRASE = "test_"
SLAKE_FILES = {"train": "train.json", "val": "validat*.json", "test": "test.json"}


def read_vqa_rad(root: Path) -> Source:
    """The split that papers use, or else the original release, which has fewer training rows."""
    first = find_one(root, "trainset.json", ORIGINAL_VQA_RAD)
    images = by_name(find_images(root, "synpic*"))
    if first.name == "trainset.json":
        files = {"train": first, "test": find_one(root, "testset.json")}
        return _read({own: _records(f, "image_name") for own, f in files.items()}, images)
    splits: dict[str, list[Record]] = {"train": [], "test": []}
    for record in _records(first, "image_name"):
        is_test = record.others.get("phrase_type", "").startswith(TEST_PHRASE)
        splits["test" if is_test else "train"].append(record)
    source = _read(splits, images)
    source.notes.append("This is the original release. Papers train on trainset.json's 3,064 rows.")
    return source


def read_slake(root: Path) -> Source:
    """In English and in Chinese. Beside each image lies its mask."""
    files = {split: find_one(root, name) for split, name in SLAKE_FILES.items()}
    images = by_name(find_images(root, "source.*"), lambda path: f"{path.parent.name}/source")
    return _read({split: _records(file, "img_name") for split, file in files.items()}, images)


def _records(file: Path, image: str) -> list[Record]:
    records = []
    for record in read_table(file, (image, *REQUIRED[1:])):
        require_sound(file, record, [image])
        cells = {**record.cells, "image": record.cells[image]}
        records.append(replace(record, cells=cells, unit=f"{file.name}, {record.unit}"))
    return records


def _read(splits: Mapping[str, list[Record]], images: Mapping[str, Path]) -> Source:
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
    frames = [Frame(name, own, split, "", images.get(name)) for (split, name), own in pairs.items()]
    left_out = {"rows with an empty question or answer": blank}
    return Source(frames, list(images.values()), image_path="{}.jpg".format, left_out=left_out)
