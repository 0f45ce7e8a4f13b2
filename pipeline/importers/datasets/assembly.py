"""From a source's frames to a task, with the authors' features and scores where they are there."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import LABELS, open_hdf5, write_features
from logitbank.cache.files import write_json
from logitbank.cache.keys import bytes_digest, digest
from logitbank.cache.selection import LooseCells
from logitbank.cache.values import Values
from logitbank.pipeline.data.images.stills import copy_of
from logitbank.pipeline.data.rows import UNLABELLED, Row
from logitbank.pipeline.data.tables.cells import CORNERS
from logitbank.pipeline.data.task import (
    OVERLAP_NOTE,
    SOURCE_NOTE,
    ImageKeys,
    new_task,
    read_task,
    write_rows,
)
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.importers.datasets.source import Frame, Pair, Source
from logitbank.pipeline.importers.layout import find_images
from logitbank.pipeline.importers.table.options import Only
from logitbank.pipeline.scoring import features

FEATURE_SHAPE = (25, 512)
# All of the published sets' features were made alike, so their tasks can follow each other.
ENCODER = {"name": "ResNet-18, as published", "kind": IMPORTED, "revision": None}
NAMES_SHOWN = 3


def assemble(source: Source, name: str, out: Path) -> list[str]:
    """Write the task, and return what there is to tell the user."""
    annotated = [frame for frame in source.frames if frame.pairs]
    pictured = [frame for frame in annotated if frame.image]
    imageless = [frame for frame in annotated if frame.features]
    imageless = imageless or (annotated if source.labels else [])
    # Features and scores serve without images, so a few stray pictures must not displace them.
    has_images = bool(pictured) and 2 * len(pictured) >= len(imageless)
    frames = pictured if has_images else imageless
    if not frames:
        raise LogitbankError(_nothing_found(source, annotated))
    kept, used = {frame.name for frame in frames}, {frame.image for frame in source.frames}
    lacking = list(dict.fromkeys(frame.name for frame in annotated if frame.name not in kept))
    unmatched = {
        f"annotations without {'an image' if has_images else 'features'}": lacking,
        "images without annotations": [_short(path) for path in source.images if path not in used],
        "frames without questions": [frame.name for frame in source.frames if not frame.pairs],
        **source.left_out,
    }
    if pictured and not has_images:
        unmatched["images, as most frames have none"] = [frame.name for frame in pictured]
    note: dict[str, Any] = {"format": name, "set_without_images": None if has_images else name}
    with new_task(out, note) as draft:
        write_json(draft / SOURCE_NOTE, note)
        table = []
        blank = dict.fromkeys((n for f in frames for pair in f.pairs for n in pair.columns), "")
        copies = [_copied(frame, draft) if has_images else frame.name for frame in frames]
        keys = ImageKeys(draft, FileDigests(None))
        keys.read_ahead(copies)
        for frame, image in zip(frames, copies, strict=True):
            size = _boxed_size(frame, image, keys, draft) or source.size
            for pair in frame.pairs:
                row = _row(image, size, frame, pair)
                table.append({**row, **blank, **pair.columns, **row})
        write_rows(draft, table)
        task = read_task(draft, images=keys)
        rows, overlap = task.rows, task.split_record.overlap
        labelled = [frame for frame in frames if frame.split != UNLABELLED]
        note |= {"unmatched": unmatched, "overlap": overlap}
        extras = [
            *_declare(draft, overlap),
            *_write_features(draft, rows, [frame for frame in labelled for _ in frame.pairs]),
            *_write_scores(draft, rows, [p for f in labelled for p in f.pairs], source.labels),
        ]
    counts = Counter(row.split for row in task.with_unlabelled)
    splits = ", ".join(f"{n:,} {split}" for split, n in counts.items())
    images = "with images" if has_images else "without images"
    left_out = [
        f"Left out {kind}: {len(names):,} ({', '.join(names[:NAMES_SHOWN])}; see {SOURCE_NOTE})."
        for kind, names in unmatched.items()
        if names
    ]
    if has_images and lacking:
        left_out.append(
            f"The first missing image was looked for as {source.image_path(lacking[0])}."
        )
    summary = (
        f"{counted(counts.total(), 'row')} ({splits}) on {counted(len(kept), 'frame')}, {images}."
    )
    return [summary, *extras, *source.notes, *left_out]


def only_some(source: Source, only: Only) -> Source:
    """The source without the rows that `only` passes over, or the frames left with none."""
    if not only.values:
        return source
    rows = [
        {"split": f.split, "group": f.group, **p.columns} for f in source.frames for p in f.pairs
    ]
    chosen = iter(only.chosen(rows))
    frames = [replace(f, pairs=[p for p in f.pairs if next(chosen)]) for f in source.frames]
    frames = [frame for frame in frames if frame.pairs]
    unused = {frame.image for frame in source.frames} - {frame.image for frame in frames}
    others = len(rows) - sum(len(frame.pairs) for frame in frames)
    note = f"--only passed over {counted(others, 'row')}."
    images = [image for image in source.images if image not in unused]
    return replace(source, frames=frames, images=images, notes=[*source.notes, note])


def _nothing_found(source: Source, annotated: Sequence[Frame]) -> str:
    if not annotated:
        return "The files of questions are all empty. Unpack the download again."
    lead = (
        f"No annotated frame has an image or a features file. "
        f"The first was looked for as {source.image_path(annotated[0].name)}, at any depth in "
        f"{source.root}."
    )
    if not (found := source.images or find_images(source.root)):
        return f"{lead} The images may be a separate download: unpack both in one folder."
    shown = ", ".join(map(_short, found[:NAMES_SHOWN]))
    return (
        f"{lead} It holds {counted(len(found), 'image')} under other names, such as {shown}. "
        "Give them the published names and folders."
    )


def _short(image: Path) -> str:
    return "/".join(image.parts[-3:])


def _declare(draft: Path, overlap: list[str]) -> list[str]:
    if not overlap:
        return []
    statement = f"The published split overlaps: {'; '.join(overlap)}."
    (draft / OVERLAP_NOTE).write_text(f"{statement}\n", encoding="utf-8")
    return [f"{statement} {OVERLAP_NOTE} declares it, and the results will say so."]


def _copied(frame: Frame, draft: Path) -> str:
    """Copy the frame's image into the task, and return its name there."""
    assert frame.image
    content, added = copy_of(frame.image)
    name = f"images/{frame.name}{added or frame.image.suffix.lower()}"
    (draft / name).parent.mkdir(parents=True, exist_ok=True)
    (draft / name).write_bytes(content)
    return name


