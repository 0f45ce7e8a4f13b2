"""Projects under DVC. One test runs the `dvc` command itself, and the others spare its start-up."""

import contextlib
import csv
import itertools
import json
import os
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path
from unittest import mock

import dvc.stage
import pytest
from helpers import (
    contents,
    edit_rows,
    flip_bit,
    make_task,
    noise_image,
    read_csv,
)
from projects import (
    cells_scored,
    commit_all,
    repro,
    rerun,
    run,
    run_dvc,
    run_stages,
    set_params,
    shell,
    stages_run,
    start_project,
    step_of,
    students_trained,
)

from logitbank.cache.keys import digest
from logitbank.cache.store import Store
from logitbank.pipeline.scoring import fill
from logitbank.pipeline.scoring.fill import Agreement
from logitbank.pipeline.teachers.encoders import EncoderSpec
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.training import loop
from logitbank.stages.continual.stages.prepare import Prepare


@pytest.mark.parametrize("link", ["symlink", "hardlink"])
def test_a_stage_by_hand_never_writes_into_dvcs_cache(tracked, capsys, link):
    assert run_dvc("config", "cache.type", link) == run_dvc("checkout", "--relink") == 0
    assert Path("work/step-2/weights.json").is_symlink() == (link == "symlink")
    before = contents(Path(".dvc/cache"))
    set_params(features={"grid": 1}, distill={"alpha": 0.5})
    assert rerun(capsys)[1] == [2, 2, 2]
    assert contents(Path(".dvc/cache")) == before


