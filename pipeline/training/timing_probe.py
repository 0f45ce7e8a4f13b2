"""Timing a little of a student's training, for `plan`."""

from functools import cache
from statistics import median

import numpy as np
import torch

from logitbank.cache.keys import question_key
from logitbank.pipeline.runtime.device import seconds
from logitbank.pipeline.students.factory import new_student, speed_up
from logitbank.pipeline.students.own import Architecture
from logitbank.pipeline.students.questions import with_features
from logitbank.pipeline.training.loop import train_step
from logitbank.pipeline.training.trainer import optimiser_for, repeatable

QUESTION = "What is the state of the grasper?"


@cache
def seconds_a_row(
    settings: Architecture, patches: int, batch_size: int, has_text_encoder: bool
) -> float:
    """The time that plain training takes for one row, measured on made-up features."""
    question_width = 512 if has_text_encoder else 0
    student = new_student(settings, (patches, 512), ["yes", "no"], question_width)
    speed_up(student)
    optimiser = optimiser_for(student)
    features = torch.randn(batch_size, patches, 512, device=student.head.weight.device)
    known = {question_key(QUESTION): np.ones(512, np.float32)}
    questions = with_features(batch_size * [QUESTION], known, features.device)

    def step() -> None:
        train_step(optimiser, [student(features, questions).mean()])

    with repeatable():
        return median(seconds(step) for _ in range(5)) / batch_size
