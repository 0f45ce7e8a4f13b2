"""Passages: a piece of text, and the images that it speaks of."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import file_digest
from logitbank.pipeline.data.images.stills import IMAGE_SUFFIXES, VIDEO_SUFFIXES, open_image
from logitbank.pipeline.data.rows import Row, tidy
from logitbank.pipeline.data.splits.draw import drawn_split
from logitbank.pipeline.data.splits.groups import group_key, with_splits_and_groups
from logitbank.pipeline.data.splits.likeness import signature_of
from logitbank.pipeline.data.splits.overlap import overlap_within
from logitbank.pipeline.data.splits.videos import find_sequences
from logitbank.pipeline.data.tables.cells import image_of, split_of
from logitbank.pipeline.data.tables.table import sound_records
from logitbank.pipeline.data.text import read_text
from logitbank.pipeline.generation.narration import Cutting, narrated_frames, transcript_of


@dataclass(frozen=True)
class Passage:
    text: str
    group: str
    images: Sequence[Path]
    split: str = ""  # where its table gives one
    signature: str = ""  # of a described image


def gather(
    sources: Sequence[Path], transcript: Path | None, cutting: Cutting, scratch: Path
) -> list[Passage]:
    """All the passages, so that a bad source is found before a model is asked anything."""
    files = dict.fromkeys(file for source in sources for file in _files(source))
    videos = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]
    if transcript and len(videos) != 1:
        raise LogitbankError("--transcript goes with one video. Name the others' like the videos.")
    passages: list[Passage] = []
    namesakes = Counter(group_key(video.stem) for video in videos)
    for file in files:
        if file in videos:
            # Videos in different folders may share a name. Part of a digest tells those apart.
            is_shared = namesakes[group_key(file.stem)] > 1
            group = f"{file.stem}-{file_digest(file)[:6]}" if is_shared else file.stem
            passages += _narrated(file, group, transcript or transcript_of(file), cutting, scratch)
        elif file.suffix.lower() in IMAGE_SUFFIXES:
            passages.append(_described(file, read_text(file.with_suffix(".txt")), "", file))
        else:
            passages += _tabled(file)
    if not passages:
        raise LogitbankError("The sources hold no described image and no narrated frame.")
    return _all_grouped(passages)


def _files(source: Path) -> list[Path]:
    if source.is_file():
        return [source]
    found = [
        path
        for path in sorted(source.rglob("[!.]*"))
        if path.suffix.lower() in VIDEO_SUFFIXES
        or path.stem.lower() == "descriptions"
        or (path.suffix.lower() in IMAGE_SUFFIXES and path.with_suffix(".txt").exists())
    ]
    if not found:
        raise LogitbankError(
            f"{source} has no video, no descriptions.csv, and no image with a .txt of its name."
        )
    # Whisper writes talk.txt, and yt-dlp a thumbnail talk.jpg, which it does not describe.
    videos = {path.with_suffix("") for path in found if path.suffix.lower() in VIDEO_SUFFIXES}
    thumbnails = {
        p for p in found if p.suffix.lower() in IMAGE_SUFFIXES and p.with_suffix("") in videos
    }
    return [path for path in found if path.is_file() and path not in thumbnails]


def _described(image: Path, text: str, group: str, where: Path | str) -> Passage:
    if not tidy(text):
        raise LogitbankError(f"{where} has an empty description.")
    return Passage(tidy(text), tidy(group), [image], signature=signature_of(open_image(image)))


def _tabled(file: Path) -> Iterator[Passage]:
    records = list(sound_records(file, ("image", "description"), ("split", "group")))
    try:
        records, _ = with_splits_and_groups(records)
    except LogitbankError as error:
        raise LogitbankError(f"{file}: {error}") from None
    for record in records:
        cells, where = record.cells, f"{file}, {record.where}"
        image = file.parent / image_of(cells)
        passage = _described(image, cells["description"], cells.get("group", ""), where)
        try:
            yield replace(passage, split=split_of(cells) or "")
        except LogitbankError as error:
            raise LogitbankError(f"{where}: {error}.") from None


def _all_grouped(passages: list[Passage]) -> list[Passage]:
    """The passages, with each ungrouped image put in its sequence's group, or in one alone."""
    loose = {passage.images[0]: passage for passage in passages if not passage.group}
    rows = [
        Row(Path(), image.as_posix(), file_digest(image), "", split=p.split, signature=p.signature)
        for image, p in loose.items()
    ]
    sequences = find_sequences(rows, FileDigests(None))
    groups = {row.path: sequences.get(row.image_key, row.image_key[:12]) for row in rows}
    # The task would be refused for this, but only after the model has been paid.
    drawn = [
        replace(row, split=drawn_split(groups[row.path]), group=sequences.get(row.image_key, ""))
        for row in rows
        if not row.split
    ]
    if overlap := overlap_within(drawn):
        raise LogitbankError(
            f"In a split of these images, {overlap[0]}. List the images in a table with the "
            "columns `image`, `description` and `group`, which names each one's video or patient."
        )
    return [replace(p, group=p.group or groups[p.images[0]]) for p in passages]


def _narrated(
    file: Path, group: str, transcript: Path, cutting: Cutting, scratch: Path
) -> Iterator[Passage]:
    for text, frames in narrated_frames(file, transcript, cutting):
        paths = [scratch / f"{group}-{seconds:08.2f}.jpg" for seconds in frames]
        for path, image in zip(paths, frames.values(), strict=True):
            image.save(path, quality=92)
        yield Passage(text, group, paths)
