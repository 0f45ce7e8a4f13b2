"""A loaded VLM, and the tokens that it gives a prompt and an answer. All scorers share these."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import transformers
from PIL.Image import Image

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.pretrained import load_model, load_processor


@dataclass
class LoadedVlm:
    model: Any
    processor: Any
    prompt: str
    _answer_tokens: dict[str, list[int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tokenizer = self.processor.tokenizer
        self.chats = bool(getattr(self.processor, "chat_template", None))
        config = self.model.config
        self.has_encoder = bool(
            config.is_encoder_decoder
            or not getattr(config, "use_decoder_only_language_model", True)
        )
        # BLIP's answering model has a decoder of its own, but does not say so in its config.
        self.is_blip_vqa = type(self.model).__name__ == "BlipForQuestionAnswering"
        self._special = [
            t.content for t in self.tokenizer.added_tokens_decoder.values() if t.special
        ]
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            # Tiles cost 17 times the work, and add no detail to a frame of the usual size.
            self.processor.image_processor.do_image_splitting = False
        if getattr(self.processor, "num_query_tokens", 0) is None:
            # Older checkpoints leave these out, and the model then ignores the image.
            self.processor.num_query_tokens = config.num_query_tokens
        if hasattr(config, "num_query_tokens") and config.image_token_index is None:
            config.image_token_index = self.tokenizer.convert_tokens_to_ids("<image>")

    @classmethod
    def load(cls, folder: Path, prompt: str, precision: str = "float32") -> Self:
        # The automatic class would load BLIP's answering weights into its captioning model.
        saved_as = json.loads((folder / "config.json").read_bytes()).get("architectures") or [""]
        model_class = getattr(transformers, saved_as[0], transformers.AutoModelForImageTextToText)
        processor = load_processor(folder)
        if not (hasattr(processor, "tokenizer") and hasattr(processor, "image_processor")):
            raise LogitbankError(f"{folder} is not an image-text model. Choose another teacher.")
        model = load_model(model_class, folder, precision)
        if not model.can_generate():
            raise LogitbankError(f"{folder} cannot write answers. Choose another teacher.")
        return cls(model, processor, prompt)

    def prompt_text(self, question: str) -> str:
        """The prompt as the processor is given it."""
        text = self.prompt.replace("{question}", self._plain(question))
        return self._render(text) if self.chats else text

    def inputs(self, image: Image, question: str) -> Any:
        """What the model takes for one image and question, as the processor makes it."""
        text = self.prompt_text(question)
        placeholder = getattr(self.processor, "image_token", None)
        if not self.chats and isinstance(placeholder, str) and not self.has_encoder:
            inserts_it = hasattr(self.processor, "num_query_tokens")
            text = text if inserts_it or placeholder in text else placeholder + text
        inputs = self.processor(
            images=[[image]] if self.chats else image,
            text=[text],
            return_tensors="pt",
            **({"add_special_tokens": False} if self._has_start(text) else {}),
        )
        return inputs.to(self.model.device, self.model.dtype)

    def tokens(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False).input_ids

    def answer_tokens(self, answer: str) -> list[int]:
        """The tokens that V sums over: the answer's own, and the end token."""
        if answer not in self._answer_tokens:
            tokens = self._reply(self._plain(answer))
            unknown = self.tokenizer.unk_token_id
            if unknown in tokens[:-1]:
                raise LogitbankError(
                    f"The teacher has no token for part of the answer {answer!r}, so its score "
                    "would mean nothing. Give another spelling, with --labels or teacher.spellings."
                )
            self._answer_tokens[answer] = tokens
        return self._answer_tokens[answer]

    def _reply(self, answer: str) -> list[int]:
        end = self.tokenizer.eos_token_id
        end = self.tokenizer.sep_token_id if end is None else end
        if self.has_encoder or self.is_blip_vqa:
            return [*self.tokens(answer), end]
        if not self.chats:
            before = self.prompt_text("?")
            return [*self._after(before, before + " " * (not before[-1].isspace()), answer), end]

        before, turn = self._render("?"), self._render("?", answer).rstrip()
        start = turn.rindex(answer, turn.index("?") + 1) if not turn.startswith(before) else None
        tokens = (
            self.tokens(turn[start:]) if start else self._after(before, before, turn[len(before) :])
        )
        listed = self.model.generation_config.eos_token_id
        ends = {end, *(listed if isinstance(listed, list) else [listed])}
        last = next((n for n, token in enumerate(tokens) if token in ends), None)
        return [*tokens, end] if last is None else tokens[: last + 1]

    def _after(self, prompt: str, lead: str, text: str) -> list[int]:
        """The tokens of `text` in context, unless they would merge with the prompt's last one."""
        before, whole = self.tokens(prompt), self.tokens(lead + text)
        return whole[len(before) :] if whole[: len(before)] == before else self.tokens(text)

    def _render(self, text: str, answer: str | None = None) -> str:
        turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        if answer is not None:
            turns.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
        return self.processor.apply_chat_template(turns, add_generation_prompt=answer is None)

    def _has_start(self, text: str) -> bool:
        return bool(self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))

    def _plain(self, text: str) -> str:
        if found := next((token for token in self._special if token in text), None):
            raise LogitbankError(
                f"{text!r} holds {found}, which the teacher reads as a command. Reword it."
            )
        return text
