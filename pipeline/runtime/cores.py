"""Using this machine's cores unasked. Unlike a Dask cluster, it opens no port to other users."""

import logging
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar

Job = TypeVar("Job")
# What a process that trains a student is allowed for.
PROCESS_BYTES = 2 * 2**30
log = logging.getLogger(__name__)


def usable_cores() -> int:
    """As far as a container's or a batch job's limits, and the free memory, allow."""
    import psutil
    from dask.system import CPU_COUNT
    from distributed.system import MEMORY_LIMIT

    memory = min(MEMORY_LIMIT, psutil.virtual_memory().available)
    return max(1, min(CPU_COUNT, memory // PROCESS_BYTES))


def side_by_side(function: Callable[[Job], object], jobs: Sequence[Job], count: int) -> None:
    """Each job keeps its own result, and must be safe to run again."""
    try:
        _in_processes(function, jobs, count)
    except BrokenProcessPool:
        log.warning("A process was killed, most likely for lack of memory. Going on in one.")
        for job in jobs:
            function(job)


def packed(function: Callable[[Job], object], job: Job) -> bytes:
    """With any of the user's own code, which another process could not import."""
    import cloudpickle

    return cloudpickle.dumps(partial(function, job))


def unpack_and_run(job: bytes) -> Any:
    """Left to a pool, a job that cannot be unpickled stops its process, and does not just fail."""
    return pickle.loads(job)()


def _in_processes(function: Callable[[Job], object], jobs: Sequence[Job], count: int) -> None:
    context = multiprocessing.get_context("spawn")
    watched, held = context.Pipe(duplex=False)
    running: set[Future[None]] = set()
    # `held` is closed first, so that after an error no job is waited for.
    with watched, ProcessPoolExecutor(count, context, _start, (watched,)) as pool, held:
        for number, job in enumerate(jobs, 1):
            running.add(pool.submit(_run, packed(function, job)))
            while len(running) > (count if number < len(jobs) else 0):
                done, running = wait(running, return_when=FIRST_COMPLETED)
                for future in done:
                    future.result()


def _run(job: bytes) -> None:
    unpack_and_run(job)


def _start(parent: Connection) -> None:
    """The process ends when its parent lets go of the pipe, or is killed."""

    def watch() -> None:
        with suppress(EOFError):
            parent.recv()
        os._exit(0)

    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
