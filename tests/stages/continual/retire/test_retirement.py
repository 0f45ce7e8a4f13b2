"""`retire` leaves nothing of a task, or says what it has left."""

import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from helpers import (
    contents,
    cut,
    edit_rows,
    files_in,
    holding,
    interrupted_after,
    list_unlabelled,
    make_task,
    noise_image,
    read_csv,
    replace_images,
    training_keys,
)
from PIL import Image
from projects import (
    banked,
    cells_scored,
    commit_all,
    repro,
    run,
    run_dvc,
    run_stages,
    set_params,
    shell,
    start_project,
)
from typer import Abort

from logitbank.cache.bank import Bank
from logitbank.cache.features import Features
from logitbank.cache.files import remove, write_json
from logitbank.cache.store import Store
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.scoring.fill import note_origins
from logitbank.stages.continual.retire.retirement import Retirement
from logitbank.stages.continual.retire.traces import Trace
from logitbank.stages.project.dvc import locked_outputs
from logitbank.stages.project.params import load_yaml


def kinds(files):
    return {part for file in files for part in file.parts} & {"runs", "digests", "exps", "cache"}


def test_earlier_versions_go_from_buffers_and_adapters(tracked, model_folder):
    list_unlabelled("tasks/b")
    traces = training_keys("tasks/b")
    set_params(methods=["er"])
    assert run_dvc("repro") == 0
    # Unlabelled frames, in the bank and in DVC's cache, go as training rows do.
    note_origins(Bank(), read_task("tasks/b").unlabelled)
    list_unlabelled("tasks/b", seed=101)
    replace_images("tasks/b", 1)
    traces |= training_keys("tasks/b")
    # This version is known to no stage of the project.
    tuning = "--model", model_folder("idefics3"), "--adapter", "lora", "--epochs", 1
    assert run("tune-lvlm", "tasks/b", *tuning, "--out", "../tuned") == 0
    replace_images("tasks/b", 2)
    traces |= training_keys("tasks/b")
    set_params(methods=["ft"])
    assert run_dvc("repro") == 0
    held = holding(traces, ".")
    assert {"adapter.json", "carried.safetensors"} <= {file.name for file in held}
    assert run("retire", "b", "--yes") == 0
    assert holding(traces, ".") == []
    assert run("verify", ".logitbank") == 0 and run_dvc("repro") == 0


def test_a_moved_project_is_cleaned_of_what_it_made_before(tracked, tmp_path, monkeypatch):
    monkeypatch.setattr("logitbank.cache.digests.SETTLED_NS", 0)
    traces = training_keys("tasks/b")
    assert run("survey") == 0
    monkeypatch.chdir(tracked.root.rename(tmp_path / "moved"))
    replace_images("tasks/b", 1)
    remove(Path("work"))
    remove(Path(".dvc/cache"))
    assert run_dvc("repro") == 0 and "digests" in kinds(holding(traces, "."))
    assert run("retire", "b", "--yes") == 0
    assert holding(traces | training_keys("tasks/b"), ".") == []


def test_a_killed_experiments_copy_goes_and_a_running_one_is_waited_for(tracked, capsys):
    with mock.patch("dvc.repo.experiments.executor.local.remove"):
        assert run_dvc("exp", "run", "--temp", "-S", "train.epochs=1") == 0
    traces = training_keys("tasks/b")
    assert "exps" in kinds(holding(traces, "."))
    (copy,) = Path(".dvc/tmp/exps").glob("*/tmp*")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=copy):
        assert run("retire", "b", "--yes") == 1 and "is at work in" in capsys.readouterr().err
    assert run("survey") == 0
    assert run("retire", "b", "--yes") == 0 and holding(traces, ".") == []


def test_an_experiment_from_before_the_retirement_cannot_bring_the_data_back(tracked, capsys):
    before = shutil.copytree(tracked.root, tracked.root.with_name("experiment"))
    assert run("retire", "b", "--yes") == 0
    os.chdir(before)
    with mock.patch.dict(os.environ, DVC_ROOT=str(tracked.root)):
        assert run("survey") == 1 and "from before b was retired" in capsys.readouterr().err


def test_a_stage_that_is_reading_the_task_is_waited_for(tracked, capsys):
    note_origins(running := Bank(), read_task("tasks/b").rows)
    assert run("retire", "b", "--yes") == 1 and "is at work in" in capsys.readouterr().err
    del running
    assert run("retire", "b", "--yes") == 0


