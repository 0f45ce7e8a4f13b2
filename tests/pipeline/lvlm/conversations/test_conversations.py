"""Reading, writing and judging conversations."""

import base64
import io
import json
from pathlib import Path

import pytest
from helpers import drifting_scenes, noise_image, write_csv
from PIL import Image
from projects import run

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.conversations import content_of, images_in
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.generation.client import Request, find_client
from logitbank.pipeline.lvlm.conversations.files import read_conversations
from logitbank.pipeline.lvlm.conversations.judge import judge_scores, marks_in, to_judge
from logitbank.pipeline.lvlm.tuning.run import conversations_in
from logitbank.pipeline.vlm.adapters.adapter import Adapter

BOX = "<ref>hook</ref><box>(500,0),(999,500)</box>"


def record(*values, roles=("human", "gpt"), **more):
    return {
        "conversations": [{"from": roles[n % 2], "value": v} for n, v in enumerate(values)],
        **more,
    }


@pytest.fixture
def read(bank):
    def talks(*records):
        for n, name in enumerate("ab"):
            noise_image(Path(f"f/{name}.png"), n)
        Path("talks.json").write_text(json.dumps(records), "utf-8-sig")
        return read_conversations(Path("talks.json"), None, bank)

    return talks


def test_both_layouts_say_the_same_and_convert_without_loss(read):
    qwen = [
        record(
            "Picture 1: <img>f/a.png</img>\nFind it.",
            BOX,
            "And?\nPicture 2: <img>f/b.png</img>",
            "2",
            roles=("user", "assistant"),
            id="c1",
        ),
        record("Hello?", "Yes.", roles=("user", "assistant"), id="c2"),
    ]
    llava = [
        record(
            "<image>\nFind it.", BOX, "And?\n<image>", "2", image=["f/a.png", "f/b.png"], id="c1"
        ),
        record("Hello?", "Yes.", id="c2"),
    ]
    assert read(*llava) == read(*qwen)
    assert [[row.image for row in images_in(e.turns)] for e in read(*qwen)[0].exchanges()] == [
        ["f/a.png"],
        ["f/a.png", "f/b.png"],
    ]
    assert run("convert-conversations", "talks.json", "--out", "l.json", "--format", "llava") == 0
    assert run("convert-conversations", "l.json", "--out", "q.json", "--format", "qwen-vl") == 0
    for file, records in (("l.json", llava), ("q.json", qwen)):
        assert json.loads(Path(file).read_text()) == [r | {"type": "conversation"} for r in records]
    assert run("convert-conversations", "l.json", "--out", "l.json", "--format", "qwen-vl") == 1


