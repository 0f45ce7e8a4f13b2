"""What grows with a study: the time to open many shards, the memory of training, and the disk."""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from logitbank.cache.bank import Bank
from logitbank.cache.keys import file_digest, key_array
from logitbank.cache.shard import Shard
from logitbank.cache.store import Store
from logitbank.pipeline.api import Trainer
from logitbank.pipeline.data.task import write_rows
from logitbank.pipeline.defaults import RESNET

FREE_TEACHER = """
import zlib
import numpy as np

def load():
    def teacher(images, questions, answers):
        columns = np.array([zlib.crc32(answer.encode()) % 997 for answer in answers])
        rows = [zlib.crc32(i.tobytes() + q.encode()) % 991 for i, q in zip(images, questions)]
        return np.sin(np.outer(rows, columns))

    return teacher
"""
ROWS_A_SHARD = 4
SETTINGS = [f"features.encoder={RESNET}", "features.grid=5", "features.size=32", "train.epochs=1"]


def measured(*command: object) -> tuple[float, float]:
    """The seconds that a command takes, and its peak memory in MB."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        assert status == 0, log.read()
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def draw_task(folder: Path, rows: int, answers: int, rows_a_frame: int) -> None:
    folder.mkdir()
    frames, chance = rows // rows_a_frame, np.random.default_rng(list(folder.name.encode()))
    for frame in range(frames + 2):
        Image.fromarray(chance.integers(0, 256, (32, 32, 3), np.uint8)).save(
            folder / f"{frame}.png"
        )
    records = [
        {"image": f"{n // rows_a_frame}.png", "question": f"Question {n % rows_a_frame}?"}
        | {"answer": f"answer {n % answers}", "split": "train" if n < rows else "test"}
        for n in range(rows + 2 * rows_a_frame)
    ]
    write_rows(folder, records)


def start_project(rows: int, answers: int, rows_a_frame: int) -> None:
    """Two steps of `lmt++` in this folder. The first has about a row for each answer."""
    draw_task(Path("a"), answers + -answers % rows_a_frame, answers, rows_a_frame)
    draw_task(Path("b"), rows, answers, rows_a_frame)
    Path("teachers").mkdir()
    Path("teachers/free.py").write_text(FREE_TEACHER)
    given = [f"--set={setting}" for setting in (*SETTINGS, "student.width=32")]
    measured(
        "logitbank", "init", ".", "--task=a", "--task=b", "--teacher=free", "--method=lmt++", *given
    )


def scatter(store: Store) -> None:
    """Rewrite the store's cells in the bank as many small shards, as release 0.1.0 left them."""
    partition = Bank().partition(store.fingerprint)
    origin, values = partition.shards()[-1].origin, store.read(store.keys)
    shutil.rmtree(partition.folder)
    partition.folder.mkdir()
    with mock.patch("logitbank.cache.shard.write_bytes", Path.write_bytes):
        for place, start in enumerate(range(0, len(values), ROWS_A_SHARD), 1):
            rows = slice(start, start + ROWS_A_SHARD)
            cells = key_array(store.keys[rows]), store.labels, values[rows]
            Shard.write(partition.folder, place, *cells, origin, 10.0, store.software)
    partition._write_manifest()


def shard_times(shards: int) -> dict[str, float]:
    start_project(ROWS_A_SHARD * shards, 76, 40)
    measured("dvc", "repro")
    store, times = Store("work/step-2/train/vlm/scores.zarr"), {}
    for command in ("gc", "gc --yes", "cache-llm --step 2", "retire b --yes"):
        measured("dvc", "commit", "--force")
        scatter(store)
        times[command] = measured("logitbank", *command.split())[0]
        if command.startswith("cache-llm"):
            times[f"{command}, once more"] = measured("logitbank", *command.split())[0]
    return times


def peak_memory(rows: int, answers: int) -> dict[str, float]:
    start_project(rows, answers, 10)
    measured("dvc", "repro", "cache-llm-2", "cache-teacher-2")
    stages = "weights", "train-student"
    return {stage: measured("logitbank", stage, "--step", 2)[1] for stage in stages}


def recall_size(tasks: int) -> float:
    """The MB of all the checkpoints that `Trainer` writes for this many tasks of 40 rows."""
    features = {"encoder": RESNET, "grid": 5, "size": 32}
    trainer, model = Trainer("lmt-recall", features=features, train={"epochs": 1}), None
    for n in range(tasks):
        draw_task(task := Path(f"task-{n}"), 40, 10, 4)
        model = trainer.train_step(task, f"students/{n}", after=model)
    return room_of(Path("students").rglob("*.*")) / 1e6


def recall_memory(rows: int) -> float:
    draw_task(Path("a"), rows, 200, 10)
    given = [f"--set={setting}" for setting in (*SETTINGS, "student.width=32")]
    measured("logitbank", "init", ".", "--task=a", "--method=lmt-recall", *given)
    measured("dvc", "repro", "weights-1", "cache-features-1")
    return measured("logitbank", "train-student", "--step", 1)[1]


def room_of(files: Iterable[Path]) -> int:
    """The bytes on disk, where hard links to one file count once."""
    return sum({file.stat().st_ino: file.stat().st_size for file in files}.values())


def disk(*folders: Path) -> str:
    """Distinct bytes are those of the outputs, with each content counted once."""
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    used = room_of(files)
    outputs = [file for file in files if {"work", "results"} & set(file.parts)]
    distinct = sum({file_digest(file): file.stat().st_size for file in outputs}.values())
    return f"{used / 1e6:,.0f} MB for {distinct / 1e6:,.0f} distinct: {used / distinct:.2f}×"


def compare(
    measure: Callable[..., dict[str, float]],
    unit: str,
    small: tuple[int, ...],
    large: tuple[int, ...],
) -> None:
    found = []
    for size in (small, large):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            found.append(measure(*size))
    for name, fewer in found[0].items():
        more = found[1][name]
        print(f"| `{name}` | {fewer:,.1f} {unit} | {more:,.1f} {unit} | {more / fewer:.2f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["shards", "memory", "disk", "recall"])
    parser.add_argument("folders", nargs="*", type=Path, help="for disk: a project, and its bank")
    given = parser.parse_args()
    os.environ["DVC_NO_ANALYTICS"] = "1"
    os.environ.pop("LOGITBANK_BANK", None)
    if given.part == "shards":
        compare(shard_times, "s", (1000,), (10_000,))
    elif given.part == "memory":
        compare(peak_memory, "MB", (5000, 200), (50_000, 2000))
    elif given.part == "recall":
        for measure, size in ((recall_size, 30), (recall_memory, 50_000)):
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                print(f"{measure.__name__}({size:,}): {measure(size):,.0f} MB")
    else:
        print(disk(*given.folders))


if __name__ == "__main__":
    main()
