"""Images that lie inside a table, as in the Parquet files of the Hugging Face hub."""

import io
import re
from pathlib import Path
from typing import Any

from PIL import Image

from logitbank.cache.keys import bytes_digest
from logitbank.pipeline.data.images import DAMAGE, IMAGE_SUFFIXES
from logitbank.pipeline.data.json_shapes import Unreadable

LONGEST_NAME = 60


class EmbeddedImages:
    """Saves each different one in `folder`, and gives the path that stands for it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._saved: dict[str, Path] = {}

    def path_of(self, cell: Any) -> Any:
        if isinstance(cell, list):
            if len(cell) > 1:
                return Unreadable(f"one of {len(cell)}, and a row has only one")
            cell = next(iter(cell), "")
        own = cell if isinstance(cell, dict) else {"bytes": cell}
        if not isinstance(content := own.get("bytes"), bytes):
            return own.get("path") or content or ""
        if (key := bytes_digest(content)) not in self._saved:
            self._saved[key] = self._save(content, str(own.get("path") or ""))
        return str(self._saved[key])

    def _save(self, content: bytes, given: str) -> Path:
        """Under its own name and folder, which may tell its video, or else in the table's order."""
        number = f"{len(self._saved):06d}"
        names = [re.sub(r"[^\w.-]", "_", part).strip(".") for part in re.split(r"[/\\]", given)]
        *folders, name = [name[-LONGEST_NAME:] for name in names if name][-2:] or [number]
        if Path(name).suffix.lower() not in IMAGE_SUFFIXES:
            name += _suffix_of(content)
        path = self.folder.joinpath(*folders, name)
        if path.exists():
            path = path.with_stem(f"{path.stem}-{number}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path


def _suffix_of(content: bytes) -> str:
    try:
        with Image.open(io.BytesIO(content)) as image:
            return f".{image.format}".lower().replace("jpeg", "jpg")
    except DAMAGE:
        return ".image"
