"""`generate-qa`, on real video files, with a scripted server on loopback and a real small model."""

import json
from pathlib import Path

import av
import pytest
from helpers import KEY, contents, make_task, noise_image, read_csv
from PIL import Image
from projects import run, run_stages, shrink

from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.generation.narration import Cutting, Segment, narrated_frames, read_segments
from logitbank.pipeline.generation.pairs import EXAMPLES, candidates
from logitbank.pipeline.generation.task_writer import splits_by_group

SRT = """1
00:00:00,000 --> 00:00:02,000
The <i>grasper</i> holds
the kidney.

2
00:00:02,000 --> 00:00:04,000
[Music] The hook is idle.
"""


def film(path, images):
    """One second for each image."""
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=5, width=256, height=256, pix_fmt="yuv420p")
        for image in images:
            for _ in range(5):
                container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())


@pytest.fixture
def videos(tmp_path):
    Path("videos").mkdir()
    for n, name in enumerate(["kidney", "liver"]):
        scenes = sorted(make_task(tmp_path / name, n).glob("images/train-*"))
        film(f"videos/{name}.mp4", map(Image.open, scenes))
        Path(f"videos/{name}.srt").write_text(SRT.replace("kidney", name))
    return "videos", "--segment-seconds", 2, "--frames-per-segment", 2, "--out", "task"


def test_videos_become_a_task_that_trains(videos, server, model_folder, monkeypatch):
    assert run("generate-qa", *videos, *server.options) == 0
    rows = read_csv(Path("task/qa.csv"))
    assert {(r["question"], r["answer"], r["labelled_by"]) for r in rows} == {
        ("Is the grasper there?", "yes", "model-labelled: writer")
    }
    assert rows[0]["source_text"] == "The grasper holds the kidney."
    assert sorted(split for _, split in {(r["group"], r["split"]) for r in rows}) == [
        "test",
        "train",
    ]
    # Both videos say "The hook is idle.", which is asked once.
    assert [(path, key) for path, key, _ in server.requests] == [
        ("/v1/chat/completions", f"Bearer {KEY}")
    ] * 3
    assert KEY.encode() not in b"".join(contents(Path()).values())

    assert run("init", "p", "--task", "task", "--method", "ft") == 0
    monkeypatch.chdir("p")
    shrink(Path(), model_folder("resnet"))
    run_stages()
    assert read_csv(Path("results/summary.csv"))[0]["accuracy"] == "1.0"


def test_passing_errors_are_retried_with_a_bound_and_a_run_resumes(videos, server, capsys):
    server.script = [429, 503, 200] + [500] * 9
    assert run("generate-qa", *videos, *server.options) == 1
    shown = capsys.readouterr().err
    assert len(server.requests) == 3 + 6 and "answered 500" in shown and "real-key" not in shown
    server.script, server.requests[:] = [], []
    assert run("generate-qa", *videos, *server.options) == 0 and len(server.requests) == 2
    assert run("generate-qa", *videos, *server.options) == 0 and len(server.requests) == 2


@pytest.mark.parametrize("status", [401, 307])
def test_a_refusal_is_not_retried_and_a_redirect_is_not_followed(videos, server, status):
    server.script = [status]
    assert run("generate-qa", *videos, *server.options) == 1 and len(server.requests) == 1


def test_described_images_are_held_to_the_answer_list(server, capsys):
    noise_image(Path("a.png"), 0)
    Path("descriptions.csv").write_text("Image;Description\na.png;=A hook at work\n")
    Path("labels.txt").write_text("Tissue_Manipulation\nno\n")
    server.reply = "1. **Q:** State?\n   **A:** tissue manipulation.\n2. Q: Organ? A: spleen"
    options = "descriptions.csv", "--out", "task", "--labels", "labels.txt", *server.options
    assert run("generate-qa", *options, "--json") == 0
    assert json.loads(capsys.readouterr().out)["rejected"] == {"answer not on the list": 1}
    (row,) = read_csv(Path("task/qa.csv"))
    assert (row["answer"], row["source_text"]) == ("Tissue_Manipulation", "'=A hook at work")
    assert json.loads(Path("task/rejected.jsonl").read_text())["answer"] == "spleen"
    assert "Tissue_Manipulation; no" in server.requests[0][2]["messages"][0]["content"]

    server.reply = "I cannot help with that."
    assert run("generate-qa", *options, "--bank", "other") == 1 and read_task("task").rows


