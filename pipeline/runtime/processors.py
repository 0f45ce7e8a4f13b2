"""Where we depart from a model's processor, so that the model sees what it should.

A processor may crop an image to its centre, cut it into tiles, or leave capitals in the text of a
model that was trained without them. Each departure is named in the teacher's recipe, under
`CORRECTIONS`. That is decided from the saved settings, as a fingerprint is made without torch.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.model_files import ModelFiles
from logitbank.pipeline.runtime.model_folder import TOKENIZER_CONFIG

# The entry of a recipe. Without it, the recipe is that of the cells from before the corrections.
CORRECTIONS = "corrections"
# Tiles cost up to 17 times the work, and add little to a frame of the usual size.
TILING = ("crop_to_patches", "split_image")
TILE_GRIDS = "image_grid_pinpoints"
# The image processors that crop or tile even where their saved settings do not say so.
CUT_BY_DEFAULT = ("CLIP", "Llava", "Chameleon", "Ocr", "Ovis2", "GraniteDocling")


def cuts_images(settings: Mapping[str, Any]) -> bool:
    """Whether `show_whole` may change what an image processor with these settings gives."""
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type") or ""
    by_default = "crop_size" in settings or any(name in kind for name in CUT_BY_DEFAULT)
    # InternVL's processor turns tiling on, whatever its image processor has saved.
    tiles = any(name in settings for name in (*TILING, TILE_GRIDS))
    return tiles or bool(settings.get("do_center_crop", by_default))


def show_whole(images: Any, config: Any) -> dict[str, bool]:
    """Make an image processor resize the whole image to the size of its crop, or of one tile.

    Returns the options that each call of the model's processor must be given as well.
    """
    crop = images.crop_size if getattr(images, "do_center_crop", False) else None
    if crop:
        images.size, images.do_resize, images.do_center_crop = crop, True, False
    if getattr(images, TILE_GRIDS, None):
        # The model works out the number of tiles again, from its own copy of this setting.
        side = config.vision_config.image_size
        images.image_grid_pinpoints = config.image_grid_pinpoints = [[side, side]]
    options = {name: False for name in TILING if hasattr(images, name)}
    vars(images).update(options)
    return options


def require_edges(process: Callable[[Image.Image], Mapping[str, Any]], model: object) -> None:
    """Refuse a processor that still crops, in some way that `show_whole` does not know."""
    blank = Image.new("RGB", (256, 144))
    edged = ImageOps.expand(Image.new("RGB", (248, 144)), (4, 0), "white")
    if are_equal(process(blank), process(edged)):
        raise LogitbankError(
            f"The image processor of {model} cuts off the sides of a wide image, so the model "
            "would never see them. Save it with one that resizes the whole image."
        )


def needs_lower_case(files: ModelFiles) -> bool:
    """Whether the model was trained on lower case that its tokenizer skips, as SigLIP 2 was."""
    saved = files.other_settings.get(TOKENIZER_CONFIG, {})
    kind = str(saved.get("tokenizer_class"))
    is_siglip = str(files.config.get("model_type")).startswith("siglip")
    ignores_setting = bool(saved.get("do_lower_case")) and not kind.startswith("Siglip")
    return is_siglip and (kind.startswith("Gemma") or ignores_setting)


def corrections_entry(**corrections: Any) -> dict[str, Any]:
    """The recipe's entry for those that apply. With none it is empty, and no key changes."""
    applied = {name: value for name, value in corrections.items() if value}
    return {CORRECTIONS: applied} if applied else {}


def noise(size: tuple[int, int]) -> Image.Image:
    """An image on which any two ways of resizing differ."""
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))


def are_equal(inputs: Mapping[str, Any], others: Mapping[str, Any]) -> bool:
    """Whether two outputs of a processor are the same."""
    # NumPy cannot read a tensor in bfloat16.
    return inputs.keys() == others.keys() and all(
        value.equal(others[name])
        if hasattr(value, "equal")
        else np.array_equal(value, others[name])
        for name, value in inputs.items()
    )
