"""EndoVis-17 and EndoVis-18, as VQA, or as VQLA with boxes."""

import re
from collections.abc import Collection
from pathlib import Path

from logitbank.pipeline.data.text import read_fields
from logitbank.pipeline.importers.layout import by_name, find, find_images, find_some, parsing
from logitbank.pipeline.importers.source import Frame, Pair, Source

SIZE = (1280, 1024)


def read_2018(root: Path) -> Source:
    files = find_some(root, "seq_*/vqla/label/*.txt", "seq_*/vqa/Classification/*.txt")
    return _read(root, files, "endovis18", test={"seq_1", "seq_5", "seq_16"})


def read_2017(root: Path) -> Source:
    """With boxes it has no sequences, and is all for testing."""
    files = find_some(root, "vqla/label/*.txt", "seq_*/vqa/*.txt")
    return _read(root, files, "endovis17", test={"seq_8", ""})


def _read(root: Path, files: list[Path], name: str, test: Collection[str]) -> Source:
    def sequence(path: Path) -> str:
        folders = path.relative_to(root).parts
        return next((part for part in folders if re.fullmatch(r"seq_\d+", part)), "")

    def frame_name(path: Path) -> str:
        # Ids repeat across sequences. Outside of one, an id may hold underscores.
        return f"{sequence(path)}/{path.stem.partition('_')[0]}" if sequence(path) else path.stem

    images = by_name(find_images(root, "left_frames/*"), frame_name)
    kind = "vqla" if files[0].parent.name == "label" else "vqa"
    features = by_name(find(root, f"{kind}/img_features/5x5/*.hdf5"), frame_name)
    frames = [
        Frame(
            frame,
            [_pair(file, parts) for parts in read_fields(file, 3 if kind == "vqla" else 2)],
            "test" if sequence(file) in test else "train",
            f"{name}/{sequence(file)}".rstrip("/"),
            images.get(frame),
            features.get(frame),
        )
        for frame, file in by_name(files, frame_name).items()
    ]
    return Source(frames, list(images.values()), size=SIZE)


def _pair(file: Path, parts: list[str]) -> Pair:
    if len(parts) == 2:
        return Pair(parts[0], parts[1])
    with parsing(f"{file}, at {parts[2]!r},"):
        # The published corners count from 1.
        corners = zip(parts[2].split(","), SIZE * 2, strict=True)
        return Pair(parts[0], parts[1], [(float(corner) - 1) / side for corner, side in corners])
