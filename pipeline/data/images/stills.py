"""Images as a viewer shows them, the keys that they are known by, and their augmented views."""

import base64
import io
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import KEY_LENGTH, bytes_digest, digest
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.portable import dicom
from logitbank.pipeline.portable.images import decode, reading, upright

IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif"),
    *(".avif", ".jp2", ".j2k", ".pgm", ".ppm"),
    *dicom.SUFFIXES,
}
VIDEO_SUFFIXES = {
    *(".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv"),
    *(".flv", ".m2ts", ".mts", ".ts", ".vob", ".3gp", ".asf", ".dv", ".m2v", ".mxf", ".ogv"),
}
# Raise this when a file gets another key or is newly refused, so that remembered keys are made
# again. An image whose pixels change needs a new key as well, or its old cells would be reused.
READING_VERSION = 4
RESCALED_MASK = int(digest("rescaled"), 16)
CHANGES = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
FACTORS = (0.6, 1.4)
# Of each side. A smaller crop, or a flip, would change the answers about where things are.
LEAST_KEPT = 0.85


def read_image(path: Path) -> tuple[Image.Image, str]:
    """Upright 8-bit RGB, with anything transparent laid on white, and its key."""
    with reading(path, LogitbankError):
        content = path.read_bytes()
        image, is_rescaled = decode(content, path.suffix)
    if dicom.is_dicom(content, path.suffix):
        # Known by its pixels, so that making it anonymous does not make it another image.
        return image, digest(["dicom", image.size, bytes_digest(image.tobytes())])
    key = bytes_digest(content)[:KEY_LENGTH]
    return image, twin_key(key) if is_rescaled else key


def twin_key(key: str) -> str:
    """Turn a file's digest into the key of its rescaled image, or that key into the digest.

    Version 0.1.0 read such an image by its high byte, and knew it by the digest. What was scored
    from those pixels must not be reused, but a model that was trained on them has seen the image.
    """
    return f"{int(key, 16) ^ RESCALED_MASK:0{KEY_LENGTH}x}"


def open_image(path: Path) -> Image.Image:
    return read_image(path)[0]


def copy_of(path: Path, decoded: Image.Image | None = None) -> tuple[bytes, str]:
    """The bytes to copy into a task, and a suffix to add. DICOM becomes a PNG, without its tags."""
    content = path.read_bytes()
    if not dicom.is_dicom(content, path.suffix):
        return content, ""
    image = decoded or open_image(path)
    is_grey = image.convert("L").convert("RGB") == image
    (image.convert("L") if is_grey else image).save(png := io.BytesIO(), "PNG")
    return png.getvalue(), ".png"


def as_shown(image: Image.Image) -> Image.Image:
    """An image that is in memory, as `read_image` would give its file."""
    with reading(None, LogitbankError):
        return upright(image)


def load_image(row: Row) -> Image.Image:
    """The row's image, which must still be the one that its key was made from."""
    image, key = read_image(row.path)
    if key != row.image_key:
        raise LogitbankError(f"{row.path} changed after the task was read. Run again.")
    return image


def drawn_image() -> Image.Image:
    """A fixed, made-up image to try models on, which shows no patient."""
    y, x = np.mgrid[:96, :128]
    return Image.fromarray(np.dstack([2 * x, x * y % 256, 255 - 2 * y]).astype(np.uint8))


def bare_jpeg(image: Image.Image, quality: int) -> str:
    """The image as a JPEG in base64, without metadata: a comment there may name the patient."""
    bare, content = image.copy(), io.BytesIO()
    bare.info.clear()
    bare.save(content, "JPEG", quality=quality)
    return base64.b64encode(content.getvalue()).decode()


def view_of(image: Image.Image, image_key: str, number: int) -> Image.Image:
    """An augmented view, fixed by the image and the number so that its features can be banked."""
    factors, crop = drawn_view(image.size, image_key, number)
    for change, factor in zip(CHANGES, factors, strict=True):
        image = change(image).enhance(factor)
    return image.crop(crop)


def drawn_view(
    size: tuple[int, int], image_key: str, number: int
) -> tuple[list[float], tuple[int, int, int, int]]:
    """A view's factor for each of CHANGES, and the corners of the part that it keeps."""
    chance = random.Random(f"{image_key} {number}")
    factors = [chance.uniform(*FACTORS) for _ in CHANGES]
    kept = chance.uniform(LEAST_KEPT, 1)
    width, height = (max(1, round(kept * side)) for side in size)
    left, top = chance.randint(0, size[0] - width), chance.randint(0, size[1] - height)
    return factors, (left, top, left + width, top + height)