@pytest.mark.parametrize(
    "typed",
    [
        record("How many?", 2, image="f/a.png"),
        record(" <image>\r\nHow\xa0many? ", "2\r\n", image="f\\a.png", roles=("Human", "GPT")),
        record("Hello!", "<img>f/a.png</img>How many?", "2", roles=("assistant", "user")),
    ],
)
def test_a_record_as_people_type_it_reads_like_a_clean_one(read, typed):
    found, clean = read(typed, record("<image>\nHow many?", "2", image="f/a.png"))
    assert content_of(found.turns) == content_of(clean.turns)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("text", "needs `conversations`"),
        (record("Only asked?"), "must take turns"),
        (record("A?", "B?", roles=("human", "human")), "must take turns"),
        (record("A?", "b", roles=("human", "robot")), "from 'robot'"),
        (record("A?", None), "no text"),
        (record("<image>A?", "b"), "more <image> marks"),
        (record("<image>A?", "b", image=["f/a.png", "f/b.png"]), "more images"),
        (record("A?", "b", image="f/c.png"), "f/c.png is not in"),
        (record("<img>https://example.invalid/a.png</img>A?", "b"), "is a URL"),
        (record("A?", "<img>f/a.png</img>"), "only the user"),
        (record("A?", "b", split="later"), "must be train, val or test"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(read, bad, cause):
    with pytest.raises(LogitbankError, match=f"record 2: .*{cause}"):
        read(record("Fine?", "yes"), bad)


def test_three_kinds_are_written_from_the_labels_once_and_test_frames_are_not_tuned_on(
    task, server, bank, model_folder, capsys
):
    server.reply = "**Q1:** Where is it?\n**A1:** On the left.\nIt is idle.\n"
    server.reply += "2. Question: Why? Answer: To wait."
    writing = "write-conversations", task, *server.options, "--bank", bank.root
    assert run(*writing, "--out", "talks.json") == 0
    talks, rows = read_conversations(Path("talks.json"), None, bank), read_task(task).rows
    assert len(talks) == 3 * 7 and {t.labelled_by for t in talks} == {"model-labelled: writer"}
    assert {t.kind: len(t.turns) for t in talks} == {
        "conversation": 4,
        "detailed description": 2,
        "complex reasoning": 2,
    }
    assert [t.text for t in talks[0].turns] == [
        "Where is it?",
        "On the left.\nIt is idle.",
        "Why?",
        "To wait.",
    ]
    sent, row = json.dumps(server.requests), next(row for row in rows if row.box)
    x1, y1, x2, y2 = (round(1000 * corner / 256) for corner in row.box)
    assert f"{row.question} {row.answer}, in the box ({x1},{y1}),({x2},{y2})" in sent
    assert "image_url" not in sent
    server.requests.clear()
    assert run(*writing, "--out", "llava.json", "--format", "llava") == 0 and not server.requests

    # The task says which frames are held out, even where the file does not.
    unmarked = [r | {"split": "train"} for r in json.loads(Path("llava.json").read_text())]
    Path("llava.json").write_text(json.dumps(unmarked))
    tuning = (
        "--model",
        model_folder("idefics3"),
        "--epochs",
        1,
        "--set",
        "layers=1",
        "--out",
        "tuned",
    )
    for source in ([task, "--conversations", "llava.json"], ["--conversations", "talks.json"]):
        assert run("tune-lvlm", *source, *tuning) == 0
        assert "9 conversations about validation or test images" in capsys.readouterr().out
        assert {row.split for row in Adapter("tuned").tuned_on(rows)} == {"train"}


def test_images_go_to_an_endpoint_only_when_asked_and_without_their_metadata(server):
    Path("task").mkdir()
    Image.new("RGB", (8, 8), "red").save("task/a.jpg", comment="a patient's name")
    Path("task/qa.csv").write_text("image,question,answer\na.jpg,Where?,top")
    assert (
        run("write-conversations", "task", *server.options, "--send-images", "--out", "t.json") == 0
    )
    picture, _ = server.requests[0][2]["messages"][-1]["content"]
    sent = base64.b64decode(picture["image_url"]["url"].partition(",")[2])
    assert Image.open(io.BytesIO(sent)).getpixel((0, 0))[0] > 250 and b"patient" not in sent


def test_a_local_model_that_takes_images_is_shown_them(task, bank, model_folder):
    writer, rows = find_client(str(model_folder("llava")), None, bank), read_task(task).rows
    asked = [{"role": "user", "content": "What is here?"}]
    replies = {writer.reply(asked, Request(12, image=row)) for row in (rows[0], rows[-1], None)}
    assert writer.takes_images and len(replies) == 3


def test_unusable_replies_are_counted_and_none_usable_writes_nothing(task, server, capsys):
    server.reply = "I cannot help with that."
    assert (
        run(
            "write-conversations",
            task,
            *server.options,
            "--kind",
            "conversation",
            "--out",
            "t.json",
        )
        == 1
    )
    assert "Rejected 7 of 7 replies: not in the form" in capsys.readouterr().err
    assert not Path("t.json").exists()


def test_marks_are_the_first_lines_two_numbers():
    assert [
        marks_in(v) for v in ("8 6\nbecause 1 2", "**8, 6.5**", "<think>1 1</think>\n8/10 6/10")
    ] == [(8, 6), (8, 6.5), (8, 6)]
    assert not any(map(marks_in, ["", "8", "8 6 4", "0 5", "8 11", "Assistant 1: 8", "Good.\n8 6"]))


def test_the_score_is_a_ratio_of_means_that_leaves_unreadable_verdicts_out(
    read, task, server, bank
):
    talks = read(
        record("A?", "a", "B?", "b", "C?", "c"), record("D?", "d", type="complex reasoning")
    )
    verdicts = iter(["10 5", "5 4", "no idea", "5 10"])
    server.reply = lambda _: next(verdicts)
    rows, judge = read_task(task).rows, find_client("judge", server.options[-1], bank)
    scores = judge_scores(judge, rows, to_judge(rows, talks, ""), list("wxyz"), bank)
    assert scores == {
        "all": {"score": 95, "judged": 3, "unreadable": 1},
        "conversation": {"score": 60, "judged": 2, "unreadable": 1},
        "complex reasoning": {"score": 200, "judged": 1, "unreadable": 0},
    }
    sent = server.requests[1][2]
    assert sent["temperature"] == 0.2
    assert "B?\n\nFirst assistant:\nb\n\nSecond assistant:\nx" in sent["messages"][0]["content"]


def test_messages_with_roles_say_the_same_as_llava(read):
    def messages(asked, **more):
        said = {"user": asked, "assistant": "A hook."}
        return {"messages": [{"role": role, "content": said[role]} for role in said], **more}

    text = {"type": "text", "text": "Which?"}
    expected = read(record("<image>Which?", "A hook.", image="f/a.png"))
    for other in (
        record("<image>Which?", "A hook.", images=["f/a.png"]),
        messages("<image>Which?", images=["f/a.png"]),
        messages([{"type": "image"}, text], images=["f/a.png"]),
        messages([{"type": "image", "image": "f/a.png"}, text]),
        messages([{"type": "image_url", "image_url": {"url": "f/a.png"}}, text]),
    ):
        assert read(other) == expected


@pytest.mark.parametrize(
    "about_video",
    [
        record("Which?", "A hook.", video="a.mp4"),
        record("Which?", "A hook.", videos=["a.mp4"]),
        record("<image>Which?", "A hook.", video_path="a.mp4"),
        record([{"video": "a.mp4"}, {"text": "Which?"}], "A hook."),
        record("<video>Which?", "A hook."),
        record([{"type": "video", "video": "a.mp4"}, {"text": "Which?"}], "A hook."),
    ],
)
def test_a_record_about_a_video_is_refused(read, about_video):
    with pytest.raises(LogitbankError, match="record 1: it is about a video"):
        read(about_video)


@pytest.mark.parametrize("question", ["<image>\nIs there smoke?", "Is there smoke?"])
def test_an_image_under_another_key_is_read_or_refused_and_never_dropped(read, question):
    wanted = read(record(question, "No.", image="f/a.png"))
    for named in ({"file_name": "f/a.png"}, {"file_names": ["f/a.png"]}):
        assert read(record(question, "No.", **named)) == wanted
    assert read(record("<img>f/a.png</img>Is there smoke?", "No.", file_name="f/a.png")) == wanted
    for key, value in (("frame", "f/a.PNG"), ("Image", "f/a.png"), ("meta", {"at": ["f/a.jpg"]})):
        with pytest.raises(LogitbankError, match=f"only in `{key}`; put that in the key `image`"):
            read(record(question, "No.", **{key: value}))


def test_an_empty_file_is_refused(bank):
    Path("talks.json").write_text("\n")
    with pytest.raises(LogitbankError, match=r"talks\.json is empty"):
        read_conversations(Path("talks.json"), None, bank)


def test_conversations_about_copies_of_test_images_are_not_tuned_on(read, bank):
    for n in range(12):
        scene = next(drifting_scenes(n, 1))
        scene.save(f"{n}.png")
        scene.save(f"copy-{n}.jpg", quality=90)
    lines = [{"image": f"{n}.png", "question": "Smoke?", "answer": "no"} for n in range(12)]
    splits = 6 * ["train"] + 6 * ["test"]
    write_csv(Path("qa.csv"), [line | {"split": s} for line, s in zip(lines, splits, strict=True)])
    rows = read_task(Path(), bank).rows
    talks = read(*(record("Smoke?", "No.", image=f"copy-{n}.jpg") for n in range(12)))
    assert conversations_in(talks[:6], rows, "train") == talks[:6]
    with pytest.raises(LogitbankError, match="The conversations' images repeat test images"):
        conversations_in(talks, rows, "train")
