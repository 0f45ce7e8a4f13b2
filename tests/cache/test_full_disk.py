"""A write that finds no room is a message, and loses nothing. A size limit stands for the disk."""

import resource
import sys
from pathlib import Path

import pytest
import torch
from projects import run, shell

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.tensors import save_tensors

WITH_LITTLE_ROOM = """
import resource, sys
from logitbank.stages.app import main

for room in map(int, sys.argv[1].split()):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    try:
        main(sys.argv[2:])
    except SystemExit as ended:
        assert ended.code == 1
"""


@pytest.mark.slow
def test_features_that_do_not_fit_leave_the_old_file_and_the_bank(task, model_folder, capsys):
    out = Path("out/features.h5")
    command = ["cache-features", task, "--encoder", model_folder("resnet"), "--out", out]
    assert run(*command) == 0
    before = out.read_bytes()
    rooms = [600, 2000, 4000, len(before) // 2, len(before) - 1]
    shown = shell([sys.executable, "-c", WITH_LITTLE_ROOM, " ".join(map(str, rooms)), *command])
    assert shown.count(f"{out} could not be written") == len(rooms) and "Traceback" not in shown
    assert list(out.parent.iterdir()) == [out] and out.read_bytes() == before
    out.unlink()
    capsys.readouterr()
    assert run(*command) == 0
    assert ": 0 encoded" in capsys.readouterr().err and out.read_bytes() == before


def test_tensors_that_do_not_fit_give_a_message():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(LogitbankError, match="Make room"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            save_tensors({"weight": torch.ones(1000)}, Path("model.safetensors"))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
