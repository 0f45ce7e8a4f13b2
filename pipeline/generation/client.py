"""Language models that write, on this machine or at an endpoint, and their banked replies."""

import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.cache.replies import Address
from logitbank.cache.threads import on_threads
from logitbank.cache.values import Reply
from logitbank.pipeline import defaults
from logitbank.pipeline.data.conversations import Turn
from logitbank.pipeline.data.images.stills import bare_jpeg, load_image
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.model_files import ModelFiles, short_name
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.versions import raised

if TYPE_CHECKING:
    from logitbank.pipeline.vlm.model import LoadedVlm

Messages = list[dict[str, str]]
KEY_VARIABLE = "LOGITBANK_API_KEY"
AT_ONCE_VARIABLE, MOST_AT_ONCE = "LOGITBANK_REQUESTS_AT_ONCE", 256
RETRIES = Retry(
    total=5,
    backoff_factor=1,
    retry_after_max=120,
    status_forcelist=(408, 409, 429, *range(500, 600)),
    allowed_methods=["POST"],
    raise_on_status=False,
)
CONNECT_AND_READ_SECONDS = (10, 300)
# The values of `finish_reason` that servers give to a reply that did not end by itself.
FILTERED = ("content_filter", "refusal", "sensitive")
UNFINISHED = ("length", "max_tokens", "model_length", "abort", "error", *FILTERED)
# How servers say that a request is filtered or too long. Any other error would befall every request
# alike, as an unknown model or an unpaid bill does, and so it stops the run.
ABOUT_THE_REQUEST = re.compile(
    r"content.?(filter|policy|management|exists risk)|ResponsibleAI|moderation|invalid_prompt"
    r"|data.?inspection|context.?(length|size|window)|(prompt|input) is too long",
    re.IGNORECASE,
)
# OpenRouter gives some errors the status 200, and those of moderation 403.
REFUSING_STATUSES = (200, 400, 403, 422, 451)
TOO_LARGE = 413
# Where servers put a model's thinking, if not in the reply itself.
THINKING_FIELDS = ("reasoning", "reasoning_content", "thinking")
REMEDY = (
    "Try a larger model. If an endpoint's replies were refused, empty or cut off, mend the server "
    "and run again: those are asked for again."
)
REFUSED = "refused by the server"
THINKING = re.compile(r"^.*</think>|<think>.*$", re.DOTALL)
# For a server's model that thinks before it replies, which uses up its tokens.
THINKING_TOKENS = 4096

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    tokens: int = 256
    temperature: float = 0
    image: Row | None = None  # goes with the last message
    # Whether these whole lines of a reply that was cut off hold what was asked for.
    suffices: Callable[[str], object] | None = None


class Asked(NamedTuple):
    messages: Messages
    origin: str  # under which the bank notes the reply
    request: Request


class Refusal(Reply):
    """The empty reply to a request that a server turned down for what it holds."""


class LocalClient:
    """A chat model that runs on this machine."""

    def __init__(self, model: str, bank: Bank) -> None:
        self._files = ModelFiles.find(model, bank)
        self.name = short_name(self._files.name)
        # All that decides its replies, as JSON.
        self.recipe = {**self._files.digests, **raised("replying")}
        self.takes_images = "vision_config" in self._files.config

    def reply(self, messages: Messages, request: Request) -> Reply:
        from logitbank.pipeline.runtime.device import seed_for

        options: dict[str, Any] = {"do_sample": False}
        if request.temperature:
            options = {"do_sample": True, "temperature": request.temperature}
            seed_for(*messages)
        if self.takes_images:
            return self._look_and_reply(messages, request, options)
        model, tokenizer = self._text_model
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        ).to(model.device)
        written = model.generate(**prompt, max_new_tokens=request.tokens, **options)
        tokens = written[0, prompt.input_ids.shape[1] :]
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        return Reply(text, ended=len(tokens) < request.tokens)

    def _look_and_reply(
        self, messages: Messages, request: Request, options: dict[str, Any]
    ) -> Reply:
        from logitbank.pipeline.vlm.replies import PlainGenerator

        turns = [Turn(message["role"], (message["content"],)) for message in messages]
        if request.image:
            turns[-1] = Turn(turns[-1].role, (request.image, *turns[-1].parts))
        return PlainGenerator(self._vlm, **options).reply([turns], request.tokens)[0]

    @cached_property
    def _vlm(self) -> "LoadedVlm":
        spec = VlmSpec(self._files, defaults.PROMPT, "float32")
        if not spec.tokenization().chats:
            raise LogitbankError(f"{self.name} is not a chat model. Choose one that is.")
        return spec.loaded(for_tries=False)

    @cached_property
    def _text_model(self) -> tuple[Any, Any]:
        import transformers

        from logitbank.pipeline.runtime.device import say_loaded
        from logitbank.pipeline.runtime.pretrained import load_model, load_processor

        tokenizer = load_processor(self._files.fetch(weights=False))
        if not getattr(tokenizer, "chat_template", None) or not hasattr(tokenizer, "encode"):
            raise LogitbankError(f"{self.name} is not a chat model. Choose one that is.")
        folder = self._files.fetch()
        model = load_model(transformers.AutoModelForCausalLM, folder, fast_products=False)
        say_loaded(self.name)
        return model, tokenizer


