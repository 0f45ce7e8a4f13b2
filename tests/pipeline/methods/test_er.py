"""Experience replay, and its buffer."""

import numpy as np
import pytest
import torch
from helpers import files_in
from projects import model, run, run_of, run_stages, set_params, state_of

from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.students.factory import load_student
from logitbank.pipeline.training.dataset import StepDataset
from logitbank.pipeline.training.method import unpack

EXEMPLAR_FREE = [name for name, method in METHODS.items() if method.exemplar_free]


def test_the_reservoir_holds_each_row_equally_often(every_method):
    runs = [run_of("er", step, buffer=10) for step in (1, 2)]
    student = load_student(model("er"))
    datasets, old = (
        [StepDataset(found, student) for found in runs],
        {r.image_key for r in runs[0].rows},
    )
    from_first = []
    for seed in range(150):
        torch.manual_seed(seed)
        state = {}
        for dataset in datasets:
            METHODS["er"](dataset, state).finish(student)
        held = unpack(state["rows"])
        from_first.append(np.mean([image in old for image, _, _ in held]))
    assert np.mean(from_first) == pytest.approx(len(runs[0].rows) / state["seen"].item(), abs=0.04)
    for (image, _, _), patches in zip(held, state["patches"], strict=True):
        assert torch.equal(patches, datasets[image not in old].patches([image])[0])


def test_retiring_refuses_replay_alone_and_then_removes_its_buffers(
    every_method, capsys, monkeypatch
):
    monkeypatch.setattr("logitbank.stages.project.dvc.out_of_date", lambda _: [])
    trace = state_of(model("er", 1))["patches"][0].numpy().tobytes()
    set_params(methods=["er"])
    assert run("retire", "a", "--yes") == 1 and "er needs the rows" in capsys.readouterr().err
    set_params(methods=EXEMPLAR_FREE)
    run_stages()
    assert run("retire", "a", "--yes") == 0
    assert not [file for file in files_in(every_method.root) if trace in file.read_bytes()]
    set_params(methods=["joint"])
    assert run("survey") == 1 and 'Adding "joint"' in capsys.readouterr().err
