"""The parts of a VLM that run in the engine: its tower's layers, and a small language model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from logitbank.pipeline.data.images.stills import drawn_image
from logitbank.pipeline.runtime.engine import Engine, engine_for, example_of
from logitbank.pipeline.vlm.images import pixels_of
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.trie_pass import Layout, Memory, TreeAttention

# Their towers see one size of image, and nothing reads any but the last layer's states.
PLAIN_TOWERS = {"blip", "gemma3", "idefics3", "instructblip", "smolvlm"}
TOWER_CLASSES = ("VisionModel", "VisionTransformer")


class _Layers(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, patches: Tensor) -> Tensor:
        return self.layers(inputs_embeds=patches).last_hidden_state


class FusedLayers(nn.Module):
    """Stands in for a tower's stack of layers, whose images have no padding."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine

    def forward(self, inputs_embeds: Tensor, **_: Any) -> Any:
        states = [self._engine(image)[0] for image in inputs_embeds.split(1)]
        return BaseModelOutput(last_hidden_state=torch.cat(states))


def fuse_tower(vlm: LoadedVlm) -> None:
    """Put the tower's layers into the engine, if it suits them."""
    if vlm.model.config.model_type not in PLAIN_TOWERS:
        return
    parts, precision = vlm.model.modules(), vlm.precision
    tower = next(part for part in parts if type(part).__name__.endswith(TOWER_CLASSES))
    # The processor decides the size, which may be smaller than the tower's own.
    height, width = pixels_of(vlm, drawn_image())["pixel_values"].shape[-2:]
    embeddings, patch = tower.embeddings, tower.config.patch_size
    leading = embeddings.num_positions - embeddings.num_patches
    example = example_of(1, leading + (height // patch) * (width // patch), embeddings.embed_dim)
    if engine := engine_for(_Layers(tower.encoder), lambda count: [count * example], precision):
        tower.encoder = FusedLayers(engine)


class _OverTrie(nn.Module):
    """A language model with the trie's layout and each layer's keys and values as its inputs."""

    def __init__(self, language_model: nn.Module) -> None:
        super().__init__()
        self.language_model = language_model

    def forward(self, embedded: Tensor, positions: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        count, kept = len(Layout._fields), Memory()
        tree = TreeAttention(Layout(*rest[:count]), _as_memory(rest[count:]), kept)
        states = run_over_trie(self.language_model, embedded, positions, tree)
        return states, *(part for pair in kept.values() for part in pair)


def run_over_trie(
    language_model: Any, embedded: Tensor, positions: Tensor, tree: TreeAttention, **more: Any
) -> Tensor:
    """The last hidden states of some nodes, from their embeddings and their positions."""
    return language_model(
        inputs_embeds=embedded[None],
        position_ids=positions,
        # transformers takes a mask of four dimensions as it is, and builds none of its own.
        attention_mask=embedded.new_zeros(1, 1, 1, 1),
        use_cache=False,
        tree=tree,
        **more,
    ).last_hidden_state[0]


@dataclass(frozen=True)
class FusedLanguageModel:
    """`run_over_trie` in the engine."""

    # The first pass over a trie is always in float32. It has few nodes, and every answer rests on
    # them, so that halves the error of `mixed` for a twentieth of its time.
    for_prompts: Engine
    for_answers: Engine
    no_past: list[Tensor]

    def __call__(self, embedded: Tensor, positions: Tensor, tree: TreeAttention) -> Tensor:
        past = [part for pair in tree.past.values() for part in pair]
        engine = self.for_answers if past else self.for_prompts
        states, *kept = engine(embedded, positions, *tree.layout, *(past or self.no_past))
        if tree.kept is not None:
            tree.kept.update(_as_memory(kept))
        return states


def fused_language_model(language_model: Any, precision: str) -> FusedLanguageModel | None:
    """The language model in the engine, if that suits it. It must have the trie's attention."""
    config = language_model.config
    # The other kinds have no release that is small enough to gain.
    if config.model_type != "llama":
        return None
    heads, parts = (config.num_key_value_heads, config.head_dim), 2 * config.num_hidden_layers

    def inputs_of(count: int) -> list[Tensor]:
        """Made-up blocks, whose every size grows with `count`, after a past of that many nodes."""
        nodes = torch.arange(count * count)
        asking, asked = nodes.view(count, count), torch.arange(2 * count).repeat(count, 1)
        mask = example_of(count, 1, count, 2 * count)
        layout = Layout(asking, asked, nodes.flip(0), mask, torch.arange(count + len(nodes)))
        past = [example_of(count, *heads) for _ in range(parts)]
        return [example_of(len(nodes), config.hidden_size), nodes[None] + count, *layout, *past]

    module = _OverTrie(language_model)
    if not (exact := engine_for(module, inputs_of, "float32")):
        return None
    quick = exact if precision == "float32" else engine_for(module, inputs_of, precision)
    return FusedLanguageModel(exact, quick or exact, parts * [torch.zeros(0, *heads)])


def _as_memory(parts: Any) -> Memory:
    return dict(enumerate(zip(parts[::2], parts[1::2], strict=True)))
