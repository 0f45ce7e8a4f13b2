"""An `lvlm` project, its commands by hand, and a tuned model as a teacher."""

import contextlib
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import code_blocks, edit_rows, flip_bit, make_task, read_csv
from PIL import Image
from projects import run, run_stages, set_params, shell, stages_run

from logitbank.cache.bank import Bank
from logitbank.cache.store import Store
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.lvlm.cached_generator import CachedGenerator
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.adapter import Adapter
from logitbank.stages.kinds import open_project
from logitbank.stages.project.params import load_yaml, save_yaml

IMAGE, QUESTION = "tasks/a/images/test-000.png", "Where is the grasper?"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model_folder):
    root = tmp_path_factory.mktemp("lvlm")
    for n, name in enumerate("ab"):
        make_task(root / "tasks" / name, n)
    # As EndoVis-17: test rows alone. Its text must stay text in the page.
    edit_rows(
        root / "tasks/b",
        lambda rows: [r | {"split": "test", "question": f"<b>{r['question']}"} for r in rows],
    )
    with contextlib.chdir(root):
        tasks = "--task", "tasks/a", "--task", "tasks/b"
        assert (
            run("init", ".", "--preset", "lvlm", *tasks, "--teacher", model_folder("qwen2-vl")) == 0
        )
        set_params(
            tuning={"epochs": 12, "rate": 0.02, "rank": 8, "targets": ["v_proj", "down_proj"]},
            features={"encoder": str(model_folder("resnet")), "grid": 2},
            grounding={"epochs": 2, "width": 16},
        )
        run_stages()
    return root


@pytest.fixture
def lvlm(finished, tmp_path, monkeypatch):
    root = shutil.copytree(finished, tmp_path / "project")
    shutil.rmtree(root / ".logitbank" / "projects")
    monkeypatch.chdir(root)
    return root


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


def test_under_dvc_a_change_pays_only_for_what_it_reaches(lvlm):
    first = shell("dvc repro")
    assert "steps/s" not in first and "frames/s" not in first
    assert "vp-lora-aligned" in shell("dvc metrics show --json")
    before = Path("results/lvlm.csv").read_text()
    # As after `dvc pull` on another machine.
    shutil.rmtree(".logitbank")
    set_params(grounding={"epochs": 1})
    again = shell("dvc repro")
    assert stages_run(again) == ["survey", "train-grounding", "evaluate-lvlm", "report"]
    assert "replies:" not in again and Path("results/lvlm.csv").read_text() != before


def test_test_rows_change_nothing_that_is_trained(lvlm, monkeypatch):
    edit_rows(
        Path("tasks/a"),
        lambda rows: [r | {"answer": "new"} if r["split"] != "train" else r for r in rows],
    )
    monkeypatch.setattr("logitbank.pipeline.training.loop.Loop.run", None)
    assert run("gc", "--yes") == 0
    run_stages()
    assert {line["accuracy"] for line in read_csv(Path("results/lvlm.csv"))[:6]} == {"0.0"}


def test_conversations_a_judge_and_rivals(lvlm, server, model_folder, monkeypatch):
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


@pytest.mark.parametrize("name", ["blip-vqa", "git", "instructblip-llama", "llava-mistral"])
def test_any_vlm_is_scored_and_a_reply_that_names_no_answer_goes_by_v(
    task, bank, model_folder, name
):
    rows, spec = read_task(task).split("test")[:2], VlmSpec.find(str(model_folder(name)), memo=bank)
    said, known = CachedGenerator(spec, bank).answers(rows, ["yes", "no"]), ["yes", "no"]
    assert all(own.reply and "short answer" not in own.reply.lower() for own in said)
    assert [own.answer for own in said] == [
        known[n] for n in spec.load().score(rows, known).argmin(1)
    ]


