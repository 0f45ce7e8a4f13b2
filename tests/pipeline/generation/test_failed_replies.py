"""An endpoint's empty or cut-off reply is asked for again, and no other is."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
from helpers import noise_image, read_csv
from projects import run

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_json, write_sealed
from logitbank.cache.keys import digest
from logitbank.cache.values import Reply
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.generation import pairs
from logitbank.pipeline.generation.client import EndpointClient, Request, cached_reply
from logitbank.pipeline.lvlm.conversations import judge
from logitbank.pipeline.lvlm.conversations.writer import write_about

ASKED, GOOD = [{"role": "user", "content": "Write."}], "Q: What?\nA: hook"
FAILED = [
    (None, "stop"),
    (" \n", "stop"),
    ("", "length"),
    ("<think>Q: What?\nA: hook\n", "length"),
    ("<think>Hm.</think>\n", "stop"),
    ("Here they are:\nQ: Wh", "length"),
    ("Q: Wh", "content_filter"),
    ("8 1", "length"),
]


@pytest.fixture
def endpoint(monkeypatch):
    """Gives each of `script`'s replies with its reason for ending, and has no more to give."""
    writer = EndpointClient("writer", "http://127.0.0.1/v1", send_images=False)
    writer.script, writer.limits = [], []

    def post(*_, **sent):
        writer.limits.append(sent["json"]["max_tokens"])
        text, reason = writer.script.pop(0)
        body = {"choices": [{"message": {"content": text}, "finish_reason": reason}]}
        return SimpleNamespace(status_code=200, text=json.dumps(body), json=lambda: body)

    monkeypatch.setattr(requests.Session, "post", post)
    return writer


@pytest.mark.parametrize("request_", [Request(), pairs.REQUEST, judge.REQUEST])
@pytest.mark.parametrize("failed", FAILED)
def test_a_mended_server_is_asked_once_more(endpoint, bank, request_, failed):
    endpoint.script = [failed, failed]
    cached_reply(endpoint, ASKED, bank, "here", request_)
    assert not bank.kept("replies")
    endpoint.script = [(GOOD, "stop")]
    for _ in range(2):
        assert cached_reply(endpoint, ASKED, bank, "here", request_) == (GOOD, True)


@pytest.mark.parametrize(("text", "ended"), [("", True), ("<think>Hm", False), ("Q: Wh", False)])
def test_a_failed_reply_of_format_version_1_is_replaced(endpoint, bank, tmp_path, text, ended):
    key, state = digest([endpoint.recipe, ASKED, 256]), tmp_path / "exported.json"
    record = {"text": text, "ended": ended, "origins": ["there", "here"]}
    write_sealed(state, {"records": {key: record}}, 1)
    write_sealed(bank.root / "replies" / f"{key}.json", record, 1)
    endpoint.script = [(GOOD, "stop")]
    for _ in range(2):
        with bank.replies.exported_to(state):
            assert cached_reply(endpoint, ASKED, bank, "here", Request()) == (GOOD, True)
        assert read_json(bank.kept("replies")[0])["origins"] == ["here", "there"]
        bank.kept("replies")[0].unlink()


def test_a_good_reply_of_format_version_1_is_reused(endpoint, bank):
    key = digest([endpoint.recipe, ASKED, 256])
    record = {"text": f"{GOOD}\nQ: Wh", "ended": False, "origins": ["here"]}
    write_sealed(bank.root / "replies" / f"{key}.json", record, 1)
    assert cached_reply(endpoint, ASKED, bank, "here", pairs.REQUEST) == (record["text"], False)


def test_a_model_that_thinks_aloud_is_given_room_to_reply(endpoint, bank):
    endpoint.script = [("<think>Hm", "length"), (f"<think>Hm.</think>{GOOD}", "stop")]
    for _ in range(2):
        assert cached_reply(endpoint, ASKED, bank, "here", Request()).text.endswith(GOOD)
    assert endpoint.limits == [256, 4096]


@pytest.mark.parametrize(
    ("request_", "text"), [(pairs.REQUEST, f"{GOOD}\nQ: Wh"), (judge.REQUEST, "8 7\nThe fir")]
)
def test_a_reply_cut_off_after_what_was_asked_for_is_kept(endpoint, bank, request_, text):
    endpoint.script = [(text, "length")]
    for _ in range(2):
        assert cached_reply(endpoint, ASKED, bank, "here", request_) == (text, False)


def test_a_local_model_is_not_asked_again(bank):
    replies = [Reply("", False)]
    local = SimpleNamespace(recipe="local", reply=lambda *_: replies.pop())
    for _ in range(2):
        assert cached_reply(local, ASKED, bank, "here", Request()) == ("", False)


