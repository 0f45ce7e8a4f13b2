"""An endpoint that is sent several requests at once."""

import threading
from types import SimpleNamespace

import pytest
import requests

from logitbank.cache.errors import LogitbankError
from logitbank.cache.threads import AHEAD
from logitbank.pipeline.generation.client import (
    AT_ONCE_VARIABLE,
    Asked,
    EndpointClient,
    Request,
    cached_replies,
)


def echo(body):
    choice = {"message": {"content": body["messages"][0]["content"]}, "finish_reason": "stop"}
    return SimpleNamespace(status_code=200, json=lambda: {"choices": [choice]})


@pytest.fixture
def ask(monkeypatch, bank):
    """Sends the texts, four at once, to a server that `respond` stands in for."""
    monkeypatch.setenv(AT_ONCE_VARIABLE, "4")

    def ask(texts, respond):
        monkeypatch.setattr(requests.Session, "post", lambda *_, json, **__: respond(json))
        client = EndpointClient("writer", "http://127.0.0.1/v1", send_images=False)
        asked = [Asked([{"role": "user", "content": text}], "here", Request()) for text in texts]
        return [reply.text for reply in cached_replies(client, asked, bank, "replies")]

    return ask


def test_the_replies_come_in_order_and_a_repeat_is_paid_for_once(ask):
    together, sent = threading.Barrier(2, timeout=60), []

    def respond(body):
        sent.append(body)
        together.wait()
        return echo(body)

    assert ask("aaab", respond) == list("aaab") and len(sent) == 2


def test_requests_that_meet_the_same_complaint_are_all_sent_again(ask):
    together = threading.Barrier(4, timeout=60)

    def respond(body):
        if "max_tokens" not in body:
            return echo(body)
        together.wait()
        return SimpleNamespace(status_code=400, text="Use 'max_completion_tokens'.")

    assert ask("abcd", respond) == list("abcd")


def test_an_error_stops_the_run_and_the_replies_so_far_are_kept(ask, bank):
    texts, sent = [str(number) for number in range(100)], []

    def respond(body):
        sent.append(text := body["messages"][0]["content"])
        return SimpleNamespace(status_code=402, text="Unpaid") if text == "3" else echo(body)

    with pytest.raises(LogitbankError, match="402: Unpaid"):
        ask(texts, respond)
    assert len(bank.kept("replies")) == len(sent) - 1 < 4 + 4 * AHEAD


@pytest.mark.parametrize("given", ["0", "-1", "2.5", "many", "100000"])
def test_the_number_must_make_sense(ask, monkeypatch, given):
    monkeypatch.setenv(AT_ONCE_VARIABLE, given)
    with pytest.raises(LogitbankError, match=f"{AT_ONCE_VARIABLE} must be a whole number"):
        ask("a", echo)
