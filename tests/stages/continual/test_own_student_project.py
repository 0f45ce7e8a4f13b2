"""A project with the example student and a text encoder, and what is done with its students."""

import contextlib
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny_encoders
from helpers import edit_rows, flip_bit, holding, make_task, read_csv
from PIL import Image
from projects import (
    SMALL_HEADS,
    cells_scored,
    rerun,
    run,
    run_dvc,
    run_stages,
    set_params,
    students_trained,
)

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import question_key
from logitbank.pipeline.api import Model, read_task
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.stages.project.params import load_yaml, save_yaml

pytestmark = pytest.mark.slow
FILE, LAST = Path("students/mine.py"), "work/step-2/models/lmt-recall/seed-0"
# Only the first task asks these: of all its training images, and of one.
COMMON, RARE = "Is there smoke?", "Whose kidney is this?"


def with_old_questions(rows):
    frames = list({row["image"]: row for row in rows if row["split"] == "train"}.values())
    common = [row | {"question": COMMON, "answer": "no"} for row in frames]
    return [*rows, *common, frames[0] | {"question": RARE}]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model_folder):
    root = tmp_path_factory.mktemp("own")
    first, second = (make_task(root / "tasks" / name, n) for n, name in enumerate("ab"))
    edit_rows(first, with_old_questions)
    with contextlib.chdir(root):
        teacher = "--teacher", model_folder("idefics3")
        assert run("init", ".", "--task", first, "--task", second, *teacher) == 0
        FILE.parent.mkdir()
        FILE.write_text(f"import shared\n{tiny_encoders.EXAMPLE.read_text()}")
        Path("shared.py").write_text("open('ran', 'w').close()\n")
        encoders = {"encoder": tiny_encoders.save("clip", "clip"), "size": 48, "grid": 2}
        set_params(
            features=encoders | {"text_encoder": tiny_encoders.save("bert", "bert")},
            student={"kind": "conv-gru", "width": 8},
            train={"epochs": 1, "batch_size": 8},
            methods=["lmt-recall"],
            options={"lmt-recall": {"features": 64, "min_images": 2}},
        )
        assert run_dvc("repro") == 0
    return root


@pytest.fixture
def own(finished, tmp_path, monkeypatch):
    root = shutil.copytree(finished, tmp_path / "moved")
    shutil.rmtree(root / ".logitbank" / "projects")
    monkeypatch.chdir(root)


def edit(file):
    Path(file).write_text(f"{Path(file).read_text()}# edited\n")


def test_it_runs_under_every_method(own):
    teachers = [{"model": "clip", "fitted": SMALL_HEADS}]
    set_params(methods=list(METHODS), transfer={"teachers": teachers})
    run_stages()
    assert {row["method"] for row in read_csv(Path("results/summary.csv"))} == set(METHODS)
    held = Checkpoint("work/step-2/models/er/seed-0").held_questions()
    assert (
        question_key(RARE) in held and question_key(RARE) not in Checkpoint(LAST).held_questions()
    )


def test_a_worker_trains_the_same_student(own):
    trained = Checkpoint(LAST).files
    shutil.rmtree("work/step-2/models")
    assert run("train-student", "--step", 2, "--workers", 2, "--bank", "other") == 0
    assert Checkpoint(LAST).files == trained


def test_only_its_own_source_trains_it_again(own, capsys):
    Path("students/other.py").write_text(FILE.read_text().replace('"conv-gru"', '"other"'))
    FILE.rename("students/renamed.py")
    assert rerun(capsys) == (0, [0, 0])
    edit("shared.py")
    assert run_dvc("repro") == 0
    log = capsys.readouterr().err
    assert students_trained(log) == [1, 1] and cells_scored(log) > 0


def test_gc_runs_none_of_its_code_and_frees_nothing_that_it_needs(own, capsys):
    assert run("survey") == 0
    shutil.rmtree("work")
    Path("ran").unlink()
    assert run("gc", "--yes") == 0 and not Path("ran").exists()
    capsys.readouterr()
    run_stages()
    log = capsys.readouterr().err
    assert students_trained(log) == [0, 0] and cells_scored(log) == 0


def test_plan_counts_questions_and_verify_checks_the_text_encoder(own, capsys):
    edit_rows(Path("tasks/b"), lambda rows: [*rows, rows[0] | {"question": "Is this new?"}])
    # A trial would encode the one new question, and leave nothing to do.
    assert run("plan", "--json", "--no-trial") == 0
    to_do = {s["stage"]: s["to_do"] for s in json.loads(capsys.readouterr().out)["stages"]}
    assert [to_do[f"cache-features-{n}: questions"] for n in (1, 2)] == [0, 1]
    assert [to_do[f"train-student-{n}"] for n in (1, 2)] == [0, 1]
    assert run("verify", LAST) == run("verify", ".logitbank") == 0
    flip_bit(Path(LAST, "text-encoder/model.safetensors"))
    assert run("verify", LAST) == 1


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"student": {"width": 0}}, "student.width: Input should be greater than 0"),
        ({"student": {"heads": 3}}, "unknown setting 'heads'"),
        ({"student": {"kind": "lihgt"}}, "Did you mean 'light'?"),
        ({"student": {"kind": "visualbert"}}, "learns its own words"),
        ({"features": {"size": 50}}, "such as 56"),
    ],
)
def test_survey_refuses_bad_settings(own, capsys, changes, said):
    set_params(**changes)
    assert run("survey") == 1 and said in capsys.readouterr().err


