"""Time `cache-features` on large PNG files from an empty bank, beside another checkout's.

    python benchmarks/feature_times.py OTHER_CHECKOUT TASK [FRAMES] [ROUNDS]

The task's first frames are enlarged to 1280 × 1024, and given grain, which a camera's have and
which makes a PNG slow to decode. Each command is timed whole, with its start-up.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from logitbank.pipeline.data.rows import by_frame
from logitbank.pipeline.data.task import read_task, write_rows

SIZE, GRAIN = (1280, 1024), 2.0
HERE = Path(__file__).parent.parent


def enlarge(task: Path, frames: int, out: Path) -> None:
    chance, rows = np.random.default_rng(0), []
    out.mkdir()
    for n, frame in enumerate(by_frame(read_task(task).rows)[:frames]):
        image = Image.open(frame[0].path).convert("RGB").resize(SIZE, Image.Resampling.BICUBIC)
        levels = np.asarray(image) + chance.normal(0, GRAIN, (*SIZE[::-1], 1))
        Image.fromarray(levels.clip(0, 255).astype(np.uint8)).save(out / f"{n}.png")
        rows.append({"image": f"{n}.png", "question": "What?", "answer": "no", "split": "train"})
    write_rows(out, rows)


def seconds(checkout: Path, task: Path, *options: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = "from logitbank.stages.app import main; main()"
        command = [sys.executable, "-c", start, "cache-features", task, "--out", "features.h5"]
        variables = {"PYTHONPATH": str(checkout / ".typing"), "LOGITBANK_BANK": f"{folder}/bank"}
        started = time.perf_counter()
        subprocess.run(
            [*command, "--encoder", "facebook/dinov2-small", "--grid", "8", *options],
            cwd=folder,
            env=os.environ | variables,
            check=True,
            capture_output=True,
        )
        return time.perf_counter() - started


def main(other: str, task: str, frames: str = "500", rounds: str = "3") -> None:
    with tempfile.TemporaryDirectory() as folder:
        enlarge(Path(task), int(frames), large := Path(folder, "task"))
        runs = {
            "the other checkout": (Path(other).resolve(), large),
            "float32": (HERE.resolve(), large),
            "mixed": (HERE.resolve(), large, "--precision", "mixed"),
        }
        times = [[seconds(*run) for run in runs.values()] for _ in range(int(rounds))]
    for n, name in enumerate(runs):
        spent, ratio = median(t[n] for t in times), median(t[0] / t[n] for t in times)
        print(f"{name:<20} {spent:6.1f} s {ratio:5.2f}×")


if __name__ == "__main__":
    main(*sys.argv[1:])
