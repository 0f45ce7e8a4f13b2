"""The baseline for InstructBLIP, with the fast scorer's weights, kernels and threads."""

from collections.abc import Sequence

import numpy as np
import torch

from logitbank.cache.values import Values
from logitbank.pipeline.data.images.stills import load_image
from logitbank.pipeline.data.rows import Row, pieces
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.teachers.base import Teacher
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.t5 import t5_vocabulary


class LavisScorer(Teacher):
    """InstructBLIP as LAVIS's `predict_class` runs it.

    The vision tower, Q-Former and encoder run once a question. The decoder then runs once for each
    of the answers, on a copy of the encoder's output. Answers of one length go together, so that
    nothing is padded, which is quicker than LAVIS itself.
    """

    def __init__(self, vlm: LoadedVlm, rows_at_once: int, pairs_at_once: int) -> None:
        self.vlm, self.rows_at_once, self.pairs_at_once = vlm, rows_at_once, pairs_at_once
        self._vocabulary = t5_vocabulary(vlm.model.language_model, vlm.precision)

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        return np.concatenate(
            [self._score(some, answers) for some in pieces(rows, self.rows_at_once)]
        )

    @torch.inference_mode()
    def _score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        model, t5 = self.vlm.model, self.vlm.model.language_model
        inputs = self.vlm.processor(
            images=[load_image(row) for row in rows],
            text=[self.vlm.tokenization.prompt_text(row.question) for row in rows],
            padding=True,
            return_tensors="pt",
        ).to(model.device, model.dtype)
        image = model.get_image_features(
            inputs.pixel_values, inputs.qformer_input_ids, inputs.qformer_attention_mask
        ).pooler_output
        embedded = t5.get_input_embeddings()(inputs.input_ids)
        embedded[:, : image.shape[1]] = image
        encoded = t5.encoder(inputs_embeds=embedded, attention_mask=inputs.attention_mask)[0]

        tokens = [self.vlm.tokenization.answer_tokens(answer) for answer in answers]
        losses = encoded.new_zeros(len(rows), len(answers), dtype=torch.float32)
        for length in set(map(len, tokens)):
            alike = [n for n, ids in enumerate(tokens) if len(ids) == length]
            columns, targets = (
                send(values, model.device) for values in (alike, [tokens[n] for n in alike])
            )
            every = torch.arange(len(rows) * len(alike), device=model.device)
            for pairs in every.split(self.pairs_at_once):
                row, answer = pairs // len(alike), pairs % len(alike)
                states = t5.decoder(
                    input_ids=t5.prepare_decoder_input_ids_from_labels(targets[answer]),
                    encoder_hidden_states=encoded[row],
                    encoder_attention_mask=inputs.attention_mask[row],
                    use_cache=False,
                )[0]
                by_token = self._vocabulary.losses(states, targets[answer])
                losses[row, columns[answer]] = by_token.sum(1)
        return np.asarray(losses.cpu())