class EndpointClient:
    """A chat model at an OpenAI-compatible server. The key goes into a header, and nowhere else."""

    def __init__(self, model: str, endpoint: str, send_images: bool) -> None:
        self.takes_images = send_images
        # No server says these beforehand, so they are learnt from its answers.
        self.thinks, self._takes_temperature, self._limit_name = False, True, "max_tokens"
        try:
            parts = urlsplit(endpoint)
        except ValueError:
            parts = urlsplit("")
        is_web_address = parts.scheme in ("http", "https") and parts.hostname
        if not is_web_address or parts.username or parts.query:
            raise LogitbankError(
                f"--endpoint must look like https://host/v1. A key belongs in {KEY_VARIABLE}."
            )
        self._url = endpoint.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self.name, self.recipe = model, [self._url, model]
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise LogitbankError(f"{KEY_VARIABLE} holds a character that no key has. Set it again.")
        self.at_once = _requests_at_once()
        self._refusals: set[str] = set()
        self._session = requests.Session()
        adapter = HTTPAdapter(pool_maxsize=self.at_once, max_retries=RETRIES)
        self._session.mount(f"{parts.scheme}://", adapter)
        # Text meant for this machine must not go out to a proxy.
        self._session.trust_env = parts.hostname not in ("localhost", "127.0.0.1", "::1")

    def reply(self, messages: Messages, request: Request) -> Reply:
        response = self._post_adapting(messages, request)
        if _is_refusal(response):
            return self._refusal(f"answered {response.status_code}: {response.text}")
        if response.status_code in (401, 403):
            # Such answers often quote part of the key.
            raise self._failure(f"refused access ({response.status_code}); check {KEY_VARIABLE}")
        if response.status_code != 200:
            raise self._failure(f"answered {response.status_code}: {response.text}")
        try:
            choice = response.json()["choices"][0]
            # Gemini adds its reason after a colon, and sends no message.
            ending = str(choice.get("finish_reason")).partition(":")[0]
            if ending in FILTERED and not (choice.get("message") or {}).get("content"):
                return self._refusal(f"ended its reply with {ending}")
            self.thinks |= _shows_thinking(choice["message"], response.json().get("usage") or {})
            if not isinstance(text := choice["message"].get("content") or "", str):
                raise TypeError
            return Reply(self._redacted(text), ending not in UNFINISHED)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._failure(f"gave no chat completion: {response.text}") from None

    def _post_adapting(self, messages: Messages, request: Request) -> requests.Response:
        """Post it, and again in the form that the server's complaint asks for."""
        while True:
            sent = self._limit_name, self._takes_temperature
            response = self._post(messages, request)
            if response.status_code != 400 or _is_refusal(response):
                return response
            self._adapt_to(response.text)
            # Another request may have met the same complaint first.
            if sent == (self._limit_name, self._takes_temperature):
                return response

    def _post(self, messages: Messages, request: Request) -> requests.Response:
        *earlier, last = messages
        body: dict[str, Any] = {
            "model": self.name,
            "messages": [*earlier, _with_image(last, request.image) if request.image else last],
            **({"temperature": request.temperature} if self._takes_temperature else {}),
            self._limit_name: request.tokens,
        }
        try:
            return self._session.post(
                self._url,
                json=body,
                auth=self._sign,
                timeout=CONNECT_AND_READ_SECONDS,
                allow_redirects=False,
            )
        except requests.RequestException as error:
            raise self._failure(f"does not answer ({error})") from None

    def _adapt_to(self, complaint: str) -> None:
        """Meet the server's complaint, if it is about the limit's name or the temperature."""
        if self._limit_name == "max_tokens" and "max_completion_tokens" in complaint:
            self._limit_name = "max_completion_tokens"
        elif self._takes_temperature and "temperature" in complaint:
            log.warning("%s takes no temperature, so it replies at its own.", self.name)
            self._takes_temperature = False

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _redacted(self, text: str) -> str:
        # Short keys are placeholders for servers that want none, and would match ordinary words.
        if len(self._key) < 8:
            return text
        forms = self._key, self._key.replace("/", "\\/"), quote(self._key, safe="")
        return re.sub("|".join(map(re.escape, forms)), "[key]", text)

    def _told(self, what: str) -> str:
        return f"{self._url} {' '.join(self._redacted(what).split())[:400]}"

    def _refusal(self, what: str) -> Refusal:
        """An empty reply for a refused request. Each reason is logged once."""
        if (told := self._told(what)) not in self._refusals:
            self._refusals.add(told)
            log.warning("%s. That request is left out, and the others go on.", told)
        return Refusal("", ended=False)

    def _failure(self, what: str) -> LogitbankError:
        return LogitbankError(
            f"{self._told(what)}. The replies so far are kept: run again to go on."
        )


