"""Making a student, afresh or from a checkpoint, and running it over rows."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.keys import question_key
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, pieces
from logitbank.pipeline.runtime.device import best_device, send
from logitbank.pipeline.runtime.kernels import use_onednn
from logitbank.pipeline.runtime.own_code import blaming
from logitbank.pipeline.runtime.tensors import save_tensors
from logitbank.pipeline.settings import StudentKind, StudentSettings, TopShape
from logitbank.pipeline.students.analytic_head import ANALYTIC, AnalyticHead
from logitbank.pipeline.students.asked import Asked, frames_of
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.checkpoint import ANALYTIC_HEAD, WEIGHTS, Checkpoint, ExpertRecord
from logitbank.pipeline.students.light import LightStudent
from logitbank.pipeline.students.own import Architecture, OwnStudent
from logitbank.pipeline.students.pooling import PoolingStudent, StandardisedStudent
from logitbank.pipeline.students.questions import questions_of, with_features
from logitbank.pipeline.students.task_heads import Handover, TaskHeads, by_task
from logitbank.pipeline.students.top import Top
from logitbank.pipeline.students.visualbert import ResMlpStudent, VisualBertStudent

KINDS: dict[StudentKind, Callable[[StudentSettings, int, int, Sequence[str], int], Student]] = {
    "pooling": PoolingStudent,
    "pooling-standardised": StandardisedStudent,
    "light": LightStudent,
    "visualbert": VisualBertStudent,
    "visualbert-resmlp": ResMlpStudent,
}
ROWS_AT_ONCE = 256
# A user's student is tried on these. Their lengths differ, so that the first is padded.
QUESTIONS = ("Is there smoke?", "What is the state of the grasper in this frame?")


def new_student(
    settings: Architecture, shape: Sequence[int], answers: Sequence[str], question_width: int = 0
) -> Student:
    """An untrained student. `shape` is that of one image's features: patches × width."""
    patches, features = shape
    given = patches, features, answers, question_width
    if isinstance(settings, StudentSettings):
        return KINDS[settings.kind](settings, *given).to(best_device())
    if not settings.code:
        raise LogitbankError(
            f"The student {settings.kind!r} is not one of logitbank's, and a checkpoint holds no "
            "code. If you trust the file that defines it, name that file with `--code`, or "
            "`code=` in Python. In a project's stage, the student has changed: run `dvc repro`."
        )
    make: Callable[..., Student] = settings.code
    return make(settings.code.Settings.model_validate(settings.settings), *given).to(best_device())


def student_for(
    settings: Architecture, features: Mapping[str, Any], answers: Sequence[str]
) -> Student:
    """An untrained student, for features as `Features.description` gives them."""
    question_width = features["text"]["width"] if "text" in features else 0
    student = new_student(settings, features["shape"], answers, question_width)
    if shape := features.get("encoder", {}).get("top"):
        student.encoder_top = Top(TopShape(**shape)).to(best_device())
    return student


def load_student(checkpoint: Checkpoint) -> Student:
    """The trained student, with any analytic head and its experts, in eval mode."""
    network_for = partial(student_for, checkpoint.settings, checkpoint.about["features"])

    def network_in(file: Path) -> Student:
        weights = by_task(load_file(file))
        # An expert has the answers up to its step, which come first.
        network = network_for(checkpoint.answers[: len(weights["head.weight"])])
        if heads := TaskHeads.shaped_for(weights, checkpoint.answers, network_for):
            network.add_module(ANALYTIC, heads.to(best_device()))
        network.load_state_dict(weights)
        return network

    student = network_in(checkpoint.file(WEIGHTS))
    if ANALYTIC_HEAD in checkpoint.files:
        tensors = load_file(checkpoint.file(ANALYTIC_HEAD))
        experts = zip(checkpoint.experts, map(network_in, checkpoint.expert_files()), strict=True)
        head = (Handover if "router" in tensors else AnalyticHead)(tensors, list(experts))
        student.add_module(ANALYTIC, head.to(best_device()))
    return student.eval()


def save_student(student: Student, folder: Path) -> list[ExpertRecord]:
    """Write its network and any analytic head, and return the records of the experts it needs."""
    weights, head = student.state_dict(), getattr(student, ANALYTIC, None)
    if not isinstance(head, AnalyticHead):
        save_tensors(weights, folder / WEIGHTS)
        return []
    network = {name: weights[name] for name in weights if not name.startswith(f"{ANALYTIC}.")}
    save_tensors(network, folder / WEIGHTS)
    save_tensors(dict(head.named_buffers(recurse=False)), folder / ANALYTIC_HEAD)
    return head.records


def speed_up(student: Student) -> Student:
    """Give a plain student oneDNN's products. Others need `vmap`, which cannot follow those.

    A pooling student on a CPU also gets gradients that are written by hand.
    """
    if isinstance(student, PoolingStudent) and student.has_plain_layers:
        student.is_quick = student.head.weight.is_cpu
        # Its other products are so small that calling oneDNN costs more than it saves.
        use_onednn(student.encoder_top)
        use_onednn(student.patch_projection)
    elif student.has_plain_layers:
        use_onednn(student)
    return student


@torch.no_grad()
def logits_of(
    student: Student,
    rows: Sequence[Row],
    features: Features,
    held: Mapping[str, Values] | None = None,
) -> Values:
    """The student's logits, as rows × answers. `held` is from `Checkpoint.held_questions`."""
    parts = asked_of(student, rows, features, held)
    return np.concatenate([student.logits_for(some).cpu().numpy() for some in parts])


@torch.no_grad()
def attention_of(student: Student, rows: Sequence[Row], features: Features) -> Tensor | None:
    """Where the student looks, as rows × patches of a grid, or None if it cannot say."""
    parts = []
    for some in asked_of(student, rows, features):
        if not features.has_grid or (attention := student.attention_for(some)) is None:
            return None
        parts.append(attention.cpu())
    return torch.cat(parts)


def asked_of(
    student: Student,
    rows: Sequence[Row],
    features: Features,
    held: Mapping[str, Values] | None = None,
) -> Iterator[Asked]:
    """The rows, some at a time, on the student's device."""
    device, known = student.head.weight.device, ChainMap(features.questions, dict(held or {}))
    for some in pieces(rows, ROWS_AT_ONCE):
        keys, frames = frames_of(some, device)
        yield Asked(send(features.read(keys), device), questions_of(some, known, device), frames)


def require_working(settings: OwnStudent, shape: Sequence[int], question_width: int) -> None:
    """Refuse a user's student that fails on made-up features of this shape, or mixes up rows."""
    name, random = f"The student {settings.kind}", np.random.default_rng(0)
    known = {
        question_key(text): random.standard_normal(question_width, np.float32)
        for text in (QUESTIONS if question_width else ())
    }
    with blaming(name), torch.no_grad():
        student = new_student(settings, shape, ["yes", "no"], question_width).eval()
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
