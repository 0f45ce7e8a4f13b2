"""What a project's report must say beside its numbers."""

import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from helpers import WARNING, assert_every_table_says, read_csv
from projects import mark_as_retired, prepare, run, set_params, step_of

from logitbank.cache.files import read_json, read_sealed, write_json, write_sealed
from logitbank.pipeline.data.prepared import FORMAT_VERSION
from logitbank.pipeline.report import lvlm as lvlm
from logitbank.pipeline.report.continual import continual_report
from logitbank.pipeline.report.continual_tables import all_tables
from logitbank.pipeline.report.differences import differences
from logitbank.stages.continual.overlap import overlap_to_keep, split_records
from logitbank.stages.continual.results import gather_results
from logitbank.stages.continual.step import steps_of
from logitbank.stages.kinds import open_continual, open_project


def gathered():
    return gather_results(open_project())


def share_a_test_image(of_step, with_step):
    """Its image becomes that of all the other step's training rows."""
    key = step_of(of_step).rows("test")[0].image_key
    prepare(with_step, lambda row: replace(row, image_key=key) if row.split == "train" else row)


@pytest.mark.parametrize(
    ("with_step", "phrase"),
    [(2, "1 test image is also in train"), (3, "1 test image is also in train of c")],
)
def test_every_table_states_an_overlap(project, capsys, with_step, phrase):
    assert WARNING not in Path("results/report.html").read_text()
    share_a_test_image(2, with_step)
    assert run("report") == 0
    assert f"{WARNING} In b, {phrase}." in " ".join(capsys.readouterr().out.split())
    assert_every_table_says(project.results, f"{WARNING} In b, {phrase}.")
    for name in ("summary", "validation"):
        lines = read_csv(project.results / f"{name}.csv")
        assert ",".join(lines[0]) == "method,seed,step,task,accuracy,macro_f1,overlap"
        assert {line["task"]: line["overlap"] for line in lines} == {"a": "", "b": phrase, "c": ""}
    assert read_json(project.results / "metrics.json")["ft"]["tasks_with_overlap"] == 1
    assert read_json(project.results / "accuracy.vega.json")["title"].endswith("(splits overlap)")
    assert read_csv(project.results / "tables/splits.csv")[1] == {
        "task": "b",
        "split": "The split is given by the column “split”, with no groups.",
        "overlap": phrase,
    }


def test_an_overlap_outlives_the_rows_that_showed_it(project):
    share_a_test_image(3, 1)
    kept = overlap_to_keep(step_of(1), ["train"])
    assert kept == {"c": ["1 test image is also in train of a"]}
    assert overlap_to_keep(step_of(2), ["train"]) == {}
    shutil.rmtree("work/step-1/train")
    mark_as_retired(1, kept)
    records = split_records(open_project())
    assert records["c"].overlap == kept["c"] and "training rows are gone" in records["a"].how


def compared(results):
    """The caption and the verdict, with two seeds, where only `ft` is ever right."""
    rows = results.predictions
    rows = rows.assign(prediction=rows.answer.where(rows.method == "ft", "wrong"))
    table = next(differences(replace(results, predictions=pd.concat([rows, rows.assign(seed=1)]))))
    return table.caption, table.rows[0][-1]


def test_the_verdict_follows_the_prepared_groups(project):
    for step in (1, 2, 3):
        prepare(step, lambda row: replace(row, group=row.key))
    caption, verdict = compared(gathered())
    assert verdict == "FT is better" and "these videos only" not in caption

    prepare(2, lambda row: replace(row, group=row.split))
    caption, verdict = compared(gathered())
    assert verdict == "FT is ahead (these videos only)"
    assert "holds for these videos only" in caption and "others: b has 1." in caption


def test_groups_that_were_never_recorded_count_as_one_video(project):
    for step in (1, 2, 3):
        prepare(step, lambda row: replace(row, group=row.key))
    totals = step_of(1).prepared.totals_file
    answers = read_sealed(totals, FORMAT_VERSION)["answers"]
    write_sealed(totals, {"answers": answers}, FORMAT_VERSION)
    caption, verdict = compared(gathered())
    assert verdict == "FT is ahead (these videos only)" and "of a were not recorded" in caption


@pytest.mark.parametrize(("split", "scores"), [("val", "validation"), ("test", "summary")])
def test_a_mean_in_the_metrics_covers_every_task(project, split, scores):
    results = gathered()
    table = getattr(results, scores)
    last = table.query("step == 3 and method == 'ft'").set_index("task")

    def metrics(kept):
        predictions = results.predictions.query(kept if split == "test" else "step > 0")
        measures = results.measures.query(f"split != '{split}' or ({kept})")
        changed = replace(results, predictions=predictions, measures=measures)
        continual_report(changed).write(project.results)
        found = read_json(project.results / "metrics.json")["ft"]
        return {name: value for name, value in found.items() if name.startswith(f"{split}_")}

    def page():
        return (project.results / "report.html").read_text()

    names = "accuracy", "macro_f1"
    whole = read_json(project.results / "metrics.json")["ft"]
    assert all(whole[f"{split}_{name}"] == round(last[name].mean(), 4) for name in names)
    assert metrics("task != 'b'") == {
        f"{split}_{name}_on_{task}": round(last[name][task], 4) for name in names for task in "ac"
    }
    assert f"no {split}_accuracy" in page() and f"{split} scores of b." in page()
    if split == "test":
        assert_every_table_says(project.results, "Every mean leaves out b")
    assert metrics("step < 3") == {}
    assert ("Test accuracy after step 2" in page()) == (split == "test")


def test_each_step_says_where_its_teacher_was_measured(project):
    def measured_on():
        tables = all_tables(gathered())
        found = [
            row[tables["teacher"].header.index("measured on")] for row in tables["teacher"].rows
        ]
        assert found == [row[-1] for row in tables["weights"].rows]
        return found

    second, third = steps_of(open_project())[1:]
    assert measured_on() == ["training rows"] * 2
    write_json(second.teacher_file, read_json(second.teacher_file) | {"split": "val"})
    assert measured_on() == ["validation rows", "training rows"]

    # As the first release wrote it.
    for step in (second, third):
        about = read_json(step.teacher_file)
        write_json(step.teacher_file, {k: v for k, v in about.items() if k != "split"})
    shutil.copytree(third.vlm_store, third.validation_store)
    assert measured_on() == ["training rows", "validation rows"]
    shutil.rmtree(second.vlm_store)
    assert measured_on() == ["not recorded", "validation rows"]


def test_the_report_says_that_epochs_were_chosen_on_validation_rows(project):
    def is_said():
        return "validation scores are too high" in " ".join(
            gather_results(open_continual()).notices
        )

    assert not is_said()
    set_params(train={"keep": "best"})
    assert is_said()
