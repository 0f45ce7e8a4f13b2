"""Images with several pages or more than 8 bits, which Pillow alone would misread.

Scanners and cameras put 8, 10, 12 or 14 bits into a 16-bit file, whose high byte is then nearly
black. A file that does not state a smaller depth is taken to have the least that holds its data.
"""

import io
import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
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
Samples = NDArray[np.integer[Any]]
DEPTHS = (8, 10, 12, 14, 16)
# An image whose high bytes, which Pillow may round up, pass this has all 16 bits.
FULL_RANGE_BYTE = 2 ** (DEPTHS[-2] - 8)
# 8 bits are widened to 16 by repeating the byte, which multiplies it by this.
WIDENED = 257
# A burnt-in label or a hot pixel is a small part of an image. Unlike a highlight, it has almost
# no values between it and the data.
LARGEST_LABEL, LEAST_HALO = 0.02, 0.05
# CT values lie this close to 0, or to 32768 where they are stored without a sign.
CT_RANGE = 2**12
# CT scanners fill the space around a slice with the lowest value there is, far below the data.
PADDING, LOWEST_MEASURED = -(2**15), -(2**13)
WHITE_IS_ZERO, SIGNED, SEPARATE_PLANES = 0, 2, 2
PNG_DEPTH_AT = 24
# JPEG 2000's codestream starts with these markers, and gives its first component's depth here.
CODESTREAM, PRECISION_AT = b"\xff\x4f\xff\x51", 42
SIXTEEN_BIT_LAYOUTS = re.compile(r"(gray16|ya16|rgb48|rgba64|gbrp16|gbrap16)(be|le)")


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


def rescaled(image: Image.Image, content: bytes, tags: Tags) -> Image.Image | None:
    """The opened image in 8 bits and upright, or None if each sample's high byte shows it well."""
    bits, signed = _stated_depth(image.format, content, tags)
    if bits > 8 and image.mode in ("LA", "RGB", "RGBA"):
        return None if signed else _colour(image, content, tags, bits)
    if not (image.mode.startswith("I;16") or (image.mode == "I" and 8 < bits <= 16)):
        return None
    samples = np.asarray(ImageOps.exif_transpose(image))
    if signed:
        # Pillow adds half the range to JPEG 2000's.
        shown = _signed(samples.astype(np.int32) + (PADDING if image.format == "JPEG2000" else 0))
    elif 8 < bits < 16:
        # Pillow has widened the other formats' samples to 16 bits.
        shown = _high_bits(samples, bits if image.format == "TIFF" else 16)
    elif _is_offset(samples):
        shown = _signed(samples.astype(np.int32) + PADDING)
    else:
        shown = _high_bits(samples, _depth_of(samples))
    if tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO:
        shown = 255 - shown
    unchanged = image.mode != "I" and np.array_equal(shown, samples >> 8)
    return None if unchanged else Image.fromarray(shown)


def high_byte(image: Image.Image) -> Image.Image:
    """The 16-bit grey image in 8 bits. Pillow's `convert` would turn nearly all of it white."""
    return Image.fromarray(_high_bits(np.asarray(image), 16))


def is_sixteen_bit(tags: Tags) -> bool:
    return _stated_depth("TIFF", b"", tags) == (16, False)


def unopened_tiff(content: bytes, tags: Tags) -> Image.Image:
    """A 16-bit TIFF in a layout that Pillow lacks, such as grey with alpha."""
    samples = _all_bits(content, tags)
    return _picture(samples, _colour_depth(samples), tags.get(Tag.Orientation, 1))


def _stated_depth(kind: str | None, content: bytes, tags: Tags) -> tuple[int, bool]:
    """The bits of a sample, and whether it is signed. 0 for a format that we do not look into."""
    if kind == "TIFF":
        bits, form = (np.ravel(tags.get(t, 1))[0] for t in (Tag.BitsPerSample, Tag.SampleFormat))
        return int(bits), bool(form == SIGNED)
    if kind == "PNG":
        return content[PNG_DEPTH_AT], False
    if kind == "JPEG2000":
        precision = content[content.index(CODESTREAM) + PRECISION_AT]
        return (precision & 0x7F) + 1, precision > 0x7F
    if kind == "PPM" and content[:2] in (b"P2", b"P3", b"P5", b"P6"):
        header = re.sub(rb"#[^\r\n]*", b" ", content[: 2**16]).split(maxsplit=4)
        return int(header[3]).bit_length(), False
    return 0, False


