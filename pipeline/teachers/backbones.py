"""The networks of image encoders. Each is a plain module with pixels in and a grid out.

It takes images × 3 × height × width, and gives images × features × rows × columns. The pixels are
levels from 0 to 1, less its `image_mean` and over its `image_std`, where it has those attributes.
"""

import inspect
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from logitbank.pipeline.runtime import other_libraries
from logitbank.pipeline.runtime.device import best_device
from logitbank.pipeline.runtime.engine import Engine, engine_for, example_of
from logitbank.pipeline.runtime.kernels import pack_weights, use_onednn
from logitbank.pipeline.runtime.model_folder import OPEN_CLIP, TIMM, image_settings, other_settings
from logitbank.pipeline.runtime.pretrained import (
    load_config,
    load_model,
    load_on_cpu,
    load_processor,
)
from logitbank.pipeline.teachers.encoder_kinds import (
    IMAGE_TOWERS,
    PLAINLY_NORMALISED,
    Size,
    patch_size,
    unnamed_size,
)
from logitbank.pipeline.teachers.trunks import as_top_weights, cut_off_top

# Class and register tokens come before the patches. A model with more has some other layout.
MOST_LEADING_TOKENS = 16
PLAIN_PROCESSING = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}


def load_backbone(
    folder: Path, config: dict[str, Any], size: Size, cut: int, precision: str
) -> nn.Module:
    """The frozen network of the model in this folder, without its last `cut` blocks."""
    kind = config["model_type"]
    network: nn.Module
    # Only for another size than their own do these libraries fit the positions anew.
    resized = None if size == unnamed_size(config) else size
    if kind == TIMM:
        model = other_libraries.load_timm(folder)
        network = TimmBackbone(model, model.pretrained_cfg, resized)
    elif kind == OPEN_CLIP:
        tower = other_libraries.load_open_clip_tower(folder, resized)
        statistics = other_libraries.open_clip_image_settings(folder)
        if hasattr(tower, "trunk"):
            network = TimmBackbone(tower.trunk, statistics, resized)
        else:
            network = OpenClipBackbone(tower, statistics)
    else:
        network = TransformersBackbone(folder, config)
        if cut:
            cut_off_top(network.model, cut)
        if engine := engine_for(network.eval(), lambda n: [example_of(n, 3, *size)], precision):
            return FusedBackbone(engine, network)
        # Some of the other kinds read their layers' weights, and so cannot have them packed.
        if kind in PLAINLY_NORMALISED and precision == "float32":
            pack_weights(network.model)
    use_onednn(network.to(best_device()))
    return network.eval().requires_grad_(False)


def load_top_weights(folder: Path, config: dict[str, Any], cut: int) -> dict[str, Tensor]:
    """The weights of the blocks that `load_backbone` leaves out."""
    model = load_on_cpu(_model_class(folder, config["model_type"]), folder, "float32", "pooler.")
    return as_top_weights(*cut_off_top(model, cut))


