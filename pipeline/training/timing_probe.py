"""Trying a little of a student's training, for `plan`."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from logitbank.cache.keys import question_key
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.runtime.device import on_the_cpu, seconds
from logitbank.pipeline.settings import TopShape, TrainSettings
from logitbank.pipeline.students.asked import Asked
from logitbank.pipeline.students.factory import speed_up, student_for
from logitbank.pipeline.students.own import Architecture, OwnStudent
from logitbank.pipeline.students.questions import with_features
from logitbank.pipeline.training.dataset import ROWS_OF_A_FRAME
from logitbank.pipeline.training.inputs import is_small
from logitbank.pipeline.training.loop import train_step
from logitbank.pipeline.training.trainer import optimiser_for, repeatable

QUESTION = "What is the state of the grasper?"
# Of the made-up features, unless a top says otherwise.
WIDTH = 512


class TrainingCost(NamedTuple):
    seconds_a_row: float  # of plain training
    bytes: int  # of the student's weights


def training_cost(
    settings: Architecture,
    rows: Sequence[Row],
    training: TrainSettings,
    patches: int,
    top: TopShape | None,
    goes_by_frame: bool,
    has_text_encoder: bool = False,
) -> TrainingCost:
    """What a student of these rows costs, measured on made-up features."""
    frames = size = training.batch_size
    if goes_by_frame:
        pieces = sum(math.ceil(len(frame) / ROWS_OF_A_FRAME) for frame in by_frame(rows))
        # One more, as a batch seldom ends with a frame's last row.
        frames = min(size, 1 + round(size * pieces / len(rows)))
    with on_the_cpu(is_small(settings, bool(top))):
        return _measured(settings, size, frames, patches, top, has_text_encoder)


@cache
def _measured(
    settings: Architecture,
    size: int,
    frames: int,
    patches: int,
    top: TopShape | None,
    has_text_encoder: bool,
) -> TrainingCost:
    shape = patches, top.width if top else WIDTH
    text = {"text": {"width": WIDTH}} if has_text_encoder else {}
    features = {"shape": shape, "encoder": {"top": top and top.model_dump()}, **text}
    student = student_for(settings, features, ["yes", "no"])
    optimiser = optimiser_for(speed_up(student), TrainSettings())
    device, known = student.head.weight.device, {question_key(QUESTION): np.ones(WIDTH, np.float32)}
    asked = Asked(
        torch.randn(frames, *shape, device=device),
        with_features(size * [QUESTION], known, device),
        torch.arange(size, device=device) % frames,
    )

    def step() -> None:
        train_step(optimiser, [student.logits_for(asked).mean()])

    with repeatable(isinstance(settings, OwnStudent)):
        a_row = median(seconds(step) for _ in range(5)) / size
    return TrainingCost(a_row, sum(weight.nbytes for weight in student.parameters()))
