"""Small image encoders of every library, each with a forward pass that is not logitbank's."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import REPOSITORY
from PIL import Image
from safetensors.torch import save_file

from logitbank.pipeline.bench.models import TINY, small_tokenizer

EXAMPLE = REPOSITORY / "examples/encoder.py"
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
VIT = {**TINY, "image_size": 64, "patch_size": 16}
STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
SWIN = {"embed_dim": 8, "depths": [2, 2, 1], "num_heads": [1, 2, 2], "window_size": 4}


def square(side):
    return {"height": side, "width": side}


def crop(resized, side, **more):
    size = {"shortest_edge": resized}
    return lambda: hf.BitImageProcessorPil(size=size, crop_size=square(side), **IMAGENET | more)


def plain(height, width=None):
    return lambda: hf.ViTImageProcessorPil(size={"height": height, "width": width or height})


RAD_DINO = crop(518, 518, image_mean=3 * [0.5307], image_std=3 * [0.2583])
# As its repositories have it. Its class needs torchvision.
DINOV3 = {"image_processor_type": "DINOv3ViTImageProcessorFast", "size": square(224), **IMAGENET}
DINOV3 |= {"crop_size": None, "do_center_crop": None, "do_normalize": True, "resample": 2}
# Each has its `model_type`, its config, its processor, and the height and width of its images and
# of its grid.
TRANSFORMERS = {
    "dinov2": ("dinov2", {**TINY, "image_size": 518}, crop(256, 224), (224, 224), (16, 16)),
    "rad-dino": ("dinov2", {**TINY, "image_size": 518}, RAD_DINO, (518, 518), (37, 37)),
    "vit-384": ("vit", {**VIT, "image_size": 384}, plain(384), (384, 384), (24, 24)),
    "dinov3": ("dinov3_vit", {**TINY, "num_register_tokens": 4}, DINOV3, (224, 224), (14, 14)),
    "dinov3-convnext": ("dinov3_convnext", STAGES, DINOV3, (224, 224), (7, 7)),
    "swin": ("swin", SWIN | {"image_size": 128}, plain(128), (128, 128), (8, 8)),
    "swinv2": ("swinv2", SWIN | {"image_size": 128}, plain(128), (128, 128), (8, 8)),
    "beit": ("beit", VIT | {"use_relative_position_bias": True}, plain(64), (64, 64), (4, 4)),
    "mae": ("vit_mae", VIT, plain(64), (64, 64), (4, 4)),
    "ijepa": ("ijepa", VIT, plain(64), (64, 64), (4, 4)),
    "pixio": ("pixio", VIT, crop(64, 64), (64, 64), (4, 4)),
    "focalnet": ("focalnet", {"embed_dim": 8, **STAGES}, crop(72, 64), (64, 64), (2, 2)),
    "hiera": (
        "hiera",
        {"embed_dim": 8, "depths": [1, 1, 1, 1]},
        crop(256, 224),
        (224, 224),
        (7, 7),
    ),
    "convnext-384": ("convnext", STAGES, hf.ConvNextImageProcessorPil, (300, 256), (9, 8)),
    # Its processor gives BGR, and does not normalise.
    "mobilevit": (
        "mobilevit",
        {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": 7 * [8]},
        hf.MobileViTImageProcessorPil,
        (256, 256),
        (8, 8),
    ),
    # It has only a backbone's class, and its images are not square.
    "vitpose": ("vitpose_backbone", TINY, plain(256, 192), (256, 192), (16, 12)),
}
# Each has its architecture, its arguments, and the side of its images and of its grid.
TIMM = {
    "timm-resnet": ("test_resnet", {}, 160, 5),
    "timm-vit": ("vit_tiny_patch16_384", {"depth": 1, "reg_tokens": 4}, 384, 24),
    "timm-swin": ("swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": 4 * [1]}, 224, 7),
    "timm-dinov3": ("vit_small_patch16_dinov3", {"depth": 1}, 256, 16),
}
CLIP_TEXT = {"context_length": 24, "width": 16, "heads": 2, "layers": 1}
TIMM_TOWER = {"timm_model_name": "vit_tiny_patch16_224", "timm_model_kwargs": {"depth": 1}}
TIMM_TOWER |= {"timm_model_pretrained": False, "timm_pool": "", "timm_proj": "linear"}
NATIVE = {"image_size": 64, "width": 16, "head_width": 8}
# Each has its image tower, and the side of its images and of its grid.
OPEN_CLIP = {
    "open-clip-vit": (NATIVE | {"layers": 1, "patch_size": 16}, 64, 4),
    "open-clip-resnet": (NATIVE | {"layers": 4 * [1], "width": 8, "patch_size": None}, 64, 2),
    "biomedclip": (TIMM_TOWER | {"image_size": 224}, 224, 14),
}
NAMES = [*TRANSFORMERS, *TIMM, *OPEN_CLIP, "own"]


def require(library):
    """The library. `make extras` runs the tests that are skipped without it."""
    return pytest.importorskip(library, exc_type=ImportError)


def save(name, folder):
    """Its name for logitbank, its images' height and width, and its own way to an image's grid.

    That takes an image of the right size, and gives rows × columns × features.
    """
    torch.manual_seed(0)
    if name == "own":
        return _own()
    saver = _timm if name in TIMM else _open_clip if name in OPEN_CLIP else _transformers
    return str(folder), *saver(name, Path(folder))


def _normalised(image, image_mean, image_std, **_):
    pixels = (np.asarray(image) / 255 - image_mean) / image_std
    return torch.tensor(pixels).float().permute(2, 0, 1)[None]


def _shaken(model):
    """The model with no layer that loses the image, and none that could be skipped unseen."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_parameters()
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model.eval()


