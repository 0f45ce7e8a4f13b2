"""The features of a run's images, and of their augmented views."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from logitbank.cache.features import Features, view_files
from logitbank.pipeline.runtime.device import fits, send


class PatchTable:
    """Features too large for the device stay in their files, and are sent a batch at a time."""

    def __init__(self, files: Sequence[Features], views: int, device: torch.device) -> None:
        by_view = [[file, *map(Features, view_files(file.path, views))] for file in files]
        self._files_of = {key: own for own in by_view for key in own[0].keys}
        self._keys, self._views, self._device = list(self._files_of), views, device
        self._places = {key: n for n, key in enumerate(self._keys)}
        # Every image as it is, and then every image in each view.
        count, self._held = (1 + views) * len(self._keys), None
        if fits(4 * count * int(np.prod(files[0].description["shape"])), device):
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
        wanted = (divmod(place, len(self._keys)) for place in places.tolist())
        values = [self._files_of[self._keys[n]][view].read([self._keys[n]]) for view, n in wanted]
        return send(np.concatenate(values), self._device)
