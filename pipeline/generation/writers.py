"""The language model that writes: on this machine, or at an endpoint that the user names."""

import os
import re
from functools import cached_property
from typing import Any, Protocol
from urllib.parse import quote, urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from logitbank.cache.bank import Bank
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import digest
from logitbank.pipeline.model_files import ModelFiles, short_name

Messages = list[dict[str, str]]
FORMAT_VERSION = 1
KEY_VARIABLE = "LOGITBANK_API_KEY"
REPLY_TOKENS = 256
RETRIES = Retry(
    total=5,
    backoff_factor=1,
    retry_after_max=120,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    allowed_methods=["POST"],
    raise_on_status=False,
)
CONNECT_AND_READ_SECONDS = (10, 300)


class Writer(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def recipe(self) -> object:
        """All that decides its replies, as JSON."""

    def reply(self, messages: Messages) -> tuple[str, bool]:
        """The likeliest reply, and whether it ended by itself and was not cut off."""


class LocalWriter:
    def __init__(self, model: str, bank: Bank) -> None:
        self._files, self._bank = ModelFiles.find(model, bank), bank
        self.name, self.recipe = short_name(self._files.name), self._files.digests

    def reply(self, messages: Messages) -> tuple[str, bool]:
        model, tokenizer = self._loaded
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        ).to(model.device)
        written = model.generate(**prompt, max_new_tokens=REPLY_TOKENS, do_sample=False)
        tokens = written[0, prompt.input_ids.shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True), len(tokens) < REPLY_TOKENS

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        import transformers

        from logitbank.pipeline.pretrained import load_model, load_processor

        tokenizer = load_processor(self._files.fetch(self._bank, weights=False))
        if not getattr(tokenizer, "chat_template", None) or not hasattr(tokenizer, "encode"):
            raise LogitbankError(f"{self.name} is not a text chat model. Choose one that is.")
        folder = self._files.fetch(self._bank)
        return load_model(transformers.AutoModelForCausalLM, folder, fast_products=False), tokenizer


class EndpointWriter:
    """Any OpenAI-compatible server. The key goes into a header, and nowhere else."""

    def __init__(self, model: str, endpoint: str) -> None:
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

    def reply(self, messages: Messages) -> tuple[str, bool]:
        request: dict[str, Any] = {
            "model": self.name,
            "messages": messages,
            "temperature": 0,
            "max_tokens": REPLY_TOKENS,
        }
        try:
            response = self._session.post(
                self._url,
                json=request,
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
            return self._redacted(choice["message"]["content"] or ""), choice.get(
                "finish_reason"
            ) != "length"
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


def banked_reply(writer: Writer, messages: Messages, bank: Bank, origin: str) -> tuple[str, bool]:
    """The writer's reply, which is asked for only once."""
    file = bank.reply(digest([writer.recipe, messages, REPLY_TOKENS]))
    try:
        kept = read_sealed(file, FORMAT_VERSION)
    except DamageError:
        text, ended = writer.reply(messages)
        kept = {"text": text, "ended": ended, "origins": []}
    if origin not in kept["origins"]:
        write_sealed(file, kept | {"origins": [*kept["origins"], origin]}, FORMAT_VERSION)
    return kept["text"], kept["ended"]
