"""A contrastive model as a teacher: CLIP, SigLIP and their kin, which match images with texts."""

import re
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from PIL.Image import Image

from logitbank.cache.errors import LogitbankError
from logitbank.cache.values import Values
from logitbank.pipeline import defaults
from logitbank.pipeline.data.images.prefetcher import Prefetcher
from logitbank.pipeline.data.images.stills import load_image
from logitbank.pipeline.data.rows import Row, by_frame, pieces
from logitbank.pipeline.runtime.layer_names import may_have_old_names
from logitbank.pipeline.runtime.model_files import ModelFiles, short_name
from logitbank.pipeline.runtime.model_folder import image_settings
from logitbank.pipeline.runtime.processors import (
    are_equal,
    corrections_entry,
    cuts_images,
    needs_lower_case,
    noise,
    require_edges,
    show_whole,
)
from logitbank.pipeline.teachers.base import CallSize, Teacher, TeacherRequest, TeacherSpec, Unmoved
from logitbank.pipeline.versions import VERSIONS

if TYPE_CHECKING:
    from torch import Tensor

# By `model_type`. Each one's logit is a cosine, times a scale, plus any bias.
CONTRASTIVE = {
    "clip",
    "siglip",
    "siglip2",
    "altclip",
    "chinese_clip",
    "metaclip_2",
    "vision-text-dual-encoder",
}
TOLERANCES = {"float32": 0.005, "bfloat16": 1.0}
IMAGES_AT_ONCE, TEXTS_AT_ONCE = 16, 128
# Texts whose embeddings are kept. Free-text questions × many answers would fill the memory.
MOST_TEXTS_KEPT = 2**18


def _prompt_with_answer(prompt: str | None) -> str:
    """The prompt to use. A VLM's default one is replaced, as it has no place for the answer."""
    return defaults.CONTRASTIVE_PROMPT if prompt is None or prompt == defaults.PROMPT else prompt


@dataclass(frozen=True)
class ContrastiveSpec(TeacherSpec):
    """A contrastive model, and the prompt that makes a text of a question and an answer."""

    files: ModelFiles
    prompt: str
    precision: str
    model_types: ClassVar[Set[str]] = CONTRASTIVE
    # A frame is never divided, so that its image is encoded once.
    call_size = CallSize(rows=64, gpu_rows=1024, answers=2**31, frame_rows=2**31)

    @classmethod
    def requested(cls, request: TeacherRequest) -> Self | None:
        files, prompt, precision = request.files, request.prompt, request.precision
        if not files or files.config.get("model_type") not in cls.model_types:
            return None
        spec = cls(files, _prompt_with_answer(prompt), precision)
        if "{answer}" not in spec.prompt:
            raise LogitbankError(
                f"{spec.name} matches an image with a text, so its prompt needs {{answer}}, and "
                f"{prompt!r} has none. It may also hold {{question}}."
            )
        if precision not in TOLERANCES:
            raise LogitbankError(f"{spec.name} runs in float32 or bfloat16, not in {precision}.")
        return spec

    @classmethod
    def expected_description(cls, request: TeacherRequest) -> dict[str, Any]:
        prompt = _prompt_with_answer(request.prompt)
        return {"name": short_name(request.model), "prompt": prompt, "precision": request.precision}

    @property
    def name(self) -> str:
        return short_name(self.files.name)

    @property
    def recipe(self) -> dict[str, Any]:
        return {
            "kind": "contrastive",
            "files": self.files.digests,
            "prompt": self.prompt,
            "precision": self.precision,
            "contrastive_version": VERSIONS["contrastive"],
            **corrections_entry(
                whole_image=cuts_images(image_settings(self.files.other_settings)),
                lower_case=needs_lower_case(self.files),
                layer_names=may_have_old_names(self.files),
            ),
        }

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.precision]

    def text(self, question: str, answer: str) -> str:
        """What the tokenizer is given."""
        return self._cased(self._filled(question, answer))

    def _cased(self, text: str) -> str:
        return text.lower() if needs_lower_case(self.files) else text

    def _filled(self, question: str, answer: str) -> str:
        """The prompt with both filled in, in one pass so that braces in a question stay text."""
        parts = {"{question}": question, "{answer}": answer}
        return re.sub("|".join(map(re.escape, parts)), lambda found: parts[found[0]], self.prompt)

    def check(self, rows: Sequence[Row], answers: Sequence[str]) -> None:
        question = max((row.question for row in rows), key=len)
        processor = self.processor()
        processor.tokens([self.text(question, answer) for answer in answers])
        processor.require_writable(answers)

    def processor(self) -> "ContrastiveProcessor":
        return ContrastiveProcessor(self.files.fetch(weights=False))

    def unmoved(self) -> Unmoved | None:
        """The cells for which the model gets the same pixels and tokens as before."""
        from logitbank.pipeline.runtime.pretrained import load_processor

        if may_have_old_names(self.files):
            return None
        folder = self.files.fetch(weights=False)
        now, before = ContrastiveProcessor(folder), load_processor(folder)

        @cache
        def is_same(size: tuple[int, int]) -> bool:
            image = noise(size)
            return are_equal(now.pixels(image), before(images=image, return_tensors="pt"))

        @cache
        def reads_alike(text: str) -> bool:
            given, cased = before.tokenizer([text, self._cased(text)]).input_ids
            return given == cased

        def is_same_row(row: Row) -> bool:
            return reads_alike(self._filled(row.question, "")) and is_same(load_image(row).size)

        return Unmoved(is_same_row, reads_alike)

    def load(self) -> Teacher:
        import transformers

        from logitbank.pipeline.runtime.device import say_loaded
        from logitbank.pipeline.runtime.pretrained import load_model

        processor = self.processor()
        model = load_model(transformers.AutoModel, self.files.fetch(), self.precision)
        say_loaded(self.name)
        return ContrastiveScorer(model, processor, self.text)