def _transformers(name, folder):
    kind, settings, processor, size, grid = TRANSFORMERS[name]
    automatic = hf.AutoBackbone if name == "vitpose" else hf.AutoModel
    model = _shaken(automatic.from_config(hf.AutoConfig.for_model(kind, **settings)))
    model.save_pretrained(folder)
    if processor is DINOV3:
        (folder / "preprocessor_config.json").write_text(json.dumps(DINOV3))
    else:
        processor().save_pretrained(folder)

    def forward(image):
        if processor is DINOV3 and not hf.utils.is_torchvision_available():
            pixels = _normalised(image, **DINOV3)
        else:
            own = (
                hf.AutoImageProcessor.from_pretrained(folder)
                if processor is DINOV3
                else processor()
            )
            # The image has the size that the processor would have given it, or else LMT++'s.
            assert size in (own(image, return_tensors="pt").pixel_values.shape[2:], (300, 256))
            options = {"do_resize": False, "do_center_crop": False, "return_tensors": "pt"}
            pixels = own(image, **options).pixel_values
        model.config.mask_ratio = 0.0
        output = model(pixels)
        states = (output.feature_maps[-1] if name == "vitpose" else output.last_hidden_state)[0]
        if states.ndim == 3:
            return states.permute(1, 2, 0)
        patches = states[len(states) - grid[0] * grid[1] :]
        return (patches[output.ids_restore[0]] if name == "mae" else patches).unflatten(0, grid)

    return size, forward


def _timm(name, folder):
    timm, (architecture, arguments, side, grid) = require("timm"), TIMM[name]
    model = _shaken(timm.create_model(architecture, **arguments))
    timm.models._hub.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    settings = timm.data.resolve_model_data_config(model) | {"crop_pct": 1}

    def forward(image):
        pixels = timm.data.create_transform(**settings)(image)[None]
        options = {"indices": 1, "norm": True, "intermediates_only": True}
        (states,) = model.forward_intermediates(pixels, **options)
        assert states.shape[2:] == (grid, grid)
        return states[0].permute(1, 2, 0)

    return (side, side), forward


def save_open_clip(name, folder):
    """The model and its transform. BiomedCLIP has the files that it has on the hub, converted."""
    open_clip, text = require("open_clip"), CLIP_TEXT
    if name == "biomedclip":
        tower, tokenizer = str(folder.with_name(f"{folder.name}-bert")), small_tokenizer(True)
        hf.BertConfig(**TINY, vocab_size=len(tokenizer), pad_token_id=0).save_pretrained(tower)
        tokenizer.save_pretrained(folder)
        text = {"hf_model_name": tower, "hf_tokenizer_name": tower, "hf_proj_type": "mlp"}
        text |= {"hf_pooler_type": "cls_last_hidden_state_pooler", "context_length": 256}
    config = {
        "model_cfg": {"embed_dim": 8, "vision_cfg": OPEN_CLIP[name][0], "text_cfg": text},
        "preprocess_cfg": {"mean": [0.3, 0.4, 0.5], "std": [0.2, 0.25, 0.3]},
    }
    config["model_cfg"] |= {"quick_gelu": True, "init_logit_bias": -3} if "vit" in name else {}
    folder.mkdir(exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    model, _, transform = open_clip.create_model_and_transforms(
        f"local-dir:{folder}", pretrained_text=False
    )
    weights = _shaken(model).state_dict()
    if name == "biomedclip":
        weights["text.transformer.embeddings.position_ids"] = torch.arange(512)[None]
        torch.save(weights, folder / "open_clip_pytorch_model.bin")
        runpy.run_path(REPOSITORY / "examples/to_safetensors.py")["main"](folder, folder)
    else:
        save_file(weights, folder / "open_clip_model.safetensors")
    return model, transform


def _open_clip(name, folder):
    (model, transform), (_, side, grid) = save_open_clip(name, folder), OPEN_CLIP[name]
    last = {"open-clip-vit": "ln_post", "open-clip-resnet": "layer4", "biomedclip": "trunk.norm"}

    def forward(image):
        seen = []
        with model.visual.get_submodule(last[name]).register_forward_hook(
            lambda _, __, states: seen.append(states[0])
        ):
            model.encode_image(transform(image)[None])
        (states,) = seen
        return (
            states.permute(1, 2, 0) if states.ndim == 3 else states[1:].unflatten(0, (grid, grid))
        )

    return (side, side), forward


def _own():
    model = runpy.run_path(EXAMPLE)["load"]()

    def forward(image):
        return model(_normalised(image, **IMAGENET))[0].permute(1, 2, 0)

    return str(EXAMPLE), (128, 128), forward


def noise(seed, size=(90, 60)):
    levels = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)
    return Image.fromarray(levels)
