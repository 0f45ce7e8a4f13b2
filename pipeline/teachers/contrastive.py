"""A contrastive model as a teacher: CLIP, SigLIP and their kin, which match images with texts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline import defaults
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.model_files import ModelFiles, short_name
from logitbank.pipeline.teachers.base import CallSize, Teacher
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
class ContrastiveSpec:
    files: ModelFiles
    prompt: str
    precision: str
    quantity = "logits"
    reads_images = True
    answers = None
    # A frame is never divided, so that its image is encoded once.
    call_size = CallSize(rows=64, gpu_rows=1024, answers=2**31, frame_rows=2**31)

    @classmethod
    def of(cls, files: ModelFiles, prompt: str, precision: str) -> Self:
        spec = cls(files, contrastive_prompt(prompt), precision)
        if "{answer}" not in spec.prompt:
            raise LogitbankError(
                f"{spec.name} matches an image with a text, so its prompt needs {{answer}}, and "
                f"{prompt!r} has none. It may also hold {{question}}."
            )
        if precision not in TOLERANCES:
            raise LogitbankError(f"{spec.name} runs in float32 or bfloat16, not in {precision}.")
        return spec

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
        }

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.precision]

    def text(self, question: str, answer: str) -> str:
        """In one pass, so that braces in a question stay text."""
        parts = {"{question}": question, "{answer}": answer}
        return re.sub("|".join(map(re.escape, parts)), lambda found: parts[found[0]], self.prompt)

    def check(self, rows: Sequence[Row], answers: Sequence[str]) -> None:
        from logitbank.pipeline.teachers.contrastive_scorer import TextTokenizer

        question = max((row.question for row in rows), key=len)
        tokenize = TextTokenizer(self.files.fetch(weights=False))
        tokenize([self.text(question, answer) for answer in answers])

    def load(self) -> Teacher:
        from logitbank.pipeline.teachers.contrastive_scorer import ContrastiveScorer

        return ContrastiveScorer(self.files.fetch(), self.text, self.precision)
