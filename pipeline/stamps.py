"""Code stamps. An installed package has no files for DVC to depend on, so it hashes its own."""

from collections.abc import Iterable
from pathlib import Path

from logitbank.cache.keys import digest

PIPELINE = Path(__file__).parent
# All that decides a trained student's weights, apart from its method's own file.
TRAINING = (
    "training.py",
    "lesson.py",
    "losses.py",
    "targets.py",
    "fisher.py",
    "recall_heads.py",
    "ridge.py",
    "students/*.py",
)


def stamp(files: Iterable[Path]) -> str:
    return digest([file.read_text("utf-8") for file in files])


def pipeline_files(patterns: Iterable[str]) -> list[Path]:
    return [file for pattern in patterns for file in sorted(PIPELINE.glob(pattern))]
