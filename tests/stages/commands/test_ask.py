"""`ask`, of a student and of a grounding model."""

import io
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
from helpers import flip_bit, make_task, read_csv
from PIL import Image
from projects import run, run_stages, shrink

from logitbank.pipeline.api import Model
from logitbank.pipeline.defaults import RESNET
from logitbank.pipeline.report import lvlm as lvlm


@pytest.mark.parametrize("encoder", ["folder", pytest.param(RESNET, marks=pytest.mark.network)])
@pytest.mark.slow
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
    paths = [task / row["image"] for row in rows]
    with mock.patch("PIL.Image.open", wraps=Image.open) as opening:
        together = model.ask(paths, [row["question"] for row in rows])
    assert [next(iter(chances)) for chances in together] == answers
    assert opening.call_count == len(set(paths)) < len(paths)
    capsys.readouterr()
    assert run("ask", "model", task / rows[0]["image"], rows[0]["question"], "--json") == 0
    reply = json.loads(capsys.readouterr().out)
    assert reply["answer"] == answers[0] and sum(reply["probabilities"].values()) == pytest.approx(
        1
    )
    assert run("ask", "model", "absent.png", "What?") == 1


IMAGE, QUESTION = "tasks/a/images/test-000.png", "Where is the grasper?"


def test_ask_gives_the_projects_reply_and_box_and_goes_on_talking(lvlm, capsys, monkeypatch):
    shutil.copytree("work/grounding/vp-lora-aligned", "../copy")
    line = next(p for p in reversed(read_csv(Path("results/predictions.csv"))) if p["task"] == "a")
    image, asked = f"tasks/a/{line['image']}", []
    monkeypatch.setattr("logitbank.pipeline.lvlm.chat.LONG_TOKENS", 24)
    monkeypatch.setattr("sys.stdin", io.StringIO("\nAnd now?\n"))
    from logitbank.pipeline.vlm.replies import TrieGenerator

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
    assert "is not a picture that `ask` or `predict` drew" in capsys.readouterr().err
    flip_bit(Path("../copy/adapter/adapter_model.safetensors"))
    assert run("verify", "../copy") == run("ask", "../copy", image, QUESTION) == 1
