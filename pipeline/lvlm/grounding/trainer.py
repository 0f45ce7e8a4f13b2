"""Training, loading and running a grounding model. No VLM is loaded for any of them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from logitbank.pipeline.data.boxes import Boxes
from logitbank.pipeline.data.rows import pieces
from logitbank.pipeline.lvlm.grounding.checkpoint import WEIGHTS, GroundingCheckpoint
from logitbank.pipeline.lvlm.grounding.examples import Examples
from logitbank.pipeline.lvlm.grounding.model import Grounder, corners, grounding_loss, new_vit
from logitbank.pipeline.lvlm.optimiser import Fit
from logitbank.pipeline.lvlm.settings import GroundingSettings
from logitbank.pipeline.runtime.device import best_device, seed_for, send, within_memory
from logitbank.pipeline.runtime.kernels import use_onednn
from logitbank.pipeline.runtime.model_files import ModelFiles
from logitbank.pipeline.runtime.pretrained import load_model
from logitbank.pipeline.runtime.tensors import save_tensors

ROWS_AT_ONCE = 128


@within_memory("Use a smaller `grounding.width` or `batch_size`, or the `gate` token.")
def train_grounder(
    settings: GroundingSettings,
    about: dict[str, Any],
    examples: Examples,
    start: ModelFiles | None,
    fit: Fit,
    out: Path,
) -> dict[str, Any]:
    """Write the weights into `out`. `start` is a pretrained ViT, to take the layers of."""
    seed_for(fit.seed, "start")
    if start:
        folder = start.fetch()
        vit = load_model(transformers.AutoModel, folder, unused="pooler.", fast_products=False)
    else:
        vit = new_vit(settings, None)
    model = Grounder(settings, about["design"], about["shape"], len(about["answers"]), vit)
    device = best_device()
    use_onednn(model.to(device).requires_grad_().train())
    column = {answer: n for n, answer in enumerate(about["answers"])}
    labels = np.array([column[row.answer] for row in examples.rows])

    def losses_of(batch: list[int]) -> Iterator[Tensor]:
        truth = send(labels[batch], device), send(examples.boxes[batch], device)
        yield grounding_loss(*_run(model, examples, batch), *truth)

    fitted = fit.run(dict(model.named_parameters()), len(examples.rows), losses_of)
    save_tensors(model.state_dict(), out / WEIGHTS)
    config = vit.config.to_diff_dict().items()
    return {
        "vit": {k: v for k, v in config if not k.startswith("_") and "label" not in k},
        **fitted,
    }


def load_grounder(saved: GroundingCheckpoint) -> Grounder:
    vit = new_vit(saved.settings, saved.about["vit"])
    model = Grounder(saved.settings, saved.design, saved.about["shape"], len(saved.answers), vit)
    model.load_state_dict(load_file(saved.file(WEIGHTS)))
    return model.to(best_device()).eval()


@torch.no_grad()
def predict(saved: GroundingCheckpoint, examples: Examples) -> tuple[list[str], Boxes]:
    """The grounding model's answer and box for each row."""
    model = load_grounder(saved)
    batches = pieces(range(len(examples.rows)), ROWS_AT_ONCE)
    logits, boxes = map(torch.cat, zip(*(_run(model, examples, b) for b in batches), strict=True))
    answers = [saved.answers[n] for n in logits.argmax(1).tolist()]
    return answers, corners(boxes).clamp(0, 1).cpu().numpy()


def _run(model: Grounder, examples: Examples, batch: Sequence[int]) -> tuple[Tensor, Tensor]:
    patches = examples.patches[[examples.image_of_row[n] for n in batch]]
    questions = [examples.rows[n].question for n in batch]
    replies = [examples.replies[n] for n in batch]
    return model(send(patches, model.centres.device), questions, replies)
