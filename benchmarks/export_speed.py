"""Time a student's export beside `Model.ask`, here and in another checkout, on a task's frames.

    python benchmarks/export_speed.py OTHER_CHECKOUT CHECKPOINT TASK [FRAMES] [ROUNDS]

Each frame is read from its file, and asked the task's six commonest questions in one call. Each
way runs in a process of its own, in turns, and is timed after its first frame. An earlier release
cannot open today's checkpoints, so the other checkout first trains its own student of the same
kind, encoder and method, for one epoch of the task. With only one task's heads, it has less to do.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

from logitbank.pipeline.api import Model, read_task
from logitbank.pipeline.students.checkpoint import Checkpoint

HERE, QUESTIONS = Path(__file__).parent.parent, 6
TRAINING = """
import json, sys
from logitbank.pipeline.api import Trainer
method, settings, task, out = json.load(sys.stdin)
Trainer(method, train={"epochs": 1}, **settings).train_step(task, out)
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


def train_alike(path: Path, checkpoint: str, task: str, out: Path) -> None:
    about = Checkpoint(checkpoint).about
    encoder = about["features"]["encoder"]
    features = {"encoder": encoder["name"], "grid": encoder["grid"]}
    settings = {"student": about["student"], "features": features, "bank": out.with_name("bank")}
    run(TRAINING, path, about["method"], settings, task, out)


def main(other: str, checkpoint: str, task: str, frames: str = "50", rounds: str = "3") -> None:
    rows = read_task(task).rows
    files = sorted({row.path for row in rows})[: int(frames) + 1]
    questions = [text for text, _ in Counter(row.question for row in rows).most_common(QUESTIONS)]
    with tempfile.TemporaryDirectory() as folder:
        print(Model(checkpoint).export(exported := Path(folder, "exported")))
        train_alike(theirs := Path(other, ".typing"), checkpoint, task, own := Path(folder, "own"))
        asking = TIMING.format(module="logitbank.pipeline.api", kind="Model")
        ways = {
            "the other checkout": (asking, theirs, own),
            "Model.ask": (asking, HERE / ".typing", checkpoint),
            "the export": (TIMING.format(module="run", kind="ExportedModel"), exported, exported),
        }
        times = [
            [float(run(*way, files, questions)) for way in ways.values()]
            for _ in range(int(rounds))
        ]
    for n, name in enumerate(ways):
        spent, ratio = median(t[n] for t in times), median(t[0] / t[n] for t in times)
        print(f"{name:<20} {spent:6.1f} ms {1000 / spent:5.1f} frames a second {ratio:5.2f}×")


if __name__ == "__main__":
    main(*sys.argv[1:])
