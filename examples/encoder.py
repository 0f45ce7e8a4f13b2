"""An encoder of your own. Copy it into a project's encoders/, and set `features.encoder: encoder`.

It stands in for any network that you have: two convolutions, with weights from a file beside it.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

WEIGHTS = Path(__file__).with_name("encoder.safetensors")


class Convolutions(nn.Module):
    image_size = 128  # the side that it was trained for, or its height and width
    image_mean, image_std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.GELU(), nn.Conv2d(16, 32, 4, 4))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """From images × 3 × height × width to images × features × rows × columns."""
        return self.layers(pixels)


def load() -> Convolutions:
    """logitbank calls this. Whatever the encoder then holds is part of its fingerprint."""
    encoder = Convolutions()
    if WEIGHTS.exists():
        encoder.load_state_dict(load_file(WEIGHTS))
    return encoder
