"""A conversation with a tuned model about a new image, and where its grounding model points."""

from dataclasses import dataclass
from pathlib import Path

import torch

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.conversations import ASSISTANT, USER, Turn
from logitbank.pipeline.data.images.stills import read_image
from logitbank.pipeline.data.rows import Row, tidy
from logitbank.pipeline.lvlm.cached_generator import LONG_TOKENS, as_tuned, generator_for
from logitbank.pipeline.lvlm.grounding.checkpoint import GroundingCheckpoint
from logitbank.pipeline.lvlm.grounding.model import corners
from logitbank.pipeline.lvlm.grounding.trainer import load_grounder
from logitbank.pipeline.teachers.encoders import EncoderSpec
from logitbank.pipeline.vlm.adapters.adapter import Adapter
from logitbank.pipeline.vlm.replies import PlainGenerator, TrieGenerator


@dataclass(frozen=True)
class Response:
    question: str
    reply: str
    box: list[int] | None  # in pixels


class Chat:
    """A conversation with the model in `folder`: an adapter, or a grounding model with boxes."""

    def __init__(self, folder: Path, image: Path, verbatim: bool = False) -> None:
        self.image, key = read_image(image)
        self._shown = Row(image.parent, image.name, key, "")
        self._turns: list[Turn] = []
        self._grounded = GroundingCheckpoint(folder) if GroundingCheckpoint.is_at(folder) else None
        self._generator: TrieGenerator | PlainGenerator | None = None
        if tuned := self._grounded.adapter_folder if self._grounded else folder:
            adapter = Adapter(tuned)
            self._prompt = adapter.prompt if adapter.answers and not verbatim else "{question}"
            spec = as_tuned(str(tuned), None)
            self._generator = generator_for(spec, spec.loaded())
        if self._grounded:
            encoder = EncoderSpec.saved_with(folder, self._grounded.about["encoder"]).load()
            self._patches = encoder.encode([self.image])
            self._grounder = load_grounder(self._grounded)

    @torch.inference_mode()
    def say(self, question: str) -> Response:
        if not (question := tidy(question)):
            raise LogitbankError("The question is empty.")
        reply = self._reply(question)
        if not self._grounded:
            return Response(question, reply, None)
        logits, boxes = self._grounder(self._patches, [question], [reply])
        shares = corners(boxes)[0].clamp(0, 1).tolist()
        box = [round(c * side) for c, side in zip(shares, 2 * self.image.size, strict=True)]
        classified = self._grounded.answers[int(logits.argmax())]
        return Response(question, reply if self._generator else classified, box)

    def _reply(self, question: str) -> str:
        if not self._generator:
            return ""
        text = self._prompt.replace("{question}", question)
        turns = [*self._turns, Turn(USER, (text,) if self._turns else (self._shown, text))]
        ((reply, _),) = self._generator.reply([turns], LONG_TOKENS)
        self._turns = [*turns, Turn(ASSISTANT, (reply,))]
        return reply
