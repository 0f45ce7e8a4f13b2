"""Making a student, afresh or from a checkpoint, and running it over rows."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from safetensors.torch import load_file

from logitbank.cache.features import Features
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, pieces
from logitbank.pipeline.runtime.device import best_device
from logitbank.pipeline.settings import StudentKind, StudentSettings
from logitbank.pipeline.students.analytic import AnalyticHeads
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.checkpoint import WEIGHTS, Checkpoint
from logitbank.pipeline.students.light import LightStudent
from logitbank.pipeline.students.visualbert import ResMlpStudent, VisualBertStudent

KINDS: dict[StudentKind, Callable[[StudentSettings, int, int, Sequence[str]], Student]] = {
    "light": LightStudent,
    "visualbert": VisualBertStudent,
    "visualbert-resmlp": ResMlpStudent,
}
ROWS_AT_ONCE = 256


def new_student(settings: StudentSettings, shape: Sequence[int], answers: Sequence[str]) -> Student:
    """`shape` is that of one image's features: patches × width."""
    patches, features = shape
    return KINDS[settings.kind](settings, patches, features, answers).to(best_device())


def load_student(checkpoint: Checkpoint) -> Student:
    shape = checkpoint.about["features"]["shape"]
    student = new_student(checkpoint.settings, shape, checkpoint.answers)
    weights = load_file(checkpoint.file(WEIGHTS))
    if (analytic := weights.get("analytic.heads")) is not None:
        student.analytic = AnalyticHeads(*analytic.shape).to(best_device())
    student.load_state_dict(weights)
    return student.eval()


@torch.no_grad()
def logits_of(student: Student, rows: Sequence[Row], features: Features) -> Values:
    logits = []
    for some in pieces(rows, ROWS_AT_ONCE):
        patches = torch.from_numpy(features.read([row.image_key for row in some]))
        found = student(patches.to(student.head.weight.device), [row.question for row in some])
        logits.append(found.cpu().numpy())
    return np.concatenate(logits)
