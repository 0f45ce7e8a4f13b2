"""Images, as a viewer shows them."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import KEY_LENGTH, bytes_digest
from logitbank.pipeline.data import limits
from logitbank.pipeline.data.rows import Row

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".gif"}


def decode(source: Path | io.BytesIO) -> Image.Image:
    """Upright 8-bit RGB, with anything transparent laid on white."""
    with Image.open(source) as opened:
        if opened.width * opened.height > limits.IMAGE_PIXELS:
            size, most = f"{opened.width} × {opened.height}", limits.IMAGE_PIXELS // 10**6
            raise ValueError(f"it is {size}, and the limit is {most} megapixels")
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I;16"):
        # `convert` would clip at 255, and turn nearly all of the image white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no set range; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def open_image(path: Path) -> Image.Image:
    try:
        return decode(path)
    except FileNotFoundError:
        raise LogitbankError(f"the image {path} is missing") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise LogitbankError(f"the image {path} is unreadable ({error})") from None


def load_image(row: Row) -> Image.Image:
    """The row's image, which must still be the one that its key was made from."""
    content = row.path.read_bytes()
    if bytes_digest(content)[:KEY_LENGTH] != row.image_key:
        raise LogitbankError(f"{row.path} changed after the task was read. Run again.")
    return decode(io.BytesIO(content))


def bare_jpeg(image: Image.Image, quality: int) -> str:
    """In base64, and with none of the file's metadata: a comment there may name the patient."""
    bare, content = image.copy(), io.BytesIO()
    bare.info.clear()
    bare.save(content, "JPEG", quality=quality)
    return base64.b64encode(content.getvalue()).decode()
