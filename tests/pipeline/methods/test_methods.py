"""One suite for every method, and what sets each apart."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import contents, read_csv
from projects import cells_scored, model, run, run_of, run_stages, set_params, students_trained

from logitbank.cache.files import remove
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.students.factory import load_student
from logitbank.pipeline.training.dataset import StepDataset
from logitbank.stages.kinds import open_project

EXEMPLAR_FREE = [name for name, method in METHODS.items() if method.exemplar_free]


def test_all_methods_start_alike_and_end_differently(every_method):
    assert set(METHODS) - set(EXEMPLAR_FREE) == {"er", "der++", "joint"}
    assert len({model(name).recipe["weights"] for name in METHODS}) == len(METHODS) >= 20
    # The family of `lmt-transfer` has more epochs.
    plain = [name for name, method in METHODS.items() if method.varies != "lmt-transfer"]
    first = [model(name, 1).about["losses"] for name in plain]
    assert all(losses == pytest.approx(first[0]) for losses in first)


def test_exemplar_free_methods_need_no_old_training_data(every_method, capsys):
    before = {name: contents(model(name).folder) for name in EXEMPLAR_FREE}
    for gone in (
        "tasks/a",
        "tasks/b",
        ".logitbank",
        "work/step-3/models",
        "work/step-3/train/past",
    ):
        remove(Path(gone))
    for step in (1, 2):
        remove(Path(f"work/step-{step}/train"))
    assert run("cache-teacher", "--step", 3) == 0
    assert run("train-student", "--step", 3) == 1
    assert "step-1/train/rows/rows.json is missing" in capsys.readouterr().err
    set_params(methods=EXEMPLAR_FREE)
    assert run("train-student", "--step", 3) == 0
    assert {name: contents(model(name).folder) for name in EXEMPLAR_FREE} == before


def test_adding_a_method_trains_only_that_method(project, capsys):
    set_params(methods=["lmt", "ft", "lmt++"])
    run_stages()
    assert students_trained(capsys.readouterr().err) == [1, 1, 1]
    assert run("cache-llm", "--step", 3) == 0 and cells_scored(capsys.readouterr().err) == 0


def test_the_weights_of_each_method(every_method):
    table = pd.read_csv("results/weights.csv").query("step == 3").set_index("method")
    weights = {name: tuple(row) for name, row in table[["alpha", "beta", "chi"]].iterrows()}
    shift, imbalance = table.loc["ds-only"], np.log(table.imbalance.iloc[0]) / np.log(2000)
    assert shift.beta == pytest.approx(0.2 * shift.acc_past / (shift.acc_past + shift.acc_llm))
    assert weights["di-only"][2] == pytest.approx(0.2 * imbalance / (1 + imbalance))
    assert weights["fixed-weights"] == pytest.approx((0.8, 0.123, 0.077))
    assert weights["no-llm"] == pytest.approx((0.8, 0.2, 0))
    assert weights["lwf"] == (1, run_of("lwf").options.strength, 0)
    teachers = {
        name: len(run_of(name).teachers) for name in ("lmt++", "lmt", "no-llm", "lwf", "ft")
    }
    assert teachers == {"lmt++": 3, "lmt": 2, "no-llm": 2, "lwf": 1, "ft": 0}
    assert not run_of("lwf").distill.scale_by_temperature


def test_the_control_differs_from_lmt_plus_plus_only_in_the_vlms_logits(every_method):
    (weights, flat), (same, real) = (run_of(n, 2).teachers[-1] for n in ("uniform-llm", "lmt++"))
    assert np.array_equal(weights, same) and np.ptp(flat.logits) == 0 < np.ptp(real.logits)


def test_joint_trains_on_every_row_so_far(every_method):
    rows = [row for task in "abc" for row in read_csv(Path("tasks", task, "qa.csv"))]
    assert len(run_of("joint").rows) == sum(row["split"] == "train" for row in rows)


def test_distillation_over_a_grown_head_is_least_where_the_old_answers_agree(every_method):
    found = replace(run_of("lwf"), alpha=0.0)
    student, past = load_student(model("lwf")), found.teachers[0][1]
    dataset, old = StepDataset(found, student), student.columns(past.answers)
    batch = dataset.batch(torch.arange(4))
    logits = 9 * torch.randn(4, len(student.answers), device=dataset.device)
    logits[:, old] = dataset.tensor(past.logits[:4]) + 3
    loss = found.method(dataset, {}).loss_of_logits
    least = loss(logits.requires_grad_(), batch)
    assert len(old) < len(student.answers)
    assert torch.autograd.grad(least, logits)[0].abs().max() < 1e-6
    assert all(loss(logits + torch.randn_like(logits), batch) > least for _ in range(5))


def test_distilling_over_all_answers_is_another_run(project):
    usual = run_of("lmt++")
    set_params(options={"lmt++": {"distill": {"all_answers": True}}})
    assert run_of("lmt++").distill.all_answers and run_of("lmt++").key != usual.key


def test_per_class_weights_come_from_each_answers_own_rows(project):
    set_params(distill={"per_class": True, "domain_share": 1, "transform": "centred"})
    assert run("weights", "--step", 3) == 0
    found = run_of("lmt++")
    *past, (chi, vlm) = found.teachers
    answers = np.array([row.answer for row in found.rows])
    for answer in set(answers):
        own = answers == answer
        acc_past = np.mean([targets.is_right(found.rows)[own] for _, targets in past])
        acc_llm = vlm.is_right(found.rows)[own].mean()
        expected = 0.2 * acc_llm / (acc_past + acc_llm) if acc_past + acc_llm else 0.1
        np.testing.assert_allclose(chi[own], expected, rtol=1e-6)
    np.testing.assert_allclose(chi + 2 * past[0][0], 0.2, rtol=1e-6)
    assert len(set(chi)) > 1


def test_ablations_take_the_options_of_lmt_plus_plus(project):
    set_params(options={"lmt++": {"rate_factor": 0.5}})
    factors = {name: own.rate_factor for name, own in open_project().options.items()}
    assert factors["no-llm"] == factors["fixed-weights"] == 0.5
    assert run_of("lmt++").training.rate == 0.5 * run_of("lmt++", step=1).training.rate
