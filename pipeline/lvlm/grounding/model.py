"""The projection and the token interaction (TIT) that align a reply with the grounding model."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, layer_norm, pad

from logitbank.pipeline.data.boxes import giou
from logitbank.pipeline.lvlm.settings import GroundingSettings
from logitbank.pipeline.portable.words import words_of
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.students.words import BUCKETS, hashed_words

KERNELS = (3, 5)
PROJECTED_SHARE = 0.1
WORD_POSITIONS = 64
REPLY_WORDS = 25


class Alignment(nn.Module):
    """A residual projection, and then focal modulation along the reply's tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, width)
        self.split = nn.Linear(width, 2 * width + len(KERNELS) + 1)
        self.levels = nn.ModuleList(
            nn.Conv1d(width, width, size, padding="same", groups=width, bias=False)
            for size in KERNELS
        )
        self.modulate = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        """Aligned tokens, rows × tokens × width. Those not `present` affect no others."""
        width, present = tokens.shape[-1], present[..., None]
        tokens = tokens + PROJECTED_SHARE * self.project(tokens)
        query, context, gates = self.split(tokens).split([width, width, len(KERNELS) + 1], dim=-1)
        contexts = []
        for level in self.levels:
            context = gelu(level((context * present).mT).mT)
            contexts.append(context)
        count = present.sum(1, keepdim=True).clamp(min=1)
        contexts.append(gelu((context * present).sum(1, keepdim=True) / count))
        gathered = sum(gates[..., n, None] * context for n, context in enumerate(contexts))
        return self.out(query * self.modulate(gathered))


class CoAttention(nn.Module):
    """Layers in which the text attends to itself, and the patches to themselves and the text."""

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
    """A gated mix of text and patches. `flat` has one gate a row, as in the paper."""

    def __init__(self, tokens: int, width: int, flat: bool) -> None:
        super().__init__()
        self.size = tokens * width if flat else width
        self.text, self.patches = (nn.Linear(self.size, self.size, bias=False) for _ in range(2))
        self.gate = nn.Linear(2 * self.size, 1, bias=False)

    def forward(self, text: Tensor, patches: Tensor) -> Tensor:
        """The mix, which like both streams is rows × tokens × width."""
        said = self.text(text.reshape(len(text), -1, self.size)).tanh()
        seen = self.patches(patches.reshape(len(text), -1, self.size)).tanh()
        gate = self.gate(torch.cat([said, seen], dim=-1)).sigmoid()
        return (gate * said + (1 - gate) * seen).view_as(patches)


def new_vit(settings: GroundingSettings, config: dict[str, Any] | None) -> Any:
    """A ViT with random weights, of a saved `config` or else of the settings' sizes."""
    sizes = {
        "model_type": "vit",
        "hidden_size": settings.width,
        "intermediate_size": 4 * settings.width,
        "num_attention_heads": settings.heads,
        "num_hidden_layers": settings.encoder_layers,
    }
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config or sizes))