def _depth_of(samples: Samples) -> int:
    """The fewest bits that hold every sample but those of a burnt-in label."""
    for depth in DEPTHS[:-1]:
        above = samples[samples >= 2**depth]
        halo = np.count_nonzero((above > 2**depth) & (above < 2 ** (depth + 1)))
        is_small = above.size <= LARGEST_LABEL * np.count_nonzero(samples)
        if is_small and halo <= LEAST_HALO * above.size:
            return depth if (samples % WIDENED).any() else 16
    return 16


def _is_offset(samples: Samples) -> bool:
    """Whether the samples are CT values that were stored without a sign, around 32768."""
    measured = samples[samples > 0].astype(np.int32)
    near = measured[np.abs(measured + PADDING) < CT_RANGE]
    is_narrow = near.size > (1 - LARGEST_LABEL) * measured.size
    return bool(is_narrow and near.min() < near.max() and (near % WIDENED).any())


def _high_bits(samples: Samples, depth: int) -> NDArray[np.uint8]:
    return np.minimum(samples >> (depth - 8), 255).astype(np.uint8)


def _signed(samples: Samples) -> NDArray[np.uint8]:
    """Signed samples in 8 bits, from the lowest as black, since they have no set black."""
    if samples.min() >= 0:
        return _high_bits(samples, min(_depth_of(samples), 15))
    measured = samples[samples != PADDING]
    is_padded = measured.size and LOWEST_MEASURED <= measured.min() < measured.max()
    low = int(measured.min() if is_padded else samples.min())
    raised = (samples - low).clip(0)
    high = max(1, int(raised[raised < 2 ** _depth_of(raised)].max()))
    return np.rint(255 * (raised.clip(0, high) / high)).astype(np.uint8)


def _colour(image: Image.Image, content: bytes, tags: Tags, bits: int) -> Image.Image | None:
    """A deep colour image in 8 bits, or None if the high bytes that Pillow keeps show it well."""
    orientation = image.getexif().get(Tag.Orientation, 1)
    by_pillow = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))
    bright = by_pillow[..., :3] > FULL_RANGE_BYTE
    is_whole = bits != 16 or bright.mean() > LARGEST_LABEL
    # It also turns JPEG 2000's white to black, and scrambles a TIFF with a plane for each colour.
    is_suspect = image.format == "JPEG2000" or tags.get(Tag.PlanarConfiguration) == SEPARATE_PLANES
    if is_whole and not is_suspect:
        return None
    try:
        samples = _all_bits(content, tags)[..., : len(image.mode)]
    except ValueError:
        if is_whole or bright.any():
            return None
        raise
    depth = _colour_depth(samples) if bits == 16 else 16
    if depth == 16 and not is_suspect:
        return None
    picture = _picture(samples, depth, orientation)
    difference = np.abs(np.asarray(picture.convert("RGBA"), np.int16) - by_pillow).max()
    # Pillow may round where the high byte is cut off.
    return picture if difference > (1 if depth == 16 else 0) else None


def _colour_depth(samples: Samples) -> int:
    return _depth_of(samples[..., : 3 if samples.shape[2] >= 3 else 1])


def _picture(samples: Samples, depth: int, orientation: int) -> Image.Image:
    planes = samples.transpose(2, 0, 1)
    depths = [depth] * len(planes)
    if len(planes) in (2, 4) and planes[-1].max() >= 2**depth:
        depths[-1] = 16  # Alpha may have all 16 bits beside narrower colours.
    bands = [Image.fromarray(band) for band in map(_high_bits, planes, depths)]
    picture = Image.merge(("L", "LA", "RGB", "RGBA")[len(bands) - 1], bands)
    picture.getexif()[Tag.Orientation] = orientation
    return ImageOps.exif_transpose(picture)


def _all_bits(content: bytes, tags: Tags) -> Samples:
    """Height × width × channels, decoded by FFmpeg."""
    import av

    refusal = ValueError("its 16-bit layout cannot be read; save it as a PNG")
    # FFmpeg can give a tiled TIFF as black, with no error.
    if Tag.TileWidth in tags:
        raise refusal
    try:
        with av.open(io.BytesIO(content), "r") as container:
            frame = next(container.decode(video=0))
    except (av.FFmpegError, StopIteration, IndexError):
        raise refusal from None
    layout = frame.format
    if not SIXTEEN_BIT_LAYOUTS.fullmatch(layout.name):
        raise refusal
    # The planes are read as they are, because FFmpeg's conversions round.
    kind = np.dtype(">u2" if layout.is_big_endian else "<u2")
    planes = [np.frombuffer(memoryview(p), kind).reshape(frame.height, -1) for p in frame.planes]
    if layout.is_planar:
        return np.dstack([planes[c.plane][:, : frame.width] for c in layout.components])
    used = frame.width * len(layout.components)
    return planes[0][:, :used].reshape(frame.height, frame.width, -1)
