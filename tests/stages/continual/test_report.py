"""The report's statistics and formats, and `explain` and `ask`."""

import csv
import io
import json
import math
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import make_task, read_csv
from PIL import Image
from projects import run, run_stages, set_params, shrink, step_of

from logitbank.cache.store import Store
from logitbank.pipeline.api import Model
from logitbank.pipeline.defaults import ENCODER
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.report.explanation import MIX, TeacherLogits, logits_table
from logitbank.pipeline.report.statistics import continual_measures
from logitbank.pipeline.report.table import Spread, Table
from logitbank.stages.continual.explaining import logits_on


def table(name):
    return pd.read_csv(f"results/tables/{name}.csv", index_col=0)


def test_continual_measures_by_hand():
    matrix = pd.DataFrame([[0.8, None, None], [0.9, 0.7, None], [0.5, 0.8, 0.2]])
    assert continual_measures(matrix) == pytest.approx(
        {
            "final": 0.5,
            "incremental": (0.8 + 0.8 + 0.5) / 3,
            "forgetting": (0.4 - 0.1) / 2,
            "backward": (-0.3 + 0.1) / 2,
        }
    )


def test_users_text_stays_text_in_every_format():
    text = "=1+1 | <b>*x*</b> \\input{y} 5% $&_#^~\n[a](b)"
    made = Table("t", "T", "", ["name", text], [[text, Spread(-0.5, 0.25)]])
    header, row = csv.reader(io.StringIO(made.csv()))
    assert (header[1], row) == (f"'{text}", [f"'{text}", "-0.5", "0.25"])
    assert made.markdown().splitlines()[-1] == (
        r"| =1+1 \| \<b\>\*x\*\</b\> \\input{y} 5% \$\&\_\#^\~ \[a\](b) | -0.500 ± 0.250 |"
    )
    assert (
        r"=1+1 \textbar{} \textless{}b\textgreater{}{*}x{*}\textless{}/b\textgreater{} "
        r"\textbackslash{}input\{y\} 5\% \$\&\_\#\textasciicircum{}\textasciitilde{} {[}a](b) "
        r"& -0.500 $\pm$ 0.250 \\"
    ) in made.latex()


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
    difference = final["mean"]["ft"] - final["mean"]["lmt++"]
    assert table("differences").difference["ft"] == pytest.approx(difference)
    assert (table("recall").filter(regex=r"never seen.*\)$") == 0).all(axis=None)

    teacher, store = table("teacher").loc[2], Store(step_of(2).vlm_store)
    weights = pd.read_csv("results/weights.csv").query("method == 'lmt++' and step == 2")
    assert teacher.accuracy == pytest.approx(weights.acc_llm.iloc[0])
    assert (teacher.cells, teacher["epochs served"]) == (len(store.keys) * len(store.labels), 4)


def test_the_page_is_whole_and_loads_nothing(every_method):
    page = Path("results/report.html").read_text()
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    assert all(f"<h3>{name}</h3>" in page for name in METHODS) and "nan" not in re.sub(
        '"data:.*"', "", page
    )
    assert list(table("ablations-accuracy").index) == [
        *("ds-only", "di-only", "fixed-weights", "no-llm", "uniform-llm", "lmt++", "question only")
    ]
    assert set(table("all-differences").verdict) == {"too few seeds or frames"}


def test_the_mix_by_hand():
    past = TeacherLogits("past", 0.15, pd.Series({"a": 2 * math.log(3), "b": 0.0}))
    vlm = TeacherLogits("VLM", 0.05, pd.Series({"c": 1.0, "b": 1.0, "a": 1.0}))
    mix = logits_table([past, vlm], pd.Series(0.0, list("abc")), temperature=2)[MIX]
    assert mix.tolist() == pytest.approx([9 / 16 + 1 / 12, 3 / 16 + 1 / 12, 1 / 12])


def test_explain_shows_a_rows_own_logits(project, capsys):
    step = step_of(3)
    row, store = step.rows("train")[4], Store(step.vlm_store)
    shown = logits_on(row, step, None, None)
    assert (
        shown.filter(like="VLM").loc[store.labels].iloc[:, 0].tolist()
        == store.read([row.key])[0].tolist()
    )
    assert shown.shape[1] == 5 and shown[MIX].sum() == pytest.approx(1)
    assert run("explain", "--step", 3, "--row", 5, "--out", "row.png") == 0
    assert (
        row.question in " ".join(capsys.readouterr().out.split())
        and Image.open("row.png").width > 1000
    )
    assert run("explain", "--step", 1, "--method", "ft") == 0
    assert (
        run("explain", "--step", 3, "--row", 999) == run("explain", "--step", 3, "--seed", 9) == 1
    )


@pytest.mark.parametrize("encoder", ["folder", ENCODER])
def test_ask_needs_only_the_checkpoint(tmp_path, model_folder, monkeypatch, capsys, encoder):
    task = make_task(tmp_path / "task", train=12)
    assert run("init", "p", "--task", task, "--method", "lmt-recall") == 0
    monkeypatch.chdir("p")
    shrink(
        Path(), shutil.copytree(model_folder("resnet"), "own") if encoder == "folder" else encoder
    )
    run_stages()
    rows = read_csv(Path("results/predictions.csv"))
    shutil.move("work/step-1/models/lmt-recall/seed-0", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree("p")

    model = Model("model")
    answers = [next(iter(model.ask(task / row["image"], row["question"]))) for row in rows]
    assert answers == [row["prediction"] for row in rows] and len(set(answers)) > 1
    capsys.readouterr()
    assert run("ask", "model", task / rows[0]["image"], rows[0]["question"], "--json") == 0
    reply = json.loads(capsys.readouterr().out)
    assert reply["answer"] == answers[0] and sum(reply["probabilities"].values()) == pytest.approx(
        1
    )
    assert run("ask", "model", "absent.png", "What?") == 1
