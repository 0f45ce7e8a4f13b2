"""Decoding many images on all the cores. Pillow releases Python's lock to decode and to resize."""

import os
from collections.abc import Callable, Collection

from PIL import Image

from logitbank.cache.threads import Item, Result, on_threads

# Each thread holds an image, of up to 64 megapixels.
MOST_THREADS = 8


def on_cores(decode: Callable[[Item], Result], items: Collection[Item]) -> list[Result]:
    """The result for each item, in order."""
    if (threads := min(len(items), _cores(), MOST_THREADS)) > 1:
        # While one thread has Pillow load a format's plugin, another may find that format unknown.
        Image.init()
    return list(on_threads(decode, items, threads))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
