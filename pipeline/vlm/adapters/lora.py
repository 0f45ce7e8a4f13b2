"""Putting LoRA or VP-LoRA into a loaded VLM. peft does the LoRA, and hooks add the VSS blocks."""

from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.tensors import save_tensors
from logitbank.pipeline.vlm.adapters.adapter import WEIGHTS, Adapter, AdapterShape
from logitbank.pipeline.vlm.adapters.vss import VssBlock
from logitbank.pipeline.vlm.images import grids
from logitbank.pipeline.vlm.model import ImagePositions, LoadedVlm

NAME = "default"
# In the paper's Qwen-VL these are one layer, and so have one VSS block between them.
JOINT = ("q_proj", "k_proj", "v_proj")


class OnImages(nn.Module):
    """A VSS block that sees each image by itself. Over text it would leak later tokens."""

    def __init__(self, width: int, image_positions: ImagePositions) -> None:
        super().__init__()
        self.block, self._image_positions, self.users = VssBlock(width), image_positions, 0

    def forward(self, tokens: Tensor) -> Tensor:
        # The layers that share this block all give it the same tokens, one after another.
        if not self._image_positions.shared.get(self):
            self._image_positions.shared[self] = self.users * [self._mixed(tokens)]
        return self._image_positions.shared[self].pop()

    def _mixed(self, tokens: Tensor) -> Tensor:
        flat = tokens.flatten(0, -2)
        for index in self._image_positions.grids:
            images = flat.index_select(0, index.flatten()).unflatten(0, index.shape)
            flat = flat.index_copy(0, index.flatten(), self.block(images).flatten(0, 2))
        return flat.view_as(tokens)


def add_adapter(vlm: LoadedVlm, shape: AdapterShape) -> dict[str, nn.Parameter]:
    """A new adapter, which changes nothing yet. Returns its parameters by their saved names."""
    model, config = vlm.model, _lora_config(vlm.model, shape)
    peft.inject_adapter_in_model(config, model, NAME)
    if shape.kind == "vp-lora":
        _add_blocks(vlm, shape)
    model.eval()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for parameter in trained.values():
        # Small updates would be lost in bfloat16.
        parameter.data = parameter.data.to(model.device, torch.float32)
    return {f"base_model.model.{name.replace(f'.{NAME}.', '.')}": p for name, p in trained.items()}


def load_adapter(vlm: LoadedVlm, adapter: Adapter) -> None:
    parameters, saved = add_adapter(vlm, adapter.shape), load_file(adapter.file(WEIGHTS))
    if saved.keys() != parameters.keys():
        raise LogitbankError(f"{adapter.folder} does not fit its base model. Tune it again.")
    for name, parameter in parameters.items():
        parameter.requires_grad_(False).copy_(saved[name])


def save_adapter(
    vlm: LoadedVlm, shape: AdapterShape, parameters: dict[str, nn.Parameter], folder: Path
) -> None:
    save_tensors({name: p.detach() for name, p in parameters.items()}, folder / WEIGHTS)
    # With this file peft would load VP-LoRA too, and silently leave out its VSS blocks.
    if shape.kind == "lora":
        config = _lora_config(vlm.model, shape)
        config.target_modules = sorted(config.target_modules or ())
        config.save_pretrained(str(folder))


def _lora_config(model: Any, shape: AdapterShape) -> peft.LoraConfig:
    layers = model.get_decoder().layers
    chosen = {module for n in shape.layer_numbers(len(layers)) for module in layers[n].modules()}
    names = [
        name
        for name, module in model.named_modules()
        if module in chosen and name.rpartition(".")[2] in shape.targets
    ]
    return peft.LoraConfig(
        r=shape.rank, lora_alpha=shape.alpha, lora_dropout=shape.dropout, target_modules=names
    )


def _add_blocks(vlm: LoadedVlm, shape: AdapterShape) -> None:
    blocks: dict[str, OnImages] = {}
    for name, layer in vlm.model.named_modules():
        if not isinstance(layer, peft.tuners.lora.LoraLayer):
            continue
        if shape.placement == "low-rank":
            width, follower = shape.rank, layer.lora_B[NAME]
        else:
            width, follower = layer.in_features or 0, layer.lora_dropout[NAME]
            name = f"{name.rpartition('.')[0]}.qkv" if name.endswith(JOINT) else name
        if name not in blocks:
            blocks[name] = OnImages(width, vlm.image_positions)
        blocks[name].users += 1
        follower.register_forward_pre_hook(partial(_pass_through, blocks[name]))
    vlm.model.vss = nn.ModuleDict({name.replace(".", "-"): b for name, b in blocks.items()})
    ImageFinder(vlm)


def _pass_through(block: OnImages, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return block(inputs[0])


class ImageFinder:
    """Hooks that find the images in the stock forward pass and `generate`. A trie knows them."""

    def __init__(self, vlm: LoadedVlm) -> None:
        self._image_positions = vlm.image_positions
        self._patch_grids: Tensor | None = None
        vlm.model.register_forward_pre_hook(self._find, with_kwargs=True)
        # `generate` gives the images' shapes to Qwen-VL's tower alone.
        if tower := getattr(vlm.model.model, "visual", None):
            tower.register_forward_pre_hook(self._note_shapes, with_kwargs=True)

    def _note_shapes(self, _: Any, __: Any, named: dict[str, Any]) -> None:
        self._patch_grids = named["grid_thw"]

    def _find(self, model: Any, positional: Any, named: dict[str, Any]) -> None:
        tokens = positional[0] if positional else named["input_ids"]
        edges = nn.functional.pad(tokens == model.config.image_token_id, (1, 1)).int().diff()
        rows, starts = (edges > 0).nonzero().T
        counts = (edges < 0).nonzero()[:, 1] - starts
        given = named.get("image_grid_thw")
        patch_grids = self._patch_grids if given is None else given
        shapes = grids(model.config, patch_grids, counts.tolist())
        firsts = (rows * tokens.shape[1] + starts).tolist()
        self._image_positions.set(list(zip(firsts, shapes, strict=False)), tokens.device)
