"""A chat model that runs on this machine."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from logitbank.cache.digests import DigestMemo
from logitbank.cache.errors import LogitbankError
from logitbank.cache.values import Reply
from logitbank.pipeline import defaults
from logitbank.pipeline.data.conversations import Turn
from logitbank.pipeline.generation.client import Messages, Request
from logitbank.pipeline.runtime.model_files import ModelFiles, short_name
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.versions import raised

if TYPE_CHECKING:
    from logitbank.pipeline.vlm.model import LoadedVlm


class LocalClient:
    def __init__(self, model: str, memo: DigestMemo | None) -> None:
        self._files = ModelFiles.find(model, memo)
        self.name = short_name(self._files.name)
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
        return spec.loaded()

    @cached_property
    def _text_model(self) -> tuple[Any, Any]:
        import transformers

        from logitbank.pipeline.runtime.pretrained import load_model, load_processor

        tokenizer = load_processor(self._files.fetch(weights=False))
        if not getattr(tokenizer, "chat_template", None) or not hasattr(tokenizer, "encode"):
            raise LogitbankError(f"{self.name} is not a chat model. Choose one that is.")
        folder = self._files.fetch()
        return load_model(transformers.AutoModelForCausalLM, folder, fast_products=False), tokenizer
