"""EndoVis-17 and EndoVis-18, as VQA, or as VQLA with boxes."""

from collections.abc import Collection
from pathlib import Path

from logitbank.cache.errors import LogitbankError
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

SIZE = (1280, 1024)
LAYOUTS_2018 = ("seq_*/vqla/label/*.txt", "seq_*/vqa/Classification/*.txt")


def read_2018(root: Path) -> Source:
    return _read(root, find_some(root, *LAYOUTS_2018), "endovis18", {"seq_1", "seq_5", "seq_16"})


def read_2017(root: Path) -> Source:
    """With boxes it has no sequences, and is all for testing."""
    # The two sets are published in one archive, and only EndoVis-18's boxes are in sequences.
    boxed = [file for file in find(root, "vqla/label/*.txt") if not _sequence(file)]
    files = boxed or find(root, "seq_*/vqa/*.txt")
    if not files and any(find(root, pattern) for pattern in LAYOUTS_2018):
        raise LogitbankError(f"{root} has only the layout of EndoVis-18. Use the format endovis18.")
    files = files or find_some(root, "vqla/label/*.txt", "seq_*/vqa/*.txt")
    return _read(root, files, "endovis17", test={"seq_8", ""})


def _sequence(path: Path) -> str:
    """The name of the folder that holds `left_frames`, `vqa` and `vqla`, if it is a sequence."""
    home = _home(path).resolve().name
    return f"seq_{number_in(Path(home))}" if home.startswith("seq_") else ""


def _home(path: Path) -> Path:
    return next(own.parent for own in path.parents if own.name in ("left_frames", "vqa", "vqla"))


def _read(root: Path, files: list[Path], name: str, test: Collection[str]) -> Source:
    homes = {_home(file) for file in files}

    def of_this_set(paths: list[Path]) -> list[Path]:
        """Both sets number their sequences from 1. Images may be a download of their own."""
        return [path for path in paths if _home(path) not in foreign]

    others = (*LAYOUTS_2018, "vqla/label/*.txt", "seq_*/vqa/*.txt")
    foreign = {_home(file) for pattern in others for file in find(root, pattern)} - homes

    def frame_name(path: Path) -> str:
        # Ids repeat across sequences. Outside of one, an id may hold underscores.
        return f"{_sequence(path)}/{path.stem.partition('_')[0]}" if _sequence(path) else path.stem

    images = by_name(of_this_set(find_images(root, "left_frames/*")), frame_name)
    kind = "vqla" if files[0].parent.name == "label" else "vqa"
    features = by_name(of_this_set(find(root, f"{kind}/img_features/5x5/*.hdf5")), frame_name)
    frames = [
        Frame(
            frame,
            [_pair(file, parts) for parts in read_fields(file, 3 if kind == "vqla" else 2)],
            "test" if _sequence(file) in test else "train",
            f"{name}/{_sequence(file)}".rstrip("/"),
            images.get(frame),
            features.get(frame),
        )
        for frame, file in by_name(files, frame_name).items()
    ]
    return Source(frames, list(images.values()), size=SIZE, image_path=_image_path)


def _image_path(frame: str) -> str:
    sequence, _, name = frame.rpartition("/")
    return f"{sequence}/left_frames/{name}.png" if sequence else f"left_frames/{name}.jpg"


def _pair(file: Path, parts: list[str]) -> Pair:
    if len(parts) == 2:
        return Pair(parts[0], parts[1])
    with parsing(f"{file}, at {parts[2]!r},"):
        # The published corners count from 1.
        corners = zip(parts[2].split(","), SIZE * 2, strict=True)
        return Pair(parts[0], parts[1], [(float(corner) - 1) / side for corner, side in corners])
