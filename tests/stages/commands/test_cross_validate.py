"""`cross-validate`, which runs a project with each group held out once."""

from pathlib import Path
from statistics import fmean

import pandas as pd
import pytest
from helpers import contents, edit_rows, read_csv
from projects import SMALL_HEADS, mark_as_retired, run, set_params

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.training.run import Run
from logitbank.stages.continual import trials
from logitbank.stages.continual.stages.report import ContinualReporting
from logitbank.stages.kinds import open_continual
from logitbank.stages.project.params import load_yaml

FOLDS = Path("results/folds")


@pytest.fixture
def videos(project, model_folder):
    """Two tasks in which each image is a video, and a teacher that is fitted."""
    for name in "ab":
        edit_rows(
            Path("tasks", name),
            lambda rows, name=name: [row | {"group": f"{name} {row['image']}"} for row in rows],
        )
    teacher = {"model": str(model_folder("resnet")), "fitted": SMALL_HEADS}
    tasks = load_yaml(Path("params.yaml"))["tasks"][:2]
    set_params(tasks=tasks, teacher=teacher, seeds=[0, 1], train={"epochs": 1, "curves": False})
    set_params(options={"ft": {"rate_factor": 100}})
    return project


def test_each_row_is_scored_once_by_students_and_teachers_that_never_met_it(videos, monkeypatch):
    trained, folds, train, results = set(), [], Run.finished, trials._results

    def noted(run, bank):
        trained.update(row.image_key for row in run.rows)
        return train(run, bank)

    def fold(trial):
        trained.clear()
        folds.append((results(trial), set(trained)))
        return folds[-1][0]

    monkeypatch.setattr(Run, "finished", noted)
    monkeypatch.setattr(trials, "_results", fold)
    before, rows = contents(videos.work), [read_task(f"tasks/{name}").rows for name in "ab"]
    assert run("cross-validate", "--folds", 2, "--workers", 1) == 0
    assert contents(videos.work) == before and not list(Bank().root.glob("*trial*"))
    right = {"a": [], "b": []}
    for found, images in folds:
        last = found.last_predictions
        assert images and images.isdisjoint(last.frame) and found.teachers
        for line in last[last.method == "ft"].itertuples():
            right[line.task].append(line.answer == line.prediction)
    assert list(map(len, right.values())) == [2 * len(task) for task in rows]
    final = next(row for row in read_csv(FOLDS / "tables/final.csv") if row["method"] == "ft")
    assert float(final["b"]) == pytest.approx(fmean(right["b"]))
    assert float(final["mean"]) == pytest.approx(fmean(map(fmean, right.values())))
    means = {row["method"]: float(row["mean"]) for row in read_csv(FOLDS / "tables/final.csv")}
    (pair,) = read_csv(FOLDS / "tables/differences.csv")
    assert float(pair["difference"]) == pytest.approx(means["ft"] - means["lmt++"])
    assert float(pair["from"]) < float(pair["to"]) and "these videos only" not in pair["verdict"]
    assert "tested in one of 2 folds" in (FOLDS / "report.html").read_text()
    floor = read_csv(FOLDS / "tables/final.csv")[-1]
    guesses = pd.concat(found.last_predictions for found, _ in folds).query("task == 'a'")
    assert float(floor["a"]) == pytest.approx(guesses.floor_is_right.mean())
    set_params(seeds=[0])
    monkeypatch.setattr("logitbank.stages.project.dvc.altered_outputs", lambda _: [])
    with pytest.raises(LogitbankError, match="Run `logitbank cross-validate` again"):
        ContinualReporting.of(open_continual()).require_one_experiment()


def test_what_no_fold_can_use_is_refused_before_any_training(videos, capsys, model_folder):
    def refusal(*options):
        assert run("cross-validate", *options) == 1 and not FOLDS.exists()
        said = capsys.readouterr().err
        assert "students trained" not in said
        return said

    assert "which is too few for 8 folds. Give --folds 7." in refusal("--folds", 8)
    fitted = "--model", model_folder("resnet"), "--fitted", "--out", "f.zarr"
    assert run("cache-llm", "tasks/b", *fitted) == 0
    set_params(teacher={"model": "f.zarr", "fitted": None})
    assert "fold 1" in (said := refusal()) and "a teacher that was fitted or tuned" in said
    mark_as_retired(1)
    with pytest.raises(LogitbankError, match="A task is retired"):
        trials.results_in_folds(open_continual(), 2)


@pytest.mark.parametrize("name", "ab")
def test_the_best_epoch_needs_validation_rows_in_every_fold(videos, monkeypatch, name):
    def validated(rows, groups):
        """The rows, with only this many videos to validate on."""
        images = sorted({row["image"] for row in rows if row["split"] == "train"})
        moved = {image: {"split": "val"} for image in images[:groups]}
        return [row | moved.get(row["image"], {}) for row in rows if row["split"] != "val"]

    other = "ab".replace(name, "")
    edit_rows(Path("tasks", name), lambda rows: validated(rows, 1))
    edit_rows(Path("tasks", other), lambda rows: validated(rows, 0))
    monkeypatch.setattr(trials, "_results_of", lambda _, folds: folds)
    assert len(trials.results_in_folds(open_continual(), 2)) == 2
    set_params(train={"keep": "best"})
    with pytest.raises(LogitbankError, match=rf"In fold \d.* {name} has no validation rows left"):
        trials.results_in_folds(open_continual(), 2)
