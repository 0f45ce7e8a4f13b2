"""The machine: devices, kernels, workers, progress, and pretrained models' files."""
