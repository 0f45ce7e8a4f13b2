"""The fast InstructBLIP scorer against the LAVIS way, interleaved in one run.

It needs only torch and transformers, and with --random-t5 no network.
"""

import argparse
import platform
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from built_models import ANSWERS, QUESTIONS, instructblip
from lavis_way import LavisScorer

from logitbank.cache.batch import Values
from logitbank.pipeline.data.demo import DOMAINS, draw_task
from logitbank.pipeline.data.rows import Row, by_frame, pieces
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.defaults import PROMPT
from logitbank.pipeline.device import best_device, use_fast_products
from logitbank.pipeline.teachers.base import Teacher
from logitbank.pipeline.teachers.instructblip import InstructBlipScorer
from logitbank.pipeline.teachers.loaded import LoadedVlm
from logitbank.pipeline.teachers.wording import Wording

TOLERANCE = 2e-3


def in_batches(teacher: Teacher, rows: list[Row], size: int) -> Values:
    return np.concatenate([teacher.score(some, ANSWERS) for some in pieces(rows, size)])


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["tiny", "mid", "true"], default="mid")
    parser.add_argument("--random-t5", action="store_true", help="do not download flan-t5-base")
    parser.add_argument("--frames", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(arguments)

    real_t5 = "google/flan-t5-base" if options.size == "mid" and not options.random_t5 else None
    model, processor = instructblip(options.size, real_t5)
    wording = Wording(processor, model.config, PROMPT)
    vlm = LoadedVlm(use_fast_products(model.to(best_device())), wording)
    on_gpu = model.device.type == "cuda"
    hardware = f"{platform.machine()}, {torch.get_num_threads()} threads"
    print(f"{torch.cuda.get_device_name() if on_gpu else hardware}, float32, size {options.size}")

    with tempfile.TemporaryDirectory() as folder:
        draw_task(Path(folder), DOMAINS[0], {"train": options.frames})
        firsts = [frame[0] for frame in by_frame(read_task(folder).rows)]
        rows = [Row(f.folder, f.image, f.image_key, asked) for f in firsts for asked in QUESTIONS]
        fast = partial(in_batches, InstructBlipScorer(vlm), rows, 66 if on_gpu else 6)
        rivals = {
            f"{size} rows and {pairs} pairs a call": partial(
                in_batches, LavisScorer(vlm, pairs), rows, size
            )
            for size in sorted({min(6, len(rows)), len(rows)})
            for pairs in sorted({len(ANSWERS), 3 * len(ANSWERS), size * len(ANSWERS)})
        }
        fast()
        best = min(rivals, key=lambda name: seconds(rivals[name]))
        difference = np.abs(fast() - rivals[best]()).max()
        if not difference <= TOLERANCE:
            raise SystemExit(f"The scorers disagree by {difference} nats")
        rounds = [(seconds(fast), seconds(rivals[best])) for _ in range(options.rounds)]

    print(f"{len(ANSWERS)} answers, {len(QUESTIONS)} questions a frame, {len(rows)} rows")
    print(f"the LAVIS way at its best of {len(rivals)} batchings: {best}")
    figures = {
        "fast scorer, rows/s": [len(rows) / ours for ours, _ in rounds],
        "LAVIS way, rows/s": [len(rows) / theirs for _, theirs in rounds],
        "ratio": [theirs / ours for ours, theirs in rounds],
    }
    for name, values in figures.items():
        print(f"{name}: {median(values):.2f} ({min(values):.2f} to {max(values):.2f})")
    print(f"largest difference: {difference:.1e} nats")


if __name__ == "__main__":
    main()
