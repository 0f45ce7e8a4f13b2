"""The frozen text encoder, which gives a student one vector for each question."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from logitbank.cache.digests import DigestMemo
from logitbank.cache.errors import LogitbankError
from logitbank.cache.trained_model import TEXT_ENCODER_FOLDER
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.model_files import ModelFiles, short_name
from logitbank.pipeline.runtime.processors import CORRECTIONS, corrections_entry, needs_lower_case
from logitbank.pipeline.teachers.base import CallSize
from logitbank.pipeline.teachers.encoder import saved_files
from logitbank.pipeline.teachers.towers import SIGLIP, TEXT_TOWERS
from logitbank.pipeline.versions import VERSIONS

if TYPE_CHECKING:
    from torch import Tensor

BERT_KIN = {
    *("albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra"),
    *("modernbert", "mpnet", "roberta", "xlm-roberta"),
}
FAST_TOKENIZER = "tokenizer.json"
VOCABULARIES = (FAST_TOKENIZER, "vocab.txt", "vocab.json", ".model")


@dataclass(frozen=True)
class TextEncoderSpec:
    """Banked like a teacher with one answer, whose cell is a question's vector."""

    files: ModelFiles
    # Whether questions are put in lower case. A trained student keeps what it was trained with.
    lower_case: bool = False
    quantity = "question"
    call_size = CallSize(rows=64, gpu_rows=512)
    tolerance = 0.002
    # It can encode any row, so the bank's drawn one serves to check it too.
    reads_images = True

    @classmethod
    def find(cls, model: str, memo: DigestMemo | None = None) -> Self:
        files, known = ModelFiles.find(model, memo), BERT_KIN | TEXT_TOWERS.keys()
        if (kind := files.config.get("model_type")) not in known:
            raise LogitbankError(
                f"The text encoder {model} is a {kind} model. "
                f"Choose one of: {', '.join(sorted(known))}."
            )
        if not any(name.endswith(VOCABULARIES) for name in files.digests):
            raise LogitbankError(
                f"The text encoder {model} has no tokenizer. Save one into its folder."
            )
        return cls(files, needs_lower_case(files))

    @classmethod
    def saved_with(
        cls, model: Path, description: dict[str, Any], memo: DigestMemo | None = None
    ) -> Self:
        """The text encoder that a trained model's folder describes, and may hold."""
        files = saved_files(model / TEXT_ENCODER_FOLDER, description, memo)
        return cls(files).cased_as(description)

    def cased_as(self, description: dict[str, Any] | None) -> Self:
        """With the case of the encoder that a student was trained on, if it had one."""
        if not description:
            return self
        return replace(self, lower_case="lower_case" in description.get(CORRECTIONS, {}))

    @property
    def name(self) -> str:
        return short_name(self.files.name)

    @property
    def recipe(self) -> dict[str, Any]:
        return {
            "kind": "text-encoder",
            "files": self.files.digests,
            "encoding_version": VERSIONS["text-encoding"],
            **corrections_entry(lower_case=self.lower_case),
        }

    @property
    def description(self) -> dict[str, Any]:
        """Enough to fetch it again."""
        return {"name": self.name, "revision": self.files.revision, **self.recipe}

    def load(self) -> "TextEncoder":
        return TextEncoder(self.files.fetch(), self.lower_case)


class TextEncoder:
    def __init__(self, folder: Path, lower_case: bool = False) -> None:
        import transformers

        from logitbank.pipeline.runtime.pretrained import load_config, load_model, load_tokenizer

        self._lower_case = lower_case
        self._tower = TEXT_TOWERS.get(load_config(folder).model_type)
        # SigLIP's own tokenizer class needs sentencepiece, and its tokenizer.json does not.
        by_file = self._tower is SIGLIP and (folder / FAST_TOKENIZER).is_file()
        loader = transformers.PreTrainedTokenizerFast if by_file else transformers.AutoTokenizer
        self._tokenizer = load_tokenizer(loader, folder)
        kind = getattr(transformers, self._tower.text_tower if self._tower else "AutoModel")
        self._model = load_model(kind, folder, unused="pooler.")

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        return self.encode([row.question for row in rows])[:, None].cpu().numpy()

    def encode(self, questions: Sequence[str]) -> "Tensor":
        """Questions × width: a tower's pooled output, or else the mean of the tokens' states."""
        import torch

        # RoBERTa and its kin never use their first two positions.
        positions = self._model.config.max_position_embeddings - (0 if self._tower else 2)
        # SigLIP was trained on texts padded to full length, with no mask, and reads the last token.
        is_padded = self._tower is SIGLIP
        tokens = self._tokenizer(
            [text.lower() if self._lower_case else text for text in questions],
            padding="max_length" if is_padded else "longest",
            padding_side="right",
            truncation=True,
            max_length=positions,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self._model.device)
        mask = None if is_padded else tokens["attention_mask"]
        with torch.inference_mode():
            output = self._model(input_ids=tokens["input_ids"], attention_mask=mask)
        if self._tower:
            return output.pooler_output
        present = tokens["attention_mask"][..., None]
        return (output.last_hidden_state * present).sum(1) / present.sum(1).clamp(min=1)
