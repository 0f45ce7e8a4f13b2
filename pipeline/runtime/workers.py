"""Running jobs in this process, on this machine's cores, or on a Dask cluster."""

import asyncio
import itertools
import logging
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeVar

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.own_code import import_from_source, source_folders

Job = TypeVar("Job")
Result = TypeVar("Result")
Packed = tuple[bytes, frozenset[Path]]
# The memory that a process which trains a student is assumed to need.
PROCESS_BYTES = 2 * 2**30
LOOPBACK = "127.0.0.1"
JOBS_IN_FLIGHT_PER_WORKER = 2
RESTART_SECONDS = 60
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
log = logging.getLogger(__name__)


class Workers:
    """Runs jobs here or on a Dask cluster, which starts only when the first job is given."""

    def __init__(self, count: int | None = 1, scheduler: str | None = None) -> None:
        """With a `count` of None, jobs run in this process, but training may use every core."""
        self.count, self.scheduler, self.is_free = count or 1, scheduler, not (count or scheduler)
        self._open = ExitStack()

    @property
    def in_process(self) -> bool:
        return self.count <= 1 and not self.scheduler

    def cores_for(self, jobs: int, keep_to_cpu: bool) -> int:
        """How many processes `side_by_side` should start for these jobs. With 1, use `map`."""
        if self.scheduler or jobs < 2 or multiprocessing.parent_process():
            return 1
        from logitbank.pipeline.runtime.device import has_usable_gpu

        if self.is_free:
            return min(jobs, usable_cores()) if keep_to_cpu or not has_usable_gpu() else 1
        # A cluster would have only one worker for each GPU.
        return min(jobs, self.count) if keep_to_cpu and has_usable_gpu() else 1

    def map(
        self, function: Callable[[Job], Result], jobs: Iterable[Job]
    ) -> Iterator[tuple[Job, Result]]:
        """Each job with its result, as they finish. Jobs are drawn only as workers need them."""
        if self.in_process:
            yield from ((job, function(job)) for job in jobs)
            return
        from distributed import KilledWorker, as_completed

        waiting, running = iter(jobs), dict[Any, Job]()
        finishing = as_completed(loop=self._client.loop)
        while True:
            room = JOBS_IN_FLIGHT_PER_WORKER * max(1, len(self._client.nthreads()))
            for job in itertools.islice(waiting, max(0, room - len(running))):
                future = self._client.submit(_run, _packed(function, job), pure=False)
                running[future] = job
                finishing.add(future)
            if not running:
                return
            future = self._next_of(finishing)
            try:
                result = future.result()
            except KilledWorker:
                raise LogitbankError(
                    "The same job killed several workers, most likely for lack of memory. "
                    "Use fewer workers; finished work is kept."
                ) from None
            yield running.pop(future), result

    def everywhere(self, function: Callable[..., Result], *arguments: object) -> list[Result]:
        """Call a function once in each process that runs jobs."""
        if self.in_process:
            return [function(*arguments)]
        return list(self._client.run(function, *arguments).values())

    def devices(self) -> str:
        """What the jobs will run on, for the user."""
        from logitbank.pipeline.runtime.device import device_name

        counts = Counter(self.everywhere(device_name)).items()
        return " and ".join(name if n == 1 else f"{name}, in {n} workers" for name, n in counts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def _next_of(self, finishing: Any) -> Any:
        """The next future to finish. Raises if all of our workers die, as no others will join."""
        polls = itertools.count(1)
        while not finishing.has_ready():
            time.sleep(0.01)
            if next(polls) % 500 == 0 and not self.scheduler:
                try:
                    self._client.wait_for_workers(1, timeout=RESTART_SECONDS)
                except TimeoutError:
                    raise LogitbankError("Every worker has died. Run again to go on.") from None
        return next(finishing)

    @cached_property
    def _client(self) -> Any:
        from distributed import Client

        target: Any = self.scheduler or self._open.enter_context(_local_cluster(self.count))
        try:
            client = self._open.enter_context(Client(target, set_as_default=False))
        except (OSError, ValueError) as error:
            raise LogitbankError(
                f"No Dask scheduler answers at {self.scheduler} ({error}). Check its address."
            ) from None
        if not client.nthreads():
            log.info("Waiting for a worker to join the scheduler")
        client.wait_for_workers(1 if self.scheduler else len(target.worker_spec))
        return client


def worker_environments(count: int, gpus: list[str], cores: int) -> list[dict[str, str]]:
    """Each worker's variables: a GPU to itself if there are any, and an equal share of cores."""
    pinned = [{VISIBLE_GPUS: gpu} for gpu in gpus[:count]] or [{} for _ in range(count)]
    threads = str(max(1, cores // len(pinned)))
    return [{**gpu, "OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads} for gpu in pinned]


def _local_cluster(count: int) -> Any:
    import torch
    from dask.system import CPU_COUNT
    from distributed import Nanny, Scheduler, SpecCluster

    listed = os.environ.get(VISIBLE_GPUS)
    gpus = [listed.split(",")[n] if listed else str(n) for n in range(torch.cuda.device_count())]
    # Even without a dashboard, Dask serves HTTP on every interface unless it is given an address.
    private = {"host": LOOPBACK, "dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}
    # Dask would count a model as a leak, and restart its worker.
    worker = {**private, "nthreads": 1, "memory_limit": 0}
    nanny = _pinned_nanny() if gpus else Nanny
    return SpecCluster(
        scheduler={"cls": Scheduler, "options": {**private, "port": 0}},
        workers={
            str(n): {"cls": nanny, "options": {**worker, "env": env, "silence_logs": logging.ERROR}}
            for n, env in enumerate(worker_environments(count, gpus, CPU_COUNT))
        },
        silence_logs=logging.ERROR,
    )


def _pinned_nanny() -> Any:
    """A kind of nanny whose worker has its GPU from the start of its process.

    Dask sets a worker's variables only after the process has imported the user's script. If that
    touches CUDA, every GPU is visible for good, and each worker takes the first.
    """
    from distributed import Nanny

    # A process inherits the variables of this one, so workers start one at a time.
    starting = asyncio.Lock()

    class PinnedNanny(Nanny):
        async def instantiate(self) -> Any:
            async with starting:
                before = os.environ.get(VISIBLE_GPUS)
                os.environ[VISIBLE_GPUS] = self.env[VISIBLE_GPUS]
                try:
                    return await super().instantiate()
                finally:
                    del os.environ[VISIBLE_GPUS]
                    os.environ.update({} if before is None else {VISIBLE_GPUS: before})

    return PinnedNanny


def usable_cores() -> int:
    """How many processes fit the free memory, and any limits of a container or a batch job."""
    import psutil
    from dask.system import CPU_COUNT
    from distributed.system import MEMORY_LIMIT

    memory = min(MEMORY_LIMIT, psutil.virtual_memory().available)
    return max(1, min(CPU_COUNT, memory // PROCESS_BYTES))


def side_by_side(function: Callable[[Job], object], jobs: Sequence[Job], count: int) -> None:
    """Run the jobs in `count` processes. Each saves its result, and must be safe to run again.

    This happens unasked, so it does not use Dask, whose ports any user of the machine can reach.
    """
    context = multiprocessing.get_context("spawn")
    watched, held = context.Pipe(duplex=False)
    running: set[Future[None]] = set()
    try:
        # `held` is closed first, so that after an error no job is waited for.
        with watched, ProcessPoolExecutor(count, context, _start, (watched,)) as pool, held:
            for number, job in enumerate(jobs, 1):
                running.add(pool.submit(_run_without_result, _packed(function, job)))
                while len(running) > (count if number < len(jobs) else 0):
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    for future in done:
                        future.result()
    except BrokenProcessPool:
        log.warning("A process was killed, most likely for lack of memory. Going on in one.")
        for job in jobs:
            function(job)


def _start(parent: Connection) -> None:
    """Give a new process one thread, and end it when its parent closes the pipe or is killed."""

    def watch() -> None:
        with suppress(EOFError):
            parent.recv()
        os._exit(0)

    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _packed(function: Callable[[Job], object], job: Job) -> Packed:
    """The call, pickled with any of the user's code in it, and the folders that hold more."""
    import cloudpickle

    return cloudpickle.dumps(partial(function, job)), frozenset(source_folders)


def _run(packed: Packed) -> Any:
    """Unpickle a call and make it. If a pool did the unpickling, a failure would kill a process."""
    call, folders = packed
    import_from_source(folders)
    return pickle.loads(call)()


def _run_without_result(packed: Packed) -> None:
    _run(packed)
