"""The baseline scorers. They have the fast ones' weights, kernels, precision and threads."""

from collections.abc import Sequence

import numpy as np
import torch

from logitbank.cache.values import Values
from logitbank.pipeline.data.images import load_image
from logitbank.pipeline.data.rows import Row, pieces
from logitbank.pipeline.teachers.copied_cache_scorer import CopiedCacheScorer
from logitbank.pipeline.vlm.answer_spans import Vocabulary
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.padding import PADDING, padded, summed


class LavisScorer:
    """InstructBLIP as LAVIS's `predict_class` runs it.

    The vision tower, Q-Former and encoder run once a question. The decoder then runs once for each
    of the answers, which are padded to one length, on a copy of the encoder's output.
    """

    def __init__(self, vlm: LoadedVlm, rows_at_once: int, pairs_at_once: int) -> None:
        self.vlm, self.rows_at_once, self.pairs_at_once = vlm, rows_at_once, pairs_at_once
        self._vocabulary = Vocabulary(vlm.model.language_model.lm_head)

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

        targets = padded([self.vlm.tokenization.answer_tokens(a) for a in answers], model.device)
        scale = t5.config.d_model**-0.5 if t5.config.scale_decoder_outputs else 1
        losses = []
        for pairs in torch.arange(len(rows) * len(answers)).split(self.pairs_at_once):
            row, labels = pairs // len(answers), targets[pairs % len(answers)]
            states = t5.decoder(
                input_ids=t5.prepare_decoder_input_ids_from_labels(labels),
                encoder_hidden_states=encoded[row],
                encoder_attention_mask=inputs.attention_mask[row],
                use_cache=False,
            )[0]
            # Padding is not projected onto the vocabulary.
            real = labels != PADDING
            losses.append(summed(self._vocabulary.losses(states[real] * scale, labels[real]), real))
        return np.asarray(torch.cat(losses).view(len(rows), -1).cpu())


def copied_caches(vlm: LoadedVlm, answers: int) -> dict[str, CopiedCacheScorer]:
    """The scorer of other decoder-only models is the trie's baseline, in three batchings."""
    return {f"{n} answers": CopiedCacheScorer(vlm, n) for n in (13, 26, answers)}
