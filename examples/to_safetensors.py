"""Convert a model of timm or open_clip that has pickled weights: `to_safetensors.py NAME FOLDER`.

logitbank never loads a pickle. This script does, so run it only on a model that you trust.
"""

import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

# Each library's pickled weights, and the name under which it looks for safetensors.
NAMES = {
    "open_clip_pytorch_model.bin": "open_clip_model.safetensors",
    "pytorch_model.bin": "model.safetensors",
}


def main(name: str, out: str) -> None:
    """`name` is a hub name, or else `out` itself, if the model is already in that folder."""
    if name != out:
        wanted = ["*.json", "*.txt", "*.model", *NAMES]
        snapshot_download(name, local_dir=out, allow_patterns=wanted)
    if not (found := [file for file in NAMES if Path(out, file).exists()]):
        sys.exit(f"{name} has neither {' nor '.join(NAMES)}.")
    for file in found:
        weights = torch.load(Path(out, file), map_location="cpu", weights_only=True)
        # Copies, as safetensors takes no weights that share their memory.
        copies = {key: value.contiguous().clone() for key, value in weights.items()}
        save_file(copies, Path(out, NAMES[file]))


if __name__ == "__main__":
    main(*sys.argv[1:])
