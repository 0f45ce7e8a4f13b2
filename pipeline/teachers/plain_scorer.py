"""The obvious scorer: the whole model, once for each row and answer. It is the tests' oracle."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from logitbank.cache.errors import LogitbankError
from logitbank.cache.values import Values
from logitbank.pipeline.data.images import load_image
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.vlm.model import LoadedVlm


class PlainScorer:
    def __init__(self, vlm: LoadedVlm) -> None:
        self.vlm = vlm

    @torch.inference_mode()
    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        device = self.vlm.model.device
        targets = [
            torch.tensor(self.vlm.tokenization.answer_tokens(a), device=device) for a in answers
        ]
        losses = np.empty((len(rows), len(answers)), np.float32)
        for n, row in enumerate(rows):
            inputs = dict(self.vlm.inputs(load_image(row), row.question))
            self._require_image(inputs)
            losses[n] = [self._loss(inputs, target).item() for target in targets]
        return losses

    def _loss(self, inputs: dict[str, Any], target: Tensor) -> Tensor:
        model = self.vlm.model
        if self.vlm.tokenization.is_blip_vqa:
            # It returns no logits, only their mean loss, which here is over this answer alone.
            model.text_decoder.label_smoothing = 0.0
            labels = pad(target, (1, 0), value=model.decoder_start_token_id)
            return model(**inputs, labels=labels[None]).loss.float() * len(target)
        if self.vlm.tokenization.has_encoder:
            logits = model(**inputs, labels=target[None]).logits[0]
        else:
            logits = model(**self._followed_by(inputs, target[:-1])).logits[0, -len(target) :]
        return cross_entropy(logits.float(), target, reduction="sum")

    def _followed_by(self, inputs: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
        # BERT's tokenizer, in BLIP and GIT, closes the prompt with the token that ends a reply.
        closed = inputs["input_ids"][0, -1] == self.vlm.tokenization.tokenizer.sep_token_id
        # PaliGemma lets tokens of type 0 see each other, so its answer must be of type 1.
        answer_type = int(self.vlm.model.config.model_type == "paligemma")
        added = {
            "input_ids": tokens,
            "attention_mask": torch.ones_like(tokens),
            "token_type_ids": torch.full_like(tokens, answer_type),
            "mm_token_type_ids": torch.zeros_like(tokens),
        }
        longer = {name: value for name, value in inputs.items() if name != "labels"}
        for name in added.keys() & inputs.keys():
            longer[name] = torch.cat(
                [inputs[name][:, : -1 if closed else None], added[name][None]], 1
            )
        if (seen := inputs.get("cross_attention_mask")) is not None:
            longer["cross_attention_mask"] = torch.cat([seen, *[seen[:, -1:]] * len(tokens)], 1)
        if (placed := inputs.get("image_embeds_position_mask")) is not None:
            longer["image_embeds_position_mask"] = pad(placed, (0, len(tokens)))
        return longer

    def _require_image(self, inputs: dict[str, Any]) -> None:
        placeholder = getattr(self.vlm.model.config, "image_token_id", None)
        if placeholder is not None and not (inputs["input_ids"] == placeholder).any():
            raise LogitbankError(
                "The teacher's processor puts no image token in the prompt, so the model would "
                "ignore the image. Save the model again with its own processor."
            )
