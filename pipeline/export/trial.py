"""A script that asks an export as an application would, without importing logitbank.

It takes the export's folder as its argument, and JSON of each image file's questions as its input.
"""

import json
import runpy
import sys
from statistics import median
from timeit import repeat
from typing import Any

from PIL import Image

TIMED_FRAMES = 9


def trial(folder: str, asked: dict[str, list[str]]) -> dict[str, Any]:
    model = runpy.run_path(f"{folder}/run.py")["ExportedModel"](folder)
    cases = [
        {
            "records": [answer.record for answer in model.ask(file, questions)],
            "mean_patch": model.outputs(file, questions)[1].tolist(),
        }
        for file, questions in asked.items()
    ]
    file, questions = next(iter(asked.items()))
    with Image.open(file) as frame:
        times = repeat(lambda: model.ask(frame, questions), number=1, repeat=TIMED_FRAMES)
    return {"cases": cases, "milliseconds": 1000 * median(times)}


if __name__ == "__main__":
    try:
        print(json.dumps(trial(sys.argv[1], json.load(sys.stdin))))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
