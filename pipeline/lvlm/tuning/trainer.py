"""Tuning an adapter. A frame is one tree, so its image is run once for all that is said of it."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from logitbank.pipeline.data.conversations import Exchange, images_in
from logitbank.pipeline.lvlm.tuning.run import Tuning
from logitbank.pipeline.runtime.device import seed_for, within_memory
from logitbank.pipeline.runtime.onednn import use_onednn
from logitbank.pipeline.scoring.image_embeddings import bank_embeddings
from logitbank.pipeline.training.loop import Fit
from logitbank.pipeline.vlm.answer_spans import AnswerSpans
from logitbank.pipeline.vlm.decoder import Decoder, Decoding
from logitbank.pipeline.vlm.image_encoder import ImageEncoder
from logitbank.pipeline.vlm.lora import add_adapter, save_adapter
from logitbank.pipeline.vlm.trie import tree_size, within_budget

# The gradient needs every activation of a pass, so a larger batch is summed over several.
TOKENS_AT_ONCE = 768


@within_memory(
    "Use the precision bfloat16, fewer `layers`, the `placement` low-rank, or smaller images."
)
def tune(tuning: Tuning, out: Path, unfinished: Path) -> dict[str, Any]:
    """Write the adapter's weights into `out`, and return what there is to say of the run."""
    vlm, shape, frames = tuning.base.stock(), tuning.settings.shape(tuning.kind), tuning.frames
    seed_for(tuning.seed, "start")
    parameters = add_adapter(vlm, shape)
    use_onednn(vlm.model)
    decoder, image_encoder = Decoder(vlm), ImageEncoder(vlm, tuning.base.seen)
    # Text that the model cannot take is found now, and not hours in.
    for exchange in (exchange for frame in frames for exchange in frame):
        vlm.tokenization.chat_text(exchange.turns)
        vlm.tokenization.answer_tokens(exchange.reply)
    bank_embeddings(image_encoder, tuning.images)
    for name, module in vlm.model.named_modules():
        module.training = ".lora_dropout" in name

    started, held = time.monotonic(), tuning.about["held_images"]
    resumed = unfinished.exists()
    losses = Fit(tuning.kind, tuning.settings, tuning.seed, unfinished, held).run(
        parameters,
        len(frames),
        lambda batch: answer_losses(decoder, image_encoder, [frames[n] for n in batch]),
    )
    save_adapter(vlm, shape, parameters, out)
    size = sum(parameter.numel() for parameter in parameters.values())
    seconds = None if resumed else round(time.monotonic() - started, 1)
    return {"losses": losses, "parameters": size, "seconds": seconds}


def answer_losses(
    decoder: Decoder, image_encoder: ImageEncoder, frames: Sequence[Sequence[Exchange]]
) -> Iterator[Tensor]:
    """Parts that add up to the mean loss of the replies' tokens. No other token has a loss."""
    seen = image_encoder.of(
        row for frame in frames for said in frame for row in images_in(said.turns)
    )
    tokens_of = decoder.vlm.tokenization.answer_tokens
    pairs = [[(decoder.prompt(e.turns, seen), tokens_of(e.reply)) for e in own] for own in frames]
    count = sum(len(reply) for frame in pairs for _, reply in frame)
    sizes = [tree_size([*prompt, *reply] for prompt, reply in frame) for frame in pairs]
    for part in within_budget(len(pairs), sizes.__getitem__, TOKENS_AT_ONCE):
        decoding = Decoding(decoder)
        spans = AnswerSpans(decoding.trie)
        for prompt, reply in (pair for frame in pairs[part] for pair in frame):
            spans.add(decoding.trie.add(prompt), reply)
        yield spans.losses(decoding.peek(decoding.trie), decoder.vocabulary).sum() / count
