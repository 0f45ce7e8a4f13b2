"""The fast matrix products, each beside PyTorch's own."""

import copy
from types import SimpleNamespace

import pytest
import torch

from logitbank.pipeline.runtime.int8 import use_int8
from logitbank.pipeline.runtime.onednn import use_onednn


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
    use_int8(SimpleNamespace(modules=rough.modules, get_output_embeddings=lambda: None))
    assert torch.equal(rough(inputs[:1]), rough(inputs)[:1])
    assert 0 < (rough(inputs[:1]) - exact(inputs[:1])).abs().max() < 0.03
