"""What a model's settings say of it as an image encoder, and of its images' size. No torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.model_files import ModelFiles
from logitbank.pipeline.runtime.model_folder import OPEN_CLIP, TIMM, image_settings
from logitbank.pipeline.settings import TopShape, checked

Size = tuple[int, int]  # height and width, in pixels
Side = int | list[int]  # a size as a recipe has it: a square's side, or else height and width
USUAL_SIZE = (224, 224)
CONVOLUTIONAL = {"resnet", "regnet", "convnext", "convnextv2"}
# As in the features that LMT++ was published with.
CONVOLUTIONAL_SIZE = (300, 256)
# A config with one of these is of a model that reads or writes more than an image's features.
BEYOND_IMAGES = (
    *("max_position_embeddings", "text_config", "vision_config"),
    *("decoder", "is_encoder_decoder"),
)


@dataclass(frozen=True)
class Family:
    """What is needed to load one tower of a contrastive model by itself."""

    image_tower: str  # the classes in transformers
    text_tower: str
    # For files that leave out what is at transformers' default.
    patch_size: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


CLIP = Family(
    "CLIPVisionModel",
    "CLIPTextModel",
    patch_size=32,
    mean=(0.48145466, 0.4578275, 0.40821073),
    deviation=(0.26862954, 0.26130258, 0.27577711),
)
SIGLIP = Family(
    "SiglipVisionModel", "SiglipTextModel", patch_size=16, mean=3 * (0.5,), deviation=3 * (0.5,)
)
# By `model_type`: a whole model, or one tower that was saved by itself.
IMAGE_TOWERS = {
    "clip": CLIP,
    "clip_vision_model": CLIP,
    "siglip": SIGLIP,
    "siglip_vision_model": SIGLIP,
}
TEXT_TOWERS = {"clip": CLIP, "clip_text_model": CLIP, "siglip": SIGLIP, "siglip_text_model": SIGLIP}
# Their pixels go by the processor's mean and deviation alone, as their banked features did.
PLAINLY_NORMALISED = {
    *CONVOLUTIONAL,
    *IMAGE_TOWERS,
    "dinov2",
    "dinov2_with_registers",
    "vit",
    "deit",
}
# What transformers takes for the settings of a block that a config leaves out.
BLOCK_DEFAULTS: dict[str, Any] = {
    **{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "mlp_ratio": 4},
    **{"intermediate_size": 3072, "hidden_act": "gelu", "layer_norm_eps": 1e-6},
}
# The kinds whose blocks are those of students/top.py, each with the defaults that it has instead.
TUNABLE: dict[str, dict[str, Any]] = {
    "dinov2": {},
    "vit": {"layer_norm_eps": 1e-12},
    "deit": {"layer_norm_eps": 1e-12},
    "clip": {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    "siglip": {"hidden_act": "gelu_pytorch_tanh"},
}


def is_image_encoder(files: ModelFiles) -> bool:
    config = files.config
    if config["model_type"] in (*IMAGE_TOWERS, TIMM, OPEN_CLIP):
        return True
    takes_images = "num_channels" in config or image_settings(files.other_settings)
    return bool(takes_images) and not any(map(config.get, BEYOND_IMAGES))


def trained_size(files: ModelFiles) -> Size:
    """The size at which the encoder runs, unless the user sets another.

    That is what its processor gives. Its config cannot tell: DINOv2's says 518, and it gets 224.
    """
    kind, saved = files.config["model_type"], image_settings(files.other_settings)
    if kind in (*IMAGE_TOWERS, TIMM, OPEN_CLIP, *CONVOLUTIONAL):
        return unnamed_size(files.config)
    crop = saved.get("crop_size") if saved.get("do_center_crop", True) else None
    height, width = as_size(crop or saved.get("size") or USUAL_SIZE)
    # Whole patches, as the model would drop the rest.
    patch = patch_size(files.config)
    return height - height % patch, width - width % patch


def unnamed_size(config: dict[str, Any]) -> Size:
    """The size that a recipe stands for if it names none. Stored keys depend on it."""
    kind = config["model_type"]
    if kind == TIMM:
        usual = config.get("pretrained_cfg", config).get("input_size", USUAL_SIZE)[-2:]
        return as_size((config.get("model_args") or {}).get("img_size") or usual)
    if kind in (*IMAGE_TOWERS, OPEN_CLIP):
        return as_size(_vision(config).get("image_size", USUAL_SIZE))
    return CONVOLUTIONAL_SIZE if kind in CONVOLUTIONAL else USUAL_SIZE


def patch_size(config: dict[str, Any]) -> int:
    """The side of the patches that it cuts an image into, or 1 if it does not say."""
    kind, vision = config["model_type"], _vision(config)
    if timm_name := config.get("architecture") if kind == TIMM else vision.get("timm_model_name"):
        found = re.search(r"patch(\d+)", timm_name)
        return int(found[1]) if found else 1
    patch = vision.get("patch_size", IMAGE_TOWERS[kind].patch_size if kind in IMAGE_TOWERS else 1)
    return patch if isinstance(patch, int) and kind not in CONVOLUTIONAL else 1


def top_shape(files: ModelFiles, blocks: int) -> TopShape:
    """The sizes of the encoder's last blocks. It refuses an encoder whose blocks we cannot run."""
    kind = files.config["model_type"].removesuffix("_vision_model").removesuffix("_with_registers")
    given = _vision(files.config)
    if kind not in TUNABLE or given.get("use_swiglu_ffn"):
        raise LogitbankError(
            f"The blocks of {files.name} cannot be tuned. Set `tuned_blocks` to 0, or choose a "
            "DINOv2 other than the giant, or a ViT, DeiT, CLIP or SigLIP from transformers."
        )
    config = BLOCK_DEFAULTS | TUNABLE[kind] | given
    if blocks >= (count := config["num_hidden_layers"]):
        raise LogitbankError(f"{files.name} has {count} blocks, so tune at most {count - 1}.")
    width = config["hidden_size"]
    hidden = width * config["mlp_ratio"] if kind == "dinov2" else config["intermediate_size"]
    shape = {
        "blocks": blocks,
        "width": width,
        "heads": config["num_attention_heads"],
        "hidden": int(hidden),
        "activation": config["hidden_act"],
        "epsilon": config["layer_norm_eps"],
    }
    return checked(TopShape, shape, source=f"`tuned_blocks`, as {files.name} cannot have any")


def as_size(given: Any) -> Size:
    """From a side, from height and width, or from a processor's dictionary."""
    if isinstance(given, Mapping):
        side = given.get("shortest_edge") or given.get("longest_edge") or USUAL_SIZE[0]
        given = given.get("height") or side, given.get("width") or side
    height, width = (given, given) if isinstance(given, int) else given
    return int(height), int(width)


def as_side(size: Size) -> Side:
    return size[0] if size[0] == size[1] else list(size)


def _vision(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that describes the image tower, or else all of it."""
    return config.get("vision_config") or config.get("model_cfg", {}).get("vision_cfg") or config
