"""`search` and `average-orders`, which run a project with other params."""

from pathlib import Path
from statistics import fmean

import pytest
from helpers import contents, edit_rows, read_csv
from projects import rerun, run, run_stages, set_params, step_of

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.report.search_log import read_trials, trials_table
from logitbank.stages.continual import graph, search
from logitbank.stages.continual.search import WithoutTestRows, changes_of, grid, listed_in
from logitbank.stages.continual.step import Step
from logitbank.stages.continual.trials import orders_of
from logitbank.stages.kinds import open_continual
from logitbank.stages.project.params import load_yaml

PARAMS, LOG = Path("params.yaml"), Path("results/search.csv")


def final_accuracy(file, method, **where):
    wanted = ({"method": method, "step": "3"} | where).items()
    return fmean(float(row["accuracy"]) for row in read_csv(file) if wanted <= row.items())


def test_the_choice_is_written_and_its_students_are_kept(project, capsys):
    scores = Bank().partition(Store(step_of(2).vlm_store).fingerprint).folder
    results, cells = contents(project.results), contents(scores)
    # Enough for a student to learn something, or the two rates could tie.
    set_params(train={"epochs": 10, "batch_size": 8})
    assert run("search", "train.rate=1e-9,0.01", "--method", "lmt++") == 0
    printed = capsys.readouterr()
    accuracies = {float(line.split("=")[-1]): line[:5] for line in printed.out.splitlines()[:2]}
    chosen = load_yaml(PARAMS)["train"]["rate"]
    assert accuracies[chosen] > min(accuracies.values())
    assert "# a change reruns nothing" in PARAMS.read_text()
    best = next(trial for trial in read_csv(LOG) if trial["best"] == "True")
    assert (best["method"], best["settings"]) == ("lmt++", f"train.rate={chosen}")
    log = LOG.rename("log.csv")
    assert contents(project.results) == results and not list(Path(".logitbank").glob("*trial*"))
    log.rename(LOG)
    assert "Loaded" not in printed.err and contents(scores) == cells
    set_params(methods=["lmt++"])
    assert rerun(capsys) == (0, [0, 0, 0])
    assert (
        f"{final_accuracy(project.results / 'validation.csv', 'lmt++'):.3f}" == accuracies[chosen]
    )
    shown = read_csv(project.results / "tables/search.csv")
    assert [row["settings"] for row in shown if row["best"]] == [best["settings"]] and shown[1:]
    assert "The search for settings" in (project.results / "report.html").read_text()
    scores = read_csv(project.results / "validation.csv")
    learnt = [float(s["accuracy"]) for s in scores if s["task"] == "abc"[int(s["step"]) - 1]]
    assert float(best["when_learnt"]) == pytest.approx(fmean(learnt), abs=1e-4)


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
    assert not LOG.exists()


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("train.epoch=1,2", "epochs"),
        ("train.epochs=0,2", "greater than"),
        ("seeds=[1],[2]", "cannot be searched"),
        ("options.ftt.rate_factor=1,2", "'ft'"),
        ("train.epochs", "NAME=VALUE"),
        ("distill.alfa=0,1", "Did you mean 'alpha'?"),
        ("transfer.questions_per_frame=1,2", "changes none of the methods lmt++, ft"),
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


def contests(*assignments):
    return [candidate.contest for candidate in grid(open_continual(), assignments, [])]


def test_a_setting_is_tried_only_on_the_methods_that_it_affects(project):
    set_params(methods=["ft", "lwf", "lmt++", "uniform-llm", "no-llm"])
    assert contests("distill.alpha=0.2,0.8") == ["lmt++", "lmt++", "no-llm", "no-llm"]
    assert set(contests("distill.temperature=1,2")) == {"lwf", "lmt++", "no-llm"}
    assert contests("teacher.top=2") == ["lmt++, uniform-llm"]
    first = grid(open_continual(), ["distill.alpha=0.2,0.8"], [])[0]
    assert first.changes == {"options.lmt++.distill.alpha": 0.2}


