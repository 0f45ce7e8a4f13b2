"""Merging a peft adapter into its base's weights, after which every scorer runs it as it is."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.layer_names import LayerNames, may_have_old_names
from logitbank.pipeline.runtime.model_files import ModelFiles
from logitbank.pipeline.runtime.model_folder import ADAPTER_WEIGHTS
from logitbank.pipeline.vlm.adapters.peft_adapter import PeftAdapter


def merge(model: Any, adapter: PeftAdapter) -> None:
    file = adapter.fetch() / ADAPTER_WEIGHTS
    with _applying(adapter) as peft:
        tuned = _with_adapter(peft, model, adapter, load_file(file))
        _untie(peft, model)
        tuned.merge_and_unload(safe_merge=True)
    model.eval().requires_grad_(False)


def require_fit(outline: Any, adapter: PeftAdapter) -> None:
    """Refuse an adapter that does not fit this weightless model, as far as local files can tell."""
    file = adapter.fetch(weights=False) / ADAPTER_WEIGHTS
    with _applying(adapter) as peft, torch.device("meta"):
        _with_adapter(peft, outline, adapter, _shapes_in(file) if file.exists() else None)


def was_misread(outline: Any, files: ModelFiles) -> bool:
    """Whether taking an adapter's layer names for today's may give another model."""
    if not may_have_old_names(files):
        return False
    if not isinstance(files, PeftAdapter):
        return True
    with _applying(files) as peft, torch.device("meta"):
        names = LayerNames(outline, _shapes_in(files.fetch() / ADAPTER_WEIGHTS))
        return names.update(_config(peft, files), files.name)


def _with_adapter(
    peft: Any, model: Any, adapter: PeftAdapter, saved: dict[str, Tensor] | None
) -> Any:
    """The model with the adapter. Skipped or absent weights are refused, where peft only warns."""
    names, config = LayerNames(model, saved or {}), _config(peft, adapter)
    names.update(config, adapter.name)
    weights = {names.key_today(key): value for key, value in (saved or {}).items()}
    tuned = peft.PeftModel(model, config)
    if saved is None:
        return tuned
    expected = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
    loading = peft.set_peft_model_state_dict(tuned, weights)
    if skipped := loading.unexpected_keys:
        raise LogitbankError(
            f"{len(skipped)} of the weights of {adapter.name} have no place in its base, such as "
            f"{skipped[0]}, and would be skipped. Check that it names the model it was tuned from."
        )
    unset = (key.replace(".default", "") for key in loading.missing_keys)
    if absent := [key for key in unset if key in expected]:
        raise LogitbankError(
            f"{adapter.name} lacks {len(absent)} of the weights that its config asks for, such as "
            f"{absent[0]}. Get it again."
        )
    return tuned


def _config(peft: Any, adapter: PeftAdapter) -> Any:
    """The adapter's config, without the settings of a later peft, which must all be off."""
    settings, lacks = copy.deepcopy(adapter.settings), f"peft {peft.__version__} has no"
    if not (kind := peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(settings["peft_type"])):
        raise LogitbankError(f"{lacks} adapter {settings['peft_type']}. Upgrade peft.")
    for name in sorted(settings.keys() - {field.name for field in fields(kind)}):
        if settings.pop(name):
            raise LogitbankError(
                f"{lacks} setting {name}, which {adapter.name} uses. Upgrade peft."
            )
    return kind(**settings)


def _untie(peft: Any, model: Any) -> None:
    """Part the output layer's weights from the embeddings', so that a merge changes only one."""
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer):
            inner = layer.get_base_layer()
            inner.weight = nn.Parameter(inner.weight.clone(), requires_grad=False)


def _shapes_in(file: Path) -> dict[str, Tensor]:
    with safe_open(file, "pt") as saved:
        names = saved.keys()
        return {name: torch.empty(saved.get_slice(name).get_shape()) for name in names}


@contextmanager
def _applying(adapter: PeftAdapter) -> Iterator[Any]:
    """Gives peft, which a bare host may lack, and reports whatever it raises."""
    if not transformers.utils.is_peft_available():
        raise LogitbankError(f"{adapter.name} is an adapter, which needs peft. Install peft.")
    import peft

    try:
        with warnings.catch_warnings():
            # `_untie` deals with what these warn of.
            warnings.filterwarnings("ignore", "(?s).*tie_word_embeddings")
            yield peft
    except LogitbankError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise LogitbankError(
            f"peft cannot apply {adapter.name} to its base ({type(error).__name__}: {cause}). "
            "Check that it is whole, and that it names the model it was tuned from."
        ) from None