class ContrastiveProcessor:
    """Makes the model's inputs. It needs none of the weights."""

    def __init__(self, folder: Path) -> None:
        from logitbank.pipeline.runtime.pretrained import load_config, load_processor

        self.processor, config = load_processor(folder), load_config(folder)
        if not all(hasattr(self.processor, part) for part in ("tokenizer", "image_processor")):
            raise LogitbankError(f"{folder} lacks its tokenizer or its image processor.")
        show_whole(self.processor.image_processor, config)
        require_edges(self.pixels, folder)
        positions = config.text_config.max_position_embeddings
        tokenizer = self.processor.tokenizer
        self._encode, self._unknown = tokenizer.encode, tokenizer.unk_token_id
        self._most = min(positions, tokenizer.model_max_length)
        # SigLIP reads its last position, and was trained with every text padded to full length.
        self._padding: dict[str, Any] = {"padding": True}
        if config.model_type.startswith("siglip"):
            self._padding = {"padding": "max_length", "max_length": self._most}

    def pixels(self, image: Image) -> dict[str, "Tensor"]:
        return dict(self.processor(images=image, return_tensors="pt"))

    def require_writable(self, answers: Sequence[str]) -> None:
        """Refuse answers that the tokenizer cannot write, which would all get the same score."""
        for answer in answers:
            if self._unknown in self._encode(answer, add_special_tokens=False):
                raise LogitbankError(
                    f"The teacher has no token for part of the answer {answer!r}, so its score "
                    "would mean nothing. Give another spelling, with --labels or teacher.spellings."
                )

    def tokens(self, texts: Sequence[str]) -> Any:
        for text in texts:
            if len(tokens := self._encode(text, add_special_tokens=True)) > self._most:
                raise LogitbankError(
                    f"The teacher reads {self._most} tokens, and {text!r} has {len(tokens)}. "
                    "Shorten it, or leave {question} out of the prompt."
                )
        return self._padded(list(texts))

    def _padded(self, texts: list[str]) -> Any:
        return self.processor(text=texts, return_tensors="pt", **self._padding)


class ContrastiveScorer(Teacher):
    """Gives the model's logits. Each image and each text is encoded once."""

    def __init__(
        self, model: Any, processor: ContrastiveProcessor, text: Callable[[str, str], str]
    ) -> None:
        """`text` gives the text for a question and an answer."""
        self.model, self._processor, self._text = model, processor, text
        self._device, self._dtype = model.logit_scale.device, next(model.parameters()).dtype
        self._prefetcher = Prefetcher(lambda image, _: processor.pixels(image))
        self._texts: dict[str, Tensor] = {}

    def expect(self, rows: Sequence[Row]) -> None:
        self._prefetcher.expect(rows)

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        import torch

        self._processor.require_writable(answers)
        self.expect(rows)
        with torch.inference_mode():
            images, questions = self._images(rows), dict.fromkeys(row.question for row in rows)
            texts = {q: self._embedded([self._text(q, a) for a in answers]) for q in questions}
            cosines = torch.stack([texts[row.question] @ images[row.image_key] for row in rows])
            logits = cosines * self.model.logit_scale.float().exp()
            bias = getattr(self.model, "logit_bias", None)
            return (logits if bias is None else logits + bias).cpu().numpy()

    def _image_features(self, inputs: Any) -> "Tensor":
        return self.model.get_image_features(**inputs, return_dict=True).pooler_output

    def _text_features(self, inputs: Any) -> "Tensor":
        return self.model.get_text_features(**inputs, return_dict=True).pooler_output

    def _images(self, rows: Sequence[Row]) -> dict[str, "Tensor"]:
        import torch
        import transformers
        from torch.nn.functional import normalize

        embedded: dict[str, Tensor] = {}
        for some in pieces((frame[0] for frame in by_frame(rows)), IMAGES_AT_ONCE):
            each = [self._prefetcher.take(row) for row in some]
            batch = {name: torch.cat([pixels[name] for pixels in each]) for name in each[0]}
            inputs = transformers.BatchFeature(batch).to(self._device, self._dtype)
            features = self._image_features(inputs)
            embedded.update(
                zip((r.image_key for r in some), normalize(features.float()), strict=True)
            )
        return embedded

    def _embedded(self, texts: list[str]) -> "Tensor":
        import torch
        from torch.nn.functional import normalize

        if len(self._texts) > MOST_TEXTS_KEPT:
            self._texts.clear()
        new = (text for text in dict.fromkeys(texts) if text not in self._texts)
        for some in pieces(new, TEXTS_AT_ONCE):
            features = self._text_features(self._processor.tokens(some).to(self._device))
            self._texts.update(zip(some, normalize(features.float()), strict=True))
        return torch.stack([self._texts[text] for text in texts])
