"""Reading an image as a viewer shows it, and making an encoder's input from it."""

import io
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from . import deep_images, dicom

MOST_IMAGE_PIXELS = 64_000_000  # twice an 8K video frame
# What Pillow raises for a damaged file.
DAMAGE = (OSError, SyntaxError, ValueError, KeyError, struct.error, Image.DecompressionBombError)


@contextmanager
def reading(path: Path | None, refusal: type[Exception]) -> Iterator[None]:
    """Raise a `refusal` with the cause if the file, or an image in memory, cannot be read."""
    name = f"the image {path}" if path else "the image"
    try:
        yield
    except FileNotFoundError:
        raise refusal(f"{name} is missing") from None
    except UnidentifiedImageError:
        raise refusal(f"{name} is unreadable (its format is unknown)") from None
    except DAMAGE as error:
        raise refusal(f"{name} is unreadable ({error})") from None
    except ModuleNotFoundError as error:  # pydicom for DICOM, or av for some 16-bit colour
        raise refusal(f"{name} needs the package {error.name} to be read. Install it.") from None


def decode(content: bytes, suffix: str) -> tuple[Image.Image, bool]:
    """A file as upright 8-bit RGB, and whether that is other than the high bytes of its samples."""
    if dicom.is_dicom(content, suffix):
        return dicom.shown(content, MOST_IMAGE_PIXELS).convert("RGB"), True
    tiff = deep_images.tiff_pages(content)
    deep_images.require_one_page(tiff)
    try:
        opened = Image.open(io.BytesIO(content))
    except UnidentifiedImageError:
        if not (tiff and deep_images.is_sixteen_bit(tiff[0])):
            raise
        _require_within_limit(*deep_images.size_of(tiff[0]))
        return _on_white(deep_images.unopened_tiff(content, tiff[0])), True
    with opened:
        _require_within_limit(*opened.size)
        deep_images.require_still(opened)
        if rescaled := deep_images.rescaled(opened, content, tiff[0] if tiff else {}):
            return _on_white(rescaled), True
        image = ImageOps.exif_transpose(opened)
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no set range; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):
        image = deep_images.high_byte(image)
    return _on_white(image), False


def upright(image: Image.Image) -> Image.Image:
    """An image that is in memory, as `decode` would give its file."""
    turned = ImageOps.exif_transpose(image)
    if not turned.mode.startswith(("I", "F")):
        return _on_white(turned)
    turned.save(content := io.BytesIO(), "TIFF")
    return decode(content.getvalue(), ".tiff")[0]


def pixels_of(
    images: Iterable[Image.Image], size: Sequence[int], statistics: Sequence[Sequence[float]]
) -> NDArray[np.float32]:
    """Images × 3 × height × width. Levels from 0 to 1 are scaled by a mean and a deviation."""
    (height, width), (mean, deviation) = size, statistics
    # A processor would crop, and cut off the instruments at the edges.
    resized = [image.resize((width, height), Image.Resampling.BILINEAR) for image in images]
    scaled = (np.stack([np.asarray(image) for image in resized]) / 255 - mean) / deviation
    return np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), np.float32)


def _require_within_limit(width: int, height: int) -> None:
    if width * height > MOST_IMAGE_PIXELS:
        most = MOST_IMAGE_PIXELS // 10**6
        raise ValueError(f"it is {width} × {height}, and the limit is {most} megapixels")


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
