"""The memory that one step of `lvlm-paper`'s tuning takes, counted on tensors without values.

The product's own code runs on PyTorch's meta device, and the bytes of the living tensors are added
up. A GPU's context and its allocator's waste come on top.
"""

import argparse
import weakref
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from logitbank.pipeline.lvlm.settings import TuningSettings
from logitbank.pipeline.lvlm.tuning.trainer import answer_losses, make_tunable
from logitbank.pipeline.vlm.adapters import vss
from logitbank.pipeline.vlm.decoder import Decoder
from logitbank.pipeline.vlm.images import ImageEmbeddings
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.stages.project.scaffold import LVLM_PAPER

# Qwen2-VL-7B-Instruct.
TEXT = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
TEXT |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}
ROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
TOWER = {"depth": 32, "embed_dim": 1280, "num_heads": 16, "hidden_size": 3584}
# What is said about a frame: prompts' and replies' tokens, for its rows and its conversations.
SAID = 6 * [(24, 4)] + 3 * [(40, 200)]


class LivingBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._counted: weakref.WeakSet[Any] = weakref.WeakSet()

    def count(self, values: Any) -> None:
        for storage in (t.untyped_storage() for t in tree_leaves(values) if torch.is_tensor(t)):
            if storage.device.type == "meta" and storage not in self._counted:
                self._counted.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count(result := function(*args, **kwargs or {}))
        return result


def peak_bytes(width: int, height: int, image_tokens: int | None, checkpointing: bool) -> int:
    """The peak memory of a step on frames of this size, once AdamW has its two moments."""
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": ROPE}, vision_config=TOWER
    )
    with torch.device("meta"):
        model = (
            transformers.Qwen2VLForConditionalGeneration(config).bfloat16().requires_grad_(False)
        )
    images = transformers.Qwen2VLImageProcessorPil(min_pixels=56 * 56, max_pixels=16384 * 28 * 28)
    # A prompt and a reply are given as their tokens, so that no tokenizer is needed.
    words = SimpleNamespace(processor=SimpleNamespace(image_processor=images), answer_tokens=list)
    vlm, settings = LoadedVlm(model, words), TuningSettings(**LVLM_PAPER["tuning"])
    if image_tokens:
        vlm.cap_image_tokens(image_tokens)
    _, rows, columns = images(np.zeros((height, width, 3), np.uint8))["image_grid_thw"][0] // 2
    with torch.device("meta"):
        parameters = list(make_tunable(vlm, settings.shape("vp-lora"), checkpointing).values())
    with mock.patch.object(Decoder, "_marks_around_image", return_value=([], [])):
        decoder = Decoder(vlm)
    frame = [
        SimpleNamespace(turns=(), reply=reply * [n], prompt=prompt * [n])
        for n, (prompt, reply) in enumerate(SAID)
    ]
    waiting = iter(frame)
    with LivingBytes() as living, mock.patch.dict(vss.TILE_VALUES, meta=vss.TILE_VALUES["cuda"]):
        living.count([*model.parameters(), *model.buffers()])
        # The batch's embeddings, the gradients of its earlier frames, and the moments.
        shape = (settings.batch_size, 1, rows, columns, TEXT["hidden_size"])
        batch = torch.empty(shape, device="meta")
        held = [torch.empty_like(parameter) for parameter in 3 * parameters]
        image = ImageEmbeddings(batch[0])
        decoder.prompt = lambda *_: [image, *next(waiting).prompt]
        encoder = SimpleNamespace(of=lambda _: {})
        for part in answer_losses(decoder, encoder, [frame]):
            part.backward()
        del held
    return living.peak


def main(arguments: list[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(arguments)
    for size in ((1280, 1024), (1920, 1080)):
        for tokens in (None, LVLM_PAPER["vlm"]["image_tokens"]):
            for checkpointing in (False, True):
                peak = peak_bytes(*size, tokens, checkpointing) / 2**30
                print(
                    f"{size}, image_tokens {tokens}, {checkpointing=}: {peak:.1f} GiB", flush=True
                )


if __name__ == "__main__":
    main()
