"""The light student: a small transformer over the question's words and the image's patches."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad, scaled_dot_product_attention

from logitbank.pipeline.settings import StudentSettings
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.questions import question_features
from logitbank.pipeline.students.words import BUCKETS, hashed_words

# Later words share the last position, so no question is cut short.
WORD_POSITIONS = 64


def _places(tokens: Tensor) -> Tensor:
    """The tokens' positions, repeated for each row so that the rows' gradients stay apart."""
    return torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape[0], -1)


class TransformerLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor, present: Tensor, keep: int | None = None) -> Tensor:
        """The new states of the first `keep` tokens, or of all."""
        projected = self.project(tokens).unflatten(-1, (3, self.heads, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)
        mixed = scaled_dot_product_attention(
            queries[:, :, :keep], keys, values, present[:, None, None]
        )
        tokens = tokens[:, :keep] + self.merge(mixed.transpose(1, 2).flatten(2))
        return tokens + self.feed_forward(tokens)


class LightStudent(Student):
    has_plain_layers = True

    def __init__(
        self,
        settings: StudentSettings,
        patches: int,
        features: int,
        answers: Sequence[str],
        question_width: int = 0,
    ) -> None:
        super().__init__(settings.width, answers)
        width = settings.width
        self.pieces = nn.EmbeddingBag(BUCKETS, width, mode="sum", padding_idx=0)
        # Small, so that a piece which training never met says almost nothing.
        nn.init.normal_(self.pieces.weight, std=0.02)
        self.word_positions = nn.Embedding(WORD_POSITIONS, width)
        nn.init.normal_(self.word_positions.weight, std=0.02)
        self.patch_projection = nn.Linear(features, width)
        self.patch_positions = nn.Embedding(patches, width)
        nn.init.normal_(self.patch_positions.weight, std=0.5)
        self.dropout = nn.Dropout(settings.dropout)
        self.blocks = nn.ModuleList(
            TransformerLayer(width, settings.heads) for _ in range(settings.layers)
        )
        self.norm = nn.LayerNorm(width)
        self.question_projection = nn.Linear(question_width, width) if question_width else None

    def represent(self, patches: Tensor, questions: Sequence[str]) -> Tensor:
        pieces = hashed_words(questions, patches.device)
        is_word = pieces[..., 0] > 0
        words = self.pieces(pieces.flatten(0, 1)).unflatten(0, is_word.shape)
        words = words + self.word_positions(_places(words).clamp(max=WORD_POSITIONS - 1))
        # The answer is read from a token that starts as the whole question, and so knows from
        # the first layer which patches to look at.
        lengths = is_word.sum(1)[:, None, None]
        gist = (words * is_word[..., None]).sum(1, keepdim=True) / lengths.sqrt()
        seen = self.patch_projection(layer_norm(patches, patches.shape[-1:]))
        seen = seen + self.patch_positions(_places(seen))

        # As loud as the patches, or the image alone comes to decide which kind of answer is given.
        gist, words = (layer_norm(t, t.shape[-1:]) for t in (gist, words))
        if self.question_projection:
            encoded = question_features(questions)[:, None]
            gist = gist + self.question_projection(layer_norm(encoded, encoded.shape[-1:]))
        tokens = self.dropout(torch.cat([gist, seen, words], dim=1))
        present = pad(is_word, (1 + seen.shape[1], 0), value=True)
        *inner, last = self.blocks
        for block in inner:
            tokens = block(tokens, present)
        return self.norm(last(tokens, present, keep=1)[:, 0])