@pytest.mark.parametrize("in_its_place", ["nothing", "another bank"])
def test_an_unplugged_bank_is_named_and_nothing_runs_until_it_is_clean(
    tracked, tmp_path, capsys, in_its_place
):
    traces, disk = training_keys("tasks/b"), tmp_path / "disk"
    assert run("cache-llm", "--step", 2, "--bank", disk) == 0 and holding(traces, disk)
    remove(Path("work"))
    assert run_dvc("repro") == 0
    away = disk.rename(tmp_path / "away")
    if in_its_place == "another bank":
        assert run("survey", "--bank", disk) == 1 and not disk.exists()
        disk.mkdir()
        assert run("survey", "--bank", disk) == 0
    capsys.readouterr()
    assert run("retire", "b", "--yes") == 1
    said = capsys.readouterr()
    assert f"used at {disk} is not there" in said.err and "is retired" not in said.out
    for command in (["survey"], ["gc"], ["add-task", "tasks/a"], ["retire", "a", "--yes"]):
        assert run(*command) == 1 and "not wholly retired" in capsys.readouterr().err
    remove(disk)
    away.rename(disk)
    assert run("retire", "b", "--yes") == 0
    assert holding(traces, tmp_path) == [] and run("survey") == 0


def test_an_unplugged_bank_of_the_first_release_is_not_taken_for_a_clean_one(
    tracked, tmp_path, monkeypatch, capsys
):
    remove(Path(".provenance"))
    write_json(Path("work/banks.json"), [str(tmp_path / "disk")])
    monkeypatch.setenv("LOGITBANK_BANK", str(tmp_path / "disk"))
    assert run("retire", "b", "--yes") == 1 and "is not there" in capsys.readouterr().err
    assert not (tmp_path / "disk").exists()


def test_retiring_again_finds_the_buffers_that_the_first_release_left(tracked):
    traces = training_keys("tasks/a")
    set_params(methods=["er"])
    assert run_dvc("repro") == 0
    replace_images("tasks/a", 1)
    set_params(methods=["ft"])
    assert run_dvc("repro") == 0
    # That release went by the current images alone.
    with mock.patch.object(Retirement, "trace", Trace(frozenset(), frozenset(), frozenset())):
        assert run("retire", "a", "--yes") == 0
    for folder in (".logitbank/origins", ".logitbank/digests", ".logitbank/cells"):
        remove(Path(folder))
    for listing in Path(".dvc/cache").rglob("*"):
        if listing.is_file() and b'"split": "train"' in listing.read_bytes():
            listing.unlink()
    assert "carried.safetensors" in {file.name for file in holding(traces, ".logitbank")}
    assert run("retire", "a", "--yes") == 0 and holding(traces, ".logitbank") == []


def test_another_projects_images_in_a_former_folder_of_the_task_are_spared(
    tracked, tmp_path, model_folder, monkeypatch, capsys
):
    tasks = load_yaml(Path("params.yaml"))["tasks"]
    Path("tasks/b").rename(tmp_path / "archive")
    tasks[1]["path"] = str(tmp_path / "archive")
    set_params(tasks=tasks)
    assert run_dvc("repro") == 0
    replace_images(reused := make_task(tracked.root / "tasks/b", 1), 1, "*")
    monkeypatch.setenv("LOGITBANK_BANK", str(tracked.root / ".logitbank"))
    teacher = "--model", model_folder("idefics3")
    assert run("init", tmp_path / "other", "--task", reused, "--teacher", teacher[1]) == 0
    assert run("cache-llm", reused, *teacher, "--out", tmp_path / "first.zarr") == 0
    traces = training_keys(tmp_path / "archive")
    assert run("retire", "b", "--yes") == 0 and holding(traces, ".") == []
    capsys.readouterr()
    assert run("cache-llm", reused, *teacher, "--out", tmp_path / "second.zarr") == 0
    assert cells_scored(capsys.readouterr().err) == 0


def test_a_bank_that_is_destroyed_can_be_left(tracked, tmp_path):
    assert run("survey", "--bank", tmp_path / "disk") == 0
    remove(tmp_path / "disk")
    assert run("retire", "a", "--yes") == 1
    assert run("retire", "a", "--yes", "--leave", tmp_path / "disk") == 0
    assert run("retire", "b", "--yes") == 0


def test_images_in_gits_history_are_named(tracked, capsys):
    shell("git add --force tasks/b/images/train-000.png")
    commit_all(".")
    shell("git rm --cached tasks/b/images/train-000.png")
    commit_all(".")
    for _ in range(2):
        assert run("retire", "b", "--yes") == 1
        assert "such as tasks/b/images/train-000.png" in capsys.readouterr().err
    assert run("retire", "b", "--yes", "--leave", ".git") == 0


