"""Loading a frozen transformers model, on the best device there is."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.device import best_device
from logitbank.pipeline.kernels import pack_weights

QWEN_PROCESSORS = {
    "qwen2_vl": "Qwen2VLProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    "qwen3_vl": "Qwen3VLProcessor",
}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def load_model(
    model_class: Any,
    folder: Path,
    precision: str = "float32",
    unused: str = "",
    fast_products: bool = True,
) -> Any:
    """Every weight must be in the files, but those whose names start with `unused`."""
    try:
        model, loading = model_class.from_pretrained(
            folder,
            dtype=torch.bfloat16 if precision == "bfloat16" else torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        raise _refusal(folder, error) from None
    absent = sorted(
        key
        for key in loading["missing_keys"]
        if not key.endswith("num_batches_tracked") and not (unused and key.startswith(unused))
    )
    if absent:
        raise LogitbankError(
            f"{folder} lacks {len(absent)} of the model's weights, such as {absent[0]}, "
            "and they would be random. Get the model again."
        )
    try:
        model = model.eval().requires_grad_(False).to(best_device())
    except torch.OutOfMemoryError:
        raise LogitbankError(
            f"The GPU has too little free memory for {folder}. "
            "Use the precision bfloat16, a smaller model or a larger GPU."
        ) from None
    if fast_products:
        pack_weights(model)
    return model


def load_config(folder: Path) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise _refusal(folder, error) from None


def load_processor(folder: Path) -> Any:
    kind = QWEN_PROCESSORS.get(load_config(folder).model_type)
    loader = without_video(getattr(transformers, kind)) if kind else transformers.AutoProcessor
    try:
        # With torchvision installed the default would resize differently, and move the scores.
        return loader.from_pretrained(folder, trust_remote_code=False, backend="pil")
    except (OSError, ValueError, ImportError) as error:
        raise _refusal(folder, error) from None


def without_video(processor: Any) -> Any:
    """The same class without its video processor, which needs torchvision."""
    parts = classmethod(lambda _: ["image_processor", "tokenizer"])
    return type(processor.__name__, (processor,), {"get_attributes": parts})


def _refusal(folder: Path, error: Exception) -> LogitbankError:
    return LogitbankError(f"transformers cannot load {folder}: {str(error).strip()[:400]}")
