"""Checking a written export against its checkpoint, on made-up images, and timing it."""

import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.export.networks import Networks
from logitbank.pipeline.portable.answer import Answer
from logitbank.pipeline.portable.scope import Scope
from logitbank.pipeline.students.base import Student

TOLERANCE = 0.001
FEWEST_IMAGES, MOST_IMAGES, IMAGE_SIZE = 4, 24, (640, 480)
# How many questions each image gets, in turn. The first is also the number that is timed.
COUNTS = (6, 1, 13, 3)
# Asked beside the known questions. One is longer than any student has places for.
STRANGE = ("Why?", "Où est la vésicule, 胆嚢?", " ".join(14 * ["is the hook near it"]))
TRIAL = Path(__file__).with_name("trial.py")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checked:
    """What an export's check of itself found."""

    answers: int  # how many were compared
    difference: float  # the largest, between two probabilities
    milliseconds: float  # for a decoded frame and `COUNTS[0]` questions

    def __str__(self) -> str:
        return (
            f"Its {self.answers} trial answers are the checkpoint's, with probabilities within "
            f"{self.difference:.1g}. A frame with {COUNTS[0]} questions takes "
            f"{self.milliseconds:.0f} ms on this machine."
        )


@dataclass(frozen=True)
class Case:
    image: Image.Image
    questions: list[str]
    logits: Tensor
    mean_patch: Tensor


def checked(folder: Path, networks: Networks, scope: Scope) -> Checked:
    cases, differences = _cases(networks, scope), list[float]()
    trial = _trial(folder, cases)
    for case, found in zip(cases, trial["cases"], strict=True):
        mean_patch = case.mean_patch.numpy()
        # It decides abstention, which made-up images would hardly test.
        error = np.linalg.norm(found["mean_patch"] - mean_patch)
        if not error <= TOLERANCE * np.linalg.norm(mean_patch):
            raise LogitbankError("in ONNX, its encoder gives an image other features")
        means = np.stack(len(case.questions) * [mean_patch])
        own = scope.answers(networks.student.answers, case.logits.numpy(), means, case.questions)
        for expected, record, question in zip(own, found["records"], case.questions, strict=True):
            differences.append(_difference(expected, record, question))
    return Checked(len(differences), max(differences), trial["milliseconds"])


def _difference(expected: Answer, record: dict[str, Any], question: str) -> float:
    """It raises if they differ. Within the tolerance, only two answers that tie can swap."""
    chances = record["probabilities"]
    most = np.abs([chances[name] - own for name, own in expected.probabilities.items()]).max()
    if not most <= TOLERANCE or bool(record["abstained"]) != bool(expected.abstained):
        raise LogitbankError(
            f"in ONNX, it answers {question[:80]!r} otherwise, by a probability of {most:.2g}"
        )
    return float(most)


def _cases(networks: Networks, scope: Scope) -> list[Case]:
    """Images with questions, and their true outputs, until every expert has been asked."""
    chance, cases = np.random.default_rng(0), list[Case]()
    # A known question is likely to reach its task's expert, whatever the image.
    known = chance.permutation(scope.questions).tolist()
    waiting = [*known[: COUNTS[0]], *STRANGE, *known[COUNTS[0] :]]
    unasked = {part.head for part in networks.student.modules() if isinstance(part, Student)}
    with ExitStack() as hooks:
        for head in unasked:
            hooks.enter_context(head.register_forward_hook(lambda one, *_: unasked.discard(one)))
        while len(cases) < (MOST_IMAGES if unasked else FEWEST_IMAGES):
            count, blobs = COUNTS[len(cases) % len(COUNTS)], 2 + 3 * len(cases)
            questions = (waiting * count)[:count]
            waiting = np.roll(waiting, -count).tolist()
            colours = Image.fromarray(chance.integers(0, 256, (blobs, blobs, 3), np.uint8))
            image = colours.resize(IMAGE_SIZE, Image.Resampling.BICUBIC)
            outputs = networks.outputs(image, [scope.wording(text) for text in questions])
            cases.append(Case(image, questions, *outputs))
    if unasked:
        log.warning("Warning: no trial image reached %s of the experts.", len(unasked))
    return cases


def _trial(folder: Path, cases: Sequence[Case]) -> dict[str, Any]:
    """What trial.py finds, in a process that has only the folder's own code."""
    with tempfile.TemporaryDirectory() as scratch:
        asked = {str(Path(scratch, f"{n}.bmp")): case.questions for n, case in enumerate(cases)}
        for file, case in zip(asked, cases, strict=True):
            case.image.save(file)
        command = [sys.executable, "-B", "-P", str(TRIAL), str(folder)]
        done = subprocess.run(command, input=json.dumps(asked).encode(), capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip() or f"the status {done.returncode}"
        raise LogitbankError(f"in ONNX, it fails with {cause.replace(f'{folder}/', '')}")
    return json.loads(done.stdout.splitlines()[-1])
