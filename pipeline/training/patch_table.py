"""The features of a run's images, and of their augmented views."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from logitbank.cache.features import Features, view_files
from logitbank.pipeline.runtime.device import fits, send


class PatchTable:
    """A GPU holds them if it can. A CPU reads each batch from the files, which runs can share."""

    def __init__(self, files: Sequence[Features], views: int, device: torch.device) -> None:
        by_view = [[file, *map(Features, view_files(file.path, views))] for file in files]
        self._files_of = {key: own for own in by_view for key in own[0].keys}
        self._keys, self._views, self._device = list(self._files_of), views, device
        self._places = {key: n for n, key in enumerate(self._keys)}
        # Every image as it is, and then every image in each view.
        count, self._held = (1 + views) * len(self._keys), None
        size = 4 * count * files[0].patches * files[0].width
        if device.type != "cpu" and fits(size, device):
            self._held = self._read(torch.arange(count))

    def places(self, image_keys: Sequence[str]) -> Tensor:
        return torch.tensor([self._places[key] for key in image_keys])

    def at(self, places: Tensor) -> Tensor:
        if self._held is None:
            return self._read(places)
        return self._held.index_select(0, send(places, self._device))

    def in_any_view(self, places: Tensor) -> Tensor:
        """Each image as it is or in one of its views, all equally likely."""
        if self._views:
            places = places + len(self._keys) * torch.randint(1 + self._views, places.shape)
        return self.at(places)

    def _read(self, places: Tensor) -> Tensor:
        views, numbers = np.divmod(places.numpy(), len(self._keys))
        keys = [self._keys[n] for n in numbers]
        files = [self._files_of[key][view] for key, view in zip(keys, views, strict=True)]
        if len(set(files)) == 1:
            return send(files[0].read(keys), self._device)
        values = [file.read([key]) for file, key in zip(files, keys, strict=True)]
        return send(np.concatenate(values), self._device)
