"""Time `import table` and `check` on made-up tables, up to the size of PitVQA."""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

QUESTIONS, VIDEOS, ANSWERS = 8, 25, 59


def make_table(folder: Path, rows: int) -> None:
    """Write a table with tiny images, so that the time is the table's and not the decoder's."""
    chance = np.random.default_rng(0)
    with (folder / "table.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["frame", "question", "answer", "video", "phase"])
        for frame in range(rows // QUESTIONS):
            video = f"video_{frame * VIDEOS * QUESTIONS // rows:02d}"
            (folder / video).mkdir(exist_ok=True)
            pixels = chance.integers(0, 256, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(folder / video / f"{frame:06d}.png")
            table.writerows(
                [f"{video}/{frame:06d}", f"Question {n}?", f"answer {answer}", video, "sellar"]
                for n, answer in enumerate(chance.integers(ANSWERS, size=QUESTIONS))
            )


def seconds(*arguments: object) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "logitbank.stages.app", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[50_000, 200_000, 800_000])
    for rows in parser.parse_args(arguments).rows:
        with tempfile.TemporaryDirectory() as scratch:
            table, task = Path(scratch, "table.csv"), Path(scratch, "task")
            make_table(table.parent, rows)
            importing = seconds("import", "table", table, "--column=image=frame", "--out", task)
            print(f"{rows:,} rows: import {importing:.1f} s, check {seconds('check', task):.1f} s")


if __name__ == "__main__":
    main()
