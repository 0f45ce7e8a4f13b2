"""The fast matrix products, each beside PyTorch's own."""

import copy
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import needs_bfloat16
from projects import run

from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.runtime import kernels
from logitbank.pipeline.runtime.kernels import has_onednn, round_layers, use_onednn
from logitbank.pipeline.settings import StudentSettings
from logitbank.pipeline.students.factory import new_student
from logitbank.pipeline.teachers.vlm import VlmSpec


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_onednn_gives_pytorchs_values_and_gradients():
    slow, inputs = torch.nn.Linear(6, 4), torch.randn(2, 3, 9, requires_grad=True)
    use_onednn(fast := copy.deepcopy(slow))
    outputs = [layer(inputs[..., :6]).mT.sin() for layer in (fast, slow)]
    torch.testing.assert_close(*outputs)
    gradients = [
        torch.autograd.grad(output.sum(), [inputs, *layer.parameters()])
        for output, layer in zip(outputs, (fast, slow), strict=True)
    ]
    torch.testing.assert_close(*gradients)


def test_int8_is_near_and_a_row_does_not_depend_on_its_batch():
    exact, inputs = torch.nn.Linear(64, 16), torch.randn(40, 64)
    inputs[1] *= 1000
    rough = copy.deepcopy(exact)
    round_layers(SimpleNamespace(modules=rough.modules, get_output_embeddings=lambda: None), "int8")
    assert torch.equal(rough(inputs[:1]), rough(inputs)[:1])
    assert 0 < (rough(inputs[:1]) - exact(inputs[:1])).abs().max() < 0.03


def test_int8_keeps_the_small_features_beside_a_very_large_one():
    torch.manual_seed(0)
    exact, inputs = torch.nn.Linear(64, 16), torch.randn(40, 64)
    inputs[:, 3] = 100
    rough = copy.deepcopy(exact)
    round_layers(SimpleNamespace(modules=rough.modules, get_output_embeddings=lambda: None), "int8")
    # Unrotated, the other features would get only a level or two each.
    levels = (inputs * 1.27).round() / 1.27
    unrotated = (exact(levels) - exact(inputs)).abs().mean()
    assert (rough(inputs) - exact(inputs)).abs().mean() < unrotated / 2


@contextmanager
def without_private_operators():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.ops, "mkldnn", SimpleNamespace())
        has_onednn.cache_clear()
        try:
            yield
        finally:
            has_onednn.cache_clear()


@pytest.mark.parametrize("name", ["idefics3", "instructblip"])
def test_scores_are_the_same_without_torchs_private_operators(task, model_folder, name):
    spec = VlmSpec.find(str(model_folder(name)))
    cells = read_task(task).rows[:2], ["yes", "left-top"]
    expected = spec.load().score(*cells)
    with without_private_operators():
        np.testing.assert_allclose(spec.load().score(*cells), expected, rtol=0, atol=spec.tolerance)


@pytest.mark.parametrize("precision", ["int8", pytest.param("mixed", marks=needs_bfloat16)])
def test_a_precision_is_refused_where_it_would_be_slow_and_its_banked_scores_still_serve(
    task, model_folder, monkeypatch, capsys, precision
):
    command = "cache-llm", task, "--model", model_folder("idefics3"), "--precision", precision
    assert run(*command, "--out", "there.zarr") == 0
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    monkeypatch.setattr(kernels, "has_usable_gpu", lambda: False)
    assert run(*command, "--out", "here.zarr") == 0
    assert run(*command, "--out", "test.zarr", "--split", "test") == 1
    assert "slower than float32" in capsys.readouterr().err


def test_a_students_gradients_are_the_same_without_them():
    student = (
        new_student(StudentSettings(kind="light", width=16), (4, 8), ["no", "yes"]).cpu().eval()
    )
    patches = torch.randn(2, 4, 8)

    def gradients():
        use_onednn(own := copy.deepcopy(student))
        return torch.autograd.grad(
            own(patches, ["Where?", "Why?"]).sin().sum(), [*own.parameters()]
        )

    expected = gradients()
    with without_private_operators():
        torch.testing.assert_close(gradients(), expected, atol=1e-5, rtol=1e-4)
