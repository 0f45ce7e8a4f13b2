"""A vision-language model as a teacher: what identifies it, and which scorer runs it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.pipeline import defaults
from logitbank.pipeline.model_files import ModelFiles, short_name
from logitbank.pipeline.teachers.base import CallSize, Teacher

if TYPE_CHECKING:
    from logitbank.pipeline.teachers.wording import Wording

PRECISIONS = ("float32", "bfloat16")
# Raise this when a change to the code moves the scores, and every bank scores again.
SCORING_VERSION = 1
# Their image tokens attend causally, at plain positions, which is what the tree mask assumes.
FAST_DECODERS = {("idefics3", "llama"), ("smolvlm", "llama"), ("llava", "llama")}


def check_prompt(prompt: str) -> str:
    if "{question}" not in prompt:
        raise LogitbankError(f"The prompt {prompt!r} has no {{question}}. Add it where it belongs.")
    return prompt


@dataclass(frozen=True)
class VlmSpec:
    files: ModelFiles
    prompt: str
    precision: str
    bank: Bank | None
    quantity = "loss"

    @classmethod
    def find(
        cls,
        model: str,
        prompt: str = defaults.PROMPT,
        precision: str = "float32",
        bank: Bank | None = None,
    ) -> Self:
        """The teacher with this hub name, or in this folder."""
        check_prompt(prompt)
        if precision not in PRECISIONS:
            raise LogitbankError(f"The precision {precision!r} must be float32 or bfloat16.")
        files = ModelFiles.find(model, bank)
        if not {"preprocessor_config.json", "processor_config.json"} & files.digests.keys():
            raise LogitbankError(
                f"{model} has no image processor. The teacher must be an image-text model, "
                "saved together with its processor."
            )
        if "tokenizer_config.json" not in files.digests:
            raise LogitbankError(
                f"{model} has no tokenizer. The teacher must be an image-text model."
            )
        # transformers would silently give the Q-Former the language model's tokenizer.
        has_qformer = any(file.startswith("qformer_tokenizer/") for file in files.digests)
        if files.config.get("model_type") == "instructblip" and not has_qformer:
            raise LogitbankError(
                f"{model} has no folder qformer_tokenizer. Copy it with the model."
            )
        return cls(files, prompt, precision, bank)

    @property
    def name(self) -> str:
        return short_name(self.files.name)

    @property
    def recipe(self) -> dict[str, Any]:
        return {
            "kind": "vlm",
            "files": self.files.digests,
            "prompt": self.prompt,
            "precision": self.precision,
            "scoring_version": SCORING_VERSION,
        }

    @property
    def scorer(self) -> str:
        config = self.files.config
        family = config.get("model_type"), (config.get("text_config") or {}).get("model_type")
        if family == ("instructblip", "t5"):
            return "instructblip"
        chats = any(file.startswith("chat_template.") for file in self.files.digests)
        return "decoder" if family in FAST_DECODERS and chats else "plain"

    @property
    def call_size(self) -> CallSize:
        if self.scorer == "plain":
            return CallSize(rows=1, gpu_rows=8, answers=8, frame_rows=1)
        return CallSize(rows=4, gpu_rows=64)

    def wording(self) -> "Wording":
        from logitbank.pipeline.teachers.wording import Wording

        return Wording.load(self.files.fetch(self.bank, weights=False), self.prompt)

    def load(self) -> Teacher:
        from logitbank.pipeline.teachers.decoder import DecoderScorer
        from logitbank.pipeline.teachers.instructblip import InstructBlipScorer
        from logitbank.pipeline.teachers.loaded import LoadedVlm
        from logitbank.pipeline.teachers.plain import PlainScorer

        vlm = LoadedVlm.load(self.files.fetch(self.bank), self.prompt, self.precision)
        if self.scorer == "instructblip":
            return InstructBlipScorer(vlm)
        return DecoderScorer(vlm) if self.scorer == "decoder" else PlainScorer(vlm)
