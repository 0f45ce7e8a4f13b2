"""Loading the models of timm and open_clip, which are an optional extra."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.model_folder import (
    CONFIG,
    OPEN_CLIP,
    OPEN_CLIP_CONFIG,
    OPEN_CLIP_WEIGHTS,
    TIMM,
    only_files_read,
    other_settings,
    read_settings,
)

# With these settings open_clip would run a repository's code, or read a file that is not listed.
OUTSIDE_SOURCES = re.compile("auto_map|checkpoint_path|pretrained_cfg|hf[-_]hub:|local-dir:")
# It stands in for the text tower where only the image tower is wanted.
NO_TEXT = {"context_length": 1, "vocab_size": 1, "width": 1, "heads": 1, "layers": 1}


def require_library(name: str, model: object) -> Any:
    try:
        return import_module(name)
    # torchvision raises a RuntimeError beside a build of torch that it was not made for.
    except (ImportError, RuntimeError) as error:
        raise LogitbankError(
            f"{model} is a model of the library {name}, which cannot be imported ({error}). "
            "Install logitbank's extra `encoders`, with a torchvision that matches your torch."
        ) from None


def load_timm(folder: Path) -> Any:
    with _loading(TIMM, folder) as (timm, view):
        options = {}
        # transformers saves a bare backbone with a config that still counts the classes.
        if read_settings(view / CONFIG).get("architectures") == ["TimmWrapperModel"]:
            # Both, as timm lets any weight be missing if the two differ.
            options = {"num_classes": 0, "pretrained_cfg_overlay": {"num_classes": 0}}
        return timm.create_model(f"local-dir:{view}", pretrained=True, **options)


def load_open_clip(folder: Path, text_config: dict[str, Any] | None, precision: str) -> Any:
    """The whole frozen model. `text_config` is that of its text tower, if that is transformers'."""
    with _loading_open_clip(folder, text_config) as (open_clip, name):
        dtype = "pure_bf16" if precision == "bfloat16" else "fp32"
        model = open_clip.create_model(name, precision=dtype, require_pretrained=True)
    return model.eval().requires_grad_(False)


def load_open_clip_processors(folder: Path, text_config: dict[str, Any] | None) -> tuple[Any, Any]:
    """Its tokenizer, and a transform that resizes the whole image. They need no weights."""
    size = _open_clip_model(folder)["vision_cfg"].get("image_size", 224)
    with _loading_open_clip(folder, text_config) as (open_clip, name):
        settings = open_clip_image_settings(folder)
        transform = open_clip.image_transform(size, False, resize_mode="squash", **settings)
        return open_clip.get_tokenizer(name), transform


def load_open_clip_tower(folder: Path, resized: tuple[int, int] | None) -> Any:
    """The image tower alone. A ViT of open_clip's own gets positions for the size `resized`."""
    with _loading(OPEN_CLIP, folder) as (open_clip, view):
        config = _open_clip_model(folder)
        vision = config["vision_cfg"] | {"timm_model_pretrained": False}
        is_fitted = resized and vision.get("patch_size") and not vision.get("timm_model_name")
        vision |= {"image_size": resized} if is_fitted else {}
        model = open_clip.CLIP(config["embed_dim"], vision, NO_TEXT, config.get("quick_gelu"))
        weights = load_file(view / OPEN_CLIP_WEIGHTS)
        open_clip.model.resize_pos_embed(weights, model)
        own = {k.removeprefix("visual."): v for k, v in weights.items() if k.startswith("visual.")}
        model.visual.load_state_dict(own)
        return model.visual


def open_clip_image_settings(folder: Path) -> dict[str, Any]:
    """The `mean`, `std` and `interpolation` of its images."""
    usual = require_library(OPEN_CLIP, folder).transform.PreprocessCfg()
    saved = read_settings(folder / OPEN_CLIP_CONFIG).get("preprocess_cfg", {})
    return {k: saved.get(k) or getattr(usual, k) for k in ("mean", "std", "interpolation")}


def _open_clip_model(folder: Path, *more: object) -> dict[str, Any]:
    """The model's architecture, once neither it nor `more` settings are known to reach outside."""
    config = read_settings(folder / OPEN_CLIP_CONFIG)["model_cfg"]
    if found := OUTSIDE_SOURCES.search(json.dumps([config, *more])):
        raise LogitbankError(
            f"{folder} has `{found[0]}` in its settings, and so needs code or files from "
            "elsewhere, which are never loaded. Use a release of it that is whole."
        )
    return config


@contextmanager
def _loading_open_clip(folder: Path, text: dict[str, Any] | None) -> Iterator[tuple[Any, str]]:
    """open_clip, and its name for the model, by which it then asks the hub for nothing."""
    config = _open_clip_model(folder, text, other_settings(folder))
    with _loading(OPEN_CLIP, folder) as (open_clip, view):
        # These are links to the model's own files, which must not be written through.
        for name in (CONFIG, OPEN_CLIP_CONFIG):
            (view / name).unlink(missing_ok=True)
        if text:
            config["text_cfg"]["hf_model_name"] = str(view)
            (view / CONFIG).write_text(json.dumps(text))
        (view / OPEN_CLIP_CONFIG).write_text(json.dumps({"model_cfg": config}))
        yield open_clip, f"local-dir:{view}"


@contextmanager
def _loading(name: str, folder: Path) -> Iterator[tuple[Any, Path]]:
    """The library, and the folder as it may see it: with the files of its fingerprint alone."""
    library = require_library(name, folder)
    with only_files_read(folder) as view:
        try:
            yield library, view
        except LogitbankError:
            raise
        except Exception as error:  # a setting that it cannot use may raise any kind
            cause = str(error).replace(str(view), str(folder)).strip()[:400]
            raise LogitbankError(f"{name} cannot load {folder}: {cause}") from None
