"""Reading and resizing the next images on other threads, while a model runs."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from PIL import Image

from logitbank.pipeline.data.images.stills import load_image
from logitbank.pipeline.data.rows import Row

if TYPE_CHECKING:
    from torch import Tensor

# A model's inputs for one image, by name.
Pixels = dict[str, "Tensor"]
# Qwen-VL's pixels for one frame of 1080p take 50 MB.
MOST_BYTES = 2**30


class Prefetcher:
    """Reads images ahead: as many as MOST_BYTES hold, going by the largest so far."""

    def __init__(self, preprocess: Callable[[Image.Image, Row], Pixels]) -> None:
        import torch

        # While one thread has Pillow load a format's plugin, another may find that format unknown.
        Image.init()
        # As many as PyTorch's, since decoding a large image can take longer than encoding it.
        threads = torch.get_num_threads()
        self._preprocess, self._pool = preprocess, ThreadPoolExecutor(threads)
        self._waiting: dict[str, Row] = {}
        self._started: dict[str, Future[Pixels]] = {}
        self._room, self._largest = threads, 1

    def expect(self, rows: Iterable[Row]) -> None:
        self._waiting |= {row.image_key: row for row in rows if row.image_key not in self._started}
        self._start_more()

    def take(self, row: Row) -> Pixels:
        self._waiting.pop(row.image_key, None)
        started = self._started.pop(row.image_key, None)
        pixels = (started or self._pool.submit(self._pixels, row)).result()
        self._largest = max(self._largest, size_of(pixels))
        self._room = max(1, MOST_BYTES // self._largest)
        self._start_more()
        return pixels

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < self._room:
            row = self._waiting.pop(next(iter(self._waiting)))
            self._started[row.image_key] = self._pool.submit(self._pixels, row)

    def _pixels(self, row: Row) -> Pixels:
        return self._preprocess(load_image(row), row)


def size_of(pixels: Pixels) -> int:
    return sum(values.nbytes for values in pixels.values())