Client = LocalClient | EndpointClient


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

    address = Address(_key_of(client, messages, request), origins=frozenset([origin]))
    return bank.replies.once([address], generate, lambda r: not has_failed(client, request, r))[0]


def cached_replies(client: Client, asked: Sequence[Asked], bank: Bank, unit: str) -> list[Reply]:
    """The `cached_reply` to each, with as many under way as an endpoint is to take at once."""
    at_once = client.at_once if isinstance(client, EndpointClient) else 1
    locks: dict[str, threading.Lock] = {}

    def reply_to(one: Asked) -> Reply:
        messages, origin, request = one
        # A repeat waits, and then finds the reply in the bank.
        with locks.setdefault(_key_of(client, messages, request), threading.Lock()):
            return cached_reply(client, messages, bank, origin, request)

    replies = []
    with progress(client.name, len(asked), unit) as done:
        for reply in on_threads(reply_to, asked, at_once):
            replies.append(reply)
            done(1)
    return replies


def _key_of(client: Client, messages: Messages, request: Request) -> str:
    asked: list[object] = [client.recipe, messages, request.tokens]
    if request.temperature:
        asked.append(request.temperature)
    if request.image:
        asked.append(request.image.image_key)
    return digest(asked)


def _requests_at_once() -> int:
    given = os.environ.get(AT_ONCE_VARIABLE, "").strip() or "1"
    if not (given.isdecimal() and 1 <= int(given) <= MOST_AT_ONCE):
        raise LogitbankError(f"{AT_ONCE_VARIABLE} must be a whole number from 1 to {MOST_AT_ONCE}.")
    return int(given)


def _is_refusal(response: requests.Response) -> bool:
    """Whether the server turned down this request alone, and may well answer the next."""
    if response.status_code not in REFUSING_STATUSES:
        return response.status_code == TOO_LARGE
    if response.status_code != 200:
        return bool(ABOUT_THE_REQUEST.search(response.text))
    try:
        return bool(ABOUT_THE_REQUEST.search(str(response.json()["error"])))
    except (ValueError, LookupError, TypeError):
        return False


def _shows_thinking(message: dict[str, Any], usage: dict[str, Any]) -> bool:
    hidden = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    aloud = re.search(r"</?think>", str(message.get("content")))
    return bool(hidden or aloud or any(map(message.get, THINKING_FIELDS)))


def _with_image(message: dict[str, str], row: Row) -> dict[str, Any]:
    url = f"data:image/jpeg;base64,{bare_jpeg(load_image(row), quality=90)}"
    picture = {"type": "image_url", "image_url": {"url": url}}
    return {**message, "content": [picture, {"type": "text", "text": message["content"]}]}
