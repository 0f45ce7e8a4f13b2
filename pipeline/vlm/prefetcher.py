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
# Qwen-VL's pixels for one frame of 1080p take 50 MB.
MOST_BYTES = 2**30


class Prefetcher:
    """It reads as far ahead as MOST_BYTES hold, going by the largest image so far."""

    def __init__(self, preprocess: Callable[[Image], Pixels], device: str) -> None:
        self._preprocess, self._pool = preprocess, ThreadPoolExecutor(THREADS[device])
        self._waiting: dict[str, Row] = {}
        self._started: dict[str, Future[Pixels]] = {}
        self._room, self._largest = THREADS[device], 1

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
        return self._preprocess(load_image(row))


def size_of(pixels: Pixels) -> int:
    return sum(values.nbytes for values in pixels.values())