def test_ask_gives_the_projects_reply_and_box_and_goes_on_talking(lvlm, capsys, monkeypatch):
    shutil.copytree("work/grounding/vp-lora-aligned", "../copy")
    line = next(p for p in reversed(read_csv(Path("results/predictions.csv"))) if p["task"] == "a")
    image, asked = f"tasks/a/{line['image']}", []
    monkeypatch.setattr("logitbank.pipeline.lvlm.chat.LONG_TOKENS", 24)
    monkeypatch.setattr("sys.stdin", io.StringIO("\nAnd now?\n"))
    from logitbank.pipeline.vlm.generators import TrieGenerator

    reply = TrieGenerator.reply
    monkeypatch.setattr(
        TrieGenerator, "reply", lambda *given: asked.extend(given[1]) or reply(*given)
    )
    assert run("ask", "../copy", image, line["question"], QUESTION, "--chat", "--json") == 0
    first, *later = map(json.loads, capsys.readouterr().out.splitlines())
    assert first["reply"] == line["reply"] and len(later) == 2
    assert first["box"] == pytest.approx(
        [256 * float(c) for c in list(line.values())[-4:]], abs=0.6
    )
    assert [len(turns) for turns in asked] == [1, 3, 5] and asked[1][1].text == first["reply"]
    x1, y1, _, y2 = first["box"]
    assert Image.open(first["picture"]).getpixel((x1, y2)) == (0, 213, 255) and y1 < y2

    assert run("ask", "work/grounding/gvle", image, QUESTION) == 0
    assert run("ask", "../copy", image, QUESTION, "--picture", image) == 1
    assert "is not a picture that `ask` drew" in capsys.readouterr().err
    flip_bit(Path("../copy/adapter/adapter_model.safetensors"))
    assert run("verify", "../copy") == run("ask", "../copy", image, QUESTION) == 1


def test_by_hand_gives_the_projects_scores(lvlm, capsys):
    line = next(
        n
        for n in read_csv(Path("results/lvlm.csv"))
        if (n["adapter"], n["aligned"]) == ("lora", "True")
    )
    patches = "--encoder", load_yaml(Path("params.yaml"))["features"]["encoder"], "--grid", 2
    sizes = "--epochs", 2, "--set", "width=16"
    assert (
        run(
            "train-grounding",
            "tasks/a",
            "--model",
            "work/adapters/lora",
            "--out",
            "g",
            *patches,
            *sizes,
        )
        == 0
    )
    assert run("evaluate-lvlm", "tasks/a", "--model", "g", "--json") == 0
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert all(scores[name] == float(line[name]) for name in ("accuracy", "macro_f1", "miou"))

    edit_rows(Path("tasks/a"), lambda rows: [row | {"split": "test"} for row in rows])
    Path("labels.txt").write_text("yes\nno")
    for command in (
        ["evaluate-lvlm", "--model", "g"],
        [
            "cache-llm",
            "--model",
            "g/adapter",
            "--out",
            "s",
            "--split",
            "test",
            "--labels",
            "labels.txt",
        ],
    ):
        assert run(*command, "tasks/a") == 1
    assert capsys.readouterr().err.count("would leak them") == 2


def test_the_manuals_commands_run_on_real_smolvlm(capsys):
    task = make_task(Path("kidney"), train=2, val=0, test=1)
    shutil.copy(task / "images/test-000.png", "frame.png")
    for line in code_blocks("docs/lvlm.md", "sh")[1].splitlines():
        _, *words = shlex.split(line)
        assert run(*words, *["--epochs", 1] * ("--out" in words and "cache-llm" not in words)) == 0
    assert "miou" in capsys.readouterr().out and Path("frame-box.png").exists()
    assert Store("tuned.zarr").teacher["adapter"]["kind"] == "vp-lora"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("tune-lvlm tasks/a --out tasks", "is not an adapter of ours"),
        ("tune-lvlm tasks/a --out t --set rnk=4", "Did you mean 'rank'"),
        ("tune-lvlm tasks/a --out t --model work/adapters/lora", "is tuned already"),
        ("tune-lvlm --epochs 1", "Give a TASK"),
        ("train-grounding tasks/a --out tasks --design gvle", "is not a grounding model"),
        ("init other --preset lvlm --task tasks/b", "no train rows"),
        ("retire a", "This is an `lvlm` project"),
    ],
)
def test_a_mistake_is_named(lvlm, capsys, command, cause):
    assert run(*command.split()) != 0 and cause in capsys.readouterr().err


def test_the_papers_preset_opens(task):
    assert run("init", "paper", "--preset", "lvlm-paper", "--task", task) == 0
    with contextlib.chdir("paper"):
        params = open_project().params
    assert (params.tuning.rank, params.tuning.rate, params.grounding.width) == (64, 1e-5, 768)


