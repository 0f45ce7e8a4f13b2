"""Where tensors live, and which kernels multiply them."""

import platform

import torch
from torch import Tensor, nn


def best_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # cuDNN would round float32 convolutions to 10 bits, and a GPU's scores must match a laptop's.
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda")


class OneDnnLinear(nn.Linear):
    """The same float32 product by oneDNN, which uses AVX-512 on AMD processors. MKL does not."""

    def forward(self, inputs: Tensor) -> Tensor:
        flat = inputs.reshape(-1, self.in_features).to_mkldnn()
        return super().forward(flat).to_dense().reshape(*inputs.shape[:-1], self.out_features)


def use_fast_products(model: nn.Module) -> nn.Module:
    """Switch a frozen model's float32 layers on an x86 CPU to oneDNN."""
    if platform.machine() == "x86_64" and torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if (
                type(layer) is nn.Linear
                and layer.weight.is_cpu
                and layer.weight.dtype == torch.float32
            ):
                layer.__class__ = OneDnnLinear
    return model
