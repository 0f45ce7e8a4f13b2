"""Images read, checked and resized on other threads, while the model runs."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from PIL.Image import Image
from torch import Tensor

from logitbank.pipeline.data.images import load_image
from logitbank.pipeline.data.rows import Row

Pixels = dict[str, Tensor]
# On a CPU, more would take the cores from the model. A GPU outruns a few.
THREADS = {"cpu": 1, "cuda": 8}


class Prefetcher:
    def __init__(self, preprocess: Callable[[Image], Pixels], device: str) -> None:
        self._preprocess, self._pool = preprocess, ThreadPoolExecutor(THREADS[device])
        self._started: dict[str, Future[Pixels]] = {}

    def expect(self, rows: Iterable[Row]) -> None:
        for row in rows:
            if row.image_key not in self._started:
                self._started[row.image_key] = self._pool.submit(self._pixels, row)

    def take(self, row: Row) -> Pixels:
        started = self._started.pop(row.image_key, None)
        return started.result() if started else self._pixels(row)

    def _pixels(self, row: Row) -> Pixels:
        return self._preprocess(load_image(row))
