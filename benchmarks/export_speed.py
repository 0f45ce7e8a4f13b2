"""Time a student's export beside `Model.ask`, here and in another checkout, on real frames.

    python benchmarks/export_speed.py OTHER_CHECKOUT CHECKPOINT TASK...

Each frame is read from its file, and asked the first task's six commonest questions in one call.
Each way runs in a process of its own, in turns, and is timed after its first frame. An earlier
release cannot open today's checkpoints, so the other checkout first trains a student of the same
kind, encoder and method, for one epoch of each of the checkpoint's TASKs.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from logitbank.pipeline.api import Model, read_task
from logitbank.pipeline.students.checkpoint import Checkpoint

HERE = Path(__file__).parent.parent
QUESTIONS, FRAMES, ROUNDS = 6, 60, 5
TRAINING = """
import json, sys
from logitbank.pipeline.api import Trainer
method, settings, tasks, out = json.load(sys.stdin)
trainer, model = Trainer(method, train={"epochs": 1}, bank=f"{out}/bank", **settings), None
for step, task in enumerate(tasks, 1):
    model = trainer.train_step(task, f"{out}/{step}", after=model)
"""
TIMING = """
import json, sys, time
from {module} import {kind}
folder, (first, *frames), questions = json.load(sys.stdin)
model = {kind}(folder)
model.ask(first, questions)
started = time.perf_counter()
for frame in frames:
    model.ask(frame, questions)
print(1000 * (time.perf_counter() - started) / len(frames))
"""


def run(code: str, path: Path, *given: object) -> bytes:
    return subprocess.check_output(
        [sys.executable, "-c", code],
        input=json.dumps(given, default=str).encode(),
        env=os.environ | {"PYTHONPATH": str(path.resolve())},
    )


def train_alike(path: Path, checkpoint: str, tasks: Sequence[str], out: Path) -> Path:
    about = Checkpoint(checkpoint).about
    encoder = about["features"]["encoder"]
    features = {"encoder": encoder["name"], "grid": encoder["grid"]}
    settings = {"student": about["student"], "features": features}
    run(TRAINING, path, about["method"], settings, tasks, out)
    return out / str(len(tasks))


def main(other: str, checkpoint: str, *tasks: str) -> None:
    rows = read_task(tasks[0]).rows
    files = sorted({row.path for row in rows})[: FRAMES + 1]
    questions = [text for text, _ in Counter(row.question for row in rows).most_common(QUESTIONS)]
    with tempfile.TemporaryDirectory() as folder:
        print(Model(checkpoint).export(exported := Path(folder, "exported")))
        own = train_alike(theirs := Path(other, ".typing"), checkpoint, tasks, Path(folder, "own"))
        asking = TIMING.format(module="logitbank.pipeline.api", kind="Model")
        ways = {
            "the other checkout": (asking, theirs, own),
            "Model.ask": (asking, HERE / ".typing", checkpoint),
            "the export": (TIMING.format(module="run", kind="ExportedModel"), exported, exported),
        }
        times = [
            [float(run(*way, files, questions)) for way in ways.values()] for _ in range(ROUNDS)
        ]
    for n, name in enumerate(ways):
        spent, ratio = median(t[n] for t in times), median(t[0] / t[n] for t in times)
        print(f"{name:<20} {spent:6.1f} ms {1000 / spent:5.1f} frames a second {ratio:5.2f}×")


if __name__ == "__main__":
    main(*sys.argv[1:])
