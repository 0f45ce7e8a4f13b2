"""The baseline scorers. They have the fast ones' weights, kernels, precision and threads."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from logitbank.cache.values import Values
from logitbank.pipeline.data.images import load_image
from logitbank.pipeline.data.rows import Row, pieces
from logitbank.pipeline.vlm.answer_spans import Vocabulary
from logitbank.pipeline.vlm.model import LoadedVlm

PADDING = -100


def _summed(vocabulary: Vocabulary, states: Tensor, labels: Tensor) -> Tensor:
    """Each answer's loss. Padding is not projected onto the vocabulary."""
    real, by_token = labels != PADDING, torch.zeros_like(labels, dtype=torch.float32)
    own = vocabulary.logits(states[real], labels[real])
    by_token[real] = vocabulary.log_totals(states[real]) - own
    return by_token.sum(1)


def _padded(answers: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    tokens = [torch.tensor(answer) for answer in answers]
    return pad_sequence(tokens, batch_first=True, padding_value=PADDING).to(device)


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

        targets = _padded([self.vlm.tokenization.answer_tokens(a) for a in answers], model.device)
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
            losses.append(_summed(self._vocabulary, states * scale, labels))
        return np.asarray(torch.cat(losses).view(len(rows), -1).cpu())


class CopiedCacheScorer:
    """A decoder-only model: the image and prompt once a question, and their cache for each answer.

    Answers of like length go together, so there is little padding.
    """

    def __init__(self, vlm: LoadedVlm, answers_at_once: int) -> None:
        self.vlm, self.answers_at_once = vlm, answers_at_once
        self._vocabulary = Vocabulary(vlm.model.get_output_embeddings())
        # transformers renamed this argument within the releases that we support.
        takes = inspect.signature(vlm.model.get_decoder().forward).parameters
        self._argument = "cache" if "cache" in takes else "past_key_values"

    @torch.inference_mode()
    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        tokens = [self.vlm.tokenization.answer_tokens(answer) for answer in answers]
        order = sorted(range(len(answers)), key=lambda n: len(tokens[n]))
        losses = []
        for row in rows:
            inputs = self.vlm.inputs(load_image(row), row.question)
            cache = DynamicCache(config=self.vlm.model.config)
            last = self.vlm.model.model(**inputs, **self._using(cache))[0][0, -1]
            first = -self.vlm.model.get_output_embeddings()(last[None])[0].float().log_softmax(0)
            for group in pieces(order, self.answers_at_once):
                labels = _padded([tokens[n] for n in group], last.device)
                losses.append(first[labels[:, 0]] + self._rest(cache, labels))
        return torch.cat(losses).view(len(rows), -1).cpu().numpy()[:, np.argsort(order)]

    def _rest(self, prompt: DynamicCache, labels: Tensor) -> Tensor:
        cache = copy.deepcopy(prompt)
        cache.batch_repeat_interleave(len(labels))
        places = torch.arange(labels.shape[1] - 1, device=labels.device)
        positions = prompt.get_seq_length() + places
        # Qwen-VL's image takes fewer positions than it has tokens.
        positions = positions + getattr(self.vlm.model.model, "rope_deltas", 0)
        states = self.vlm.model.get_decoder()(
            input_ids=labels[:, :-1].clamp(min=0),
            position_ids=positions.expand(len(labels), -1),
            **self._using(cache),
        )[0]
        return _summed(self._vocabulary, states, labels[:, 1:])

    def _using(self, cache: DynamicCache) -> dict[str, Any]:
        return {self._argument: cache, "use_cache": True}
