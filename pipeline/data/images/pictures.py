"""Drawing boxes, or where a student looked, on an image, and saving the picture."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance
from PIL.PngImagePlugin import PngInfo

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import publishing, require_replaceable
from logitbank.cache.values import Values

# Neither colour occurs in tissue, and they stay apart in colour blindness.
TRUE, PREDICTED = "#ffe100", "#00d5ff"
# The brightness of a patch that got no attention.
UNSEEN = 0.35
PICTURE_MARK = ("Software", "logitbank ask")


def with_attention(image: Image.Image, attention: Values) -> Image.Image:
    """A copy of the image that is dim where the attention, a grid of shares, is low."""
    # The root lets the second-best patches show beside the best.
    levels = np.uint8(255 * np.sqrt(attention / attention.max()))
    mask = Image.fromarray(np.asarray(levels)).resize(image.size, Image.Resampling.BICUBIC)
    return Image.composite(image, ImageEnhance.Brightness(image).enhance(UNSEEN), mask)


def with_boxes(
    image: Image.Image, boxes: Iterable[tuple[Sequence[float], str, str]]
) -> Image.Image:
    """A copy of the image with the boxes drawn, each given in pixels with a colour and a label."""
    picture, line = image.copy(), max(2, max(image.size) // 200)
    pen = ImageDraw.Draw(picture)
    for box, colour, label in boxes:
        pen.rectangle(list(box), outline=colour, width=line)
        place = box[0] + 2 * line, box[1] + line
        pen.text(place, label, colour, font_size=6 * line, stroke_width=1, stroke_fill="black")
    return picture


def require_room_for_picture(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise LogitbankError(f"The picture is a PNG file, so {path} must end in .png.")
    require_replaceable(path, "a picture that `ask` or `predict` drew", is_drawn(path))


def is_drawn(path: Path) -> bool:
    """Whether `save_picture` wrote it."""
    with (
        suppress(OSError, Image.DecompressionBombError),
        Image.open(path, formats=["PNG"]) as found,
    ):
        return found.info.get(PICTURE_MARK[0]) == PICTURE_MARK[1]
    return False


def save_picture(picture: Image.Image, path: Path) -> None:
    require_room_for_picture(path)
    mark = PngInfo()
    mark.add_text(*PICTURE_MARK)
    with publishing(path) as draft:
        picture.save(draft, "PNG", pnginfo=mark)
