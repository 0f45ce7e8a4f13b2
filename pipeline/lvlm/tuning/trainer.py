"""Tuning an adapter. A frame is one tree, so its image is run once for all that is said of it."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from logitbank.pipeline.data.conversations import Exchange, images_in
from logitbank.pipeline.lvlm.optimiser import Fit
from logitbank.pipeline.runtime.device import seed_for, within_memory
from logitbank.pipeline.runtime.kernels import use_onednn
from logitbank.pipeline.scoring.tower import BankedEmbeddings
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.adapters.adapter import AdapterShape
from logitbank.pipeline.vlm.adapters.lora import add_adapter, save_adapter
from logitbank.pipeline.vlm.answer_spans import AnswerSpans
from logitbank.pipeline.vlm.decoder import Decoder
from logitbank.pipeline.vlm.images import ImageEncoder
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.trie import tree_size, within_budget
from logitbank.pipeline.vlm.trie_pass import Decoding

# The gradient needs every activation of a pass, so a larger batch is summed over several.
TOKENS_AT_ONCE = 768


@within_memory(
    "Use the precision bfloat16, fewer `layers`, the `placement` low-rank, or fewer `image_tokens`."
)
def tune(
    base: VlmSpec,
    shape: AdapterShape,
    frames: Sequence[Sequence[Exchange]],
    embeddings: BankedEmbeddings,
    fit: Fit,
    checkpointing: bool | None,
    out: Path,
) -> dict[str, Any]:
    """Write the adapter's weights into `out`, and return the record of `Fit.run`."""
    vlm, exchanges = base.stock(), [exchange for frame in frames for exchange in frame]
    seed_for(fit.seed, "start")
    parameters = make_tunable(vlm, shape, checkpointing)
    decoder = Decoder(vlm)
    # Text that the model cannot take is found now, and not hours in.
    for exchange in exchanges:
        vlm.tokenization.chat_text(exchange.turns)
        vlm.tokenization.answer_tokens(exchange.reply)
    encoder = embeddings.filled(vlm, (row for said in exchanges for row in images_in(said.turns)))

    def losses_of(batch: list[int]) -> Iterator[Tensor]:
        return answer_losses(decoder, encoder, [frames[n] for n in batch])

    about = fit.run(parameters, len(frames), losses_of)
    save_adapter(vlm, shape, parameters, out)
    return about


def make_tunable(
    vlm: LoadedVlm, shape: AdapterShape, checkpointing: bool | None
) -> dict[str, nn.Parameter]:
    """Add a new adapter, and return its parameters."""
    parameters = add_adapter(vlm, shape)
    use_onednn(vlm.model)
    for name, module in vlm.model.named_modules():
        module.training = ".lora_dropout" in name
    if checkpointing or (checkpointing is None and vlm.model.device.type != "cpu"):
        # transformers' own switch works only on a model that is all in training mode.
        for layer in vlm.model.get_decoder().layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return parameters


def answer_losses(
    decoder: Decoder, encoder: ImageEncoder, frames: Sequence[Sequence[Exchange]]
) -> Iterator[Tensor]:
    """Parts that add up to the mean loss of the replies' tokens. No other token has a loss."""
    images = encoder.of(row for frame in frames for said in frame for row in images_in(said.turns))
    tokens_of = decoder.vlm.tokenization.answer_tokens
    pairs = [
        [(decoder.prompt(e.turns, images), tokens_of(e.reply)) for e in exchanges]
        for exchanges in frames
    ]
    count = sum(len(reply) for frame in pairs for _, reply in frame)
    sizes = [tree_size([*prompt, *reply] for prompt, reply in frame) for frame in pairs]
    for part in within_budget(len(pairs), sizes.__getitem__, TOKENS_AT_ONCE):
        decoding = Decoding(decoder)
        spans = AnswerSpans(decoding.trie)
        for prompt, reply in (pair for frame in pairs[part] for pair in frame):
            spans.add(decoding.trie.add(prompt), reply)
        yield spans.losses(decoding.peek(decoding.trie), decoder.vocabulary).sum() / count