def _boxed_size(frame: Frame, copy: str, keys: ImageKeys, draft: Path) -> tuple[int, int] | None:
    """The size of the frame's image, if it has an image and a box."""
    try:
        return keys.size_of(copy) if any(pair.box for pair in frame.pairs) else None
    except LogitbankError as error:
        raise LogitbankError(str(error).replace(str(draft / copy), str(frame.image))) from None


def _row(image: str, size: tuple[int, int], frame: Frame, pair: Pair) -> dict[str, object]:
    row = {"image": image, "question": pair.question, "answer": pair.answer, "split": frame.split}
    corners: dict[str, object] = dict.fromkeys(CORNERS, "")
    if pair.box:
        for name, share, side in zip(CORNERS, pair.box, size * 2, strict=True):
            corners[name] = round(min(max(share, 0), 1) * side)
    return {**row, "group": frame.group, **corners}


def _write_features(draft: Path, rows: Sequence[Row], frames: Sequence[Frame]) -> list[str]:
    files = {row.image_key: frame.features for row, frame in zip(rows, frames, strict=True)}
    if not (paths := [path for path in files.values() if path]):
        return []
    if len(paths) < len(files):
        lacking = counted(len(files) - len(paths), "frame has", "frames have")
        return [f"The features are not imported: {lacking} none."]
    cells = LooseCells(
        list(files), LABELS, lambda part: np.stack([_features(p) for p in paths[part]])[:, None]
    )
    write_features(draft / features.FEATURES, cells, ENCODER, digest(ENCODER))
    return [f"The authors' features are in {features.FEATURES}."]


def _features(path: Path) -> Values:
    try:
        with open_hdf5(path) as file:
            values = np.asarray(file["visual_features"], np.float32)
    except (OSError, KeyError) as error:
        raise LogitbankError(f"{path} has no readable `visual_features` ({error}).") from None
    if values.shape != FEATURE_SHAPE or not np.isfinite(values).all():
        raise LogitbankError(
            f"{path} must hold {FEATURE_SHAPE} finite numbers, not {values.shape}."
        )
    return values


def _write_scores(
    draft: Path, rows: Sequence[Row], pairs: Sequence[Pair], labels: Sequence[str]
) -> list[str]:
    training = [n for n, row in enumerate(rows) if row.split == "train"]
    if not (labels and training):
        return []
    losses = np.array([pairs[n].losses for n in training], np.float32)
    rows = [rows[n] for n in training]
    teacher = {
        "name": "InstructBLIP-FlanT5, as published",
        "kind": IMPORTED,
        "values": bytes_digest(losses.tobytes()),
    }
    cells = LooseCells([row.key for row in rows], labels, losses.__getitem__)
    features.write_scores(draft / features.SCORES, cells, rows, teacher)
    return [f"The authors' scores of the training rows are in {features.SCORES}."]
