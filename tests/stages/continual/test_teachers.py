"""A project whose step has three teachers: a file of its own, a contrastive model and a table."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_contrastive
import torch
from helpers import REPOSITORY, holding, make_task, training_keys, true_scores
from projects import (
    cells_scored,
    commit_all,
    repro,
    run,
    run_of,
    run_stages,
    set_params,
    shrink,
    step_of,
)
from safetensors.torch import save_file

from logitbank.cache.files import read_json
from logitbank.pipeline.api import Store, import_scores, read_task

pytestmark = pytest.mark.slow
STORES = [Path(f"work/step-2/train/vlm/scores{n}.zarr") for n in ("", "-2", "-3")]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model_folder):
    root = tmp_path_factory.mktemp("teachers")
    first, second = (make_task(root / "tasks" / name, n) for n, name in enumerate("ab"))
    with contextlib.chdir(root):
        Path("teachers").mkdir()
        shutil.copy(REPOSITORY / "examples/teacher.py", "teachers/mine.py")
        rows, answers = read_task(second).split("train"), read_task(second).answers()
        # It is right on every other row.
        logits = true_scores(rows, answers)
        for n in range(0, len(rows), 2):
            logits[n, answers.index(rows[n].answer)] = 1000
        import_scores(rows, answers, logits, "table.zarr")
        teachers = "teachers/mine.py", tiny_contrastive.save("clip", "clip"), "table.zarr"
        options = [word for teacher in teachers for word in ("--teacher", teacher)]
        tasks = "--task", first, "--task", second
        assert run("init", ".", *tasks, *options, "--method", "lmt++") == 0
        shrink(root, model_folder("resnet"))
        repro()
    commit_all(root)
    return root


@pytest.fixture(autouse=True)
def moved(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "moved"))


def planned(capsys):
    capsys.readouterr()
    assert run("plan", "--no-trial") == 0
    return [line for line in capsys.readouterr().out.splitlines() if "cache-llm" in line]


def test_they_share_chi_by_their_accuracies_and_each_teaches_its_own_logits():
    weights, stores = step_of(2).weights("lmt++", 0), list(map(Store, STORES))
    accuracies = np.array([store.accuracy for store in stores])
    shares = [weights[f"chi_{n}"] for n in (1, 2, 3)]
    assert accuracies[2] >= 0.5 and weights["acc_llm"] == pytest.approx(accuracies.mean())
    assert shares == pytest.approx(weights["chi"] * accuracies / accuracies.sum())
    assert weights["alpha"] + weights["beta"] + sum(shares) == pytest.approx(1)
    found = run_of("lmt++", step=2)
    keys = [row.key for row in found.rows]
    for (by_row, targets), share, store in zip(found.teachers[1:], shares, stores, strict=True):
        assert by_row == pytest.approx(share)
        assert np.array_equal(targets.logits, store.read(keys, targets.answers))
    page = Path("results/report.html").read_text()
    assert all(name in page for name in ("mine", "clip", "table"))


def test_new_weights_score_that_teacher_again_and_a_move_or_a_new_name_does_not(capsys):
    assert repro() == ["survey"]
    Path("teachers/mine.py").rename("teachers/colours.py")
    set_params(teacher={"model": "colours"})
    capsys.readouterr()
    run_stages()
    assert cells_scored(capsys.readouterr().err) == 0

    save_file({"words.weight": torch.randn(256, 48)}, "teachers/teacher.safetensors")
    rows = len(Store(STORES[0]).keys) + len(read_task(step_of(2).task_folder).split("test"))
    cells = rows * len(Store(STORES[0]).labels)
    assert [f"{cells} to do" in line for line in planned(capsys)] == [True, False, False]
    assert {"cache-llm-2", "train-student-2"} <= set(repro())
    assert (
        cells_scored(capsys.readouterr().err) == Store(STORES[0]).read(Store(STORES[0]).keys).size
    )


def test_gc_keeps_them_without_running_their_code_and_frees_one_that_was_dropped(finished):
    def partitions():
        return {shard.parent.name for shard in Path(".logitbank/cells").glob("*/*.safetensors")}

    fingerprints = [Store(path).fingerprint for path in STORES]
    set_params(teacher={"others": ["table.zarr"]})
    run_stages()
    Path("teachers/mine.py").write_text("raise SystemExit(9)\n")
    assert run("gc", "--yes", "--forget", finished) == 0
    assert [own in partitions() for own in fingerprints] == [True, False, True]


def test_inspect_and_verify_read_each_store(capsys):
    for path in STORES:
        assert run("inspect", path, "--json") == 0
        assert json.loads(capsys.readouterr().out)["rows"] == len(Store(path).keys)
        assert run("verify", path) == 0
        capsys.readouterr()


def test_retire_removes_the_scores_of_all_of_them():
    keys, places = training_keys(Path("tasks/b")), [Path(".logitbank"), Path("work")]
    assert holding(keys, *places)
    assert run("retire", "b", "--yes") == 0
    assert not holding(keys, *places) and not any(path.exists() for path in STORES)
    assert len(read_json(Path("work/step-2/teacher.json"))["others"]) == 2
    assert "cache-llm-2" not in repro()


@pytest.mark.parametrize(
    ("teacher", "cause"),
    [
        ({"model": "broken"}, "ZeroDivisionError"),
        ({"others": [{"model": "clip", "prompt": "{question}"}]}, "needs {answer}"),
        ({"others": ["short.zarr"]}, "rows that it is to teach"),
    ],
)
def test_the_survey_refuses_one_that_cannot_work(teacher, cause, capsys):
    Path("teachers/broken.py").write_text("def load():\n    return lambda *_: 1 / 0\n")
    rows, answers = read_task("tasks/b").split("train")[1:], read_task("tasks/b").answers()
    import_scores(rows, answers, true_scores(rows, answers), "short.zarr")
    set_params(teacher=teacher)
    assert run("survey") == 1 and cause in capsys.readouterr().err
