"""A client's replies, through the bank."""

import re
from dataclasses import replace

from logitbank.cache.bank import Bank
from logitbank.cache.keys import digest
from logitbank.cache.replies import Address
from logitbank.cache.values import Reply
from logitbank.pipeline.generation.client import (
    Client,
    EndpointClient,
    LocalClient,
    Messages,
    Refusal,
    Request,
)

REMEDY = (
    "Try a larger model. If an endpoint's replies were refused, empty or cut off, mend the server "
    "and run again: those are asked for again."
)
REFUSED = "refused by the server"
THINKING = re.compile(r"^.*</think>|<think>.*$", re.DOTALL)
# For a server's model that thinks before it replies, which uses up its tokens.
THINKING_TOKENS = 4096


def find_client(model: str, endpoint: str | None, bank: Bank, send_images: bool = False) -> Client:
    return EndpointClient(model, endpoint, send_images) if endpoint else LocalClient(model, bank)


def usable_text(reply: str, ended: bool) -> str:
    """The reply without the model's thinking, and without the line that it was cut off in."""
    text = THINKING.sub("", reply)
    return (text if ended else text.rpartition("\n")[0]).strip()


def has_failed(client: Client, request: Request, reply: Reply) -> bool:
    """Whether a server gave nothing to use. A local model would only say the same again."""
    if not isinstance(client, EndpointClient):
        return False
    text = usable_text(*reply)
    if text and not reply.ended and request.suffices:
        return not request.suffices(text)
    return not (text and reply.ended)


def cached_reply(
    client: Client, messages: Messages, bank: Bank, origin: str, request: Request
) -> Reply:
    """The client's reply, which is asked for only once, unless it has failed."""

    def generate(_: list[int]) -> list[Reply]:
        if not isinstance(client, EndpointClient):
            return [client.reply(messages, request)]
        if not client.thinks:
            reply = client.reply(messages, request)
            may_have_thought = client.thinks or not reply.text.strip()
            if reply.ended or isinstance(reply, Refusal) or not may_have_thought:
                return [reply]
        return [client.reply(messages, replace(request, tokens=THINKING_TOKENS))]

    asked: list[object] = [client.recipe, messages, request.tokens]
    if request.temperature:
        asked.append(request.temperature)
    if request.image:
        asked.append(request.image.image_key)
    address = Address(digest(asked), origins=frozenset([origin]))
    return bank.replies.once([address], generate, lambda r: not has_failed(client, request, r))[0]
