"""The projection and the token interaction (TIT) that align a reply with the grounding model."""

from torch import Tensor, nn
from torch.nn.functional import gelu

KERNELS = (3, 5)
PROJECTED_SHARE = 0.1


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
        """Rows × tokens × width. Tokens that are not `present` have no effect on those that are."""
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
