"""`search` and `average-orders`, which run a project with other params."""

from pathlib import Path
from statistics import fmean

import pytest
from helpers import contents, edit_rows, read_csv
from projects import rerun, run, run_stages, set_params, step_of

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.stages.continual import graph
from logitbank.stages.continual.step import Step
from logitbank.stages.continual.trials import (
    WithoutTestRows,
    changes_of,
    grid,
    listed_in,
    orders_of,
)
from logitbank.stages.kinds import open_continual
from logitbank.stages.project.params import load_yaml

PARAMS = Path("params.yaml")


def final_accuracy(file, method, **where):
    wanted = ({"method": method, "step": "3"} | where).items()
    return fmean(float(row["accuracy"]) for row in read_csv(file) if wanted <= row.items())


def test_the_choice_is_written_and_its_students_are_kept(project, capsys):
    scores = Bank().partition(Store(step_of(2).vlm_store).fingerprint).folder
    results, cells = contents(project.results), contents(scores)
    assert run("search", "train.rate=1e-9,0.01", "--method", "lmt++") == 0
    printed = capsys.readouterr()
    accuracies = {float(line.split("=")[-1]): line[:5] for line in printed.out.splitlines()[:2]}
    chosen = load_yaml(PARAMS)["train"]["rate"]
    assert accuracies[chosen] > min(accuracies.values())
    assert "# a change reruns nothing" in PARAMS.read_text()
    assert contents(project.results) == results and not list(Path(".logitbank").glob("*trial*"))
    assert "Loaded Idefics3" not in printed.err and contents(scores) == cells
    set_params(methods=["lmt++"])
    assert rerun(capsys) == (0, [0, 0, 0])
    assert (
        f"{final_accuracy(project.results / 'validation.csv', 'lmt++'):.3f}" == accuracies[chosen]
    )


def test_test_rows_choose_nothing(project, capsys):
    def printed():
        assert run("search", "options.ft.rate_factor=0.1,1", "--no-write") == 0
        return capsys.readouterr().out

    before, params = printed(), PARAMS.read_bytes()
    for task in Path("tasks").iterdir():
        edit_rows(
            task, lambda rows: [r | {"answer": "x"} if r["split"] == "test" else r for r in rows]
        )
    assert printed() == before and "lmt++" not in before and PARAMS.read_bytes() == params


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("train.epoch=1,2", "epochs"),
        ("train.epochs=0,2", "greater than"),
        ("seeds=[1],[2]", "cannot be searched"),
        ("options.ftt.rate_factor=1,2", "'ft'"),
        ("train.epochs", "NAME=VALUE"),
    ],
)
def test_a_bad_candidate_is_refused_before_any_training(project, capsys, setting, cause):
    params = PARAMS.read_bytes()
    assert run("search", setting) == 1
    printed = capsys.readouterr().err
    assert cause in printed and "trained" not in printed and PARAMS.read_bytes() == params


def test_a_task_without_validation_rows_is_named(project, capsys):
    edit_rows(Path("tasks/b"), lambda rows: [row for row in rows if row["split"] != "val"])
    assert run("search", "train.epochs=1,2") == 1
    assert "no validation rows in b" in capsys.readouterr().err


def test_rotations_come_first_and_no_order_comes_twice():
    assert orders_of(3, 3) == [(0, 1, 2), (1, 2, 0), (2, 0, 1)]
    assert len(set(orders_of(3, 6))) == 6


def test_each_order_gives_what_a_project_in_that_order_does(project, capsys):
    set_params(methods=["ft"])
    assert run("average-orders", "--orders", 2) == 0
    summary = project.results / "orders/summary.csv"
    given, turned = (final_accuracy(summary, "ft", order=n) for n in "12")
    assert given == final_accuracy(project.results / "summary.csv", "ft") != turned
    row = read_csv(project.results / "orders/tables/final.csv")[0]
    assert float(row["final average"]) == pytest.approx((given + turned) / 2)
    assert run("results") == 0
    first, *later = load_yaml(PARAMS)["tasks"]
    set_params(tasks=[*later, first])
    assert run("write-dvc") == 0
    run_stages()
    assert final_accuracy(project.results / "summary.csv", "ft") == turned
    assert run("results") == 1
    assert "results/orders was made with other settings" in capsys.readouterr().err


def test_each_methods_options_are_a_contest_and_a_shared_setting_needs_every_winner():
    options = ["options.lwf.strength=1,3", "options.ft.rate_factor=1"]
    assert [own.methods for own in grid(options, [], ["er"])] == [("lwf",), ("lwf",), ("ft",)]
    assert grid([options[0], "train.rate=1"], [], ["er"])[0].methods == ("er", "lwf")
    Path("lines.txt").write_text("# it's\nft train.epochs=5 # don't\ner options.er.buffer=9\n")
    with pytest.raises(LogitbankError, match=r"share train\.epochs"):
        changes_of(listed_in(Path("lines.txt")))


def test_a_setting_that_every_task_overrides_is_refused(project, capsys):
    set_params(tasks=[task | {"epochs": 1} for task in load_yaml(PARAMS)["tasks"]])
    assert run("search", "train.epochs=1,2") == 1 and "tasks.N.epochs" in capsys.readouterr().err


def test_a_trial_has_the_projects_transfer_rows_where_test_rows_share_images(project):
    def tested(rows):
        return [r | {"split": "test"} if n % 3 == 0 else r for n, r in enumerate(rows)]

    edit_rows(Path("tasks/a"), tested)
    ours = open_continual()
    trial = WithoutTestRows(ours.params, graph.stages, ours.root)
    first, second = (Step(own, 1).foreseen.transfer_rows for own in (ours, trial))
    assert first == second != []
