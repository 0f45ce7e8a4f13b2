"""Each version number is held to golden values, and decides what is made again."""

import contextlib

import golden
import pytest
import torch
from projects import cells_scored, run, run_dvc, set_params, students_trained

from logitbank.cache.files import read_json
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.versions import VERSIONS

GOLDEN = read_json(golden.FILE)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU draws other random numbers")
@pytest.mark.slow
def test_no_result_moves_without_its_version(tmp_path):
    assert set(VERSIONS) == set(GOLDEN) == set(golden.INPUTS) >= set(METHODS)
    with contextlib.chdir(tmp_path):
        moved = golden.unannounced(golden.measure(), GOLDEN)
    assert not moved, (
        f"If these results were meant to move, raise {', '.join(moved)} in "
        "pipeline/versions.py, and run `python tests/golden.py`."
    )
    recorded = {name: own["version"] for name, own in GOLDEN.items()}
    assert recorded == VERSIONS, "A version was raised. Run `python tests/golden.py`."


def test_the_number_to_raise_is_that_of_the_first_computation_that_moved(monkeypatch):
    values = {name: own["values"] for name, own in GOLDEN.items()}
    for name in ("training", *METHODS):
        values[name] = [value + 0.01 for value in values[name]]
    assert golden.unannounced(values, GOLDEN) == ["training"]
    monkeypatch.setitem(VERSIONS, "training", VERSIONS["training"] + 1)
    assert golden.unannounced(values, GOLDEN) == []


def test_results_are_not_printed_from_a_run_that_is_half_new(tracked, capsys):
    assert run("results") == 0
    set_params(train={"epochs": 1})
    assert run_dvc("repro", "evaluate-1") == 0
    assert run("results") == 1 and "could mix old and new" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "trained"), [("report", []), ("lmt++", [1, 1, 1]), ("inference", [2, 2, 2])]
)
def test_a_raised_number_makes_again_what_it_decides(tracked, monkeypatch, capsys, name, trained):
    monkeypatch.setitem(VERSIONS, name, VERSIONS[name] + 1)
    assert run_dvc("repro") == 0
    said = capsys.readouterr()
    assert students_trained(said.err) == trained
    if name == "inference":
        assert cells_scored(said.err) > 0
    if name == "report":
        assert "Test accuracy after the last step" in said.out
