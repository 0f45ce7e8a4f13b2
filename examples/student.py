"""A student of your own. Copy it into a project's students/, and set `student.kind: conv-gru`."""

import math

import torch
from torch import nn

from logitbank.pipeline.settings import Count, Dropout
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.questions import question_features
from logitbank.pipeline.students.words import BUCKETS, hashed_words


class ConvGru(Student):
    kind = "conv-gru"

    class Settings(Student.Settings):
        width: Count = 96
        dropout: Dropout = 0.1

    def __init__(self, settings, patches, features, answers, question_width):
        super().__init__(settings.width, answers)  # makes the head, which takes this width
        width, self.side = settings.width, math.isqrt(patches)
        self.norm = nn.LayerNorm(features)
        self.see = nn.Sequential(
            nn.Conv2d(features, width, 3, padding=1),
            nn.GELU(),
            nn.Flatten(),
            nn.Dropout(settings.dropout),
            nn.Linear(patches * width, width),
        )
        self.pieces = nn.Embedding(BUCKETS, width, padding_idx=0)
        self.read = nn.GRU(width, width, batch_first=True)
        self.text = nn.Linear(question_width, width) if question_width else None

    def represent(self, patches, questions):
        seen = self.see(self.norm(patches).mT.unflatten(2, (self.side, self.side)))
        pieces = hashed_words(questions, patches.device)  # rows × words × pieces, padded with 0
        states, _ = self.read(self.pieces(pieces).mean(2))
        is_word = pieces[..., :1] > 0
        asked = (states * is_word).sum(1) / is_word.sum(1)
        if self.text:
            asked = asked + self.text(question_features(questions))
        return torch.tanh(seen * (1 + asked) + asked)
