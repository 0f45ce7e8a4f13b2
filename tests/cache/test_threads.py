import itertools
import threading

import pytest

from logitbank.cache.threads import AHEAD, on_threads


def test_the_calls_overlap_and_their_results_come_in_order():
    together = threading.Barrier(3, timeout=60)

    def doubled(number):
        together.wait()
        return 2 * number

    assert list(on_threads(doubled, range(30), 3)) == list(range(0, 60, 2))


@pytest.mark.parametrize("threads", [1, 3])
def test_the_first_error_stops_the_work_and_leaves_no_thread(threads):
    numbers, before = itertools.count(), set(threading.enumerate())

    def failing(number):
        if number >= 5:
            raise ValueError(number)

    with pytest.raises(ValueError, match=r"^5$"):
        list(on_threads(failing, numbers, threads))
    assert next(numbers) <= 5 + AHEAD * threads and set(threading.enumerate()) <= before
