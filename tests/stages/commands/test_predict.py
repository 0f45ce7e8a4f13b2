"""`predict` on a video or a folder of images."""

import shlex
import shutil
import weakref
from pathlib import Path
from unittest import mock

import pytest
from helpers import code_blocks, contents, drifting_scenes, noise_image, read_csv
from PIL import Image
from projects import run
from videos import film

from logitbank.pipeline.api import Model, predict_frames
from logitbank.pipeline.api.video import FRAMES_AT_ONCE
from logitbank.pipeline.data.images.video import Screen, sampled_frames
from logitbank.pipeline.portable.answer import Answer
from logitbank.pipeline.teachers.encoders import Encoder

STUDENT = "work/step-2/models/ft/seed-0"
OUT, PICTURE = Path("out.csv"), Path("out-timeline.png")


@pytest.fixture
def student(finished_project):
    return finished_project / STUDENT


@pytest.fixture
def questions(finished_project):
    return sorted({row["question"] for row in read_csv(finished_project / "tasks/b/qa.csv")})[:2]


@pytest.fixture
def predict(finished_project, questions):
    shutil.copytree(finished_project / "work/step-2/models/ft/seed-0", "student")
    asking = [word for question in questions for word in ("--question", question)]
    return lambda source, *more: run("predict", "student", source, *asking, "--out", OUT, *more)


def test_a_video_gets_what_each_frame_gets_alone_at_its_true_time(predict, questions):
    film("a.mp4", drifting_scenes(0, 6), rate=10, ticks=[0, 1, 2, 15, 16, 40], rotation=90)
    with mock.patch.object(Encoder, "encode", autospec=True, side_effect=Encoder.encode) as spy:
        assert predict("a.mp4") == 0
    assert [image.size for call in spy.call_args_list for image in call.args[1]] == [(48, 64)] * 6
    lines, model = read_csv(OUT), Model("student")
    assert [float(line["time"]) for line in lines[::2]] == [0, 0.1, 0.2, 1.5, 1.6, 4]
    assert [line["question"] for line in lines] == questions * 6 and lines[-1]["image"] == "a.mp4#5"
    alone = [model.ask(s.image, q) for s in sampled_frames(Path("a.mp4"), None) for q in questions]
    for line, answer in zip(lines, alone, strict=True):
        written = {name: float(line[f"p({name})"]) for name in answer.probabilities}
        assert written == pytest.approx(answer.probabilities, abs=1e-5)
        assert (line["prediction"], line["abstained"]) == (answer.answer or "", answer.abstained)
    assert Image.open(PICTURE).width > 1000 and not Path(".logitbank").exists()
    assert predict("a.mp4", "--every", 1, "--no-abstain") == 0
    assert all(line["prediction"] and not line["abstained"] for line in read_csv(OUT))
    assert [line["image"] for line in read_csv(OUT)[::2]] == ["a.mp4#0", "a.mp4#3", "a.mp4#5"]


def test_a_folder_gets_the_table_that_a_task_gets(predict, finished_project):
    task = finished_project / "tasks/b"
    assert run("predict", "student", task, "--out", "task.csv") == 0 and predict(task) == 0
    framed = {(line["image"], line["question"]): line for line in read_csv(OUT)}
    both = [(a, b) for a in read_csv(Path("task.csv")) if (b := framed.get(tuple(a.values())[:2]))]
    assert both and list(both[0][0]) == list(both[0][1])
    for of_task, of_frame in both:
        assert all(of_frame[name] == of_task[name] for name in ("prediction", "abstained"))
        last = list(of_task)[-1]
        assert float(of_frame[last]) == pytest.approx(float(of_task[last]), abs=1e-4)


def test_images_go_in_natural_order_and_a_damaged_one_costs_only_itself(predict, capsys):
    names = ["=1.png", "F2.png", "f10.png", "v2/9.png", "v2/10.png", "v10/1.png"]
    for n, name in enumerate(names):
        noise_image(Path("frames", name), n)
    Path("frames/f10.png").write_text("no image")
    for _ in range(2):
        assert predict("frames", "--timeline", "frames/timeline.png") == 0
    lines = read_csv(OUT)[::2]
    assert [line["image"] for line in lines] == ["'=1.png", *names[1:]]
    assert lines[2]["prediction"] == lines[2]["probability"] == ""
    said = capsys.readouterr().err
    assert "f10.png is unreadable" in said and "No answer on 1 of them: the image cannot" in said


