"""The report of a continual-learning project."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from helpers import edit_rows, noise_image, write_csv
from markupsafe import escape
from projects import repro, run, run_stages, set_params, start_project, step_of
from sklearn.metrics import average_precision_score

from logitbank.cache.files import read_json
from logitbank.cache.store import Store
from logitbank.pipeline.api import Model
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.report.continual import continual_report
from logitbank.pipeline.report.results import DISPLAY_NAMES
from logitbank.pipeline.report.terminal import print_headline
from logitbank.stages.continual.results import gather_results
from logitbank.stages.kinds import open_project


def table(name):
    return pd.read_csv(f"results/tables/{name}.csv", index_col=0)


def test_the_tables_follow_from_the_result_files(project):
    set_params(seeds=[0, 1])
    run_stages()
    summary = pd.read_csv("results/summary.csv").query("method == 'ft'")
    by_seed = summary.query("step == 3").groupby("seed").accuracy.mean()
    final = table("final")
    assert final.loc["ft", ["mean", "mean sd"]].tolist() == pytest.approx(
        [by_seed.mean(), by_seed.std()]
    )
    assert final.loc["ft", "keeps from old tasks"] == "nothing"
    step_2 = summary.query("step == 2 and task == 'a'")
    assert table("methods-macro_f1").loc["ft", "step 2: a"] == pytest.approx(step_2.macro_f1.mean())
    assert table("matrix-ft").loc["step 2", "a"] == pytest.approx(step_2.accuracy.mean())
    fresh = summary[summary.step == summary.task.map({"a": 1, "b": 2, "c": 3})]
    learnt = [*fresh.groupby("task").accuracy.mean(), fresh.accuracy.mean()]
    assert table("when-learnt").loc["ft", [*"abc", "mean"]].tolist() == pytest.approx(learnt)
    difference = final["mean"]["ft"] - final["mean"]["lmt++"]
    assert table("differences").difference["ft"] == pytest.approx(difference)
    never_seen = table("recall").filter(regex=r"never seen.*\)$")
    assert not never_seen.empty and (never_seen == 0).all(axis=None)

    teacher, store = table("teacher").loc[2], Store(step_of(2).vlm_store)
    weights = pd.read_csv("results/weights.csv").query("method == 'lmt++' and step == 2")
    assert teacher.accuracy == pytest.approx(weights.acc_llm.iloc[0])
    assert (teacher.cells, teacher["epochs served"]) == (len(store.keys) * len(store.labels), 4)


def test_the_page_is_whole_and_loads_nothing(every_method):
    page = Path("results/report.html").read_text()
    sources = re.findall(r'(?:src|href)="([^"]*)', page)
    assert all(source.startswith(("data:", "#")) for source in sources)
    assert all(f"<h3>{DISPLAY_NAMES[name]}</h3>" in page for name in METHODS)
    links = {source[1:] for source in sources if source.startswith("#")}
    assert links == set(re.findall('<h2 id="(.*?)"', page)) != set()
    lead = page.partition("<details>")[0]
    assert lead.count("<img") == 1 and "<table" not in lead
    tables = continual_report(gather_results(open_project())).tables.values()
    assert [one.name for one in tables if f">{escape(one.title)}<" not in page] == []
    assert "nan" not in re.sub('"data:.*"', "", page)
    assert list(table("ablations-accuracy").index) == [
        *("ds-only", "di-only", "fixed-weights", "no-llm", "uniform-llm", "lmt++", "question only")
    ]
    assert set(table("all-differences").verdict) == {"too few seeds or frames"}


def test_the_bytes_kept_are_those_of_the_files_that_a_method_needs(every_method):
    def size(*patterns):
        return sum(file.stat().st_size for one in patterns for file in Path("work").glob(one))

    kept, last = table("final")["bytes kept"], "step-3/models/{}/seed-0/*.safetensors".format
    assert (kept["ft"], kept["er"]) == (size(last("ft")), size(last("er")))
    students = size("*/models/lmt++/seed-0/model.safetensors")
    assert kept["lmt++"] == pytest.approx(students, abs=100) and students > 2.5 * kept["lmt"]
    assert kept["joint"] == size(last("joint"), "*/train/rows/rows.json", "*/train/features/*.h5")
    experts = "step-[12]/models/lmt-recall/seed-0/model.safetensors"
    assert kept["lmt-recall"] == size(last("lmt-recall"), experts)
    keeps_rows = table("final")["keeps rows"].dropna()
    assert keeps_rows.is_monotonic_increasing and keeps_rows["er"] and not keeps_rows["lmt++"]

    shutil.rmtree("work/step-1/models/lmt++")
    assert run("report") == 0 and table("final")["bytes kept"].isna()[["lmt++", "lmt"]].sum() == 1


def test_a_display_name_reruns_only_the_report(tracked, capsys):
    set_params(display_names={"ft": "=<i>Mine</i>"})
    assert repro() == ["survey", "report"] and "=<i>Mine</i>" in capsys.readouterr().out
    page = Path("results/report.html").read_text()
    assert "=&lt;i&gt;Mine" in page and "<i>" not in page
    assert table("final")["display name"][["ft", "lmt++"]].tolist() == ["'=<i>Mine</i>", "LMT++"]
    assert not any("Mine" in file.read_text() for file in Path("results").glob("*.[cj]s*"))


def test_a_display_name_that_is_taken_is_told_apart(project):
    set_params(display_names={"ft": "LMT++"})
    results = gather_results(open_project())
    assert [results.display_name(method) for method in ("ft", "lmt++")] == ["LMT++ (ft)", "LMT++"]


def test_a_method_that_ends_below_the_floor_is_marked(project, capsys):
    results = gather_results(open_project())
    floor = results.floor_by_step("accuracy")[3]
    ends = results.measures.method.map({"ft": floor - 0.001, "lmt++": floor})
    measures = results.measures.assign(accuracy=ends.where(results.measures.step == 3, 0))
    results = replace(results, measures=measures)
    continual_report(results).write(Path("results"))
    print_headline(results)
    page, tex = (Path("results", f).read_text() for f in ("report.html", "tables/final.tex"))
    for text in (capsys.readouterr().out, page, tex.replace(r"$\downarrow$", "↓")):
        assert "FT ↓" in text and "LMT++ ↓" not in text and "↓ Ends below the" in text
    assert table("final")["below floor"][["ft", "lmt++"]].tolist() == [True, False]


def test_the_report_can_be_handed_on(project, tmp_path_factory, rendered_figures):
    assert run("report") == 0
    page = Path("results/report.html").read_text()
    assert str(tmp_path_factory.getbasetemp()) not in page
    set_up = table("set-up").value
    assert "model: idefics3" in set_up["teacher"] and "encoder: resnet" in set_up["features"]
    assert "CPU" in set_up["trained on"] and "torch" in set_up["software"]
    sizes = table("sizes").loc["a"].set_index("split")
    assert sizes.images.to_dict() == {"train": 4, "val": 1, "test": 2}
    for name in ("accuracy", "weights", "epochs"):
        pdf = Path(f"results/figures/{name}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
        assert "<svg" in Path(f"results/figures/{name}.svg").read_text()


def test_each_prediction_has_its_row_and_its_probabilities(project):
    edit_rows(Path("tasks/a"), lambda rows: [r | {"qid": f"q{n}"} for n, r in enumerate(rows)])
    set_params(train={"epochs": 8})  # so that some predictions are right
    run_stages()
    lines = pd.read_csv("results/predictions.csv").query("task == 'a'")
    rows = pd.read_csv("tasks/a/qa.csv").set_index("qid")
    assert rows.question[lines.row_id].tolist() == lines.question.tolist()
    is_right = lines.answer == lines.prediction
    assert is_right.any() and (lines.probability == lines.answer_probability)[is_right].all()
    assert (lines.probability > lines.answer_probability)[~is_right].all()


def test_the_floor_is_not_told_the_task(model_folder):
    """Both tasks ask one question, and have answers of their own."""
    for name, answers in {"a": "xxxy", "b": "vvww"}.items():
        labels = [*((answer, "train") for answer in answers), (answers[0], "test")]
        for n in range(len(labels)):
            noise_image(Path(name, f"{'klmno'[n]}.png"), [ord(name), n])
        rows = [
            {"image": f"{image}.png", "question": "Which?", "answer": answer, "split": split}
            for image, (answer, split) in zip("klmno", labels, strict=True)
        ]
        write_csv(Path(name, "qa.csv"), rows)
    start_project(Path(), ["a", "b"], model_folder)
    set_params(methods=["ft"])
    run_stages()
    assert table("final").loc["question only", ["a", "b"]].tolist() == [1, 0]
    assert table("continual").loc["ft", "forward transfer"] == 0


def test_the_terminal_ends_with_the_findings_and_where_things_are(project, capsys):
    assert run("report") == 0
    *_, last = lines = capsys.readouterr().out.splitlines()
    assert last.endswith("results/report.html, and the final students are in work/step-3/models.")
    (advice,) = (line for line in lines if line.startswith("Student to use"))
    means = pd.read_csv("results/validation.csv").query("step == 3").groupby("method").accuracy
    folder = Path(re.search(r"work/\S+\d", advice)[0])
    assert folder.is_dir() and means.mean()[folder.parent.name] == means.mean().max()


def test_labels_have_their_average_precision(model_folder):
    rows = []
    for n, split in enumerate(["train"] * 6 + ["val"] * 2 + ["test"] * 6):
        noise_image(Path("a", image := f"{chr(ord('a') + n)}.png"), n)
        present = {"Hook?": n % 2, "Bag?": n % 3, "Clip?": n == 0}
        rows += [
            {"image": image, "question": question, "answer": "yes" if is_there else "no"}
            | {"split": split, "type": "label"}
            for question, is_there in present.items()
        ]
    write_csv(Path("a/qa.csv"), rows)
    start_project(Path(), ["a"], model_folder)
    set_params(methods=["ft"])
    run_stages()
    model, tested = Model(step_of(1).model("ft", 0)), read_task(Path("a")).split("test")
    expected = {
        question: average_precision_score(lines.answer == "yes", lines["p(yes)"])
        for question, lines in model.predict(tested).groupby("question")
        if question != "Clip?"
    }
    found = pd.read_csv("results/recall.csv").dropna().set_index("question").average_precision
    assert found.to_dict() == pytest.approx(expected)
    mean = pytest.approx(found.mean(), abs=1e-4)
    assert read_json(Path("results/metrics.json"))["ft"]["test_mean_ap"] == mean
    assert table("labels").a.tolist() == [mean, pytest.approx((3 / 6 + 4 / 6) / 2)]
    assert model.evaluate(tested)["mean_ap"] == mean
    assert "Average precision" in Path("results/report.html").read_text()
