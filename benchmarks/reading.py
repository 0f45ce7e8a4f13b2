"""The time to read and check a task of 20,000 rows, and one of 200,000."""

import csv
import tempfile
import time
from pathlib import Path

from PIL import Image

from logitbank.pipeline.data.check import findings
from logitbank.pipeline.data.task import scan_task

ROWS_A_FRAME = 10


def measure(rows: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for frame in range(rows // ROWS_A_FRAME):
            Image.new("RGB", (32, 32), (frame % 256, frame // 256, 0)).save(folder / f"{frame}.png")
        with (folder / "qa.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["image", "question", "answer", "group"])
            table.writerows(
                [f"{n // ROWS_A_FRAME}.png", f"Question {n % 50}?", n % 97, n // 20]
                for n in range(rows)
            )
        started = time.perf_counter()
        (found,) = findings([scan_task(folder)])
        assert found.rows == rows and not found.errors
        return time.perf_counter() - started


if __name__ == "__main__":
    for count in (20_000, 200_000):
        print(f"{count:,} rows: {measure(count):.2f} s")
