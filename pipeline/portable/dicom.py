"""A DICOM image, as a viewer shows it. Only its pixels are taken, as its tags name the patient."""

import io
import threading
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SUFFIXES = {".dcm", ".dicom", ".ima"}
PREAMBLE, MAGIC = 128, b"DICM"
# An enhanced image keeps its rescaling and its window in these, within its functional groups.
GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
MACROS = ("PixelValueTransformationSequence", "FrameVOILUTSequence", "PixelMeasuresSequence")
Levels = NDArray[np.float64]
# The filters of warnings belong to the process, so one thread would lift another's.
_one_at_a_time = threading.Lock()


def is_dicom(content: bytes, suffix: str) -> bool:
    """Whether the file is DICOM. An old one has no preamble, and starts with its first tags."""
    is_bare = suffix.lower() in SUFFIXES and content.startswith((b"\x02\x00", b"\x08\x00"))
    return is_bare or content[PREAMBLE : PREAMBLE + len(MAGIC)] == MAGIC


def shown(content: bytes, most_pixels: int) -> Image.Image:
    """The image in 8-bit grey or RGB. It raises ValueError with the cause."""
    import pydicom

    # Its warnings quote the tags that they are about.
    with _one_at_a_time, warnings.catch_warnings(action="ignore"):
        try:
            tags = pydicom.dcmread(io.BytesIO(content), force=True)
            if "TransferSyntaxUID" not in tags.file_meta:
                tags.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
            _require_one_frame(tags, most_pixels)
            for group in (item for name in GROUPS for item in tags.get(name, ())):
                for macro in (item for name in MACROS for item in group.get(name, ())):
                    tags.update(macro)
            levels = _levels(tags, _pixels(tags))
            picture = Image.fromarray(np.rint(255 * levels.clip(0, 1)).astype(np.uint8))
            return _with_square_pixels(picture, tags)
        except ValueError:
            raise
        except Exception as error:  # a damaged file may raise any kind
            raise ValueError(f"it is damaged DICOM: {type(error).__name__}") from None


def _require_one_frame(tags: Any, most_pixels: int) -> None:
    if not any(f"{kind}PixelData" in tags for kind in ("", "Float", "DoubleFloat")):
        raise ValueError("it is DICOM without an image, such as a report or a directory")
    if (frames := int(tags.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"it has {frames} frames; save the one that you mean as a file of its own")
    if tags.Rows * tags.Columns > most_pixels:
        raise ValueError(f"it has over {most_pixels // 10**6} megapixels, which is the limit")


def _pixels(tags: Any) -> NDArray[Any]:
    from pydicom.pixels import pixel_array

    try:
        return pixel_array(tags)
    except RuntimeError:
        coding = tags.file_meta.TransferSyntaxUID.name
        raise ValueError(
            f"its pixels are {coding}, and cannot be decoded; `pip install python-gdcm` may help"
        ) from None


def _levels(tags: Any, pixels: NDArray[Any]) -> Levels:
    """Each pixel's brightness, from 0 for black to 1 for white."""
    from pydicom.pixels import apply_color_lut

    if tags.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(pixels, tags)[..., :3]
        return colours / (255 if colours.max() <= 255 else 65535)
    if pixels.ndim == 3:
        return pixels / (2**tags.BitsStored - 1)
    grey = _grey_levels(tags, pixels)
    is_inverted = tags.PhotometricInterpretation == "MONOCHROME1"
    return 1 - grey if is_inverted or tags.get("PresentationLUTShape") == "INVERSE" else grey


def _grey_levels(tags: Any, pixels: NDArray[Any]) -> Levels:
    from pydicom.pixels import apply_modality_lut, apply_voi

    is_blank = "RescaleSlope" in tags and None in (tags.RescaleSlope, tags.get("RescaleIntercept"))
    values = pixels if is_blank else apply_modality_lut(pixels, tags)
    centre, width = (_first(tags.get(name)) for name in ("WindowCenter", "WindowWidth"))
    if centre is not None and width:
        return _windowed(values, centre, width, tags.get("VOILUTFunction", "LINEAR"))
    if tables := tags.get("VOILUTSequence"):
        return apply_voi(np.rint(values).astype(int), tags) / (2 ** tables[0].LUTDescriptor[2] - 1)
    if pixels.dtype == np.uint8 and tags.BitsStored == 8:
        return pixels / 255
    # Without a window, a viewer spreads the values that are not padding.
    padding = tags.get("PixelPaddingValue")
    measured = values if padding is None or (pixels == padding).all() else values[pixels != padding]
    low, high = float(measured.min()), float(measured.max())
    return (values.astype(float) - low) / ((high - low) or 1)


def _windowed(values: NDArray[Any], centre: float, width: float, function: str) -> Levels:
    """The three functions of the standard's part 3, C.11.2."""
    if function == "SIGMOID":
        return 0.5 + np.tanh(2 * (values - centre) / width) / 2
    if function == "LINEAR_EXACT" or width <= 1:
        return 0.5 + (values - centre) / width
    return 0.5 + (values - (centre - 0.5)) / (width - 1)


def _first(value: Any) -> float | None:
    """The first of a tag's values, as a viewer opens on the first of several windows."""
    return None if value in (None, "") else float(np.ravel(value)[0])


def _with_square_pixels(picture: Image.Image, tags: Any) -> Image.Image:
    names = ("PixelSpacing", "ImagerPixelSpacing", "PixelAspectRatio")
    sides = next((spacing for name in names if np.size(spacing := tags.get(name)) == 2), (1, 1))
    tall, wide = map(float, sides)
    if not (tall > 0 and wide > 0 and 0.1 < tall / wide < 10):
        return picture
    width, height = picture.width * max(1, wide / tall), picture.height * max(1, tall / wide)
    return picture.resize((round(width), round(height)), Image.Resampling.BILINEAR)
