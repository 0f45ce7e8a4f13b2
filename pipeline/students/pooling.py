"""The default student: attention pooling over the image's patches, guided by the question."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, gelu, layer_norm

from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.settings import StudentSettings
from logitbank.pipeline.students.asked import Asked
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.pooling_gradients import Attend, SumPieces
from logitbank.pipeline.students.questions import question_features
from logitbank.pipeline.students.swapped_words import swapped_words
from logitbank.pipeline.students.top import Top
from logitbank.pipeline.students.word_order import ORDER_WIDTH, placed_words
from logitbank.pipeline.students.words import BUCKETS, bucket_of, hashed_words

WORD_WIDTH = 32
# The coordinates run from minus this to this, so that two numbers count beside hundreds.
REACH = 4.0
# The least that a feature is divided by, as a share of the features' mean spread.
LEAST_SPREAD = 0.1
# The weight of all the words' order, where that of the swapped words has 1. With much more, the
# student learns free text by heart, and answers fewer rephrased questions.
USUAL_ORDER = 0.1


def coordinates(patches: int) -> Tensor:
    """Each patch's y and x, as patches × 2. The patches fill the smallest square row by row."""
    side, places = math.isqrt(patches - 1) + 1, torch.arange(patches)
    return torch.linspace(-REACH, REACH, side)[torch.stack([places // side, places % side], 1)]


def _normalised(values: Tensor) -> Tensor:
    return layer_norm(values, values.shape[-1:])


class OrderGain(nn.Module):
    """A factor for each pooled feature, from the order of the question's words.

    It multiplies what is seen, because another order usually turns an answer about the image
    around. Added to the question's vector, it would take a small task too long to learn that.
    """

    swapped: Tensor  # whether training rows have shown that each bucket's place matters

    def __init__(self, width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(ORDER_WIDTH, width, bias=False)
        self.register_buffer("swapped", torch.zeros(BUCKETS, dtype=torch.bool))
        self._draw_weights()
        self._known: dict[str, Tensor] = {}  # the codes of the questions that training has met

    def adapt_to_rows(self, rows: Sequence[Row]) -> None:
        self.swapped[[bucket_of(word) for word in swapped_words(rows)]] = True
        self._known.clear()
        if not self.projection.weight.any():
            self._draw_weights()

    def forward(self, words: Tensor, texts: Sequence[str] = ()) -> Tensor:
        """Given the questions' `texts`, it works out the code of each only once."""
        if texts and all(text in self._known for text in texts):
            return 1 + self.projection(torch.stack([self._known[text] for text in texts]))
        order = placed_words(words, self.swapped[words])
        codes = order + USUAL_ORDER * placed_words(words, words > 0)
        for text, code in zip(texts, codes, strict=True) if texts else ():
            self._known[text] = code.clone()
        return 1 + self.projection(codes)

    def _draw_weights(self) -> None:
        nn.init.normal_(self.projection.weight, std=ORDER_WIDTH**-0.5)

    def _load_from_state_dict(self, weights: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """Weights from before there was a gain get zeros, which leave their logits as they were."""
        self._known.clear()
        for name, values in self.state_dict(prefix=prefix).items():
            weights.setdefault(name, torch.zeros_like(values))
        super()._load_from_state_dict(weights, prefix, *rest)


class PoolingStudent(Student):
    has_plain_layers = True
    # Whether it trains with the gradients that are written by hand. `speed_up` sets it.
    is_quick = False
    coordinates: Tensor

    def __init__(
        self,
        settings: StudentSettings,
        patches: int,
        features: int,
        answers: Sequence[str],
        question_width: int = 0,
    ) -> None:
        super().__init__(settings.width, answers)
        width, self.dropout = settings.width, settings.dropout
        self.pieces = nn.EmbeddingBag(BUCKETS, WORD_WIDTH, mode="sum", padding_idx=0)
        # Small, so that a piece which training never met says almost nothing.
        nn.init.normal_(self.pieces.weight, std=0.02)
        self.word_projection = nn.Linear(WORD_WIDTH, width)
        self.question_projection = nn.Linear(question_width, width) if question_width else None
        self.patch_projection, self.place_projection = (nn.Linear(n, width) for n in (features, 2))
        self.register_buffer("coordinates", coordinates(patches), persistent=False)
        self.scale_and_shift = nn.Linear(width, 2 * width)
        self.attention = nn.Linear(width, settings.heads)
        inputs = [(settings.heads + 1) * width, *(settings.layers - 1) * [width]]
        self.hidden = nn.ModuleList(nn.Linear(size, width) for size in inputs)
        self.order = OrderGain(width)

    def adapt_to_rows(self, rows: Sequence[Row]) -> None:
        self.order.adapt_to_rows(rows)

    def represent(self, patches: Tensor, questions: Sequence[str]) -> Tensor:
        return self.represent_frames(Asked(patches, questions))[0]

    def represent_frames(self, asked: Asked) -> tuple[Tensor, Tensor]:
        """Each frame is projected only once, as that is most of the work.

        The attention is that of the first half of the heads, which boxes guide.
        """
        seen, kept = self._projected(asked.frame_patches)
        state, attention = self._pooled(seen, asked)
        guided = attention[:, : math.ceil(attention.shape[1] / 2)]
        if kept is None:
            return state, guided
        every = guided.new_zeros(*guided.shape[:2], len(self.coordinates))
        return state, every.scatter(2, asked.of_rows(kept)[:, None].expand_as(guided), guided)

    def _projected(self, patches: Tensor) -> tuple[Tensor, Tensor | None]:
        """The frames' projected patches, and which ones those are if some were dropped."""
        if not (self.training and self.dropout):
            places = self.place_projection(self.coordinates.expand(patches.shape[0], -1, -1))
            return self.patch_projection(self._encoded(patches)) + places, None
        # Dropped patches are left out, which saves their work. A top's work is far more, so it
        # has them dropped twice over.
        share = (1 - self.dropout) ** (2 if isinstance(self.encoder_top, Top) else 1)
        kept = torch.rand_like(patches[..., 0]).argsort(1)[:, : math.ceil(patches.shape[1] * share)]
        frames = torch.arange(len(patches), device=patches.device)[:, None]
        chosen = patches.flatten(0, 1).index_select(0, (frames * patches.shape[1] + kept).flatten())
        # A dropped feature goes from all of a frame's patches.
        features = dropout(torch.ones_like(patches[:, :1]), self.dropout)
        seen = self.patch_projection(self._encoded(chosen.unflatten(0, kept.shape)).mul_(features))
        return seen + self.place_projection(self.coordinates[kept]), kept

    def _encoded(self, patches: Tensor) -> Tensor:
        if isinstance(self.encoder_top, Top):
            return _normalised(self.encoder_top(patches))
        return _normalised(self.standardised(patches))

    def _pooled(self, seen: Tensor, rows: Asked) -> tuple[Tensor, Tensor]:
        questions, is_quick = rows.questions, self.is_quick and self.training
        pieces = hashed_words(questions, seen.device)
        flat = pieces.flatten(1)
        words = SumPieces.apply(flat, self.pieces.weight) if is_quick else self.pieces(flat)
        asked = self.word_projection(_normalised(words))
        if self.question_projection:
            asked = asked + self.question_projection(_normalised(question_features(questions)))
        asked = gelu(asked)
        guide = self.scale_and_shift(asked)
        if is_quick:
            scoring = self.attention.weight, self.attention.bias
            pooled, attention = Attend.apply(seen, rows.frame_numbers(), guide, *scoring)
        else:
            pooled, attention = self._attended(rows.of_rows(seen), guide)
        gain = self.order(pieces[..., 0], questions if is_quick else ())
        pooled = (pooled * gain[:, None]).flatten(1)
        state = torch.cat([dropout(pooled, self.dropout, self.training), asked], dim=1)
        for layer in self.hidden:
            state = dropout(gelu(layer(state)), self.dropout, self.training)
        return state, attention

    def _attended(self, seen: Tensor, guide: Tensor) -> tuple[Tensor, Tensor]:
        """What each head pools and where it looks, once the question has scaled and shifted."""
        scale, shift = guide[:, None].chunk(2, dim=2)
        seen = gelu(torch.addcmul(shift, seen, 1 + scale))
        attention = self.attention(seen).mT.softmax(2)
        return attention @ seen, attention


class StandardisedStudent(PoolingStudent):
    """The pooling student on standardised features, which set similar images further apart.

    A top needs its trunk's states as they are, so with one only an analytic head gets these.
    """

    has_plain_layers = True
    centre: Tensor
    spread: Tensor

    def __init__(
        self,
        settings: StudentSettings,
        patches: int,
        features: int,
        answers: Sequence[str],
        question_width: int = 0,
    ) -> None:
        super().__init__(settings, patches, features, answers, question_width)
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))

    def adapt_to_frames(self, patches: Tensor) -> None:
        spread, centre = torch.std_mean(patches.flatten(0, 1), dim=0, correction=0)
        self.centre.copy_(centre)
        # Or a feature that is silent in these images would drown the rest in a later one.
        self.spread.copy_(spread.clamp(min=LEAST_SPREAD * spread.mean()).clamp(min=1e-6))

    def standardised(self, patches: Tensor) -> Tensor:
        return (patches - self.centre) / self.spread
