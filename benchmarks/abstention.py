"""How often a student abstains: on its tasks' test rows, and on what it should refuse.

Each strange image is asked a trained question of every task, and each strange question is asked of
a test image of every task. One answer from any of them counts as a failure to abstain.
"""

import argparse
import random
import string
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from logitbank.pipeline.api import Model, read_task

EXAMPLES = 100
SUBJECTS = """bicycle, orange sofa, stock market, volcano, guitar, football score, sandwich,
penguin, mortgage, rainbow, tractor, birthday party, spaceship, coffee cup, chess board, passport,
garden fence, violin, traffic jam, castle"""
FORMS = ("Where is the {}?", "Is there a {} in this image?", "What colour is the {}?",
         "How large is the {}?", "Who invented the {}?")  # fmt: skip


def strange_images(folders: Sequence[Path]) -> Iterator[tuple[str, Sequence[Image.Image | Path]]]:
    chance = np.random.default_rng(1)

    def noise(side: int, levels: int) -> Image.Image:
        return Image.fromarray(chance.integers(0, levels, (side, side, 3), np.uint8))

    yield "black frames, with a sensor's noise", [noise(256, 1 + n % 12) for n in range(24)]
    yield "noise", [noise(side, 256) for side in range(16, 400, 16)]
    for folder in folders:
        files = sorted(folder.iterdir())
        yield str(folder), random.Random(1).sample(files, min(EXAMPLES, len(files)))


def strange_questions() -> Iterator[tuple[str, list[str]]]:
    chance = random.Random(1)

    def word() -> str:
        return "".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 8)))

    sentences = (" ".join(word() for _ in range(chance.randint(1, 6))) for _ in range(EXAMPLES))
    yield "random letters", [f"{sentence}?" for sentence in sentences]
    subjects = [subject.strip() for subject in SUBJECTS.split(",")]
    yield "questions on other subjects", [form.format(one) for form in FORMS for one in subjects]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student", type=Path)
    parser.add_argument("--task", type=Path, action="append", required=True, help="one it learnt")
    parser.add_argument("--strange", type=Path, action="append", default=[], help="other images")
    given = parser.parse_args()
    model, answered = Model(given.student), []
    for task in map(read_task, given.task):
        rows = task.split("test")
        reasons = model.predict(rows)["abstained"]
        print(f"{task.folder.name}: {(reasons != '').mean():.1%}", reasons.value_counts().to_dict())
        answered.append(rows[list(reasons).index("")])
    for name, images in strange_images(given.strange):
        said = [model.ask(image, [row.question for row in answered]) for image in images]
        print(f"{name}: {np.mean([not any(answers) for answers in said]):.1%}")
    for name, questions in strange_questions():
        by_task = [model.ask(row.path, questions) for row in answered]
        print(
            f"{name}: {np.mean([not any(answers) for answers in zip(*by_task, strict=True)]):.1%}"
        )


if __name__ == "__main__":
    main()
