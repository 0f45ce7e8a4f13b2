"""The language model that writes: on this machine, or at an endpoint that the user names."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import quote, urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.pipeline import defaults
from logitbank.pipeline.data.conversations import Turn
from logitbank.pipeline.data.images import bare_jpeg, load_image
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.model_files import ModelFiles, short_name
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.versions import raised

if TYPE_CHECKING:
    from logitbank.pipeline.vlm.model import LoadedVlm

Messages = list[dict[str, str]]
KEY_VARIABLE = "LOGITBANK_API_KEY"
RETRIES = Retry(
    total=5,
    backoff_factor=1,
    retry_after_max=120,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    allowed_methods=["POST"],
    raise_on_status=False,
)
CONNECT_AND_READ_SECONDS = (10, 300)
# The values of `finish_reason` that servers give to a reply that did not end by itself.
UNFINISHED = ("length", "max_tokens", "model_length", "content_filter", "abort", "error")
REMEDY = (
    "Try a larger model. If an endpoint's replies were empty or cut off, mend the server and run "
    "again: those are asked for again."
)
THINKING = re.compile(r"^.*</think>|<think>.*$", re.DOTALL)


@dataclass(frozen=True)
class Request:
    tokens: int = 256
    temperature: float = 0
    image: Row | None = None  # goes with the last message
    # Whether these whole lines of a reply that was cut off hold what was asked for.
    suffices: Callable[[str], object] | None = None


class Client(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def recipe(self) -> object:
        """All that decides its replies, as JSON."""

    @property
    def takes_images(self) -> bool: ...

    def reply(self, messages: Messages, request: Request) -> tuple[str, bool]:
        """The reply, and whether it ended by itself and was not cut off."""


def find_client(model: str, endpoint: str | None, bank: Bank, send_images: bool = False) -> Client:
    return EndpointClient(model, endpoint, send_images) if endpoint else LocalClient(model, bank)


class LocalClient:
    def __init__(self, model: str, bank: Bank) -> None:
        self._files, self._bank = ModelFiles.find(model, bank), bank
        self.name = short_name(self._files.name)
        self.recipe = {**self._files.digests, **raised("replying")}
        self.takes_images = "vision_config" in self._files.config

    def reply(self, messages: Messages, request: Request) -> tuple[str, bool]:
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
        return tokenizer.decode(tokens, skip_special_tokens=True), len(tokens) < request.tokens

    def _look_and_reply(
        self, messages: Messages, request: Request, options: dict[str, Any]
    ) -> tuple[str, bool]:
        from logitbank.pipeline.vlm.generators import PlainGenerator

        turns = [Turn(message["role"], (message["content"],)) for message in messages]
        if request.image:
            turns[-1] = Turn(turns[-1].role, (request.image, *turns[-1].parts))
        return PlainGenerator(self._vlm, **options).reply([turns], request.tokens)[0]

    @cached_property
    def _vlm(self) -> "LoadedVlm":
        spec = VlmSpec(self._files, defaults.PROMPT, "float32", self._bank)
        if not spec.tokenization().chats:
            raise LogitbankError(f"{self.name} is not a chat model. Choose one that is.")
        return spec.loaded()

    @cached_property
    def _text_model(self) -> tuple[Any, Any]:
        import transformers

        from logitbank.pipeline.runtime.pretrained import load_model, load_processor

        tokenizer = load_processor(self._files.fetch(self._bank, weights=False))
        if not getattr(tokenizer, "chat_template", None) or not hasattr(tokenizer, "encode"):
            raise LogitbankError(f"{self.name} is not a chat model. Choose one that is.")
        folder = self._files.fetch(self._bank)
        return load_model(transformers.AutoModelForCausalLM, folder, fast_products=False), tokenizer


class EndpointClient:
    """Any OpenAI-compatible server. The key goes into a header, and nowhere else."""

    def __init__(self, model: str, endpoint: str, send_images: bool) -> None:
        self.takes_images = send_images
        try:
            parts = urlsplit(endpoint)
        except ValueError:
            parts = urlsplit("")
        if (
            parts.scheme not in ("http", "https")
            or not parts.hostname
            or parts.username
            or parts.query
        ):
            raise LogitbankError(
                f"--endpoint must look like https://host/v1. A key belongs in {KEY_VARIABLE}."
            )
        self._url = endpoint.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self.name, self.recipe = model, [self._url, model]
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise LogitbankError(f"{KEY_VARIABLE} holds a character that no key has. Set it again.")
        self._session = requests.Session()
        self._session.mount(f"{parts.scheme}://", HTTPAdapter(max_retries=RETRIES))
        # Text meant for this machine must not go out to a proxy.
        self._session.trust_env = parts.hostname not in ("localhost", "127.0.0.1", "::1")

    def reply(self, messages: Messages, request: Request) -> tuple[str, bool]:
        *earlier, last = messages
        body: dict[str, Any] = {
            "model": self.name,
            "messages": [*earlier, _with_image(last, request.image) if request.image else last],
            "temperature": request.temperature,
            "max_tokens": request.tokens,
        }
        try:
            response = self._session.post(
                self._url,
                json=body,
                auth=self._sign,
                timeout=CONNECT_AND_READ_SECONDS,
                allow_redirects=False,
            )
        except requests.RequestException as error:
            raise self._failure(f"does not answer ({error})") from None
        if response.status_code in (401, 403):
            # Such answers often quote part of the key.
            raise self._failure(f"refused access ({response.status_code}); check {KEY_VARIABLE}")
        if response.status_code != 200:
            raise self._failure(f"answered {response.status_code}: {response.text}")
        try:
            choice = response.json()["choices"][0]
            if not isinstance(text := choice["message"].get("content") or "", str):
                raise TypeError
            return self._redacted(text), choice.get("finish_reason") not in UNFINISHED
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._failure(f"gave no chat completion: {response.text}") from None

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _redacted(self, text: str) -> str:
        # Short keys are placeholders for servers that want none, and would match ordinary words.
        forms = self._key, self._key.replace("/", "\\/"), quote(self._key, safe="")
        return (
            re.sub("|".join(map(re.escape, forms)), "[key]", text) if len(self._key) >= 8 else text
        )

    def _failure(self, what: str) -> LogitbankError:
        shown = " ".join(self._redacted(what).split())[:400]
        return LogitbankError(
            f"{self._url} {shown}. The replies so far are kept: run again to go on."
        )


def _with_image(message: dict[str, str], row: Row) -> dict[str, Any]:
    url = f"data:image/jpeg;base64,{bare_jpeg(load_image(row), quality=90)}"
    picture = {"type": "image_url", "image_url": {"url": url}}
    return {**message, "content": [picture, {"type": "text", "text": message["content"]}]}


def usable_text(reply: str, ended: bool) -> str:
    """Without the model's thinking, and without the line that it was cut off in."""
    text = THINKING.sub("", reply)
    return (text if ended else text.rpartition("\n")[0]).strip()


def has_failed(client: Client, request: Request, reply: str, ended: bool) -> bool:
    """Whether a server gave nothing to use. A local model would only say the same again."""
    if not isinstance(client, EndpointClient):
        return False
    text = usable_text(reply, ended)
    return not (text and (ended or (request.suffices and request.suffices(text))))


def banked_reply(
    client: Client, messages: Messages, bank: Bank, origin: str, request: Request
) -> tuple[str, bool]:
    """The writer's reply, which is asked for only once, unless it has failed."""
    extras = filter(None, [request.temperature, request.image and request.image.image_key])
    key = digest([client.recipe, messages, request.tokens, *extras])
    record = kept = bank.replies.get(key)
    # Version 0.1.0 banked failed replies too.
    if not record or has_failed(client, request, record["text"], record["ended"]):
        text, ended = client.reply(messages, request)
        if has_failed(client, request, text, ended):
            return text, ended
        record = {"text": text, "ended": ended, "origins": kept["origins"] if kept else []}
    if origin not in record["origins"]:
        record = record | {"origins": [*record["origins"], origin]}
    if record != kept:
        bank.replies.put(key, record)
    return record["text"], record["ended"]
