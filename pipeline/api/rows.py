"""Tasks to work on: from a folder, a DataFrame or images in memory."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import bytes_digest
from logitbank.pipeline.data import task as tasks
from logitbank.pipeline.data.check import require_no_leaks
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.tables.cells import ALSO_ACCEPTED, SEVERAL_LABELS
from logitbank.pipeline.data.tables.table import as_json
from logitbank.pipeline.data.task import Task, new_task, write_rows

if TYPE_CHECKING:
    import pandas as pd

PNG_MODES = ("1", "L", "LA", "RGB", "RGBA", "I;16", "I;16B")


def read_task(folder: Path | str) -> Task:
    """A task whose rows and images are sound, and whose splits do not overlap unless declared."""
    task = tasks.read_task(folder)
    require_no_leaks([task])
    return task


def make_task(
    table: "pd.DataFrame | Iterable[Mapping[str, Any]]",
    folder: Path | str,
    images: Path | str = ".",
) -> Task:
    """Write a table with the columns of qa.csv as the task `folder`, and read that.

    An image is a path from the folder `images`, which is not copied, or a PIL image or an array.
    """
    import pandas as pd

    frame = table if isinstance(table, pd.DataFrame) else pd.DataFrame(list(table), dtype=object)
    frame = frame.rename(columns=lambda name: str(name).strip().lower())
    if frame.empty or "image" not in frame:
        raise LogitbankError("The table needs rows, and the columns image, question and answer.")
    out, base = Path(folder).expanduser(), Path(images).expanduser()
    saved: dict[tuple[object, ...], str] = {}
    with new_task(out, {"format": "python"}) as draft:
        rows = [
            {str(name): _cell(name, value) for name, value in record.items() if name != "image"}
            | {"image": _image(record["image"], base, draft, saved)}
            for record in frame.to_dict("records")
        ]
        write_rows(draft, rows)
    return read_task(out)


def require_rows(rows: object) -> None:
    if not isinstance(rows, Sequence) or not rows or not all(isinstance(r, Row) for r in rows):
        raise LogitbankError("Give a list of at least one row, as `read_task(...).rows` is.")


def _cell(column: object, value: Any) -> str:
    import pandas as pd

    if column in ("question", "answer") and pd.api.types.is_list_like(value):
        remedy = f" {SEVERAL_LABELS}" if column == "answer" else ""
        raise LogitbankError(f"A row's {column} is {value!r}. Give one piece of text.{remedy}")
    if column == ALSO_ACCEPTED and pd.api.types.is_list_like(value):
        return as_json([str(answer) for answer in value])
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    # A column with a gap in it turns 2 into 2.0.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _image(value: Any, base: Path, draft: Path, saved: dict[tuple[object, ...], str]) -> str:
    """Its path for qa.csv. One in memory is saved once, with its pixels and nothing else."""
    if isinstance(value, str | Path):
        return str((base / Path(value).expanduser()).absolute())
    try:
        image = value if isinstance(value, Image.Image) else Image.fromarray(np.asarray(value))
    except (TypeError, ValueError, IndexError):
        image = None
    if image is None or image.mode in ("I", "F"):
        raise LogitbankError(
            f"An image is a {type(value).__name__} that has no 8-bit or 16-bit pixels. Give a "
            "path, a PIL image, or an array of height × width × 3 in uint8."
        )
    image = ImageOps.exif_transpose(image)
    if image.mode not in PNG_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = image.mode, image.size, bytes_digest(image.tobytes())
    if pixels not in saved:
        # Numbered in the table's order, in which frames of one video are neighbours.
        saved[pixels] = f"images/{len(saved):06d}.png"
        (draft / "images").mkdir(exist_ok=True)
        image.info.clear()
        image.save(draft / saved[pixels], compress_level=1)
    return saved[pixels]
