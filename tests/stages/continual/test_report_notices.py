"""What a report must say beside its numbers, and the teachers that no student may learn from."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import search
from helpers import read_csv
from projects import mark_as_retired, run, set_params, step_of

from logitbank.cache.files import read_json, read_sealed, write_json, write_sealed
from logitbank.cache.selection import LooseCells
from logitbank.cache.store import Store, write_store
from logitbank.pipeline.data.prepared import FORMAT_VERSION
from logitbank.pipeline.data.splits import SplitRecord
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.report import lvlm as lvlm
from logitbank.pipeline.report.continual import continual_report
from logitbank.pipeline.report.differences import differences
from logitbank.pipeline.report.tables import all_tables
from logitbank.pipeline.scoring.inspection import teacher_fault
from logitbank.stages.continual.gathering import gather_results
from logitbank.stages.continual.overlap import overlap_to_keep, split_records
from logitbank.stages.continual.step import steps_of
from logitbank.stages.kinds import open_project
from logitbank.stages.lvlm.evaluate_lvlm import split_records as lvlm_splits

WARNING = "Splits overlap, so scores may be too high."


def gathered():
    return gather_results(open_project())


def prepare(step, change):
    """Prepare a step from changed rows, and leave its students and their scores as they are."""
    here = step_of(step)
    task = read_task(here.task_folder)
    here.prepared.write(replace(task, rows=[change(row) for row in task.rows]))


def share_a_test_image(of_step, with_step):
    """Its image becomes that of all the other step's training rows."""
    key = step_of(of_step).rows("test")[0].image_key
    prepare(with_step, lambda row: replace(row, image_key=key) if row.split == "train" else row)


def assert_every_table_says(folder, text):
    tables = [file for file in (folder / "tables").iterdir() if file.stem != "splits"]
    assert {file.suffix for file in tables} == {".csv", ".md", ".tex"}
    assert [file.name for file in tables if text not in file.read_text()] == []
    sections = (folder / "report.html").read_text().replace("<details>", "<h2>").split("<h2>")
    assert all(text in section for section in sections if "<table>" in section)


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
    assert verdict == "ft is better" and "these videos only" not in caption

    prepare(2, lambda row: replace(row, group=row.split))
    caption, verdict = compared(gathered())
    assert verdict == "ft is ahead (these videos only)"
    assert "holds for these videos only" in caption and "others: b has 1." in caption


def test_groups_that_were_never_recorded_count_as_one_video(project):
    for step in (1, 2, 3):
        prepare(step, lambda row: replace(row, group=row.key))
    totals = step_of(1).prepared.totals_file
    answers = read_sealed(totals, FORMAT_VERSION)["answers"]
    write_sealed(totals, {"answers": answers}, FORMAT_VERSION)
    caption, verdict = compared(gathered())
    assert verdict == "ft is ahead (these videos only)" and "of a were not recorded" in caption


@pytest.mark.parametrize(("split", "scores"), [("val", "validation"), ("test", "summary")])
def test_a_mean_in_the_metrics_covers_every_task(project, split, scores):
    results = gathered()
    table = getattr(results, scores)
    last = table.query("step == 3 and method == 'ft'").set_index("task")

    def metrics(kept):
        predictions = results.predictions.query(kept if split == "test" else "step > 0")
        changed = replace(results, predictions=predictions, **{scores: table.query(kept)})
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


def test_the_search_needs_every_tasks_validation_rows(project, capsys):
    prepare(2, lambda row: replace(row, split="train"))
    with pytest.raises(SystemExit):
        search.main(["candidates.txt"])
    assert "no validation rows in b" in capsys.readouterr().err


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


def lvlm_evaluation(tasks, overlap=()):
    records = [
        {
            "model": "lora",
            "task": task,
            "split": split,
            "design": "aligned",
            "boxes": [],
            "said": [],
        }
        | {"accuracy": score, "macro_f1": score / 2, "miou": None}
        for task, split, score in tasks
    ]
    splits = {task: SplitRecord("By hand.", list(overlap)) for task, _, _ in tasks}
    costs = {"lora": {"parameters": 1, "seconds": 1}}
    return lvlm.Evaluation(records, records, [], None, costs, False, splits)