def test_images_in_gits_history_are_named_after_the_task_has_moved_out(tracked, tmp_path, capsys):
    shell("git add --force tasks/b")
    commit_all(".")
    tasks = load_yaml(Path("params.yaml"))["tasks"]
    tasks[1]["path"] = str(Path("tasks/b").rename(tmp_path / "outside"))
    set_params(tasks=tasks)
    assert run_dvc("repro") == 0
    commit_all(".")
    assert run("retire", "b", "--yes") == 1 and "such as tasks/b/" in capsys.readouterr().err


def test_interrupted_at_any_point_it_blocks_the_project_and_can_be_finished(
    tracked, tmp_path, monkeypatch
):
    traces, attempts = training_keys("tasks/b"), 0
    for changes in [*range(0, 10, 2), *range(10, 1000, 19)]:
        monkeypatch.chdir(shutil.copytree(tracked.root, tmp_path / f"attempt-{changes}"))
        with interrupted_after(changes):
            if run("retire", "b", "--yes") == 0:
                break
        attempts += 1
        if "retired" in load_yaml(Path("params.yaml"))["tasks"][1] and holding(traces, "."):
            assert run("survey") == 1
        remove(Path("tasks/b"))
        assert run("retire", "b", "--yes") == 0
        assert holding(traces, ".") == []
    assert 6 < attempts < 100


def test_a_later_step_that_once_had_the_task_is_cleaned(tracked):
    traces, (a, b, c) = training_keys("tasks/c"), load_yaml(Path("params.yaml"))["tasks"]
    shutil.copytree("work/step-3", "work/step-4")
    set_params(tasks=[c, a, b])
    assert run("write-dvc") == 0 and run_dvc("repro", "evaluate-1") == 0
    assert run("retire", "c", "--yes") == 0 and holding(traces, ".") == []
    assert run_dvc("repro") == 0


def test_an_edit_that_no_stage_has_seen_is_not_frozen_out(tracked, capsys):
    edit_rows(Path("tasks/a"), lambda rows: [rows[0] | {"answer": "mended"}, *rows[1:]])
    assert run("retire", "b", "--yes") == 1
    assert "prepare-1 is not up to date" in capsys.readouterr().err


def test_another_copy_that_pulls_a_retirement_must_clean_itself(tracked, tmp_path, capsys):
    assert run("survey") == 0
    other = shutil.copytree(tracked.root, tmp_path / "other")
    assert run("retire", "b", "--yes") == 0
    for name in ("params.yaml", "dvc.yaml", "frozen.json"):
        shutil.copy(name, other)
    os.chdir(other)
    remove(Path("work/step-2/train"))
    assert run("survey") == 1 and "`logitbank retire` for it here" in capsys.readouterr().err
    assert run("retire", "b", "--yes") == 0 and run("survey") == 0
    assert holding(training_keys("tasks/b"), ".") == []


def test_the_frozen_steps_hold_the_encoder_but_not_the_teacher(tracked, model_folder, capsys):
    assert run("retire", "b", "--yes") == 0
    set_params(teacher={"spellings": {"bowel": "gut"}})
    assert run("survey") == 0
    for change in ({"grid": 3}, {"grid": 2, "encoder": str(model_folder("dinov2"))}):
        set_params(features=change)
        assert run("survey") == 1 and "frozen steps had other features" in capsys.readouterr().err


@pytest.mark.parametrize("target", [[], ["report"], ["train-student-1"]], ids=str)
def test_damage_to_a_frozen_step_is_never_what_gets_restored(tracked, target):
    assert run("retire", "b", "--yes") == 0
    whole, locked = contents(tracked.work / "step-1"), locked_outputs(["train-student-1"])
    cut(Path("work/step-1/models/ft/seed-0/model.safetensors"))
    # Asked for that stage alone, DVC records the damage, and the next survey takes it back.
    if target == ["train-student-1"]:
        assert run_dvc("repro", *target) == 0
        target = []
        assert locked_outputs(["train-student-1"]) != locked
    assert run_dvc("repro", *target) != 0
    assert locked_outputs(["train-student-1"]) == locked
    assert run_dvc("checkout", "--force") == 0
    assert contents(tracked.work / "step-1") == whole and run_dvc("repro") == 0