def test_distill_beside_a_shared_setting_reaches_methods_with_their_own(project, monkeypatch):
    tried = []

    def validate(trial):
        tried.append({trial.project().settings_of(m)["distill"]["alpha"] for m in methods})
        return [max(tried[-1])], [0.5]

    monkeypatch.setattr(search, "_validate", validate)
    methods, own = ["lmt++", "uniform-llm", "no-llm", "lmt-rehearse"], {"distill": {"alpha": 0.9}}
    set_params(methods=methods, options={"lmt++": own, "no-llm": {"distill": {"alpha": 0.7}}})
    assert run("search", "distill.alpha=0.1,0.6", "train.epochs=1", "--workers", 1) == 0
    assert tried == [{0.1}, {0.6}]
    assert {open_continual().settings_of(m)["distill"]["alpha"] for m in methods} == {0.6}
    assert "uniform-llm" not in load_yaml(PARAMS)["options"]
    assert run("search", "distill.alpha=0.1,0.6", "--method", "lwf", "--workers", 1) == 1
    assert run("search", "distill={alpha: 0.1}", "--method", "lmt++", "--workers", 1) == 1


@pytest.mark.parametrize("method", METHODS.values())
def test_a_methods_candidates_are_valid_and_each_sets_the_same_options(method):
    assert len({str(method.Options(**options)) for options in method.candidates}) == 4
    assert len({(*options, *options.get("distill", ())) for options in method.candidates}) == 1


def test_a_bare_search_writes_each_methods_best_and_logs_every_trial(project, capsys, monkeypatch):
    tried = []

    def validate(trial):
        """lmt++ is best at a rate of 0.3, and no-llm and ft at the highest α and rate."""
        (name,) = trial.params.methods
        found = trial.project().settings_of(name)
        tried.append((name, found["rate_factor"], found["distill"]["alpha"]))
        by_rate = -abs(found["rate_factor"] - (0.3 if name == "lmt++" else 9))
        return [found["distill"]["alpha"] if name == "no-llm" else by_rate], [0.5]

    monkeypatch.setattr(search, "_validate", validate)
    monkeypatch.setattr(METHODS["lmt++"], "candidates", [{"rate_factor": 0.3}])
    monkeypatch.setattr(METHODS["no-llm"], "candidates", [{"distill": {"alpha": 0.9}}])
    rates = {
        "ft": {"rate_factor": 0.1},
        "lmt++": {"rate_factor": 0.1, "distill": {"temperature": 3}},
    }
    set_params(methods=["no-llm", "uniform-llm", "lmt++", "ft"], options=rates)
    assert run("search", "--workers", 1) == 0
    # The settings in params.yaml are tried once, and no-llm goes on from the best of lmt++.
    assert [rate for name, rate, _ in tried if name == "ft"] == [0.1, 1, 0.3, 0.03]
    assert tried[-2:] == [("no-llm", 0.3, 0.8), ("no-llm", 0.3, 0.9)] and len(tried) == 8
    searched = open_continual()
    assert searched.options["ft"].rate_factor == 1
    assert searched.options["no-llm"].distill == {"alpha": 0.9, "temperature": 3}
    assert searched.controls == {"lmt++": ["uniform-llm"]}
    assert "no-llm has other settings than lmt++" in capsys.readouterr().out
    assert run("search", "options.ft.rate_factor=2,2", "--seed", 7, "--workers", 1) == 0
    table = trials_table(read_trials(LOG)).texts()
    assert table[1] == ["no-llm", "1", "distill.alpha=0.8", "0", "0.800", "0.500", ""]
    assert [row[:4] for row in table if row[-1] == "best"][1:] == [
        ["no-llm", "1", "distill.alpha=0.9", "0"],
        ["lmt++", "1", "rate_factor=0.3", "0"],
        ["ft", "1", "rate_factor=1.0", "0"],
        ["ft", "2", "rate_factor=2.0", "7"],
    ]
    LOG.write_text("method;final\n")
    assert run("search") == 1 and "is not as `search` wrote it" in capsys.readouterr().err
    assert len(tried) == 9


def test_each_methods_options_are_a_contest_and_a_shared_setting_needs_every_winner(project):
    set_params(methods=["er"])
    options = ["options.lwf.strength=1,3", "options.ft.rate_factor=1"]
    assert contests(*options) == ["lwf", "lwf", "ft"]
    assert contests(options[0], "train.rate=1")[0] == "er, lwf"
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
