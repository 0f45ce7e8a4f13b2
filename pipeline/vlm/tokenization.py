"""The tokens that a VLM gives a prompt and an answer. All scorers share these."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from jinja2 import TemplateError

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.conversations import Turn
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.model_folder import BLIP_VQA, GENERATION_CONFIG
from logitbank.pipeline.runtime.pretrained import load_config, load_processor


class Tokenization:
    """Writes prompts and answers as one model reads them. It needs none of the weights."""

    def __init__(self, processor: Any, config: Any, prompt: str, end_tokens: Any = None) -> None:
        self.processor, self.tokenizer, self.prompt = processor, processor.tokenizer, prompt
        self.chats = bool(getattr(processor, "chat_template", None))
        wraps_t5 = not getattr(config, "use_decoder_only_language_model", True)
        self.has_encoder = bool(config.is_encoder_decoder or wraps_t5)
        # BLIP's answering model has a decoder of its own, but does not say so in its config.
        self.is_blip_vqa = config.architectures == [BLIP_VQA]
        # PaliGemma's processor ends the prompt with a line break, and tokenizes an answer alone.
        self._is_suffix = config.model_type == "paligemma" and not self.chats
        end = self.tokenizer.eos_token_id
        self._end = self.tokenizer.sep_token_id if end is None else end
        self.ends = {self._end, *(end_tokens if isinstance(end_tokens, list) else [end_tokens])}
        self.ends.discard(None)
        added = self.tokenizer.added_tokens_decoder.values()
        self._special = [token.content for token in added if token.special]
        self._answers: dict[str, list[int]] = {}

    @classmethod
    def load(cls, folder: Path, prompt: str, adapter: Path | None = None) -> "Tokenization":
        """`adapter` is the folder of a peft adapter, whose files come before its base's."""
        processor, ends = load_processor(folder, adapter), None
        if not (hasattr(processor, "tokenizer") and hasattr(processor, "image_processor")):
            raise LogitbankError(f"{folder} is not an image-text model. Choose another teacher.")
        for place in (folder, adapter):
            if place and (place / GENERATION_CONFIG).exists():
                ends = transformers.GenerationConfig.from_pretrained(place).eos_token_id
        return cls(processor, load_config(folder), prompt, ends)

    def prompt_text(self, question: str) -> str:
        """The prompt as the processor is given it."""
        text = self.prompt.replace("{question}", self.plain(question))
        return self._render(text) if self.chats else text

    def chat_text(self, turns: Sequence[Turn]) -> str:
        """A conversation as the processor is given it, for the model to reply to."""
        messages = [
            {"role": turn.role, "content": [self._content(part) for part in turn.parts]}
            for turn in turns
        ]
        return self._templated(messages, opens_reply=True)

    def has_start(self, text: str) -> bool:
        """Whether the text begins with the start token, which a chat template may have written."""
        return bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)

    def prompt_tokens(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=not self.has_start(text)).input_ids

    def tokens(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False).input_ids

    def answer_tokens(self, answer: str) -> list[int]:
        """The tokens that V sums over: those of the answer, and the end token."""
        if answer not in self._answers:
            tokens = self._reply(self.plain(answer))
            if self.tokenizer.unk_token_id in tokens[:-1]:
                raise LogitbankError(
                    f"The teacher has no token for part of the answer {answer!r}, so its score "
                    "would mean nothing. Give another spelling, with --labels or teacher.spellings."
                )
            self._answers[answer] = tokens
        return self._answers[answer]

    def _reply(self, answer: str) -> list[int]:
        if self.has_encoder or self.is_blip_vqa or self._is_suffix:
            return [*self.tokens(answer), self._end]
        if not self.chats:
            prompt = self.prompt_text("?")
            return [
                *self._after(prompt, answer if prompt[-1].isspace() else f" {answer}"),
                self._end,
            ]

        prompt, turn = self._render("?"), self._render("?", answer).rstrip()
        if turn.startswith(prompt):
            tokens = self._after(prompt, turn[len(prompt) :])
        else:
            # Some templates open a reply with more than they keep in a finished turn.
            tokens = self.tokens(turn[turn.rindex(answer) :])
        last = next((n for n, token in enumerate(tokens) if token in self.ends), None)
        return [*tokens, self._end] if last is None else tokens[: last + 1]

    def _after(self, prompt: str, text: str) -> list[int]:
        """The tokens of `text` in context, unless they would merge with the prompt's last one."""
        before, whole = self.tokens(prompt), self.tokens(prompt + text)
        return whole[len(before) :] if whole[: len(before)] == before else self.tokens(text)

    def _render(self, text: str, answer: str | None = None) -> str:
        turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        if answer is not None:
            turns.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
        return self._templated(turns, opens_reply=answer is None)

    def _templated(self, messages: Sequence[Any], opens_reply: bool) -> str:
        try:
            return self.processor.apply_chat_template(messages, add_generation_prompt=opens_reply)
        except (TemplateError, TypeError) as error:
            raise LogitbankError(
                f"The teacher's chat template cannot write a turn with an image ({error}). Save "
                "the model, or its adapter, with the processor's template and not the tokenizer's."
            ) from None

    def _content(self, part: str | Row) -> dict[str, str]:
        if isinstance(part, Row):
            return {"type": "image"}
        return {"type": "text", "text": self.plain(part)}

    def plain(self, text: str) -> str:
        """The text as it is. It is refused if it holds a special token."""
        if found := next((token for token in self._special if token in text), None):
            raise LogitbankError(
                f"{text!r} holds {found}, which the teacher reads as a command. Reword it."
            )
        return text
