"""Surgical VQA sets that have a text file of questions for each frame of their videos."""

from collections.abc import Collection
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.tables.cells import TYPE
from logitbank.pipeline.data.text import counted, read_fields, read_lines
from logitbank.pipeline.importers.datasets.source import Frame, Pair, Source
from logitbank.pipeline.importers.layout import (
    by_name,
    find,
    find_images,
    find_some,
    number_in,
    parsing,
)

ENDOVIS_SIZE = (1280, 1024)
ENDOVIS18_LAYOUTS = ("seq_*/vqla/label/*.txt", "seq_*/vqa/Classification/*.txt")
CHOLEC80_TEST_VIDEOS = {5, 11, 12, 17, 19, 26, 27, 31}
CHOLEC80_STRIDE = 100
# The authors call them validation videos, and give their results on them.
PITVQA_TEST_VIDEOS = {2, 6, 12, 13, 24}
# The authors' loader skips these, and they are not among their 59 answers.
PITVQA_SKIPPED = {"no_visible_instrument", "no_secondary_instrument"}
SSG_SPLITS = dict.fromkeys((2, 22, 43, 60, 74), "test") | dict.fromkeys((1, 18, 31, 35, 48), "val")
# These list all the anatomy and all the tools in view, and the authors' loader skips them.
SSG_LISTING_LINES = 2
SSG_NOTE = "Left out, as published: the first two lines of each file, which list what is in view."


def read_endovis18(root: Path) -> Source:
    """EndoVis-18, as VQA, or as VQLA with boxes."""
    return _read_endovis(
        root, find_some(root, *ENDOVIS18_LAYOUTS), "endovis18", {"seq_1", "seq_5", "seq_16"}
    )


def read_endovis17(root: Path) -> Source:
    """EndoVis-17. The release with boxes has no sequences, and is all for testing."""
    # The two sets are published in one archive, and only EndoVis-18's boxes are in sequences.
    boxed = [file for file in find(root, "vqla/label/*.txt") if not _sequence(file)]
    files = boxed or find(root, "seq_*/vqa/*.txt")
    if not files and any(find(root, pattern) for pattern in ENDOVIS18_LAYOUTS):
        raise LogitbankError(f"{root} has only the layout of EndoVis-18. Use the format endovis18.")
    files = files or find_some(root, "vqla/label/*.txt", "seq_*/vqa/*.txt")
    return _read_endovis(root, files, "endovis17", test={"seq_8", ""})


def _sequence(path: Path) -> str:
    """The name of the folder that holds `left_frames`, `vqa` and `vqla`, if it is a sequence."""
    home = _home(path).resolve().name
    return f"seq_{number_in(Path(home))}" if home.startswith("seq_") else ""


def _home(path: Path) -> Path:
    return next(
        folder.parent for folder in path.parents if folder.name in ("left_frames", "vqa", "vqla")
    )


def _read_endovis(root: Path, files: list[Path], name: str, test: Collection[str]) -> Source:
    homes = {_home(file) for file in files}
    others = (*ENDOVIS18_LAYOUTS, "vqla/label/*.txt", "seq_*/vqa/*.txt")
    foreign = {_home(file) for pattern in others for file in find(root, pattern)} - homes

    def of_this_set(paths: list[Path]) -> list[Path]:
        """The paths that are not the other set's, which numbers its sequences from 1 too."""
        return [path for path in paths if _home(path) not in foreign]

    def frame_name(path: Path) -> str:
        # Ids repeat across sequences. Outside of one, an id may hold underscores.
        return f"{_sequence(path)}/{path.stem.partition('_')[0]}" if _sequence(path) else path.stem

    images = by_name(of_this_set(find_images(root, "left_frames/*")), frame_name)
    kind = "vqla" if files[0].parent.name == "label" else "vqa"
    features = by_name(of_this_set(find(root, f"{kind}/img_features/5x5/*.hdf5")), frame_name)
    frames = [
        Frame(
            frame,
            [_endovis_pair(file, parts) for parts in read_fields(file, 3 if kind == "vqla" else 2)],
            "test" if _sequence(file) in test else "train",
            f"{name}/{_sequence(file)}".rstrip("/"),
            images.get(frame),
            features.get(frame),
        )
        for frame, file in by_name(files, frame_name).items()
    ]
    return Source(frames, list(images.values()), size=ENDOVIS_SIZE, image_path=_endovis_image_path)


def _endovis_image_path(frame: str) -> str:
    sequence, _, name = frame.rpartition("/")
    return f"{sequence}/left_frames/{name}.png" if sequence else f"left_frames/{name}.jpg"


