"""The bank and the store at 100,000 and 1,000,000 rows, with a teacher that costs nothing."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil

from logitbank.cache.bank import Bank
from logitbank.cache.keys import digest
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.scoring.jobs import has_gpu
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publish import cache_scores
from logitbank.pipeline.teachers.base import CallSize, Teacher, TeacherSpec


class FreeTeacher(TeacherSpec, Teacher):
    name, quantity, call_size = "free", "loss", CallSize(rows=1024, gpu_rows=1024)
    tolerance, reads_images = float("inf"), False

    @property
    def recipe(self) -> dict[str, Any]:
        return {"kind": "free"}

    def load(self) -> Self:
        return self

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        # Random, so that the store does not compress better than a real one.
        chance = np.random.default_rng(int(rows[0].key, 16))
        return 40 * chance.random((len(rows), len(answers)), np.float32)


class PeakMemory(threading.Thread):
    """The most that the process has grown since this was made, in MB."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._process = psutil.Process()
        self._start, self.growth = self._process.memory_info().rss, 0.0
        self.start()

    def run(self) -> None:
        while True:
            self.growth = max(self.growth, (self._process.memory_info().rss - self._start) / 1e6)
            time.sleep(0.02)


def measure(count: int, answers: int) -> str:
    has_gpu()  # imports torch, which should not count as growth
    with tempfile.TemporaryDirectory() as name:
        folder, labels = Path(name), [f"answer {n}" for n in range(answers)]
        rows = [Row(folder, "", digest(n // 5), f"question {n % 5}") for n in range(count)]
        memory, times = PeakMemory(), []
        for _ in ("first", "cached"):
            started = time.perf_counter()
            cache_scores(
                TeacherPass(FreeTeacher(), rows, labels), folder / "store", Bank(folder / "bank")
            )
            times.append(time.perf_counter() - started)

        dvc = [sys.executable, "-m", "dvc"]
        for command in ("init --no-scm", "config core.analytics false", "add store", "status"):
            started = time.perf_counter()
            subprocess.run([*dvc, *command.split()], cwd=folder, check=True, capture_output=True)
        status = time.perf_counter() - started
        files = [sum(p.is_file() for p in (folder / d).rglob("*")) for d in ("bank", "store")]
    return (
        f"| {count:,} | {answers} | {times[0]:.1f} s | {times[1]:.1f} s | {memory.growth:.0f} MB "
        f"| {files[0]} | {files[1]} | {status:.1f} s |"
    )


def main() -> None:
    os.environ["DVC_NO_ANALYTICS"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    most = parser.parse_args().rows
    print("| Rows | Answers | First | Cached | Memory | Bank files | Store files | `dvc status` |")
    print("|---:" * 8 + "|")
    for case in ((most // 10, 100), (most, 10), (most, 100)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            print(fresh_process.submit(measure, *case).result(), flush=True)


if __name__ == "__main__":
    main()
