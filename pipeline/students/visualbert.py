"""The students of the LMT++ paper: VisualBERT from random weights, and its ResMLP variant."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from logitbank.pipeline.settings import StudentSettings
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.words import BUCKETS, hashed_words

# The text's length, with the pooled token first. A longer question is cut, as in the paper.
TOKENS = 25


class VisualBertStudent(Student):
    """VisualBERT as published: every patch has position 0, so it cannot tell where things are."""

    has_plain_layers = True

    def __init__(
        self,
        settings: StudentSettings,
        patches: int,
        features: int,
        answers: Sequence[str],
        question_width: int = 0,
    ) -> None:
        """As published, it learns its own words, and reads no text encoder's features."""
        from transformers import VisualBertConfig, VisualBertModel

        super().__init__(settings.width, answers)
        config = VisualBertConfig(
            vocab_size=BUCKETS,
            pad_token_id=0,
            hidden_size=settings.width,
            intermediate_size=settings.width * 3 // 2,
            num_hidden_layers=settings.layers,
            num_attention_heads=settings.heads,
            visual_embedding_dim=features,
            hidden_dropout_prob=settings.dropout,
            attention_probs_dropout_prob=settings.dropout,
        )
        self.bert = VisualBertModel(config)

    def represent(self, patches: Tensor, questions: Sequence[str]) -> Tensor:
        pieces = hashed_words(questions, patches.device)
        pieces = pad(pieces, (0, 0, 1, TOKENS - 1 - pieces.shape[1]))
        present = pad(pieces[:, 1:, 0] > 0, (1, 0), value=True)
        words = self.bert.embeddings.word_embeddings(pieces).sum(2)
        places = torch.arange(TOKENS, device=patches.device).expand(words.shape[0], -1)
        seen = torch.ones(patches.shape[:2], dtype=torch.long, device=patches.device)
        return self.bert(
            inputs_embeds=words / (pieces > 0).sum(2, keepdim=True).clamp(min=1).sqrt(),
            attention_mask=present.long(),
            position_ids=places,
            token_type_ids=torch.zeros_like(places),
            visual_embeds=patches,
            visual_attention_mask=seen,
            visual_token_type_ids=seen,
        ).pooler_output


class ResMlp(nn.Module):
    """A ResMLP block, in place of a layer's feed-forward part. It mixes tokens, so sees order."""

    def __init__(self, width: int, tokens: int) -> None:
        super().__init__()
        self.mix, self.mixed_norm = nn.Linear(tokens, tokens), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        self.norm = nn.LayerNorm(width)

    def forward(self, _intermediate: Tensor, states: Tensor) -> Tensor:
        states = self.mixed_norm(states + self.mix(states.mT).mT)
        return self.norm(states + self.mlp(states))


class ResMlpStudent(VisualBertStudent):
    has_plain_layers = True

    def __init__(
        self,
        settings: StudentSettings,
        patches: int,
        features: int,
        answers: Sequence[str],
        question_width: int = 0,
    ) -> None:
        super().__init__(settings, patches, features, answers)
        for layer in self.bert.encoder.layer:
            layer.intermediate, layer.output = (
                nn.Identity(),
                ResMlp(settings.width, TOKENS + patches),
            )
