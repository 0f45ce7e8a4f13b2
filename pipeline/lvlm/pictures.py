"""Boxes drawn on an image."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import publishing, require_replaceable

# Neither occurs in tissue, and they stay apart in colour blindness.
TRUE, PREDICTED = "#ffe100", "#00d5ff"
MARK = ("Software", "logitbank ask")


def with_boxes(
    image: Image.Image, boxes: Iterable[tuple[Sequence[float], str, str]]
) -> Image.Image:
    """Each box comes in pixels, with its colour and its label."""
    picture, line = image.copy(), max(2, max(image.size) // 200)
    pen = ImageDraw.Draw(picture)
    for box, colour, label in boxes:
        pen.rectangle(list(box), outline=colour, width=line)
        place = box[0] + 2 * line, box[1] + line
        pen.text(place, label, colour, font_size=6 * line, stroke_width=1, stroke_fill="black")
    return picture


def require_room(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise LogitbankError(f"The picture is a PNG file, so {path} must end in .png.")
    is_ours = False
    with suppress(OSError), Image.open(path) as earlier:
        is_ours = earlier.info.get(MARK[0]) == MARK[1]
    require_replaceable(path, "a picture that `ask` drew", is_ours)


def save_picture(picture: Image.Image, path: Path) -> None:
    require_room(path)
    mark = PngInfo()
    mark.add_text(*MARK)
    with publishing(path) as draft:
        picture.save(draft, "PNG", pnginfo=mark)
