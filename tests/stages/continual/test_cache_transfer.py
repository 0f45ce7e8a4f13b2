"""`init --preset transfer`, from the transfer rows to the report and to `retire`."""

import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import edit_rows, holding, list_unlabelled, read_csv, training_keys
from projects import (
    SMALL_HEADS,
    banked,
    cells_scored,
    model,
    repro,
    run,
    run_of,
    run_stages,
    set_params,
    step_of,
    students_trained,
)

from logitbank.cache.features import Features, view_files
from logitbank.cache.files import read_json, remove
from logitbank.cache.store import Store
from logitbank.pipeline.api import cache_llm
from logitbank.pipeline.data.task import POSSIBLE_ANSWERS, read_task
from logitbank.pipeline.students.factory import load_student
from logitbank.pipeline.training.dataset import StepDataset
from logitbank.pipeline.training.targets import Targets
from logitbank.stages.continual.teachers import transfer_teachers_of
from logitbank.stages.kinds import open_continual
from logitbank.stages.project.params import load_yaml, save_yaml


def table(name):
    return read_csv(Path("results/tables", f"{name}.csv"))


def test_teachers_teach_from_step_one_on_frames_that_are_not_held_out(taught):
    for step, name in enumerate("ab", 1):
        task, transfer = read_task(name), run_of("lmt-transfer", step).transfer
        frames = {row.image_key for row in transfer.rows}
        assert {row.image_key for row in task.unlabelled} <= frames
        assert frames <= {row.image_key for row in (*task.split("train"), *task.unlabelled)}
        assert [list(own.answers) for _, own in transfer.teachers] == 2 * [task.answers()]
        accuracies = [own.for_report().accuracy for own in transfer_teachers_of(step_of(step))]
        shares = [share for share, _ in transfer.teachers]
        assert shares == pytest.approx(np.divide(accuracies, sum(accuracies)))
        control = run_of("lmt-self", step)
        assert (control.transfer.rows, control.transfer.teachers) == (transfer.rows, [])
        assert run_of("lmt-recall", step).transfer is None


@pytest.mark.parametrize("fits", [True, False])
def test_a_batch_has_its_own_images_in_any_view_and_held_out_rows_have_none(taught, fits):
    run, step = run_of("lmt-recall", 1), step_of(1)
    files = [step.features("train"), *view_files(step.features("train"), 1)]
    seen = [Features(file).read([run.rows[0].image_key])[0] for file in files]
    assert np.abs(seen[0] - seen[1]).max() > 1e-3 and run.key != replace(run, views=()).key
    with mock.patch("logitbank.pipeline.training.dataset.fits", return_value=fits):
        dataset = StepDataset(run, load_student(model("lmt-recall", 1)))
    torch.manual_seed(0)
    first = torch.zeros(1, dtype=torch.long)
    drawn = torch.cat([dataset.batch(first).patches for _ in range(40)]).cpu().numpy()
    counts = [(drawn == own).all((1, 2)).sum() for own in seen]
    assert sum(counts) == 40 and min(counts) > 8
    np.testing.assert_array_equal(dataset.patches([run.rows[0].image_key]).cpu()[0], seen[0])
    assert [file.name for file in step.features("test").parent.glob("*.h5")] == ["features.h5"]


def test_the_report_says_whether_the_teacher_helped_and_what_each_costs(taught):
    final = {row["method"]: float(row["mean"]) for row in table("final")}
    gains = {row["control"]: float(row["gain"]) for row in table("teacher-gain")}
    wanted = {own: final["lmt-transfer"] - final[own] for own in ("lmt-self", "no-transfer")}
    assert gains == pytest.approx(wanted)
    rows = {row["model"]: row for row in table("teachers-and-students")}
    assert list(rows) == ["dinov2, fitted", "idefics3", "all together", "lmt-transfer", *wanted]
    assert all(float(row["ms a question"]) > 0 for row in rows.values())
    task, fitted = read_task("b"), open_continual().params.transfer.teachers[0].model
    store = cache_llm(task.rows, task.answers(), fitted, "b.zarr", fitted=SMALL_HEADS)
    test = task.split("test")
    right = Targets(store.labels, store.read([row.key for row in test])).is_right(test)
    assert float(rows["dinov2, fitted"]["b"]) == pytest.approx(right.mean())
    assert "Did the teacher help?" in Path("results/report.html").read_text()
    assert table("teacher")[0]["measured on"] == "training rows, out of fold"
    assert [int(row["training rows"]) for row in table("rare-answers")] == [
        len(read_task(name).split("train")) for name in "ab"
    ]