@pytest.mark.parametrize(
    ("reply", "ended", "faults"),
    [
        ("Question: What?\nAnswer: a hook", True, [None]),
        ("Q: What?\nA: hook\nQ: what?\nA: Hook", True, [None]),
        ("Q: What?\nA: hook\nQ: What?\nA: clip", True, ["two answers to one question"] * 2),
        ("Q: A hook.\nA: yes", True, ["not a question"]),
        ("Q: What?\nA: it is very hard to say", True, ["answer too long"]),
        ("Q: What?\nA: hook\nQ: Which?\nA: gallbl", False, [None]),
        ("Q: Which organ is being lifted?\nA: gallbladder", True, ["copied from an example"]),
        ("Q: Is the hook being used?\nA: yes", True, [None]),
    ],
)
def test_replies_are_sifted(reply, ended, faults):
    assert [
        pair.fault for pair in candidates(reply, ended, "The hook cuts.", EXAMPLES, [])
    ] == faults


def test_srt_and_rolling_webvtt_give_the_same_segments():
    Path("a.srt").write_bytes(("\ufeff" + SRT).replace("\n", "\r\n").encode())
    Path("a.vtt").write_text(
        "WEBVTT\n\nNOTE made by a machine\n\nintro\n00:00.000 --> 00:02.000 align:start\n"
        "<v Narrator>The<00:00:00.500><c> grasper</c> holds\nthe kidney.\n\n"
        "second\n00:02.000 --> 00:04.000\nthe kidney.\nThe hook is idle.\n"
    )
    for name in ("a.srt", "a.vtt"):
        texts = ["The grasper holds the kidney.", "The hook is idle."]
        assert read_segments(Path(name), 2) == [Segment(0, 2, texts[0]), Segment(2, 4, texts[1])]
        assert read_segments(Path(name), 20) == [Segment(0, 4, " ".join(texts))]


def test_frames_match_their_narration_and_repeats_are_dropped():
    red, blue = (Image.new("RGB", (256, 256), colour) for colour in ("red", "blue"))
    for image in (red, blue):
        image.paste("white", (0, 0, 64, 64))
    film("a.mp4", [red, red, Image.new("RGB", red.size), blue])
    Path("a.srt").write_text(SRT)
    found = [frames for _, frames in narrated_frames(Path("a.mp4"), Path("a.srt"), Cutting(2, 2))]
    assert [list(frames) for frames in found] == [[0.5], [3.5]]
    assert found[0][0.5].getpixel((200, 200))[0] > 200 < found[1][3.5].getpixel((200, 200))[2]


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_a_few_videos_give_one_to_train_on_and_one_to_test(count):
    for n in range(60):
        splits = set(splits_by_group({f"video {n} {m}" for m in range(count)}).values())
        assert splits >= {"train", "test"} if count > 1 else splits == {"train"}


@pytest.mark.parametrize(
    ("file", "cause"), [("kidney.mp4", "is not a video"), ("liver.srt", "has no timed text")]
)
def test_a_bad_source_stops_before_any_request(videos, server, capsys, file, cause):
    Path("videos", file).write_text("something else")
    assert run("generate-qa", *videos, *server.options) == 1
    assert cause in capsys.readouterr().err and not server.requests


@pytest.mark.network
@pytest.mark.slow
def test_a_real_local_model_writes_a_usable_pair():
    noise_image(Path("images/a.png"), 0)
    Path("images/a.txt").write_text("A stapler divides the colon while a grasper holds it.")
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert run("generate-qa", "images", "--out", "task", "--model", model) == 0
    assert read_task("task").rows[0].question.endswith("?")


@pytest.mark.parametrize(
    ("reply", "answers"),
    [
        ("Q: How wide?\nA: .5 cm.", [".5 cm"]),
        ("Q: Used? A: yes Q: Cut? A: no", ["yes", "no"]),
        ("<think>Q: Used? A: maybe</think>Q: Cut? A: no", ["no"]),
    ],
)
def test_an_answer_is_read_whole_and_alone(reply, answers):
    assert [pair.answer for pair in candidates(reply, True, "", {}, [])] == answers
