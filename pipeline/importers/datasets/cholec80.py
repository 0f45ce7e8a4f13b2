"""Cholec80-VQA."""

from pathlib import Path

from logitbank.pipeline.data.text import read_fields
from logitbank.pipeline.importers.datasets.source import Frame, Pair, Source
from logitbank.pipeline.importers.layout import (
    by_name,
    find,
    find_images,
    find_some,
    number_in,
    parsing,
)

TEST_VIDEOS = {5, 11, 12, 17, 19, 26, 27, 31}
# As in the published experiments.
FRAME_STRIDE = 100


def read(root: Path) -> Source:
    def frame_name(path: Path) -> str:
        return f"{path.parent.name}/{path.stem.partition('_')[0]}"

    files = by_name(find_some(root, "Classification/*/*.txt"), frame_name)
    images = by_name(find_images(root, "cropped_image*/*/*"), frame_name)
    published = find(root, "cropped_image*/*/vqa/img_features/5x5/*.hdf5")
    features = by_name(published, lambda path: f"{path.parents[3].name}/{path.stem}")
    frames = []
    for name, file in files.items():
        with parsing(file):
            if int(name.partition("/")[2]) % FRAME_STRIDE:
                images.pop(name, None)
                continue
        pairs = [Pair(question, answer) for question, answer in read_fields(file, 2)]
        video = number_in(file.parent)
        split = "test" if video in TEST_VIDEOS else "train"
        # CholecT50 and SSG-VQA have many of these videos, under this name.
        group = f"VID{video:02d}"
        frames.append(Frame(name, pairs, split, group, images.get(name), features.get(name)))
    skipped = len(files) - len(frames)
    notes = [f"Left out, as published: {skipped:,} frames whose number does not divide by 100."]
    return Source(
        frames,
        list(images.values()),
        notes if skipped else [],
        image_path="cropped_image/{}.png".format,
    )
