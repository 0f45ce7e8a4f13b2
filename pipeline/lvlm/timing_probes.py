"""Timing a little of each costly part of an LVLM project, for `plan`."""

from collections.abc import Callable, Sequence

import torch

from logitbank.pipeline.data.conversations import Exchange, asking
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.lvlm.grounding.model import Grounder, new_vit
from logitbank.pipeline.lvlm.settings import GroundingSettings
from logitbank.pipeline.lvlm.tuning.run import Tuning
from logitbank.pipeline.lvlm.tuning.trainer import answer_losses, make_tunable
from logitbank.pipeline.runtime.device import best_device, seconds
from logitbank.pipeline.runtime.kernels import use_onednn
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.decoder import Decoder
from logitbank.pipeline.vlm.images import ImageEncoder
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.replies import TrieGenerator

USUAL_REPLY_TOKENS = 3
Frames = Sequence[Sequence[Row]]


def seconds_to_encode_and_reply(base: VlmSpec, frames: Frames) -> dict[str, float]:
    """Seconds a frame for its `encoding` by the vision tower, and then for the `replying`."""
    vlm, rows = base.loaded(), [row for frame in frames for row in frame]
    generator = TrieGenerator(vlm, _knowing(vlm, frames))
    asked = [asking(row, base.prompt) for row in rows]
    return {
        "encoding": _warm(lambda: ImageEncoder(vlm).of(rows)) / len(frames),
        "replying": _warm(lambda: generator.reply(asked, USUAL_REPLY_TOKENS)) / len(frames),
    }


def seconds_to_tune(tuning: Tuning, frames: Frames) -> float:
    """Seconds a frame in each epoch, once its embeddings are known."""
    vlm = tuning.base.stock()
    make_tunable(vlm, tuning.settings.shape(tuning.kind), tuning.settings.checkpointing)
    decoder, encoder = Decoder(vlm), _knowing(vlm, frames)
    said = [[Exchange.of(row, tuning.base.prompt) for row in frame] for frame in frames]

    def step() -> None:
        for part in answer_losses(decoder, encoder, said):
            part.backward()

    return _warm(step) / len(frames)


def seconds_to_ground(settings: GroundingSettings, grid: int, rows: Sequence[Row]) -> float:
    """Seconds to train one grounding model, judged from one batch of made-up patches."""
    batch, device = rows[: settings.batch_size], best_device()
    model = Grounder(settings, "aligned", (grid**2, 384), 2, new_vit(settings, None))
    use_onednn(model.to(device))
    patches = torch.randn(len(batch), grid**2, 384, device=device)
    texts = [row.question for row in batch], [row.answer for row in batch]
    spent = _warm(lambda: model(patches, *texts)[1].sum().backward())
    return spent * settings.epochs * len(rows) / len(batch)


def _knowing(vlm: LoadedVlm, frames: Frames) -> ImageEncoder:
    images = ImageEncoder(vlm).of(frame[0] for frame in frames)
    return ImageEncoder(vlm, {k: v.values for k, v in images.items()})


def _warm(work: Callable[[], object]) -> float:
    work()
    return seconds(work)
