"""A GPU that is there and cannot be used, as a stand-in for nvidia-smi lists it."""

import os
from pathlib import Path

import pytest
import torch
from projects import run

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.device import best_device, has_usable_gpu


@pytest.fixture
def listing(monkeypatch, tmp_path):
    def lists(text, status=0, cuda="13.0"):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{text}'\nexit {status}\n")
        program.chmod(0o755)
        monkeypatch.setattr(torch.version, "cuda", cuda)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    has_usable_gpu.cache_clear()
    yield lists
    has_usable_gpu.cache_clear()


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        (("NVIDIA A100, 535.104.05",), "its driver is 535.104.05, and PyTorch's CUDA 13.0 needs"),
        (("NVIDIA A100, 580.65", 0, None), "is built for CPUs"),
        (("NVIDIA A100, 580.65",), "PyTorch cannot reach it"),
        (("Failed to initialize NVML: Driver/library version mismatch", 18), "Restart"),
    ],
)
def test_it_stops_with_the_remedy_unless_the_cpu_is_chosen(
    listing, listed, cause, capsys, monkeypatch
):
    listing(*listed)
    assert run("init", "project") == 1 and not Path("project").exists()
    assert cause in capsys.readouterr().err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert best_device().type == "cpu"


def test_a_login_node_has_no_gpu(listing):
    listing("NVIDIA-SMI has failed because it could not communicate with the driver", 9)
    assert best_device().type == "cpu"


def test_a_gpu_that_pytorch_has_no_code_for_is_named(listing, monkeypatch):
    def launch(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla V100")
    monkeypatch.setattr(torch, "ones", launch)
    with pytest.raises(LogitbankError, match=r"Tesla V100.*builds for CUDA 12.6"):
        best_device()
