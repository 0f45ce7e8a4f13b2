"""A checkpoint's networks, as an export traces them and is checked against them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import question_key
from logitbank.pipeline.data.images.stills import drawn_image
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.portable.exported import GRAPH, TEXT_GRAPH
from logitbank.pipeline.runtime.onnx_graph import write_graph
from logitbank.pipeline.students.asked import Asked
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.factory import QUESTIONS, load_student
from logitbank.pipeline.students.questions import TracedQuestion, with_features
from logitbank.pipeline.students.words import hashed_words
from logitbank.pipeline.teachers.encoders import EncoderSpec, TextEncoderSpec
from logitbank.pipeline.teachers.own_encoder import OWN_ENCODER, encoder_of


class Networks:
    """The student and its encoders, in float32. Make and use them `with_stock_layers`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        folder, text = checkpoint.folder, checkpoint.text_encoder
        kind = checkpoint.about["features"]["encoder"]["kind"]
        spec = encoder_of(checkpoint) if kind in ("encoder", OWN_ENCODER) else None
        if not spec:
            source = "imported features" if kind == IMPORTED else "a VLM's states"
            raise LogitbankError(
                f"{folder} was trained on {source}, so an export could not see an image. "
                "Train a student with an image encoder in `features.encoder`."
            )
        self.student = load_student(checkpoint).requires_grad_(False)
        # `mixed` only rounds the same features, and a student takes the exact ones too.
        exact = replace(spec, precision="float32") if isinstance(spec, EncoderSpec) else spec
        self.encoder = exact.load()
        self.text_encoder = TextEncoderSpec.saved_with(folder, text).load() if text else None

    @torch.no_grad()
    def outputs(self, image: Image.Image, questions: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The logits and the mean patch, as `Model` works them out."""
        patches, known = self.encoder.encode([image]), {}
        if self.text_encoder:
            features = self.text_encoder.encode(questions).numpy()
            known = dict(zip(map(question_key, questions), features, strict=True))
        return self._outputs(patches, with_features(questions, known, patches.device))

    def write_graphs(self, folder: Path) -> None:
        pixels = self.encoder.resizer.pixels([drawn_image()])
        inputs = {"pixels": pixels, "words": hashed_words(QUESTIONS, pixels.device)}
        axes = {"words": {0: "questions", 1: "words"}, "logits": {0: "questions"}}
        if text := self.text_encoder:
            inputs["question_features"] = text.encode(QUESTIONS).clone()
            axes["question_features"] = {0: "questions"}
            write_graph(
                folder / TEXT_GRAPH,
                lambda tokens: text.features_of(tokens, torch.ones_like(tokens)),
                [text.network],
                {"tokens": text.tokens_of(QUESTIONS[:1])[0]},
                ["question_features"],
                {} if text.is_padded else {"tokens": {1: "tokens"}},
            )
        modules = self.encoder.network, self.student
        write_graph(folder / GRAPH, self._traced, modules, inputs, ["logits", "mean_patch"], axes)

    def _traced(self, pixels: Tensor, words: Tensor, *features: Tensor) -> tuple[Tensor, Tensor]:
        questions = TracedQuestion(words, features[0] if features else torch.empty(0))
        return self._outputs(self.encoder.patches_of(pixels), questions)

    def _outputs(self, patches: Tensor, questions: Sequence[str]) -> tuple[Tensor, Tensor]:
        frames = torch.zeros_like(hashed_words(questions, patches.device)[:, 0, 0])
        return self.student.logits_for(Asked(patches, questions, frames)), patches[0].mean(0)