class Grounder(nn.Module):
    """CAT-ViL. Without co-attention it is GVLE, and with the alignment it is Surgical-LVLM's."""

    def __init__(
        self, settings: GroundingSettings, design: str, shape: Sequence[int], answers: int, vit: Any
    ) -> None:
        super().__init__()
        (patches, features), width = shape, settings.width
        self.pieces = nn.EmbeddingBag(BUCKETS, width, mode="sum", padding_idx=0)
        self.word_positions = nn.Embedding(WORD_POSITIONS, width)
        self.kinds = nn.Embedding(2, width)
        for table in (self.pieces, self.word_positions, self.kinds):
            nn.init.normal_(table.weight, std=0.02)
        self.word_norm = nn.LayerNorm(width)
        self.project = nn.Linear(features, width)
        # A flat gate has weights of its own for each place, and so needs no positions.
        flat = settings.gate == "flat"
        self.patch_positions = nn.Parameter(0.02 * torch.randn(1 if flat else patches, width))
        self.place = None if flat else nn.Linear(2, width)
        self.fusion = GatedFusion(patches, width, flat)
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(settings.dropout)
        self.blocks = next(part for part in vit.modules() if isinstance(part, nn.ModuleList))
        self.last_norm = vit.layernorm
        self.class_head = nn.Linear(width, answers)
        hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.ReLU())]
        self.box_head = nn.Sequential(*hidden, nn.Linear(width, 4))
        self.pointer = nn.Linear(width, 1) if settings.readout == "pointer" else None
        # Last, so that with one seed the designs start alike in all that they share.
        self.coattention = None if design == "gvle" else CoAttention(settings)
        self.alignment = Alignment(width) if design == "aligned" else None
        side = math.isqrt(patches)
        steps = (torch.arange(side) + 0.5) / side
        self.centres = nn.Buffer(torch.cartesian_prod(steps, steps).flip(1), persistent=False)

    def forward(
        self, patches: Tensor, questions: Sequence[str], replies: Sequence[str]
    ) -> tuple[Tensor, Tensor]:
        """Logits, and boxes as centre, width and height. An empty reply is none."""
        text, present = self._text(questions, replies)
        seen = self.dropout(layer_norm(patches, patches.shape[-1:]))
        seen = self.project(seen) + self.patch_positions
        if self.place:
            seen = seen + self.place(4 * self.centres - 2)
        if self.coattention:
            text, seen = self.coattention(text, present, seen)
        # The fusion pairs each patch with a word, so the text is filled up or cut to their number.
        text = pad(text * present[..., None], (0, 0, 0, seen.shape[1] - text.shape[1]))
        tokens = self.dropout(self.norm(self.fusion(text, seen)))
        for block in self.blocks:
            tokens = block(tokens)
        tokens = self.last_norm(tokens)
        return self.class_head(tokens.mean(1)), self._box(tokens)

    def _text(self, questions: Sequence[str], replies: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The reply's words and then the question's, and which of them are not padding."""
        said, device = [words_of(r)[:REPLY_WORDS] for r in replies], self.centres.device
        texts = [" ".join([*words, q]) for words, q in zip(said, questions, strict=True)]
        pieces = hashed_words(texts, device)
        present, lengths = pieces[..., 0] > 0, send([[len(words)] for words in said], device)
        places = torch.arange(present.shape[1], device=device)
        is_reply = places < lengths
        places = torch.where(is_reply, places, places - lengths).clamp(max=WORD_POSITIONS - 1)
        words = self.pieces(pieces.flatten(0, 1)).unflatten(0, present.shape)
        words = self.word_norm(words + self.word_positions(places) + self.kinds(is_reply.long()))
        if self.alignment:
            words = torch.where(is_reply[..., None], self.alignment(words, is_reply), words)
        return words, present

    def _box(self, tokens: Tensor) -> Tensor:
        if not self.pointer:
            return self.box_head(tokens.mean(1)).sigmoid()
        # Each patch proposes a box around itself, and the pointer weighs the proposals.
        proposed = (self.box_head(tokens) + pad(self.centres.logit(), (0, 2), value=-1)).sigmoid()
        return (self.pointer(tokens).softmax(1) * proposed).sum(1)


def corners(centred: Tensor) -> Tensor:
    middle, sides = centred.chunk(2, dim=-1)
    return torch.cat([middle - sides / 2, middle + sides / 2], dim=-1)


def grounding_loss(logits: Tensor, boxes: Tensor, labels: Tensor, truth: Tensor) -> Tensor:
    """CE + L1 + (1 − GIoU). `truth` has corners, or NaN for a row that teaches only its answer."""
    known, truth = ~truth[:, 0].isnan(), truth.nan_to_num()
    low, high = truth.chunk(2, dim=-1)
    l1 = (boxes - torch.cat([(low + high) / 2, high - low], dim=-1)).abs().sum(-1)
    by_row = (l1 + 1 - giou(corners(boxes), truth)) * known
    return cross_entropy(logits, labels) + by_row.sum() / known.sum().clamp(min=1)
