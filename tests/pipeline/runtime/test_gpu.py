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
    def lists(text, status=0, failure=None):
        def launch(*_, **__):
            raise failure

        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{text}'\nexit {status}\n")
        program.chmod(0o755)
        monkeypatch.setattr(torch, "ones", launch)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    has_usable_gpu.cache_clear()
    yield lists
    has_usable_gpu.cache_clear()


@pytest.mark.parametrize(
    ("listed", "status", "failure"),
    [
        ("NVIDIA A100, 535.104.05", 0, RuntimeError("The NVIDIA driver on your system is too old")),
        ("NVIDIA A100, 580.65", 0, AssertionError("Torch not compiled with CUDA enabled")),
        ("NVIDIA A100, 580.65", 0, RuntimeError("No CUDA GPUs are available")),
        (
            "Failed to initialize NVML: Driver/library version mismatch",
            18,
            RuntimeError("Error 804"),
        ),
    ],
)
def test_it_stops_with_the_remedy_unless_the_cpu_is_chosen(
    listing, listed, status, failure, capsys, monkeypatch
):
    listing(listed, status, failure)
    assert run("init", "project") == 1 and not Path("project").exists()
    said = " ".join(capsys.readouterr().err.split())
    assert all(part in said for part in (listed, str(failure), "Restart", "update the driver"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert best_device().type == "cpu"


def test_a_login_node_has_no_gpu(listing):
    listing("NVIDIA-SMI has failed because it could not communicate with the driver", 9)
    assert best_device().type == "cpu"


def test_a_gpu_that_pytorch_has_no_code_for_is_named(listing, monkeypatch):
    listing("Tesla V100, 580.65", 0, RuntimeError("CUDA error: no kernel image is available"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(LogitbankError, match=r"Tesla V100.*builds for CUDA 12.6"):
        best_device()