def as_grid(states: Tensor, pixels: Tensor, patch: int | None = None) -> Tensor:
    """The states as a grid. A transformer gives them as tokens, which end with the patches."""
    if states.ndim == 4:
        return states
    # While a network is traced, its sizes are tensors.
    tokens, height, width = map(int, (states.shape[1], *pixels.shape[2:]))
    if patch and (height // patch) * (width // patch) <= tokens:
        rows, columns, most_leading = height // patch, width // patch, MOST_LEADING_TOKENS
    else:
        # It merges its patches, as Swin does, into a smaller grid of the image's shape.
        rows = max(1, round(math.sqrt(tokens * height / width)))
        columns, most_leading = max(1, round(rows * width / height)), 1
    if not 0 <= tokens - rows * columns <= most_leading:
        raise ValueError(f"its {tokens} tokens for {width} × {height} pixels form no grid")
    return states[:, -rows * columns :].transpose(1, 2).unflatten(2, (rows, columns))


class FusedBackbone(nn.Module):
    """Another network, as the engine runs it."""

    def __init__(self, engine: Engine, network: "TransformersBackbone") -> None:
        super().__init__()
        self._engine = engine
        self.image_mean, self.image_std = network.image_mean, network.image_std

    def forward(self, pixels: Tensor) -> Tensor:
        return self._engine(pixels)[0]


class TransformersBackbone(nn.Module):
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__()
        kind, saved = config["model_type"], image_settings(other_settings(folder))
        is_plain, self._patch = kind in PLAINLY_NORMALISED, patch_size(config)
        if tower := IMAGE_TOWERS.get(kind):
            # Read without the processor, which needs a tokenizer.
            saved = {"image_mean": tower.mean, "image_std": tower.deviation} | saved
        model_class = _model_class(folder, kind)
        self.model = load_model(model_class, folder, unused="pooler.", fast_products=False)
        self.colours: nn.Module = nn.Identity()
        self.image_mean, self.image_std = saved.get("image_mean"), saved.get("image_std")
        processor = None if tower else _image_processor(folder, saved)
        if processor and is_plain:
            self.image_mean, self.image_std = processor.image_mean, processor.image_std
        elif processor:
            self.image_mean, self.image_std, self.colours = 0, 1, _colours_of(processor)
        # The others fit their positions to the image without being asked.
        must_ask = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if must_ask else {}

    def forward(self, pixels: Tensor) -> Tensor:
        options: dict[str, Any] = dict(self._options)
        if self.model.config.model_type == "vit_mae":
            # It would hide most patches, and sort the rest by random noise.
            self.model.config.mask_ratio, patches = 0.0, pixels[0, 0].numel() // self._patch**2
            in_order = torch.arange(patches, device=pixels.device)
            options["noise"] = in_order.repeat(pixels.shape[0], 1)
        pixels = self.colours(pixels).contiguous(memory_format=torch.channels_last)
        output = self.model(pixel_values=pixels, **options)
        states = output.feature_maps[-1] if "feature_maps" in output else output.last_hidden_state
        return as_grid(states, pixels, self._patch)


def _model_class(folder: Path, kind: str) -> Any:
    if tower := IMAGE_TOWERS.get(kind):
        return getattr(transformers, tower.image_tower)
    # Not `AutoBackbone`, which asks the hub even about a folder.
    config_class, backbones = type(load_config(folder)), transformers.MODEL_FOR_BACKBONE_MAPPING
    is_bare = config_class in backbones and config_class not in transformers.MODEL_MAPPING
    return backbones[config_class] if is_bare else transformers.AutoModel


def _image_processor(folder: Path, saved: dict[str, Any]) -> Any:
    """The model's processor. None for DINOv3's, which needs torchvision, if it only normalises.

    The files decide, and not what is installed, as a key must mean the same on every machine.
    """
    is_dinov3 = str(saved.get("image_processor_type")).startswith("DINOv3ViT")
    is_plain = all(saved.get(name, value) == value for name, value in PLAIN_PROCESSING.items())
    is_spared = is_dinov3 and is_plain and saved.get("image_mean") and saved.get("image_std")
    return None if is_spared else load_processor(folder)


def _colours_of(processor: Any) -> nn.Module:
    """A layer that does to a pixel what the processor does, such as turning RGB into BGR.

    That is an affine map, so the processor's results for black, red, green and blue determine it.
    """
    colours = [Image.new("RGB", (32, 32), name) for name in ("black", "red", "lime", "blue")]
    done = processor(colours, do_resize=False, do_center_crop=False, return_tensors="pt")
    black, primaries = done["pixel_values"][0, :, 0, 0], done["pixel_values"][1:, :, 0, 0]
    layer = nn.Conv2d(3, len(black), 1)
    layer.load_state_dict({"weight": (primaries - black).T[..., None, None], "bias": black})
    return layer


class TimmBackbone(nn.Module):
    def __init__(self, model: Any, statistics: dict[str, Any], resized: Size | None) -> None:
        super().__init__()
        self.model, self.image_mean, self.image_std = model, statistics["mean"], statistics["std"]
        if resized and hasattr(model, "set_input_size"):
            model.set_input_size(img_size=resized)

    def forward(self, pixels: Tensor) -> Tensor:
        states = self.model.forward_features(pixels)
        if states.ndim == 3:
            return as_grid(states[:, getattr(self.model, "num_prefix_tokens", 0) :], pixels)
        is_last = getattr(self.model, "output_fmt", None) == "NHWC"
        return states.permute(0, 3, 1, 2) if is_last else states


class OpenClipBackbone(nn.Module):
    """A ViT or a ResNet of open_clip's own. Its other image towers are timm's."""

    def __init__(self, model: Any, statistics: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.image_mean, self.image_std = model, statistics["mean"], statistics["std"]

    def forward(self, pixels: Tensor) -> Tensor:
        found = self.model.forward_intermediates(
            pixels, indices=1, normalize_intermediates=True, intermediates_only=True
        )
        return found["image_intermediates"][-1]
