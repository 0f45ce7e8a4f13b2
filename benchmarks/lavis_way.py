"""The rival: InstructBLIP scored the way LAVIS's `predict_class` does it.

The vision tower, Q-Former and encoder run once a question. The decoder then runs once an answer,
on a copy of the encoder's output. Rows and answers are batched, and the weights, kernels and
precision are those of the fast scorer.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from logitbank.cache.batch import Values
from logitbank.pipeline.data.images import load_image
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.teachers.loaded import LoadedVlm

IGNORED = -100


class LavisScorer:
    def __init__(self, vlm: LoadedVlm, pairs_at_once: int) -> None:
        self.vlm, self.pairs_at_once = vlm, pairs_at_once

    @torch.inference_mode()
    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        model, t5 = self.vlm.model, self.vlm.model.language_model
        inputs = self.vlm.processor(
            images=[load_image(row) for row in rows],
            text=[self.vlm.wording.prompt_text(row.question) for row in rows],
            padding=True,
            return_tensors="pt",
        ).to(model.device, model.dtype)
        image = model.get_image_features(
            inputs.pixel_values, inputs.qformer_input_ids, inputs.qformer_attention_mask
        ).pooler_output
        embedded = t5.get_input_embeddings()(inputs.input_ids)
        embedded[:, : image.shape[1]] = image
        encoded = t5.encoder(inputs_embeds=embedded, attention_mask=inputs.attention_mask)[0]

        tokens = [torch.tensor(self.vlm.wording.answer_tokens(answer)) for answer in answers]
        targets = pad_sequence(tokens, batch_first=True, padding_value=IGNORED).to(model.device)
        losses = []
        for pairs in torch.arange(len(rows) * len(answers)).split(self.pairs_at_once):
            row, labels = pairs // len(answers), targets[pairs % len(answers)]
            logits = t5(
                encoder_outputs=(encoded[row],),
                attention_mask=inputs.attention_mask[row],
                decoder_input_ids=t5.prepare_decoder_input_ids_from_labels(labels),
                use_cache=False,
            ).logits
            by_token = cross_entropy(
                logits.flatten(0, 1).float(), labels.flatten(), reduction="none"
            )
            losses.append(by_token.view_as(labels).sum(1))
        return np.asarray(torch.cat(losses).view(len(rows), -1).cpu())
