"""Timing a little of a student's training, for `plan`."""

from functools import cache
from statistics import median

import torch

from logitbank.pipeline.runtime.device import seconds
from logitbank.pipeline.runtime.onednn import use_onednn
from logitbank.pipeline.settings import StudentSettings
from logitbank.pipeline.students.loading import new_student
from logitbank.pipeline.training.loop import train_step
from logitbank.pipeline.training.trainer import optimiser_for, repeatable


@cache
def seconds_a_row(settings: StudentSettings, patches: int, batch_size: int) -> float:
    """Of plain training, on made-up features. A method with rows of its own takes longer."""
    student = new_student(settings, (patches, 512), ["yes", "no"])
    use_onednn(student)
    optimiser = optimiser_for(student)
    features = torch.randn(batch_size, patches, 512, device=student.head.weight.device)
    questions = batch_size * ["What is the state of the grasper?"]

    def step() -> None:
        train_step(optimiser, [student(features, questions).mean()])

    with repeatable():
        return median(seconds(step) for _ in range(5)) / batch_size
