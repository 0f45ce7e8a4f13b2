"""Loading a frozen transformers model, on the best device there is."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.device import best_device
from logitbank.pipeline.runtime.kernels import pack_weights
from logitbank.pipeline.runtime.layer_names import require_patterns_match
from logitbank.pipeline.runtime.model_folder import (
    ADAPTER_CONFIG,
    CONFIG,
    only_files_read,
    read_settings,
)

# SmolVLM2's own needs num2words, for videos alone. On an image the two do the same.
PROCESSORS = {"smolvlm": "Idefics3Processor"}
PIL_PROCESSORS = {"idefics3": "Idefics3ImageProcessorPil", "smolvlm": "SmolVLMImageProcessorPil"}
VIDEO = "video_processor"


def load_model(
    model_class: Any,
    folder: Path,
    precision: str = "float32",
    unused: str = "",
    fast_products: bool = True,
) -> Any:
    model = load_on_cpu(model_class, folder, precision, unused)
    move_to_best_device(model)
    if fast_products:
        pack_weights(model)
    return model


def load_on_cpu(model_class: Any, folder: Path, precision: str, unused: str = "") -> Any:
    """The frozen model. Its files must have every weight whose name does not start `unused`."""
    _require_peft_for(folder)
    options = {
        "dtype": torch.bfloat16 if precision == "bfloat16" else torch.float32,
        "use_safetensors": True,
        "trust_remote_code": False,
        "output_loading_info": True,
    }
    with _loading(folder) as view:
        # Given the adapter, transformers would report its missing weights and not the model's.
        (view / ADAPTER_CONFIG).unlink(missing_ok=True)
        model, loading = model_class.from_pretrained(view, **options)
    missing = set(loading["missing_keys"])
    if (folder / ADAPTER_CONFIG).is_file():
        require_patterns_match(read_settings(folder / ADAPTER_CONFIG), model, folder)
        del model
        with _loading(folder) as view:
            model, loading = model_class.from_pretrained(view, **options)
        missing.update(loading["missing_keys"])
    model.name_or_path = model.config.name_or_path = str(folder)
    absent = sorted(
        key
        for key in missing
        if not key.endswith("num_batches_tracked") and not (unused and key.startswith(unused))
    )
    if absent:
        raise LogitbankError(
            f"{folder} lacks {len(absent)} of the model's weights, such as {absent[0]}, "
            "and they would be random. Get the model again."
        )
    return model.eval().requires_grad_(False)


def move_to_best_device(model: Any) -> None:
    try:
        model.to(best_device())
    except torch.OutOfMemoryError:
        raise LogitbankError(
            f"The GPU has too little free memory for {model.name_or_path}. "
            "Use the precision bfloat16, a smaller model or a larger GPU."
        ) from None


def load_outline(model_class: Any, folder: Path) -> Any:
    """The model without its weights, which need not be in the folder. It takes no memory."""
    config = load_config(folder)
    _require_peft_for(folder)
    with _loading(folder):
        if quantization := getattr(config, "quantization_config", None):
            quantizer = transformers.quantizers.AutoHfQuantizer.from_config(quantization)
            quantizer.validate_environment(device_map=None, weights_only=True)
        # Only the automatic classes have the public name.
        build = getattr(model_class, "from_config", None) or model_class._from_config
        with torch.device("meta"):
            return build(config)


def load_config(folder: Path) -> Any:
    settings = read_settings(folder / CONFIG)
    kind = settings.get("model_type")
    if isinstance(kind, str) and kind not in transformers.CONFIG_MAPPING:
        lacks = f"transformers {transformers.__version__} has no model of the type {kind!r}"
        raise LogitbankError(
            f"{folder} needs code of its own, which is never run: {lacks}. Use a release of the "
            "model that is made for transformers. Its name often ends in -hf."
            if "auto_map" in settings
            else f"{folder} cannot be loaded: {lacks}. Upgrade transformers, or choose another."
        )
    with _loading(folder) as view:
        return transformers.AutoConfig.from_pretrained(view, trust_remote_code=False)


def load_tokenizer(tokenizer_class: Any, folder: Path) -> Any:
    with _loading(folder) as view:
        return tokenizer_class.from_pretrained(view, trust_remote_code=False)


def load_processor(folder: Path, adapter: Path | None = None) -> Any:
    """The model's processor, with any of its files that the folder `adapter` has."""
    config = load_config(folder)
    if config.model_type in PIL_PROCESSORS:
        unlock_pil_processors()
    with _loading(folder, adapter) as view:
        # With torchvision installed the default would resize differently, and move the scores.
        return _processor_class(config).from_pretrained(
            view, trust_remote_code=False, backend="pil"
        )


def unlock_pil_processors() -> None:
    """Make these importable without torchvision, which transformers 5.17 wrongly demands."""
    for kind, name in PIL_PROCESSORS.items():
        package = import_module(f"transformers.models.{kind}")
        real = getattr(import_module(f"{package.__name__}.image_processing_pil_{kind}"), name)
        # Importing a model can replace the module that `transformers` names here.
        for module in (package, transformers, import_module("transformers")):
            setattr(module, name, real)


def without_video(processor: Any) -> Any:
    """The same class without its video processor, which needs torchvision."""
    parts = [part for part in processor.get_attributes() if part != VIDEO]
    return type(processor.__name__, (processor,), {"get_attributes": classmethod(lambda _: parts)})


def _require_peft_for(folder: Path) -> None:
    if (folder / ADAPTER_CONFIG).is_file() and not transformers.utils.is_peft_available():
        raise LogitbankError(f"{folder} has an adapter, which needs peft. Install peft.")


def _processor_class(config: Any) -> Any:
    if config.model_type in PROCESSORS:
        return getattr(transformers, PROCESSORS[config.model_type])
    usual = transformers.PROCESSOR_MAPPING.get(type(config), None)
    takes_video = hasattr(usual, "get_attributes") and VIDEO in usual.get_attributes()
    return without_video(usual) if takes_video else transformers.AutoProcessor


@contextmanager
def _loading(folder: Path, adapter: Path | None = None) -> Iterator[Path]:
    """The folder as transformers may see it: with the files of its fingerprint, and no others."""
    transformers.logging.set_verbosity_error()
    callers_hook = transformers.logging.set_tqdm_hook(_no_bar)
    try:
        with only_files_read(folder, adapter) as view:
            try:
                yield view
            except Exception as error:  # a setting that it cannot use may raise any kind
                cause = str(error).replace(str(view), str(folder)).strip()[:400]
                named = f"{folder} with the processor's files of {adapter}" if adapter else folder
                raise LogitbankError(f"transformers cannot load {named}: {cause}") from None
    finally:
        transformers.logging.set_tqdm_hook(callers_hook)


def _no_bar(make_bar: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return make_bar(*arguments, **options | {"disable": True})
