"""Timing a little of each costly part of a study, for `plan`."""

from collections.abc import Callable, Iterable, Sequence

import torch

from logitbank.pipeline.data.conversations import Exchange, asking
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.lvlm.grounding.model import Grounder, new_vit
from logitbank.pipeline.lvlm.settings import GroundingSettings
from logitbank.pipeline.lvlm.tuning.run import Tuning
from logitbank.pipeline.lvlm.tuning.trainer import answer_losses
from logitbank.pipeline.runtime.device import best_device, seconds
from logitbank.pipeline.runtime.onednn import use_onednn
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.decoder import Decoder
from logitbank.pipeline.vlm.generators import TrieGenerator
from logitbank.pipeline.vlm.image_encoder import ImageEncoder
from logitbank.pipeline.vlm.lora import add_adapter
from logitbank.pipeline.vlm.vision_tower import ImageEmbeddings

USUAL_REPLY_TOKENS = 3
Frames = Sequence[Sequence[Row]]


class Seen(ImageEncoder):
    """The trial's sights, in place of those that the run will have in the bank."""

    def __init__(self, images: dict[str, ImageEmbeddings]) -> None:
        self._images = images

    def of(self, rows: Iterable[Row]) -> dict[str, ImageEmbeddings]:
        return self._images


def seconds_a_frame(base: VlmSpec, frames: Frames, tunings: Sequence[Tuning]) -> dict[str, float]:
    """For `seeing`, `replying` and each kind of adapter."""
    images: dict[str, ImageEmbeddings] = {}
    times = _frozen(base, [row for frame in frames for row in frame], images)
    times |= {tuning.kind: _tuning(tuning, frames, Seen(images)) for tuning in tunings}
    return {name: spent / len(frames) for name, spent in times.items()}


def seconds_a_grounding(settings: GroundingSettings, grid: int, rows: Sequence[Row]) -> float:
    """From one batch of made-up patches."""
    batch, device = rows[: settings.batch_size], best_device()
    model = Grounder(settings, "aligned", (grid**2, 384), 2, new_vit(settings, None))
    use_onednn(model.to(device))
    patches = torch.randn(len(batch), grid**2, 384, device=device)
    texts = [row.question for row in batch], [row.answer for row in batch]
    spent = _warm(lambda: model(patches, *texts)[1].sum().backward())
    return spent * settings.epochs * len(rows) / len(batch)


def _frozen(
    base: VlmSpec, rows: Sequence[Row], images: dict[str, ImageEmbeddings]
) -> dict[str, float]:
    vlm, asked = base.loaded(), [asking(row, base.prompt) for row in rows]
    generator = TrieGenerator(vlm, Seen(images))
    return {
        "seeing": _warm(lambda: images.update(ImageEncoder(vlm).of(rows))),
        "replying": _warm(lambda: generator.reply(asked, USUAL_REPLY_TOKENS)),
    }


def _tuning(tuning: Tuning, frames: Frames, images: ImageEncoder) -> float:
    add_adapter(vlm := tuning.base.stock(), tuning.settings.shape(tuning.kind))
    use_onednn(vlm.model)
    decoder = Decoder(vlm)
    said = [[Exchange.of(row, tuning.base.prompt) for row in frame] for frame in frames]
    return _warm(lambda: [part.backward() for part in answer_losses(decoder, images, said)])


def _warm(work: Callable[[], object]) -> float:
    work()
    return seconds(work)
