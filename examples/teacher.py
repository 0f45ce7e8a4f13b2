"""A teacher of your own. Copy it into a project's teachers/, and set `teacher.model: teacher`.

It stands in for any model that you have: it scores an answer by how well the image's colours
match weights that it keeps for that answer's words.
"""

import zlib
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image
from safetensors.torch import load_file

WEIGHTS = Path(__file__).with_name("teacher.safetensors")
BUCKETS, SIDE = 256, 4


class Colours(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = torch.nn.Embedding(BUCKETS, 3 * SIDE * SIDE)

    def forward(
        self, images: list[Image], questions: list[str], answers: list[str]
    ) -> torch.Tensor:
        """One logit for each row and answer. Row n is `images[n]` with `questions[n]`."""
        small = np.stack([image.resize((SIDE, SIDE)) for image in images])
        colours = torch.tensor(small).flatten(1) / 255 - 0.5
        asked = torch.stack([self.embed(question) for question in questions])
        return (colours * asked) @ torch.stack([self.embed(answer) for answer in answers]).T

    def embed(self, text: str) -> torch.Tensor:
        buckets = [zlib.crc32(word.encode()) % BUCKETS for word in text.lower().split()]
        return self.words(torch.tensor(buckets)).mean(0)


def load() -> Colours:
    """logitbank calls this. Whatever the teacher then holds is part of its fingerprint."""
    teacher = Colours()
    if WEIGHTS.exists():
        teacher.load_state_dict(load_file(WEIGHTS))
    return teacher
