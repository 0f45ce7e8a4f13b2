"""A contrastive model's logits. Each image and each text is encoded once."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import normalize

from logitbank.cache.errors import LogitbankError
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, by_frame, pieces
from logitbank.pipeline.runtime.pretrained import load_config, load_model, load_processor
from logitbank.pipeline.runtime.processors import require_edges, show_whole
from logitbank.pipeline.teachers.base import Teacher
from logitbank.pipeline.vlm.images import Prefetcher

IMAGES_AT_ONCE, TEXTS_AT_ONCE = 16, 128
# Of embeddings. Free-text questions × many answers would otherwise fill the memory.
MOST_TEXTS_KEPT = 2**18


class ContrastiveProcessor:
    """The model's inputs. It needs none of the weights."""

    def __init__(self, folder: Path) -> None:
        self.processor, config = load_processor(folder), load_config(folder)
        if not all(hasattr(self.processor, part) for part in ("tokenizer", "image_processor")):
            raise LogitbankError(f"{folder} lacks its tokenizer or its image processor.")
        show_whole(self.processor.image_processor, config)
        require_edges(self.pixels, folder)
        positions = config.text_config.max_position_embeddings
        self._most = min(positions, self.processor.tokenizer.model_max_length)
        # SigLIP reads its last position, and was trained with every text padded to full length.
        self._padding: dict[str, Any] = {"padding": True}
        if config.model_type.startswith("siglip"):
            self._padding = {"padding": "max_length", "max_length": self._most}

    def pixels(self, image: Image) -> dict[str, Tensor]:
        return dict(self.processor(images=image, return_tensors="pt"))

    def require_writable(self, answers: Sequence[str]) -> None:
        """Answers that the tokenizer cannot write would all get the same score."""
        tokenizer = self.processor.tokenizer
        written = tokenizer(list(answers), add_special_tokens=False).input_ids
        for answer, tokens in zip(answers, written, strict=True):
            if tokenizer.unk_token_id in tokens:
                raise LogitbankError(
                    f"The teacher has no token for part of the answer {answer!r}, so its score "
                    "would mean nothing. Give another spelling, with --labels or teacher.spellings."
                )

    def tokens(self, texts: Sequence[str]) -> Any:
        tokenizer = self.processor.tokenizer
        for text, tokens in zip(texts, tokenizer(list(texts)).input_ids, strict=True):
            if len(tokens) > self._most:
                raise LogitbankError(
                    f"The teacher reads {self._most} tokens, and {text!r} has {len(tokens)}. "
                    "Shorten it, or leave {question} out of the prompt."
                )
        return self.processor(text=list(texts), return_tensors="pt", **self._padding)


class ContrastiveScorer(Teacher):
    def __init__(self, folder: Path, text: Callable[[str, str], str], precision: str) -> None:
        """`text` gives the text for a question and an answer."""
        self._text, self._processor = text, ContrastiveProcessor(folder)
        self.model = load_model(transformers.AutoModel, folder, precision)
        self._prefetcher = Prefetcher(self._processor.pixels, self.model.device.type)
        self._texts: dict[str, Tensor] = {}

    def expect(self, rows: Sequence[Row]) -> None:
        self._prefetcher.expect(rows)

    @torch.inference_mode()
    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        self._processor.require_writable(answers)
        self.expect(rows)
        images, questions = self._images(rows), dict.fromkeys(row.question for row in rows)
        texts = {q: self._embedded([self._text(q, a) for a in answers]) for q in questions}
        cosines = torch.stack([texts[row.question] @ images[row.image_key] for row in rows])
        scale, bias = self.model.logit_scale.float().exp(), getattr(self.model, "logit_bias", 0)
        return (cosines * scale + bias).cpu().numpy()

    def _images(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        model, embedded = self.model, dict[str, Tensor]()
        for some in pieces((frame[0] for frame in by_frame(rows)), IMAGES_AT_ONCE):
            each = [self._prefetcher.take(row) for row in some]
            batch = {name: torch.cat([own[name] for own in each]) for name in each[0]}
            inputs = transformers.BatchFeature(batch).to(model.device, model.dtype)
            features = model.get_image_features(**inputs, return_dict=True).pooler_output
            embedded.update(
                zip((r.image_key for r in some), normalize(features.float()), strict=True)
            )
        return embedded

    def _embedded(self, texts: list[str]) -> Tensor:
        if len(self._texts) > MOST_TEXTS_KEPT:
            self._texts.clear()
        new = (text for text in dict.fromkeys(texts) if text not in self._texts)
        for some in pieces(new, TEXTS_AT_ONCE):
            inputs = self._processor.tokens(some).to(self.model.device)
            features = self.model.get_text_features(**inputs, return_dict=True).pooler_output
            self._texts.update(zip(some, normalize(features.float()), strict=True))
        return torch.stack([self._texts[text] for text in texts])