def test_conversations_and_the_judge_go_on_when_the_server_is_mended(endpoint, bank, task):
    rows = read_task(task).rows[:1]
    endpoint.script = [(f"{GOOD}\nQ: Wh", "length"), (GOOD, "stop"), ("8 1", "length")]
    endpoint.script += [("8 10\nThe second", "length")]
    with pytest.raises(LogitbankError, match="mend the server"):
        write_about(rows, ["conversation"], endpoint, bank)
    exchanges = judge.to_judge(rows, write_about(rows, ["conversation"], endpoint, bank), "")
    with pytest.raises(LogitbankError, match="1 of 1 verdicts"):
        judge.judge_scores(endpoint, rows, exchanges, ["hook"], bank)
    assert judge.judge_scores(endpoint, rows, exchanges, ["hook"], bank)["all"]["score"] == 125


def test_openais_reasoning_models_get_the_settings_that_they_take(monkeypatch, bank):
    sent = []

    def post(*_, json, **__):
        sent.append(json)
        refusals = {
            "max_tokens": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.",
            "temperature": "Unsupported value: 'temperature' does not support 0.",
        }
        if refused := [text for name, text in refusals.items() if name in json]:
            return SimpleNamespace(status_code=400, text=refused[0])
        has_room = json["max_completion_tokens"] > 1000
        message = {"content": GOOD if has_room else "Q: Wh"}
        body = {
            "choices": [{"message": message, "finish_reason": "stop" if has_room else "length"}],
            "usage": {"completion_tokens_details": {"reasoning_tokens": 250}},
        }
        return SimpleNamespace(status_code=200, json=lambda: body)

    monkeypatch.setattr(requests.Session, "post", post)
    client = EndpointClient("writer", "http://127.0.0.1/v1", send_images=False)
    for text in ("one", "two"):
        asked = [{"role": "user", "content": text}]
        assert cached_reply(client, asked, bank, "here", Request()) == (GOOD, True)
    assert [body.get("max_completion_tokens") for body in sent] == [None, 256, 256, 4096, 4096]


AZURE = 400, {"error": {"message": "The response was filtered", "code": "content_filter"}}
REFUSALS = [
    AZURE,
    (400, {"error": {"message": "Invalid prompt", "code": "invalid_prompt"}}),
    (400, {"error": {"message": "Too many tokens", "code": "context_length_exceeded"}}),
    (403, {"error": {"message": "This model requires moderation, and your input was flagged"}}),
    (413, {}),
    (200, {"error": {"message": "Blocked by the content policy", "code": 400}}),
    (200, {"choices": [{"message": {"role": "assistant"}, "finish_reason": "content_filter"}]}),
    (200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
]


@pytest.fixture
def generate(server):
    for n, text in enumerate(["Blood pools.", "The hook rests.", "The hook lifts."]):
        noise_image(Path(f"in/{'abc'[n]}.png"), n)
        Path(f"in/{'abc'[n]}.txt").write_text(text)
    return lambda: run("generate-qa", "in", "--out", "made", *server.options)


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_refused_passage_is_listed_and_the_others_go_on(server, generate, refusal, capsys):
    server.reply = lambda sent: refusal if "Blood" in str(sent) else GOOD
    assert generate() == 0 and len(server.requests) == 3
    assert "refused by the server (1)" in capsys.readouterr().out
    texts = [row["source_text"] for row in read_csv(Path("made/qa.csv"))]
    assert texts == ["The hook rests.", "The hook lifts."]
    assert json.loads(Path("made/rejected.jsonl").read_text())["source_text"] == "Blood pools."
    server.reply = GOOD
    assert generate() == 0 and len(server.requests) == 4 and len(read_task("made").rows) == 3


def test_an_error_that_is_not_about_the_passage_stops_the_run(server, generate, capsys):
    server.reply = 400, {"error": {"message": "Your credit balance is too low"}}
    assert generate() == 1 and len(server.requests) == 1
    assert "credit balance" in capsys.readouterr().err
    server.reply = AZURE
    assert generate() == 1
    shown = capsys.readouterr().err
    assert shown.count("The response was filtered") == 1 and "No reply was usable" in shown


def test_a_reply_that_only_speaks_of_filters_is_used(server, generate):
    choice = {"message": {"content": GOOD}, "finish_reason": "stop", "content_filter_results": {}}
    server.reply = 200, {"choices": [choice]}
    assert generate() == 0 and len(read_task("made").rows) == 3


def test_every_passing_error_is_retried(server, generate):
    server.script = [529, 520, 524, 409]
    assert generate() == 0 and len(server.requests) == 4 + 3


def test_the_writer_and_the_judge_go_on_past_a_refusal(server, bank, task, caplog):
    client = EndpointClient("writer", server.options[-1], send_images=False)
    rows, replies = read_task(task).rows[:2], [AZURE, GOOD, AZURE, "8 4"]
    server.reply = lambda _: replies.pop(0)
    (written,) = write_about(rows[:1], ["complex reasoning", "conversation"], client, bank)
    assert written.kind == "conversation" and "1 of 2 replies: refused by the server" in caplog.text
    scores = judge.judge_scores(client, rows, judge.to_judge(rows, [], ""), ["a", "b"], bank)
    assert scores["all"] == {"score": 50, "judged": 1, "unreadable": 1}