def test_an_adapter_outlives_a_move_of_its_base(task, model_folder, capsys):
    shutil.copytree(model_folder("idefics3"), "base")
    assert (
        run(
            "tune-lvlm",
            task,
            "--model",
            "base",
            "--out",
            "t",
            "--epochs",
            1,
            "--prompt",
            "{question}",
        )
        == 0
    )
    Path("base").rename("moved")
    for base, cause in [
        (None, "is gone"),
        (model_folder("llava"), "is not the base"),
        ("moved", ""),
    ]:
        if base:
            Path("t/base.json").write_text(json.dumps({"model": str(base)}))
        assert run("cache-llm", task, "--model", "t", "--out", "s.zarr") == bool(cause)
        assert cause in capsys.readouterr().err
    assert Store("s.zarr").teacher["prompt"] == "{question}"


class TestATunedTeacher:
    @pytest.fixture
    def teach(self, project, model_folder):
        def with_teacher(step, *given):
            tuning = "--model", model_folder("idefics3"), "--set", "rate=0.02", "--epochs", 8
            assert run("tune-lvlm", *given, "--out", "tuned", "--adapter", "lora", *tuning) == 0
            params = load_yaml(Path("params.yaml"))
            params["tasks"][step - 1]["teacher"] = "tuned"
            save_yaml(Path("params.yaml"), params)

        return with_teacher

    def test_of_the_current_task_is_weighed_on_validation_rows(self, teach):
        before = [Store(f"work/step-{n}/train/vlm/scores.zarr").fingerprint for n in (2, 3)]
        teach(2, "tasks/b")
        run_stages()
        second, third = (Store(f"work/step-{n}/train/vlm/scores.zarr") for n in (2, 3))
        assert second.fingerprint != before[0] and third.fingerprint == before[1]
        rows = read_task("tasks/b").split("val")
        best = VlmSpec.find("tuned").load().score(rows, second.labels).argmin(1)
        expected = np.mean(
            [second.labels[n] == row.answer for n, row in zip(best, rows, strict=True)]
        )
        weights = read_csv(Path("results/weights.csv"))[1]
        assert float(weights["acc_llm"]) == pytest.approx(expected) != second.accuracy
        assert json.loads(Path("work/step-2/teacher.json").read_text())["split"] == "val"
        assert run("gc", "--yes") == 0 and Bank().partition(second.fingerprint).shards()

    def test_of_an_earlier_task_is_weighed_on_training_rows(self, teach):
        teach(3, "tasks/b")
        run_stages()
        accuracy = Store("work/step-3/train/vlm/scores.zarr").accuracy
        assert float(read_csv(Path("results/weights.csv"))[2]["acc_llm"]) == pytest.approx(accuracy)
        assert not Path("work/step-3/train/vlm/validation.zarr").exists()

    @pytest.mark.parametrize(
        ("task", "split", "cause"),
        [
            ("c", "train", "rows of the later task c"),
            ("a", "test", "test rows of a"),
            ("b", "test", "test rows of b"),
            ("b", "train|val", "validation rows of b"),
        ],
    )
    def test_that_would_leak_is_refused(self, teach, capsys, task, split, cause):
        copy = shutil.copytree(Path("tasks", task), Path("copy"))
        edit_rows(
            copy,
            lambda rows: [
                r | {"split": "train", "question": "Reworded?"} for r in rows if r["split"] in split
            ],
        )
        teach(2, copy)
        assert run("survey") == run("cache-llm", "--step", 2) == 1
        assert capsys.readouterr().err.count(cause) == 2

    def test_that_met_a_later_tasks_labels_in_conversations_is_refused(self, teach, server, capsys):
        shutil.copy("tasks/b/images/train-000.png", "tasks/c/images/train-000.png")
        edit_rows(Path("tasks/c"), lambda rows: [r for r in rows if "train-000" in r["image"]])
        assert run("write-conversations", "tasks/c", *server.options, "--out", "talks.json") == 0
        teach(2, "tasks/b", "--conversations", "talks.json")
        assert run("survey") == 1 and "the later task c" in capsys.readouterr().err

    def test_of_a_task_without_validation_rows_is_refused(self, teach, capsys):
        edit_rows(Path("tasks/b"), lambda rows: [row for row in rows if row["split"] != "val"])
        teach(2, "tasks/b")
        assert run("survey") == 1 and "that task has none" in capsys.readouterr().err