def _endovis_pair(file: Path, parts: list[str]) -> Pair:
    if len(parts) == 2:
        return Pair(parts[0], parts[1])
    with parsing(f"{file}, at {parts[2]!r},"):
        # The published corners count from 1.
        corners = zip(parts[2].split(","), ENDOVIS_SIZE * 2, strict=True)
        return Pair(parts[0], parts[1], [(float(corner) - 1) / side for corner, side in corners])


def read_cholec80(root: Path) -> Source:
    """Cholec80-VQA, of which only every hundredth frame is used, as published."""

    def frame_name(path: Path) -> str:
        return f"{path.parent.name}/{path.stem.partition('_')[0]}"

    files = by_name(find_some(root, "Classification/*/*.txt"), frame_name)
    images = by_name(find_images(root, "cropped_image*/*/*"), frame_name)
    published = find(root, "cropped_image*/*/vqa/img_features/5x5/*.hdf5")
    features = by_name(published, lambda path: f"{path.parents[3].name}/{path.stem}")
    frames = []
    for name, file in files.items():
        with parsing(file):
            if int(name.partition("/")[2]) % CHOLEC80_STRIDE:
                images.pop(name, None)
                continue
        pairs = [Pair(question, answer) for question, answer in read_fields(file, 2)]
        video = number_in(file.parent)
        split = "test" if video in CHOLEC80_TEST_VIDEOS else "train"
        # CholecT50 and SSG-VQA have many of these videos, under this name.
        group = f"VID{video:02d}"
        frames.append(Frame(name, pairs, split, group, images.get(name), features.get(name)))
    skipped = len(files) - len(frames)
    count = counted(skipped, "frame")
    notes = [f"Left out, as published: {count} whose number does not divide by 100."]
    return Source(
        frames,
        list(images.values()),
        notes if skipped else [],
        image_path="cropped_image/{}.png".format,
    )


def read_pitvqa(root: Path) -> Source:
    """PitVQA, from 25 pituitary operations."""

    def frame_name(path: Path) -> str:
        return f"{path.parent.name}/{path.stem}"

    files = by_name(find_some(root, "QA/video_*/*.txt", "video_*/*.txt"), frame_name)
    images = by_name(find_images(root, "video_*/*"), frame_name)
    frames, skipped, blank = [], 0, []
    for name, file in files.items():
        video, listed = file.parent.name, list(read_fields(file, 2, may_be_empty=True))
        blank += [name for fields in listed if not all(fields)]
        listed = list(filter(all, listed))
        pairs = [
            Pair(question, answer) for question, answer in listed if answer not in PITVQA_SKIPPED
        ]
        skipped += len(listed) - len(pairs)
        split = "test" if number_in(file.parent) in PITVQA_TEST_VIDEOS else "train"
        frames.append(Frame(name, pairs, split, f"pitvqa/{video}", images.get(name)))
    answers = " or ".join(sorted(PITVQA_SKIPPED))
    count = counted(skipped, "row that answers", "rows that answer")
    notes = [f"Left out, as published: {count} {answers}."] if skipped else []
    left_out, path = {"rows with an empty question or answer": blank}, "images/{}.png".format
    return Source(frames, list(images.values()), notes, image_path=path, left_out=left_out)


def read_ssg_vqa(root: Path) -> Source:
    """SSG-VQA, whose questions were made from scene graphs of CholecT45's frames."""
    files = by_name(find_some(root, "qa_txt/VID*/*.txt", "VID*/*.txt"), _ssg_frame_name)
    found = find_images(root, "VID*/*")
    images = by_name([path for path in found if path.stem.isdecimal()], _ssg_frame_name)
    frames = []
    for name, file in sorted(files.items()):
        pairs = [_ssg_pair(file, *line) for line in read_lines(file)[SSG_LISTING_LINES:]]
        # The videos have CholecT50's names, so that a task of either set knows the other's.
        split, video = SSG_SPLITS.get(number_in(file.parent), "train"), name.partition("/")[0]
        frames.append(Frame(name, pairs, split, video, images.get(name)))
    return Source(frames, found, [SSG_NOTE], image_path="{}.png".format)


def _ssg_frame_name(path: Path) -> str:
    """One name for the image 000005.png and its questions, which are in 5.txt."""
    with parsing(path):
        return f"VID{number_in(path.parent):02d}/{int(path.stem):06d}"


def _ssg_pair(file: Path, number: int, line: str) -> Pair:
    """A line's pair. After the answer may come a point, or a template, type and relation."""
    question, answer, *more = (part.strip() for part in f"{line}|".split("|"))
    if not (question and answer):
        raise LogitbankError(f"{file}, line {number}, needs a question, '|' and an answer.")
    template, kind = more[:2] if any(more[1:]) else ("", "")
    return Pair(question, answer, columns={TYPE: kind, "template": template.removesuffix(".json")})
