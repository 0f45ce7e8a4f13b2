"""What the benchmarks score: drawn frames, and answers of the usual lengths."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice, product
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.demo import DOMAINS, draw_task
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.data.task import read_task, write_rows
from logitbank.pipeline.defaults import ENCODER, PAPER_ANSWERS

QUESTIONS = [
    "What organ is being operated on?",
    "What is the state of the bipolar forceps?",
    "Where are the bipolar forceps located?",
    "What is the state of the monopolar curved scissors?",
    "Where are the scissors?",
    "Is the stapler being used?",
]
THINGS = [
    *("liver", "gallbladder", "omentum", "peritoneum", "cystic duct", "bowel", "bladder", "artery"),
    *("spleen", "ureter", "fat", "fascia", "clip", "needle", "gauze", "trocar", "hook", "drain"),
]
SIDES = ("left", "right", "upper", "lower", "near", "far", "deep", "distal")
STATES = ("cut", "held", "free", "bleeding", "sealed", "hidden", "torn", "raised")


def made_up_answers(count: int) -> list[str]:
    """The paper's 22, and then phrases of growing length."""
    parts = [
        (THINGS,),
        (SIDES[:2], THINGS),
        (STATES, SIDES, THINGS),
        (STATES, ["and"], STATES, THINGS),
    ]
    phrases = (" ".join(words) for choices in parts for words in product(*choices))
    return list(islice(chain(PAPER_ANSWERS, phrases), count))


@dataclass(frozen=True)
class Workload:
    folder: Path
    size: str  # of InstructBLIP
    rounds: int
    labels: Sequence[str]  # the user's answers, if any
    decoder: str
    offline: bool  # a random T5 in place of flan-t5-base
    scale: int = 1  # multiplies the rows, which a GPU needs more of
    task: Path | None = None  # whose rows and answers are searched, in place of made-up ones
    gguf: Path | None = None  # the folder with the decoder-only model as llama.cpp reads it
    encoder: str = ENCODER

    @property
    def answers(self) -> Sequence[str]:
        """The user's answers, or else 76 made-up ones."""
        return self.labels or made_up_answers(76)

    def ggufs(self) -> tuple[list[Path], list[Path]]:
        """The language model's files, and the vision tower's. Each has one for every type."""
        files = sorted(self.gguf.glob("*.gguf")) if self.gguf else []
        towers = [file for file in files if "mmproj" in file.name]
        if not 0 < len(towers) < len(files):
            raise LogitbankError(
                "Give --gguf a folder with at least two .gguf files, of which the vision tower's "
                "have `mmproj` in their names. docs/speed.md says how to make them."
            )
        return [file for file in files if file not in towers], towers

    def rows(self, frames: int, questions: int) -> list[Row]:
        """The rows of a task of this size, which is drawn in `folder` when first asked for."""
        task = self.folder / f"{frames}x{questions}"
        if not task.exists():
            draw_task(task, DOMAINS[0], {"train": frames})
            images = [frame[0].image for frame in by_frame(read_task(task).rows)]
            asked = enumerate(image for image in images for _ in range(questions))
            rest = {"answer": "no", "split": "train"}
            write_rows(task, [{"image": i, "question": QUESTIONS[n % 6], **rest} for n, i in asked])
        return read_task(task).rows
