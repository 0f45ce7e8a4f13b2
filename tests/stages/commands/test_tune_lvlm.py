"""`tune-lvlm` and its sister commands by hand: what they refuse, and what they keep."""

import json
import shutil
from pathlib import Path

import pytest
from projects import run

from logitbank.cache.store import Store
from logitbank.pipeline.report import lvlm as lvlm


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("tune-lvlm tasks/a --out tasks", "is not an adapter of ours"),
        ("tune-lvlm tasks/a --out t --set rnk=4", "Did you mean 'rank'"),
        ("tune-lvlm tasks/a --out t --model work/adapters/lora", "is tuned already"),
        ("tune-lvlm --epochs 1", "Give a TASK"),
        ("train-grounding tasks/a --out tasks --design gvle", "is not a grounding model"),
        ("init other --preset lvlm --task tasks/b", "no train rows"),
        ("retire a", "This is an `lvlm` project"),
    ],
)
def test_a_mistake_is_named(lvlm, capsys, command, cause):
    assert run(*command.split()) != 0 and cause in capsys.readouterr().err


def test_an_adapter_outlives_a_move_of_its_base(task, model_folder, capsys):
    shutil.copytree(model_folder("idefics3"), "base")
    assert (
        run(
            "tune-lvlm",
            task,
            "--model",
            "base",
            "--out",
            "t",
            "--epochs",
            1,
            "--prompt",
            "{question}",
        )
        == 0
    )
    Path("base").rename("moved")
    for base, cause in [
        (None, "is gone"),
        (model_folder("llava"), "is not the base"),
        ("moved", ""),
    ]:
        if base:
            Path("t/base.json").write_text(json.dumps({"model": str(base)}))
        assert run("cache-llm", task, "--model", "t", "--out", "s.zarr") == bool(cause)
        assert cause in capsys.readouterr().err
    assert Store("s.zarr").teacher["prompt"] == "{question}"
