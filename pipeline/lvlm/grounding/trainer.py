"""Training, loading and running a grounding model. No VLM is loaded for any of them."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from logitbank.cache.bank import Bank
from logitbank.pipeline.data.rows import pieces
from logitbank.pipeline.lvlm.boxes import Boxes
from logitbank.pipeline.lvlm.grounding.model import Grounder, corners, grounding_loss, new_vit
from logitbank.pipeline.lvlm.grounding.run import WEIGHTS, Examples, Grounding, GroundingCheckpoint
from logitbank.pipeline.runtime.device import best_device, seed_for, send, within_memory
from logitbank.pipeline.runtime.onednn import use_onednn
from logitbank.pipeline.runtime.pretrained import load_model
from logitbank.pipeline.runtime.tensor_files import save_tensors
from logitbank.pipeline.training.loop import Fit

ROWS_AT_ONCE = 128


@within_memory("Use a smaller `grounding.width` or `batch_size`, or the `gate` token.")
def train(run: Grounding, out: Path, bank: Bank) -> dict[str, Any]:
    """Write the weights into `out`, and return what there is to say of the run."""
    taught, about, started = run.examples, run.about, time.monotonic()
    seed_for(run.seed, "start")
    if run.vit:
        folder = run.vit.fetch(bank)
        vit = load_model(transformers.AutoModel, folder, unused="pooler.", fast_products=False)
    else:
        vit = new_vit(run.settings, None)
    model = Grounder(run.settings, run.design, about["shape"], len(about["answers"]), vit)
    use_onednn(model.to(device := best_device()).requires_grad_().train())
    column = {answer: n for n, answer in enumerate(about["answers"])}
    labels = np.array([column[row.answer] for row in taught.rows])

    def losses_of(batch: list[int]) -> Iterator[Tensor]:
        truth = send(labels[batch], device), send(taught.boxes[batch], device)
        yield grounding_loss(*_run(model, taught, batch), *truth)

    fit = Fit(run.design, run.settings, run.seed, bank.unfinished(run.key), about["held_images"])
    resumed = fit.unfinished.exists()
    losses = fit.run(dict(model.named_parameters()), len(taught.rows), losses_of)
    save_tensors(model.state_dict(), out / WEIGHTS)
    config = {k: v for k, v in vit.config.to_diff_dict().items() if not k.startswith("_")}
    return {
        "vit": {k: v for k, v in config.items() if "label" not in k},
        "losses": losses,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "seconds": None if resumed else round(time.monotonic() - started, 1),
    }


def load_grounder(saved: GroundingCheckpoint) -> Grounder:
    vit = new_vit(saved.settings, saved.about["vit"])
    model = Grounder(saved.settings, saved.design, saved.about["shape"], len(saved.answers), vit)
    model.load_state_dict(load_file(saved.file(WEIGHTS)))
    return model.to(best_device()).eval()


@torch.no_grad()
def predict(saved: GroundingCheckpoint, examples: Examples) -> tuple[list[str], Boxes]:
    """The class head's answers, and the boxes."""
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