def test_lvlm_metrics_name_their_task_beside_an_outside_set():
    own = [("a", "val", 0.2), ("a", "test", 0.4)]
    validation = {"val_accuracy": 0.2, "val_macro_f1": 0.1}
    assert lvlm_evaluation(own).metrics() == {
        "lora-aligned": validation | {"test_accuracy": 0.4, "test_macro_f1": 0.2}
    }
    assert lvlm_evaluation([*own, ("b", "test", 0.8)]).metrics()["lora-aligned"] == validation | {
        **{"test_accuracy_on_a": 0.4, "test_accuracy_on_b": 0.8},
        **{"test_macro_f1_on_a": 0.2, "test_macro_f1_on_b": 0.4},
    }
    assert lvlm_evaluation(own[1:]).metrics_notices and not lvlm_evaluation(own).metrics_notices


def test_every_lvlm_table_states_an_overlap(tmp_path):
    found = lvlm_evaluation([("a", "test", 0.4)], ["2 test images are also in train"])
    lvlm.lvlm_report(found, {"a": []}).write(tmp_path)
    assert_every_table_says(tmp_path, f"{WARNING} In a, 2 test images are also in train.")
    assert read_csv(tmp_path / "lvlm.csv")[0]["overlap"] == "2 test images are also in train"
    assert read_json(tmp_path / "metrics.json")["lora-aligned"]["tasks_with_overlap"] == 1


def test_an_outside_set_states_what_it_shares_with_the_trained_task(task):
    main = read_task(task)
    outside = replace(main, rows=[replace(row, split="test") for row in main.split("val")])
    records = lvlm_splits(SimpleNamespace(tasks={"a": main, "b": outside}))
    assert [own.overlap for own in records.values()] == [[], ["1 test image is also in val of a"]]


def test_an_lvlm_evaluation_without_splits_still_reads():
    saved = vars(lvlm_evaluation([("a", "test", 0.4)])).copy()
    del saved["splits"]
    assert lvlm.Evaluation.from_json(json.loads(json.dumps(saved))).splits == {"a": SplitRecord()}


@pytest.mark.parametrize(
    ("loss", "fault"),
    [
        ([[1, 2, 3], [1, 2, 3]], "every row the same"),
        ([[1, 2, 3], [1.0001, 2, 2.9999]], "every row the same"),
        ([[1, 2, 3], [5, 6, 7]], "every row the same"),
        ([[1, 1, 1], [4, 4, 4]], "all answers equally"),
        ([[1, 2, 3], [1, 2, 3], [1, 2, 3.01]], None),
        ([[1, 1, 1], [1, 2, 3]], None),
        ([[1, 2, 3]], None),
        ([[1], [1]], None),
    ],
)
def test_which_scores_teach_nothing(loss, fault):
    found = teacher_fault(np.float32(loss))
    assert fault in found if fault else found is None


def give_every_row_the_first_rows_scores(path):
    store = Store(path)
    loss = store.read(store.keys[:1] * len(store.keys), array="loss")
    names = "teacher", "fingerprint", "quantity", "accuracy", "tokens"
    about = {name: getattr(store, name) for name in names}
    write_store(path, LooseCells(store.keys, store.labels, lambda part: loss[part]), about)


@pytest.mark.parametrize("transform", ["inverse", "centred"])
def test_a_teacher_that_ignores_its_rows_teaches_no_student(project, capsys, transform):
    set_params(distill={"transform": transform})
    give_every_row_the_first_rows_scores(step_of(3).vlm_store)
    assert run("weights", "--step", 3) == run("train-student", "--step", 3) == 1
    assert capsys.readouterr().err.count("teacher of step 3 gives every row the same scores") == 2
    set_params(methods=["ft"])
    assert run("weights", "--step", 3) == 0


def test_the_control_and_a_task_of_one_answer_need_no_telling_teacher(every_method):
    give_every_row_the_first_rows_scores(step_of(3).vlm_store)
    set_params(methods=["uniform-llm", "no-llm"])
    assert run("weights", "--step", 3) == 0
    set_params(methods=["lmt++"])
    assert run("weights", "--step", 3) == 1
    prepare(3, lambda row: replace(row, answer="yes"))
    assert run("weights", "--step", 3) == 0
