"""The pages of a TIFF and the frames of an animation, of which Pillow shows only the first."""

import io
import math
from typing import Any

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import PREFIXES, ImageFileDirectory_v2

Tags = dict[int, Any]
TAGS_USED = (
    *(Tag.ImageWidth, Tag.ImageLength, Tag.NewSubfileType, Tag.Orientation, Tag.TileWidth),
    *(Tag.BitsPerSample, Tag.SampleFormat, Tag.PhotometricInterpretation, Tag.PlanarConfiguration),
)
BIG_TIFF = 43
# Bits of NewSubfileType: a copy at a lower resolution, and a transparency mask.
REDUCED_OR_MASK = 0b101
# A phone's MPO adds a preview or a depth map to the photograph, and a PSD adds its layers.
FIRST_IS_WHOLE = {"MPO", "PSD"}


def tiff_pages(content: bytes) -> list[Tags]:
    """Each page's tags, also where Pillow cannot read its pixels. Empty for another format."""
    if not content.startswith(tuple(PREFIXES)):
        return []
    file, pages = io.BytesIO(content), dict[int, Tags]()
    tags = ImageFileDirectory_v2(content[: 16 if content[2] == BIG_TIFF else 8])
    while (start := tags.next) and start < len(content) and start not in pages:
        file.seek(start)
        tags.load(file)
        pages[start] = {tag: tags[tag] for tag in TAGS_USED if tag in tags}
    return [page for page in pages.values() if Tag.ImageWidth in page and Tag.ImageLength in page]


def size_of(page: Tags) -> tuple[int, int]:
    return page[Tag.ImageWidth], page[Tag.ImageLength]


def require_one_page(pages: list[Tags]) -> None:
    if others := [page for page in pages[1:] if not _is_thumbnail(page, pages[0])]:
        raise ValueError(
            f"it has {len(others) + 1} pages; save the page that you mean as a file of its own"
        )


def require_still(image: Image.Image) -> None:
    if image.format not in {"TIFF", *FIRST_IS_WHOLE} and getattr(image, "is_animated", False):
        raise ValueError("it is animated; save the frame that you mean as a file of its own")


def _is_thumbnail(page: Tags, first: Tags) -> bool:
    (width, height), (full_width, full_height) = size_of(page), size_of(first)
    if page.get(Tag.NewSubfileType, 0) & REDUCED_OR_MASK:
        return width <= full_width and height <= full_height
    # Slide scanners leave theirs unmarked. Its sides are rounded, so its shape is not exact.
    same_shape = math.isclose(width * full_height, height * full_width, rel_tol=0.05)
    return same_shape and width <= math.ceil(full_width / 2) and width < full_width
