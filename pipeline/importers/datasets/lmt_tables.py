"""DAISI-VQA and LRSP-VQA, as the authors of LMT published them, with InstructBLIP's losses."""

import json
import math
from pathlib import Path

from logitbank.pipeline.data.tables.table import sound_records
from logitbank.pipeline.defaults import PAPER_ANSWERS
from logitbank.pipeline.importers.datasets.source import Frame, Pair, Source
from logitbank.pipeline.importers.layout import by_name, find, find_images, find_one, parsing

# Their `val` is the paper's test set.
SPLITS = {"train": "train", "val": "test", "test": "test"}
ANSWERS = dict(enumerate(PAPER_ANSWERS))


def read_daisi(source: Path) -> Source:
    return _read(source if source.is_file() else find_one(source, "daisi_data.csv"))


def read_lrsp(source: Path) -> Source:
    return _read(source if source.is_file() else find_one(source, "data.csv"))


def _read(table: Path) -> Source:
    found = find_images(table.parent)
    features = by_name(find(table.parent, "img_features/5x5/*.hdf5"))
    records = list(sound_records(table, ("q", "labels", "t5_loss", "path", "type")))
    ids = {record.cells["path"] for record in records}

    def image_id(path: Path) -> str:
        """The id that the image is named by, or that its folder is."""
        is_in_named_folder = path.parent.name in ids and path.parent != table.parent
        return path.parent.name if is_in_named_folder else path.stem

    images = by_name([path for path in found if image_id(path) in ids], image_id)
    pairs: dict[tuple[str, str], list[Pair]] = {}
    for record in records:
        cells, name = record.cells, record.cells["path"]
        with parsing(f"{table}, line {record.line},"):
            losses = [float(loss) for loss in json.loads(cells["t5_loss"])[: len(PAPER_ANSWERS)]]
            if len(losses) < len(PAPER_ANSWERS) or not all(map(math.isfinite, losses)):
                raise ValueError(f"t5_loss needs {len(PAPER_ANSWERS)} finite numbers")
            answer = ANSWERS[int(cells["labels"])]
            split = SPLITS[cells["type"].lower()]
        pairs.setdefault((name, split), []).append(Pair(cells["q"], answer, losses=losses))
    frames = [
        Frame(name, asked, split, "", images.get(name), features.get(name))
        for (name, split), asked in pairs.items()
    ]
    return Source(frames, found, labels=PAPER_ANSWERS)
