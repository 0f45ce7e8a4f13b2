"""Text in a method's state, which holds only tensors."""

import json
from typing import Any

import torch
from torch import Tensor


def pack(value: object) -> Tensor:
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def unpack(tensor: Tensor) -> Any:
    return json.loads(bytes(tensor.tolist()))
