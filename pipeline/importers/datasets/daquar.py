"""DAQUAR: questions about indoor photographs, as one table and two lists of images."""

from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.tables.table import sound_records
from logitbank.pipeline.data.text import read_lines
from logitbank.pipeline.importers.datasets.source import Frame, Pair, Source
from logitbank.pipeline.importers.layout import by_name, find_images, find_one


def read_daquar(root: Path) -> Source:
    """DAQUAR in its published split, which the lists give and data_train.csv does not.

    A cell that names several things is one answer, as in the published accuracy.
    """
    splits: dict[str, str] = {}
    for split in ("train", "test"):
        if not (lines := read_lines(file := find_one(root, f"{split}_images_list.txt"))):
            raise LogitbankError(f"{file} lists no images. Unpack {root} again.")
        for _, name in lines:
            if splits.setdefault(name, split) != split:
                raise LogitbankError(f"{name} is in both lists of images. Unpack {root} again.")
    pairs: dict[str, list[Pair]] = {}
    for record in sound_records(find_one(root, "data.csv"), ("question", "answer", "image_id")):
        pair = Pair(record.cells["question"], record.cells["answer"])
        pairs.setdefault(record.cells["image_id"], []).append(pair)
    images = by_name(find_images(root, "image*"))
    frames = [
        Frame(name, pairs.get(name, ()), split, "", images.get(name))
        for name, split in splits.items()
    ]
    left_out = {"annotated images that neither list has": sorted(pairs.keys() - splits.keys())}
    return Source(frames, list(images.values()), image_path="{}.png".format, left_out=left_out)
