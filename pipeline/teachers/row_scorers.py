"""The scorers that take one row at a time, through the model's stock forward pass."""

import copy
import inspect
import logging
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from logitbank.cache.values import Values
from logitbank.pipeline.data.images.stills import load_image
from logitbank.pipeline.data.rows import Row, pieces
from logitbank.pipeline.runtime.device import fits
from logitbank.pipeline.teachers.base import Teacher
from logitbank.pipeline.vlm.answer_spans import Vocabulary
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.trie import Tokens

PADDING = -100
MOST_ANSWERS = 32
# Answers to test a copied cache with. The first is the shorter, and so is padded.
PROBES = ("a dark spot", "a dark spot on a pale ground")
log = logging.getLogger(__name__)


def padded(answers: Sequence[Tokens], device: torch.device) -> Tensor:
    tokens = [torch.tensor(answer) for answer in answers]
    return pad_sequence(tokens, batch_first=True, padding_value=PADDING).to(device)


def summed(losses: Tensor, real: Tensor) -> Tensor:
    """Each answer's loss, from those of the tokens that `real` marks in the batch."""
    return losses.new_zeros(real.shape).masked_scatter(real, losses).sum(1)


class RowScorer(Teacher):
    def __init__(self, vlm: LoadedVlm) -> None:
        self.vlm = vlm

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        tokens = [self.vlm.tokenization.answer_tokens(answer) for answer in answers]
        asked = (self.vlm.inputs(load_image(row), row.question) for row in rows)
        return torch.stack([self.losses(inputs, tokens) for inputs in asked]).cpu().numpy()

    @abstractmethod
    def losses(self, inputs: Any, answers: Sequence[Tokens]) -> Tensor:
        """Each answer's V after one image and question."""


class PlainScorer(RowScorer):
    """Runs the whole model for each answer. It is slow, and the others are tested against it."""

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


class CopiedCacheScorer(RowScorer):
    """Runs the image and prompt once a question, and copies their cache for each answer.

    Answers of like length go together, so there is little padding.
    """

    def __init__(self, vlm: LoadedVlm, answers_at_once: int | None = None) -> None:
        """Without `answers_at_once`, a pass has as many as there is room for."""
        super().__init__(vlm)
        self.answers_at_once = answers_at_once
        self._output_layer = vlm.model.get_output_embeddings()
        self._vocabulary = Vocabulary(self._output_layer)
        # The BLIP-2 family takes no text without an image, but has a whole language model inside.
        wraps = hasattr(vlm.model.config, "num_query_tokens")
        self._language_model = vlm.model.language_model if wraps else vlm.model
        # transformers renamed this argument within the releases that we support.
        takes = inspect.signature(self._language_model.forward).parameters
        self._argument = "cache" if "cache" in takes else "past_key_values"

    @torch.inference_mode()
    def losses(self, inputs: Any, answers: Sequence[Tokens]) -> Tensor:
        cache = DynamicCache(config=self.vlm.model.config)
        projected: list[Tensor] = []
        with self._output_layer.register_forward_hook(lambda *io: projected.append(io[2].clone())):
            _, logits = self._run(self.vlm.model, inputs, cache, np.s_[0, -1:], project=True)
        first = -logits[0].float().log_softmax(0)
        # Some models scale or cap their logits after that layer, and must then make them too.
        is_bare = torch.equal(logits.float(), projected[0][0].float())
        order, losses = sorted(range(len(answers)), key=lambda n: len(answers[n])), []
        for group in pieces(order, self.answers_at_once or _copies_that_fit(cache)):
            labels = padded([answers[n] for n in group], first.device)
            losses.append(first[labels[:, 0]] + self._rest(cache, labels, is_bare))
        return torch.cat(losses)[np.argsort(order).tolist()]

    def difference_from_plain(self) -> float:
        """How far its V is from the plain scorer's on a made-up row, as some caches misbehave."""
        inputs = self.vlm.inputs(Image.radial_gradient("L").convert("RGB"), "What is this?")
        answers = [self.vlm.tokenization.answer_tokens(answer) for answer in PROBES]
        expected = PlainScorer(self.vlm).losses(inputs, answers[:1])
        return abs(self.losses(inputs, answers)[0] - expected[0]).item()

    def _rest(self, prompt: DynamicCache, labels: Tensor, is_bare: bool) -> Tensor | float:
        """The loss of all but the first token."""
        if labels.shape[1] == 1:
            return 0.0
        cache, real = copy.deepcopy(prompt), labels[:, 1:] != PADDING
        cache.reorder_cache(labels.new_zeros(len(labels)))
        inputs, wanted = {"input_ids": labels[:, :-1].clamp(min=0)}, labels[:, 1:][real]
        states, logits = self._run(self._language_model, inputs, cache, real, project=not is_bare)
        if is_bare:
            return summed(self._vocabulary.losses(states, wanted), real)
        return summed(cross_entropy(logits.float(), wanted, reduction="none"), real)

    def _run(
        self, model: Any, inputs: Any, cache: DynamicCache, places: Any, project: bool
    ) -> tuple[Tensor, Tensor]:
        """The last hidden states at these places, and if `project` the model's logits for them."""
        states = []

        def narrow(_: Any, given: tuple[Tensor]) -> Tensor:
            states.append(given[0][places])
            return states[0][None, : None if project else 0]

        inputs = {name: value for name, value in inputs.items() if name != "labels"}
        with self._output_layer.register_forward_pre_hook(narrow):
            logits = model(**inputs, **{self._argument: cache}, use_cache=True).logits
        return states[0], logits[0]


def copied_cache_or_plain(vlm: LoadedVlm, name: str, tolerance: float) -> RowScorer:
    """The copied-cache scorer if it agrees with the plain one on this model, else the plain one."""
    try:
        scorer = CopiedCacheScorer(vlm)
        if (difference := scorer.difference_from_plain()) <= tolerance:
            return scorer
        cause = f"that moves its scores by {difference:.2g} nats"
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:200]
    log.warning("%s gets the slow, plain scorer, as its cache cannot be reused (%s).", name, cause)
    return PlainScorer(vlm)


def _copies_that_fit(cache: DynamicCache) -> int:
    """How many copies of the cache fit in memory. A large model's can take gigabytes each."""
    parts = [p for layer in cache.layers for p in vars(layer).values() if isinstance(p, Tensor)]
    size, device = sum(part.nbytes for part in parts), parts[0].device
    return next((n for n in range(MOST_ANSWERS, 1, -1) if fits(n * size, device)), 1)