@pytest.mark.slow
def test_a_retired_task_is_gone_and_learning_goes_on_as_if_it_were_not(
    tmp_path, model_folder, capsys
):
    tasks = [make_task(tmp_path / name, n) for n, name in enumerate("abc")]
    rows = read_task(tasks[1]).split("train")
    os.chdir(project := start_project(tmp_path / "project", tasks[:2], model_folder))
    assert run("retire", "b", "--yes") == 1
    assert run_dvc("repro", "cache-features-2", "cache-llm-2") == 0
    store = Store("work/step-2/train/vlm/scores.zarr")
    traces = [
        *(key.encode() for row in rows for key in (row.key, row.image_key)),
        Features("work/step-2/train/features/features.h5").read([rows[-1].image_key]).tobytes(),
        (store.path / "loss" / "c.0.0").read_bytes(),
    ]

    def holding_traces():
        return [f for f in files_in(project) if any(trace in f.read_bytes() for trace in traces)]

    # Every training image is replaced, as when they are made anonymous after a first run.
    for n, image in enumerate(sorted(tasks[1].glob("images/train-*"))):
        noise_image(image, n)
        Image.open(image).resize((256, 256)).save(image)
    traces += [row.image_key.encode() for row in read_task(tasks[1]).split("train")]
    repro()
    assert {file.relative_to(project).parts[0] for file in holding_traces()} == {
        ".dvc",
        ".logitbank",
        "work",
    }
    os.chdir(unbroken := start_project(tmp_path / "unbroken", tasks, model_folder))
    run_stages()

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        own_files, before = contents(tasks[1]), contents(project / "work")
        assert "will be removed" in shell("echo n | logitbank retire b", check=False)
        assert contents(project / "work") == before
        assert run("retire", tasks[1], "--yes") == 0
        assert not holding_traces() and contents(tasks[1]) == own_files
        assert run("verify", Bank().root) == 0
        assert run("retire", "a", "--yes") == 0
        for task in tasks[:2]:
            shutil.rmtree(task)

        for change in ({"seeds": [0, 1]}, {"train": {"epochs": 3}}):
            params = Path("params.yaml").read_text()
            set_params(**change)
            assert run("survey") == 1 and "b, which is retired" in capsys.readouterr().err
            Path("params.yaml").write_text(params)

        assert run("add-task", tasks[2]) == 0
        ran = repro()
        assert {stage for stage in ran if not stage.endswith("-3")} == {"survey", "report"}
        for name in ("summary.csv", "weights.csv", "predictions.csv"):
            assert read_csv(project / "results" / name) == read_csv(unbroken / "results" / name)

        traces = [b"images/test-000.png,What organ is being operated on?,kidney"]
        traces += [key.encode() for key in Features("work/step-1/test/features/features.h5").keys]
        assert run("retire", "a", "--held-out", "--yes") == 0
        repro()
        assert not holding_traces()
        assert read_csv(Path("results/summary.csv")) == read_csv(unbroken / "results/summary.csv")
        assert run("evaluate", "--step", 3) == 0 and run("report") == 0
        assert "Later steps leave out a," in " ".join(capsys.readouterr().out.split())


HOARDER = """
from logitbank.pipeline.methods import Method

class Hoarder(Method):
    name = "hoarder"

    def held_images(self):
        return [row.image_key for row in self.dataset.rows]
"""


def test_it_refuses_while_an_output_that_would_stay_holds_the_tasks_keys(small, capsys):
    """This method keeps rows, though it does not say so with `exemplar_free`."""
    Path("methods").mkdir()
    Path("methods/hoarder.py").write_text(HOARDER)
    set_params(methods=["hoarder"])
    repro()
    before = contents(small.work), banked(), Path("params.yaml").read_text()
    assert run("retire", "a", "--yes") == 1
    assert "work/step-1/models keeps rows of a" in capsys.readouterr().err
    assert (contents(small.work), banked(), Path("params.yaml").read_text()) == before


def test_the_scores_of_replay_outlive_its_buffer(small):
    def replayed():
        return [row for row in read_csv(small.results / "summary.csv") if row["method"] == "er"]

    set_params(methods=["ft", "er"])
    repro()
    before, traces = replayed(), training_keys("a")
    untouched = contents(Path())
    with mock.patch(
        "logitbank.stages.continual.retire.stopped_methods._repro", lambda _: run_dvc("repro")
    ):
        with mock.patch("logitbank.stages.commands.retire.confirm", side_effect=[True, Abort]):
            assert run("retire", "a") == 1
        changed = {file for file, _ in contents(Path()).items() ^ untouched.items()}
        # DVC locks the project while it is asked whether the stages are up to date.
        assert changed <= {Path(".dvc/tmp/lock"), Path(".dvc/tmp/rwlock")}
        with mock.patch("logitbank.stages.commands.retire.confirm", side_effect=[True, True]):
            assert run("retire", "a") == 0
    assert holding(traces, ".") == [] and load_yaml(Path("params.yaml"))["methods"] == ["ft"]
    repro()
    assert replayed() == before and len(before) == 3
    assert "\ner," in (small.results / "tables/final.csv").read_text()

    first, second = load_yaml(Path("params.yaml"))["tasks"]
    set_params(tasks=[first, second | {"epochs": 1}])
    run_stages()
    assert replayed() == before[:1]
    assert "\ner," not in (small.results / "tables/final.csv").read_text()
    assert "\ner," in (small.results / "tables/methods-accuracy.csv").read_text()
