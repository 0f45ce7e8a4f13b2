"""CAT-ViL's embedding: co-attention between the text and the patches, and their gated fusion."""

import torch
from torch import Tensor, nn

from logitbank.pipeline.lvlm.settings import GroundingSettings


class CoAttention(nn.Module):
    """The text attends to itself. The patches attend to themselves, and then to the final text."""

    def __init__(self, settings: GroundingSettings) -> None:
        super().__init__()
        sizes = settings.width, settings.heads, settings.width, settings.dropout
        depth = range(settings.coattention_layers)
        self.text = nn.ModuleList(
            nn.TransformerEncoderLayer(*sizes, batch_first=True) for _ in depth
        )
        self.guided = nn.ModuleList(
            nn.TransformerDecoderLayer(*sizes, batch_first=True) for _ in depth
        )

    def forward(self, text: Tensor, present: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        for layer in self.text:
            text = layer(text, src_key_padding_mask=~present)
        for layer in self.guided:
            patches = layer(patches, text, memory_key_padding_mask=~present)
        return text, patches


class GatedFusion(nn.Module):
    """`flat` takes each stream as one long vector, with one gate a row, as in the paper."""

    def __init__(self, tokens: int, width: int, flat: bool) -> None:
        super().__init__()
        self.size = tokens * width if flat else width
        self.text, self.patches = (nn.Linear(self.size, self.size, bias=False) for _ in range(2))
        self.gate = nn.Linear(2 * self.size, 1, bias=False)

    def forward(self, text: Tensor, patches: Tensor) -> Tensor:
        """Both are rows × tokens × width, and so is the result."""
        said = self.text(text.reshape(len(text), -1, self.size)).tanh()
        seen = self.patches(patches.reshape(len(text), -1, self.size)).tanh()
        gate = self.gate(torch.cat([said, seen], dim=-1)).sigmoid()
        return (gate * said + (1 - gate) * seen).view_as(patches)
