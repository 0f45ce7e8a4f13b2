"""Trying a student of the user's own on made-up rows, before any long work."""

from collections.abc import Sequence

import numpy as np
import torch

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import question_key
from logitbank.pipeline.runtime.own_code import blaming
from logitbank.pipeline.students.loading import new_student
from logitbank.pipeline.students.own import OwnStudent
from logitbank.pipeline.students.questions import with_features

# Of different lengths, so that the first is padded.
QUESTIONS = ("Is there smoke?", "What is the state of the grasper in this frame?")


def require_working(own: OwnStudent, shape: Sequence[int], question_width: int) -> None:
    """`shape` is that of one image's features: patches × width."""
    name, random = f"The student {own.kind}", np.random.default_rng(0)
    known = {
        question_key(text): random.standard_normal(question_width, np.float32)
        for text in (QUESTIONS if question_width else ())
    }
    with blaming(name), torch.no_grad():
        student = new_student(own, shape, ["yes", "no"], question_width).eval()
        device, wanted = student.head.weight.device, (len(QUESTIONS), student.head.in_features)
        patches = torch.from_numpy(random.random((len(QUESTIONS), *shape), np.float32)).to(device)
        questions = with_features(QUESTIONS, known, device)
        together = student.represent(patches, questions)
        if together.shape != wanted:
            raise LogitbankError(
                f"{name} gave the shape {tuple(together.shape)} from `represent`. It must be rows "
                f"× the width that it gave to `super().__init__`, which here is {wanted}."
            )
        alone = student.represent(patches[:1], questions[:1])
        if (together[:1] - alone).abs().mean() > 0.01 * together.abs().mean():
            raise LogitbankError(
                f"{name} gives a row another result beside other rows, in eval mode. Mask the "
                "padding of short questions, and use dropout only in training."
            )
