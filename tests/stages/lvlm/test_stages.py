"""The stages of an LVLM project."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import edit_rows, read_csv
from projects import repro, run, run_stages, set_params, shell

from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.lvlm.cached_generator import CachedGenerator
from logitbank.pipeline.report import lvlm as lvlm
from logitbank.pipeline.vlm.adapters.adapter import Adapter
from logitbank.stages.kinds import open_project
from logitbank.stages.lvlm.results import split_records as lvlm_splits


def test_the_results_have_both_ablations_the_floors_and_a_gallery(lvlm):
    lines = read_csv(Path("results/lvlm.csv"))
    assert list(lines[0]) == ["adapter", "aligned", "task", "accuracy", "macro_f1", "miou"]
    runs = [(a, b, t) for t in "ab" for a in ("none", "lora", "vp-lora") for b in ("False", "True")]
    assert [tuple(line.values())[:3] for line in lines] == runs
    predictions = read_csv(Path("results/predictions.csv"))
    for line, key in zip(lines, runs, strict=True):
        own = [p for p in predictions if tuple(p.values())[:3] == key]
        assert float(line["accuracy"]) == np.mean([p["answer"] == p["predicted"] for p in own])
        shares = [[float(value) for value in list(p.values())[-4:]] for p in own]
        overlaps = []
        for row, guess in zip(read_task(f"tasks/{key[2]}").split("test"), shares, strict=True):
            if row.box:
                masks = np.zeros((2, 1024, 1024), bool)
                for mask, box in zip(masks, [np.divide(row.box, 256), guess], strict=True):
                    x1, y1, x2, y2 = (round(1024 * corner) for corner in box)
                    mask[y1:y2, x1:x2] = True
                overlaps.append(masks.all(0).sum() / masks.any(0).sum())
        assert float(line["miou"]) == pytest.approx(np.mean(overlaps), abs=2e-3)

    page = Path("results/report.html").read_text()
    assert all(
        word in page for word in ("question only", "cat-vil", "gvle", "Plus-one", "image/jpeg")
    )
    assert "&lt;b&gt;Where" in page and "<b>" not in page
    untracked = shell("git status --porcelain --untracked-files")
    assert "lvlm.csv" in untracked and not re.search("report.html|predictions|png", untracked)


def test_under_dvc_a_change_pays_only_for_what_it_reaches(lvlm, monkeypatch):
    monkeypatch.setattr(CachedGenerator, "_generate", None)
    with monkeypatch.context() as no_training:
        no_training.setattr("logitbank.pipeline.training.loop.Loop.run", None)
        repro()
    assert "vp-lora-aligned" in shell("dvc metrics show --json")
    before = Path("results/lvlm.csv").read_text()

    # As after `dvc pull` on another machine.
    shutil.rmtree(".logitbank")
    set_params(grounding={"epochs": 1})
    assert repro() == ["survey", "train-grounding", "evaluate-lvlm", "report"]
    assert Path("results/lvlm.csv").read_text() != before


def test_test_rows_change_nothing_that_is_trained(lvlm, monkeypatch):
    edit_rows(
        Path("tasks/a"),
        lambda rows: [r | {"answer": "new"} if r["split"] != "train" else r for r in rows],
    )
    monkeypatch.setattr("logitbank.pipeline.training.loop.Loop.run", None)
    assert run("gc", "--yes") == 0
    run_stages()
    assert {line["accuracy"] for line in read_csv(Path("results/lvlm.csv"))[:6]} == {"0.0"}


def test_conversations_a_judge_and_baseline_models(lvlm, server, model_folder, monkeypatch):
    monkeypatch.setattr(CachedGenerator.replies, "__defaults__", (4,))
    server.reply = lambda sent: "8 4" if sent["temperature"] else "Q: Is it there?\nA: It is."
    client = {"model": "remote", "endpoint": server.options[-1]}
    rivals = [str(model_folder(name)) for name in ("instructblip", "llava")]
    set_params(adapters=["lora"], rivals=rivals, writer=client, judge=client, tuning={"epochs": 1})
    run_stages()
    assert len(json.loads(Path("work/conversations/task-1.json").read_text())) == 3 * (4 + 2)
    assert {
        row.split for row in Adapter("work/adapters/lora").tuned_on(read_task("tasks/a").rows)
    } == {"train"}
    verdicts = read_csv(Path("results/tables/judge.csv"))
    assert len(verdicts) == 3 * 2 * 4 and {line["Score"] for line in verdicts} == {"50.0"}
    models = [line["Model"] for line in read_csv(Path("results/tables/tuning.csv"))]
    assert models[:4] == ["lora", "instructblip", "llava", "question only"]
    assert sorted(path.name for path in Path("work/adapters").iterdir()) == ["lora"]

    # As after `dvc pull` on another machine: no reply is paid for again.
    shutil.rmtree(".logitbank")
    server.requests.clear()
    monkeypatch.setattr(CachedGenerator, "_generate", None)
    run_stages()
    assert not server.requests


def test_an_outside_set_without_splits_is_all_tested_but_for_images_that_are_trained_on(lvlm):
    shutil.copy("tasks/a/images/train-000.png", "tasks/b/images/val-000.png")
    # Neither a column nor the files' names may give a split.
    for image in list(Path("tasks/b/images").iterdir()):
        image.rename(image.with_name(f"x{image.name}"))
    edit_rows(
        Path("tasks/b"),
        lambda rows: [
            {k: r[k] for k in r if k != "split"} | {"image": r["image"].replace("/", "/x")}
            for r in rows
        ],
    )
    expected = [row.key for row in read_task("tasks/b").rows if "val-000" not in row.image]
    assert [row.key for row in open_project().tasks["b"].split("test")] == expected


def test_a_misread_box_stops_the_survey(lvlm, capsys):
    edit_rows(Path("tasks/b"), lambda rows: [*rows[:-1], rows[-1] | {"x1": 900, "x2": 950}])
    assert run("survey") == 1 and "lies outside" in capsys.readouterr().err


def test_an_outside_set_states_what_it_shares_with_the_trained_task(task):
    main = read_task(task)
    outside = replace(main, rows=[replace(row, split="test") for row in main.split("val")])
    records = lvlm_splits(SimpleNamespace(tasks={"a": main, "b": outside}))
    assert [own.overlap for own in records.values()] == [[], ["1 test image is also in val of a"]]