def test_a_change_pays_only_for_what_it_touches(taught, capsys):
    def after():
        capsys.readouterr()
        ran, log = repro(), capsys.readouterr().err
        assert "fitted-head" not in log
        return ran, log

    edit_rows(
        Path("b"), lambda rows: [r | {"answer": "no"} if r["split"] == "test" else r for r in rows]
    )
    ran, _ = after()
    assert "cache-transfer-2" in ran and "train-student-2" not in ran
    list_unlabelled("b", count=4, seed=1)
    ran, log = after()
    new_image_and_view, cells = 2, 2 * 4 * len(read_task("b").answers())
    assert (cells_scored(log), students_trained(log)) == (new_image_and_view + cells, [2])


def test_possible_answers_reach_the_vlm_and_its_student_and_outlive_retirement(taught):
    before = {name: model(name, 2).files for name in ("lmt-self", "no-transfer", "lmt-recall")}
    Path("a", POSSIBLE_ANSWERS).write_text("Left_Bottom_Right\nyes\n")
    set_params(transfer={"tested": False})
    repro()
    fitted, vlm = (targets.answers for _, targets in run_of("lmt-transfer", 1).transfer.teachers)
    assert set(vlm) == {*fitted, "left bottom right", "yes"} != set(fitted)
    assert "left bottom right" in model("lmt-transfer", 2).answers
    assert {name: model(name, 2).files for name in before} == before
    assert "test" not in read_json(step_of(1).transfer_file)
    assert run("retire", "a", "--yes") == 0
    shutil.rmtree("a")
    assert "train-student-1" not in repro()


def test_gc_spares_all_that_a_run_needs_and_frees_a_teacher_that_is_gone(taught, model_folder):
    shards, runs, _ = banked()
    assert run("gc", "--yes") == 0 and banked()[:2] == (shards, runs)
    assert sum(b'"fitted-head"' in content for content in runs.values()) == 2 * 3
    remove(Path("work/step-2/train/transfer"))
    assert run("gc", "--yes") == 0
    assert banked()[0] == shards
    vlm = str(model_folder("idefics3"))
    set_params(transfer={"teachers": [vlm]}, teacher={"model": vlm, "fitted": None})
    run_stages()
    assert run("gc", "--yes") == 0
    assert not any(b'"fitted-head"' in content for content in banked()[1].values())


def test_retire_leaves_no_transfer_row_state_or_head_and_the_project_goes_on(taught, capsys):
    pairs = {row.key.encode() for row in run_of("lmt-transfer", 1).transfer.rows}
    traces, before = training_keys("a") | pairs, table("teachers-and-students")
    assert holding(pairs, ".logitbank") and run("retire", "a", "--yes") == 0
    assert holding(traces, ".") == []
    shutil.rmtree("a")
    params = load_yaml(Path("params.yaml"))
    params["tasks"][1]["epochs"] = 3
    save_yaml(Path("params.yaml"), params)
    assert "train-student-2" in repro()
    assert table("teachers-and-students")[:3] == before[:3]


def test_a_transfer_method_can_be_added_to_a_project_without_the_section(project):
    graph, params = Path("dvc.yaml").read_text(), load_yaml(Path("params.yaml"))
    del params["transfer"]
    save_yaml(Path("params.yaml"), params)
    set_params(methods=["lmt-self"])
    assert run("survey") == 0 and run("cache-transfer", "--step", 1) == 0
    assert step_of(1).transfer_rows and Path("dvc.yaml").read_text() == graph


def test_a_fitted_teacher_earns_its_share_of_chi_out_of_fold(project, model_folder):
    fitted = {"model": str(model_folder("dinov2")), "fitted": SMALL_HEADS}
    set_params(teacher=fitted | {"others": [fitted | {"fitted": SMALL_HEADS | {"grid": 1}}]})
    run_stages()
    step = step_of(2)
    assert step.weights("lmt++", 0)["acc_llm_1"] == pytest.approx(Store(step.vlm_store).accuracy)
    assert read_json(step.teacher_file)["split"] == "out of fold"
    names = [row["model"] for row in table("teachers-and-students")]
    assert names == ["dinov2, fitted (1)", "dinov2, fitted (2)", "lmt++"]


def test_the_controls_follow_the_options_of_lmt_transfer(taught):
    set_params(options={"lmt-transfer": {"epoch_factor": 5, "rehearsal": 0.1}, "lmt-self": {}})
    method = run_of("lmt-transfer", 1)
    for control in (run_of("lmt-self", 1), run_of("no-transfer", 1)):
        assert (control.training, control.options) == (method.training, method.options)
    assert method.training.epochs == 5 * run_of("lmt-recall", 1).training.epochs


def test_no_transfer_is_lmt_transfer_without_the_transfer_rows(taught):
    untaught = replace(run_of("lmt-transfer", 1), transfer=None).finished(open_continual().bank)
    assert model("no-transfer", 1).files == untaught.files != model("lmt-transfer", 1).files