def interrupted_repro(at_stage):
    """What `dvc repro` printed, given Ctrl-C as it started this stage."""
    with subprocess.Popen(
        ["dvc", "repro"],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell has its background jobs ignore Ctrl-C, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        printed = ""
        for line in process.stdout:
            printed += line
            if stages_run(line) == [at_stage]:
                os.killpg(process.pid, signal.SIGINT)
    assert process.returncode != 0
    return printed


@pytest.fixture
def two_steps(tmp_path, model_folder, monkeypatch):
    """The tasks of a project that has not run, and that is the current folder."""
    # The VLM takes the second in several jobs.
    tasks = [make_task(tmp_path / "a"), make_task(tmp_path / "b", 1, train=10)]
    noise_image(tasks[1] / "frame.bmp", 0)
    edit_rows(tasks[1], lambda rows: [*rows, rows[0] | {"image": "frame.bmp"}])
    monkeypatch.chdir(start_project(tmp_path / "project", tasks, model_folder))
    return tasks


def test_the_dvc_command_goes_on_after_ctrl_c_and_queues_an_experiment(two_steps, tmp_path, capsys):
    unbroken = shutil.copytree(".", tmp_path / "unbroken")
    first = stages_run(interrupted_repro("cache-llm-2"))
    second = stages_run(shell("dvc repro"))
    assert set(first) & set(second) == {"survey", "cache-llm-2"} and second[-1] == "report"
    assert stages_run(shell("dvc repro")) == ["survey"]
    with contextlib.chdir(unbroken):
        run_stages()
    for name in ("summary.csv", "weights.csv", "predictions.csv"):
        assert read_csv(Path("results", name)) == read_csv(unbroken / "results" / name)

    metrics = json.dumps(json.loads(shell("dvc metrics show --json")))
    assert '"beta_i"' not in metrics and '"val_macro_f1"' in metrics
    assert "validation accuracy" in shell("dvc plots show --show-vega results/epochs.csv")
    assert '"method": "lmt++"' in shell("dvc plots show --show-vega results/accuracy.csv")

    commit_all(".")
    before, baseline = Path("results/weights.csv").read_text(), contents(Path("results"))
    shell("dvc exp run --queue --name queued -S distill.alpha=0.5")
    shell("dvc exp run --run-all")
    assert Path("results/weights.csv").read_text() == before
    shell("dvc exp apply queued")
    assert step_of(2).weights("lmt++", 0)["alpha"] == 0.5
    assert read_csv(Path("results/weights.csv"))[1]["alpha"] == "0.5"
    applied = read_csv(Path("results/predictions.csv"))
    assert applied != list(csv.DictReader(baseline[Path("predictions.csv")].decode().splitlines()))
    assert run("results") == 0
    shell("git checkout .")
    capsys.readouterr()
    changed = "weights-1", "weights-2", "train-student-2", "evaluate-2"
    assert run_dvc("checkout", "--force", *changed) == 0
    assert run("results") == 1
    assert "results/predictions.csv is not the one" in capsys.readouterr().err
    assert run_dvc("checkout", "--force") == 0 and contents(Path("results")) == baseline

    heads = shell("dvc exp show --csv").splitlines()[0].split(",")
    first = heads.index("Executor") + 1 if "Executor" in heads else heads.index("State") + 1
    assert all("val_" in head or "test_" in head for head in heads[first : first + 8]), heads

    # The queued run left its student of `lmt++` in the project's own bank.
    changes = "-S", "distill.alpha=0.5", "-S", "++options={ft:{rate_factor:0.5},lmt-self:{}}"
    capsys.readouterr()
    assert run_dvc("exp", "run", "--temp", *changes) == 0
    swept = capsys.readouterr().err
    assert students_trained(swept) == [0, 1] and cells_scored(swept) == 0


def test_repro_pays_only_for_what_changed_also_in_a_clone(two_steps, tmp_path, capsys, monkeypatch):
    frame = two_steps[1] / "frame.bmp"
    assert repro()[-1] == "report" and repro() == ["survey"]

    frame.rename("away.bmp")
    capsys.readouterr()
    with mock.patch.object(Prepare, "run") as prepare:
        assert run_dvc("repro") != 0
    assert "frame.bmp is missing" in capsys.readouterr().err and not prepare.called
    Path("away.bmp").rename(frame)

    assert run_dvc("remote", "add", "--default", "remote", tmp_path / "remote") == 0
    assert run_dvc("push") == 0
    commit_all(".")
    labels = [len(Store(path).labels) for path in Path().glob("work/step-2/**/*.zarr")]
    shell(["git", "clone", ".", tmp_path / "clone"])
    monkeypatch.chdir(tmp_path / "clone")
    assert run_dvc("pull") == 0
    flip_bit(frame)
    repro()
    changed = capsys.readouterr().err
    assert cells_scored(changed) == 1 + sum(labels)
    assert students_trained(changed) == [2]


def test_repro_interrupted_again_and_again_scores_no_cell_twice(two_steps, tmp_path, monkeypatch):
    unbroken = shutil.copytree(".", tmp_path / "unbroken")
    calls, scored = Counter(), Counter()
    score, step, record = fill.score_job, loop.train_step, dvc.stage.Stage.dump

    def ctrl_c_at(call, of):
        calls[of] += 1
        if calls[of] == call:
            raise KeyboardInterrupt

    def scoring(job):
        ctrl_c_at(2, type(job.spec))
        teacher, is_encoder = digest(job.spec.recipe), isinstance(job.spec, EncoderSpec)
        keys = [row.image_key if is_encoder else row.key for row in job.rows]
        scored.update(itertools.product([teacher], keys, job.answers))
        return score(job)

    def training(*given):
        ctrl_c_at(3, "training")
        return step(*given)

    def recording(stage, **how):
        if stage.name == "cache-llm-2":
            ctrl_c_at(1, "DVC")
        return record(stage, **how)

    with monkeypatch.context() as patch:
        # It would score a few cells again on purpose, to compare them.
        patch.setattr(Agreement, "require", lambda *_: None)
        patch.setattr(fill, "score_job", scoring)
        patch.setattr(loop, "train_step", training)
        patch.setattr(dvc.stage.Stage, "dump", recording)
        # In the encoder's pass, in training, in the VLM's pass, and before DVC records that pass.
        assert [run_dvc("repro") == 0 for _ in range(5)] == [False] * 4 + [True]
    assert set(scored.values()) == {1} and calls[VlmSpec] > 2

    with contextlib.chdir(unbroken):
        run_stages()
    for name in ("summary.csv", "weights.csv", "predictions.csv"):
        assert read_csv(Path("results", name)) == read_csv(unbroken / "results" / name)
    assert contents(Path("work/step-2/models")) == contents(unbroken / "work/step-2/models")