def test_retire_takes_the_questions_features_and_freezes_the_code(own, capsys):
    source = FILE.read_text()
    edit(FILE)
    assert run("retire", "a", "--yes") == 1 and "not up to date" in capsys.readouterr().err
    FILE.write_text(source)
    rare, common = (question_key(text).encode() for text in (RARE, COMMON))
    assert holding([rare], ".logitbank/cells") and run("retire", "a", "--yes") == 0
    assert holding([rare], ".") == holding([common], ".logitbank/cells") == []

    # Old questions are still rehearsed, and no live one is encoded again.
    shutil.rmtree("tasks/a")
    shutil.rmtree("work/step-2")
    params = load_yaml(Path("params.yaml"))
    params["tasks"][1]["epochs"] = 2
    save_yaml(Path("params.yaml"), params)
    assert rerun(capsys) == (0, [1])

    edit(FILE)
    assert run("survey") == 1 and "one that it imports, has changed" in capsys.readouterr().err
    FILE.write_text(source)
    for changes, said in [
        ({"student": {"width": 12}}, "settings under `student`"),
        ({"student": {"kind": "light"}}, "Changing `student.kind`"),
        ({"features": {"text_encoder": None}}, "`features.text_encoder` to bert"),
        ({"features": {"size": None}}, "`features.size` to 48"),
    ]:
        set_params(**changes)
        assert run("survey") == 1 and said in capsys.readouterr().err
        save_yaml(Path("params.yaml"), params)


def test_a_checkpoint_runs_only_the_code_that_is_named(own, capsys):
    asking = "ask", LAST, "tasks/b/images/test-000.png", "A question that nobody has asked?"
    features = "--features", "work/step-2/train/features/features.h5"
    teaching = "cache-teacher", "tasks/b", "--student", LAST, *features, "--out", "s.zarr"
    for command in (asking, teaching, ("predict", LAST, "tasks/b", "--out", "p.csv")):
        Path("ran").unlink()
        assert run(*command) == 1 and "--code" in capsys.readouterr().err
        assert not Path("ran").exists() and run(*command, "--code", FILE) == 0
    edit("shared.py")
    with pytest.raises(LogitbankError, match="another version"):
        Model(LAST, code="students")


def test_predict_and_ask_agree_with_the_evaluation(own, capsys):
    shutil.rmtree("bert")
    assert run("predict", LAST, "tasks/b", "--split", "test", "--out", "p.csv", "--code", FILE) == 0
    assert cells_scored(capsys.readouterr().err) == 0
    model, rows = Model(LAST, code=FILE), read_task("tasks/b").split("test")
    table, scored = model.predict(rows), read_csv(Path("results/predictions.csv"))
    expected = [row["prediction"] for row in scored if (row["step"], row["task"]) == ("2", "b")]
    assert list(table["prediction"]) == expected
    pd.testing.assert_frame_equal(pd.read_csv("p.csv", na_filter=False), table, check_dtype=False)

    images, questions = [Image.open(row.path) for row in rows], [row.question for row in rows]
    replies = model.ask(images, questions)
    for reply, (_, line) in zip(replies, table.iterrows(), strict=True):
        assert reply.answer == line["prediction"]
        assert reply == pytest.approx({name: line[f"p({name})"] for name in reply}, abs=1e-5)
    assert model.ask(images[0], questions[0]) == model.ask(rows[0].path, questions[0])
    assert model.ask(images[0], questions[:2])[0] == pytest.approx(replies[0], abs=1e-5)
    assert model.ask(images[:2], questions[0])[0] == pytest.approx(replies[0], abs=1e-5)
    assert model.ask([], []) == []
    for bad in [(images[:2], questions[:3]), (images[0], " "), ([None], "Why?"), (3, "Why?")]:
        with pytest.raises(LogitbankError):
            model.ask(*bad)


def test_predict_needs_no_answers_and_writes_only_over_its_own_file(own):
    task = make_task(Path("new"), 2)
    edit_rows(task, lambda rows: [{"image": r["image"], "question": "=1+1"} for r in rows[:3]])
    command = "predict", LAST, task, "--code", FILE, "--out"
    assert run(*command, "p.csv") == run(*command, "p.csv") == 0
    assert [(r["question"], r["answer"]) for r in read_csv(Path("p.csv"))] == [("'=1+1", "")] * 3
    pd.read_csv("p.csv").assign(note="mine").to_csv("noted.csv", index=False)
    for mine in ("noted.csv", "new/qa.csv", "results/predictions.csv", "bert/model.safetensors"):
        before = Path(mine).read_bytes()
        assert run(*command, mine) == 1 and Path(mine).read_bytes() == before
    assert run(*command, "new") == 1


def test_light_reads_the_text_encoder_too(own):
    set_params(student={"kind": "light"}, methods=["lmt-recall", "er", "ewc++"])
    run_stages()
    said = Model(LAST, abstain=False).ask("tasks/b/images/test-000.png", "New?")
    assert sum(said.values()) == pytest.approx(1)


def test_batch_norm_copes_with_a_last_batch_of_one_row(own):
    FILE.write_text(FILE.read_text().replace("* width, width),", "* width, 8), nn.BatchNorm1d(8),"))
    set_params(train={"batch_size": len(read_task("tasks/a").split("train")) - 1})
    assert "BatchNorm" in FILE.read_text() and run("train-student", "--step", 1) == 0
