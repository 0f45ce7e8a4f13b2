"""Calling a function on several threads, for work that waits or that releases Python's lock."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
# Items for each thread. With some in hand, the others need not wait for a slow one.
AHEAD = 4


def on_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """The results in order, as `map` gives them.

    Unlike `Executor.map` it takes only a few items ahead, so an error soon stops the work.
    """
    if threads <= 1:
        yield from map(function, items)
        return
    pool, started = ThreadPoolExecutor(threads), deque[Future[Result]]()
    try:
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) >= AHEAD * threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