def test_smoothing_steadies_the_prediction_and_starts_again_in_each_folder(predict, monkeypatch):
    levels = {"a/1": 200, "a/2": 200, "a/3": 80, "a/4": 0, "a/5": 80, "b/1": 80}
    for name, level in levels.items():
        Path("frames", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (level,) * 3).save(f"frames/{name}.png")

    def ask(_, images, questions):
        shares = [image.getpixel((0, 0))[0] / 250 for image in images]
        return [Answer({"yes": p, "no": 1 - p}, "" if p else "black") for p in shares]

    monkeypatch.setattr(Model, "ask", ask)
    for options, expected in [
        ([], ["yes", "yes", "no", "", "no", "no"]),
        (["--smooth"], ["yes", "yes", "yes", "", "yes", "no"]),
        (["--patience", 0.1], ["yes", "yes", "no", "", "no", "no"]),
    ]:
        assert predict("frames", *options) == 0
        assert [line["prediction"] for line in read_csv(OUT)[::2]] == expected
    lines = list(predict_frames(Model("student"), "frames", "Q?", smooth=True))
    assert (lines[2].prediction, lines[2].answer.answer) == ("yes", "no")
    assert (lines[3].prediction, lines[3].answer.abstained) == (None, "black")


def test_the_manuals_command_and_code_run(small, capsys):
    Path("work/step-2/models/lmt++").rename("work/step-2/models/lmt-recall")
    film("case.mp4", drifting_scenes(0, 3), rate=1)
    film("videos/a.mp4", drifting_scenes(1, 6), rate=1)
    for command in code_blocks("docs/video.md", "sh"):
        assert run(*shlex.split(command.replace("\\\n", ""))[1:]) == 0
    assert [line["abstained"] != "" for line in read_csv(Path("case.csv"))] == [True] * 3
    assert len(read_csv(Path("kidney/unlabelled.csv"))) == 2
    capsys.readouterr()
    exec(code_blocks("docs/video.md", "python")[0], {"camera": enumerate(drifting_scenes(0, 2))})
    assert len(capsys.readouterr().out.splitlines()) == 3 + 2


def test_an_unknown_question_is_warned_of_once(predict, finished_project, capsys):
    assert predict(finished_project / "tasks/b/images", "--question", "Is it raining?") == 0
    assert capsys.readouterr().err.count("does not know 'Is it raining?'") == 1
    assert {line["prediction"] for line in read_csv(OUT)[2::3]} == {""}


def test_only_a_few_frames_are_ever_in_memory(student, questions, monkeypatch):
    film("a.mp4", [*drifting_scenes(0, 1)] * 60)
    shown, show = [], Screen.image

    def noted(*arguments):
        shown.append(weakref.ref(image := show(*arguments)))
        return image

    monkeypatch.setattr(Screen, "image", noted)
    lines = predict_frames(Model(student), "a.mp4", questions[0])
    alive = [sum(image() is not None for image in shown) for _ in lines]
    assert len(alive) == len(shown) == 60 and max(alive) <= 3 * FRAMES_AT_ONCE


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["broken.mp4"], "not a video that can be read"),
        (["nowhere"], "does not exist"),
        (["videos"], "Give one video at a time"),
        (["videos/a.mp4", "--every", 0], "above 0"),
        (["videos/a.mp4", "--patience", 0], "above 0"),
        (["videos/a.mp4", "--question", " "], "missing or empty"),
        (["videos/a.mp4", "--timeline", "mine.png"], "mine.png exists and is not a picture"),
        (["videos/a.mp4", "--out", "mine.csv"], "mine.csv exists and is not a table"),
        (["mine.png", "--every", 1], "--every samples a video"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(predict, capsys, arguments, message):
    film("videos/a.mp4", drifting_scenes(0, 2))
    noise_image(Path("mine.png"), 0)
    Path("broken.mp4").write_text("no video")
    Path("mine.csv").write_text("time,image,note\n")
    before = contents(Path())
    assert predict(*arguments) == 1
    assert message in capsys.readouterr().err and contents(Path()) == before


def test_a_failure_keeps_the_earlier_table_and_a_question_is_asked_for(predict, capsys):
    film("a.mp4", drifting_scenes(0, 6))
    assert predict("a.mp4", "--every", 1) == 0
    before, replies = contents(Path()), [[Answer({"yes": 1})] * 8, OSError("gone")]
    with mock.patch.object(Model, "ask", side_effect=replies):
        assert predict("a.mp4") == 1
    assert "gone" in capsys.readouterr().err and contents(Path()) == before
    assert run("predict", "student", "a.mp4", "--out", OUT) == 1
    assert "say what to ask with --question" in capsys.readouterr().err


def test_retire_removes_what_was_made_from_a_tasks_images(small, questions):
    student = "work/step-2/models/lmt++/seed-0"
    asking = "--question", questions[0], "--out"
    assert run("predict", student, "a/images", *asking, OUT) == 0
    assert run("predict", student, ".", *asking, "above.csv") == 0
    assert run("retire", "a", "--yes") == 0
    assert not any(map(Path.exists, [OUT, PICTURE, Path("above.csv")]))
    assert run("predict", student, "a", *asking, OUT) == 1 and not OUT.exists()
