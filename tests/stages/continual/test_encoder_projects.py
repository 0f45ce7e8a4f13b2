"""Projects with an encoder of the user's own, and with one that used to run at a wrong size."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import tiny_backbones
import tiny_encoders
from helpers import make_task
from projects import (
    SMALL_HEADS,
    banked,
    mark_as_retired,
    repro,
    rerun,
    run,
    run_stages,
    set_params,
    shell,
    shrink,
    step_of,
)

from logitbank.cache.features import Features
from logitbank.stages.continual.teachers import teachers_of
from logitbank.stages.project.params import load_yaml

pytestmark = pytest.mark.slow
FILE, STUDENT = Path("encoders/mine.py"), Path("students/mine.py")
LAST = "work/step-2/models/lmt++/seed-0"


def start(*options):
    tasks = [make_task(Path(name), n, train=3, test=1) for n, name in enumerate("ab")]
    assert run("init", ".", "--task", tasks[0], "--task", tasks[1], *options) == 0


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with contextlib.chdir(root := tmp_path_factory.mktemp("own-encoder")):
        FILE.parent.mkdir()
        FILE.write_text(f"import shared\n{tiny_backbones.EXAMPLE.read_text()}")
        Path("shared.py").write_text("open('ran', 'w').close()\n")
        start("--method", "lmt++", "--teacher", "mine")
        STUDENT.parent.mkdir()
        shutil.copy(tiny_encoders.EXAMPLE, STUDENT)
        set_params(
            features={"encoder": "mine", "grid": 2, "views": 1},
            teacher={"fitted": SMALL_HEADS | {"size": 64}},
            student={"kind": "conv-gru", "width": 8},
            train={"epochs": 1, "batch_size": 8},
        )
        repro()
    return root


@pytest.fixture
def own(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "project"))
    shutil.rmtree(".logitbank/projects")


def edit(file):
    Path(file).write_text(Path(file).read_text() + "# edited\n")


def test_dvc_follows_the_file_and_git_takes_it(own):
    assert repro() == ["survey"] and not Path("models.lock").exists()
    edit("shared.py")
    assert {"cache-features-1", "cache-llm-2", "train-student-2"} <= set(repro())
    Path("encoders/weights.safetensors").touch()
    taken = shell("git ls-files --others --cached --exclude-standard encoders").split()
    assert taken == [str(FILE), "encoders/weights.safetensors"]


def test_gc_keeps_its_features_and_does_not_run_it(own):
    cells = banked()[0]
    Path("ran").unlink()
    assert run("gc", "--yes") == 0 and banked()[0] == cells and not Path("ran").exists()


def test_a_checkpoint_runs_only_the_files_that_are_named(own, capsys):
    asking = "ask", LAST, "b/images/test-000.png", "Is there smoke?"
    predicting = "predict", LAST, "b", "--out", "p.csv", "--bank", "empty"
    for command in (asking, predicting):
        Path("ran").unlink()
        assert run(*command, "--code", STUDENT) == 1 and "--code" in capsys.readouterr().err
        assert not Path("ran").exists()
        assert run(*command, "--code", STUDENT, "--code", FILE) == 0
    assert run(*asking, "--code", "encoders", "--code", "students") == 0
    edit("shared.py")
    assert run(*asking, "--code", STUDENT, "--code", FILE) == 1
    assert "another version of the encoder mine" in " ".join(capsys.readouterr().err.split())


def test_retiring_a_task_freezes_the_file(own, capsys):
    assert run("retire", "a", "--yes") == 0
    shutil.rmtree("a")
    assert rerun(capsys) == (0, [0])
    edit(FILE)
    assert run("survey") == 1 and "undo any change to its files" in capsys.readouterr().err


def test_retired_steps_keep_the_size_that_they_had(capsys):
    encoder = tiny_backbones.save("rad-dino", Path("rad-dino").absolute())[0]
    start("--method", "ft")
    shrink(Path(), encoder)
    # This gives the keys that release 0.2.0 gave with no size.
    set_params(features={"size": 224})
    repro()
    assert run("retire", "a", "--yes") == 0
    shutil.rmtree("a")
    third = {"name": "c", "path": str(make_task(Path("c"), 2, train=2, test=1))}
    set_params(features={"size": None}, tasks=[*load_yaml(Path("params.yaml"))["tasks"], third])
    assert run("write-dvc") == 0
    capsys.readouterr()
    run_stages()
    assert "trained for 518 pixels" in capsys.readouterr().err
    assert "size" not in Features("work/step-3/train/features/features.h5").encoder


@pytest.mark.parametrize(("is_released", "size"), [(True, None), (False, 518)])
def test_a_fitted_teacher_keeps_the_size_that_it_had_when_a_task_was_retired(is_released, size):
    encoder = tiny_backbones.save("rad-dino", Path("rad-dino").absolute())[0]
    start("--method", "lmt++", "--teacher", encoder)
    mark_as_retired(1)
    if is_released:
        record = json.loads(Path("frozen.json").read_text())
        record.pop("old_sizes", None)
        Path("frozen.json").write_text(json.dumps(record))
    for retired in (1, 2):
        mark_as_retired(retired)
        spec = teachers_of(step_of(2))[0].found(encoder)
        assert (spec.images.size, spec.settings.size) == (size, None)
