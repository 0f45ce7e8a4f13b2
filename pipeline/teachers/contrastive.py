"""A contrastive model as a teacher: CLIP, SigLIP and their kin, which match images with texts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline import defaults
from logitbank.pipeline.data.images.stills import load_image
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.layer_names import may_have_old_names
from logitbank.pipeline.runtime.model_files import ModelFiles, short_name
from logitbank.pipeline.runtime.model_folder import image_settings
from logitbank.pipeline.runtime.processors import (
    are_equal,
    corrections_entry,
    cuts_images,
    needs_lower_case,
    noise,
)
from logitbank.pipeline.teachers.base import CallSize, Teacher, TeacherRequest, TeacherSpec, Unmoved
from logitbank.pipeline.versions import VERSIONS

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


def contrastive_prompt(prompt: str) -> str:
    """A VLM's default prompt has no place for the answer."""
    return defaults.CONTRASTIVE_PROMPT if prompt == defaults.PROMPT else prompt


@dataclass(frozen=True)
class ContrastiveSpec(TeacherSpec):
    files: ModelFiles
    prompt: str
    precision: str
    # A frame is never divided, so that its image is encoded once.
    call_size = CallSize(rows=64, gpu_rows=1024, answers=2**31, frame_rows=2**31)

    @classmethod
    def requested(cls, request: TeacherRequest) -> Self | None:
        files, prompt, precision = request.files, request.prompt, request.precision
        if not files or files.config.get("model_type") not in CONTRASTIVE:
            return None
        spec = cls(files, contrastive_prompt(prompt), precision)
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
        prompt = contrastive_prompt(request.prompt)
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
        """In one pass, so that braces in a question stay text."""
        parts = {"{question}": question, "{answer}": answer}
        return re.sub("|".join(map(re.escape, parts)), lambda found: parts[found[0]], self.prompt)

    def check(self, rows: Sequence[Row], answers: Sequence[str]) -> None:
        from logitbank.pipeline.teachers.contrastive_scorer import ContrastiveProcessor

        question = max((row.question for row in rows), key=len)
        processor = ContrastiveProcessor(self.files.fetch(weights=False))
        processor.tokens([self.text(question, answer) for answer in answers])
        processor.require_writable(answers)

    def unmoved(self) -> Unmoved | None:
        """The cells for which the model gets the same pixels and tokens as before."""
        from logitbank.pipeline.runtime.pretrained import load_processor
        from logitbank.pipeline.teachers.contrastive_scorer import ContrastiveProcessor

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
        from logitbank.pipeline.teachers.contrastive_scorer import ContrastiveScorer

        return ContrastiveScorer(self.files.fetch(), self.text, self.precision)
