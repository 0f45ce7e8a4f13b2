"""A shuffled epoch through `WithLogits` and a `DataLoader`, on a store of random logits."""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from scale import PeakMemory
from torch.utils.data import DataLoader

from logitbank.cache.keys import digest
from logitbank.cache.selection import LooseCells
from logitbank.cache.store import Store, write_store
from logitbank.cache.values import Values
from logitbank.pipeline.api import WithLogits

BATCH = 256


def write(path: Path, rows: int, answers: int) -> None:
    def values(part: slice) -> Values:
        count = len(range(rows)[part])
        return np.random.default_rng(part.start).standard_normal((count, answers), np.float32)

    cells = LooseCells(list(map(digest, range(rows))), list(map(str, range(answers))), values)
    about = {"teacher": {"name": "random"}, "fingerprint": digest("random"), "quantity": "logits"}
    write_store(path, cells, about | {"accuracy": 0.0, "tokens": {}})


def measure(path: Path) -> tuple[float, float, float, float]:
    """Seconds to unpack, rows a second, MB of growth, and rows a second by `Store.read`."""
    memory, started, store = PeakMemory(), time.perf_counter(), Store(path)
    dataset = WithLogits(range(len(store.keys)), store.keys, store, bank=path.with_name("bank"))
    unpacked = time.perf_counter()
    count = sum(len(logits) for _, logits in DataLoader(dataset, BATCH, shuffle=True))
    ended, growth = time.perf_counter(), memory.growth
    store.read(np.random.default_rng(0).choice(store.keys, BATCH).tolist())
    return (
        unpacked - started,
        count / (ended - unpacked),
        growth,
        BATCH / (time.perf_counter() - ended),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    print("| Rows | Answers | Unpacking | Rows a second | Memory | Rows a second by `read` |")
    print("|---:" * 6 + "|")
    for answers in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder, "store"), rows, answers)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
                seconds, rate, growth, slow = fresh_process.submit(
                    measure, Path(folder, "store")
                ).result()
        cells = f"{seconds:.1f} s | {rate:,.0f} | {growth:.0f} MB | {slow:,.0f}"
        print(f"| {rows:,} | {answers:,} | {cells} |")


if __name__ == "__main__":
    main()
