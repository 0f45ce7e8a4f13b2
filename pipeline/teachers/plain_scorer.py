"""The obvious scorer: the whole model, once for each row and answer. It is the tests' oracle."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from logitbank.pipeline.teachers.row_scorer import RowScorer
from logitbank.pipeline.vlm.trie import Tokens


class PlainScorer(RowScorer):
    @torch.inference_mode()
    def losses(self, inputs: Any, answers: Sequence[Tokens]) -> Tensor:
        targets = [torch.tensor(answer, device=self.vlm.model.device) for answer in answers]
        return torch.stack([self._loss(dict(inputs), target) for target in targets])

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
