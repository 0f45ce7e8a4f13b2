"""An exported student at work in ONNX Runtime, as a class and as the command `run.py`."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .answer import Answer
from .images import decode, pixels_of, reading, upright
from .scope import Scope
from .words import PIECES, buckets_of, tidy

FORMAT, FORMAT_VERSION = "logitbank.export", 1
ABOUT, GRAPH = "model.json", "model.onnx"
TEXT_GRAPH, TOKENIZER = "text-encoder.onnx", "tokenizer.json"
# With this one of ONNX Runtime's fusions, a vision transformer takes a few per cent longer.
SLOW_OPTIMISERS = ["MatMulAddFusion"]
REMEMBERED_QUESTIONS = 1024
Picture = Path | str | Image.Image
Floats = NDArray[np.float32]


class ExportError(Exception):
    """Something that the caller can put right. The message gives the cause."""


class ExportedModel:
    """The student in an export's folder. `questions` lists those that it knows."""

    def __init__(self, folder: Path | str, *, abstain: bool = True, threads: int = 0) -> None:
        """With 0 `threads`, ONNX Runtime takes one for each core."""
        folder = Path(folder).expanduser()
        self._about = _about(folder)
        self.answers: list[str] = self._about["answers"]
        self._scope, self._abstains = Scope(self._about["scope"]), abstain
        self.questions = self._scope.questions
        if abstain and not self._scope.is_whole:
            warnings.warn(
                f"The student in {folder} has no scope, and so cannot abstain.", stacklevel=2
            )
        self._graph = _session(folder / GRAPH, threads)
        if self._about["text"]:
            from .tokenizer import Tokenizer

            self._tokenizer = Tokenizer(_read_json(folder / TOKENIZER), **self._about["text"])
            self._text_graph = _session(folder / TEXT_GRAPH, threads)
        # A video's frames are all asked the same.
        self._read = lru_cache(REMEMBERED_QUESTIONS)(self._read_question)

    @overload
    def ask(self, image: Picture, question: str) -> Answer: ...  # type: ignore[overload-overlap]

    @overload
    def ask(self, image: Picture, question: Sequence[str]) -> list[Answer]: ...

    def ask(self, image: Picture, question: str | Sequence[str]) -> Answer | list[Answer]:
        """The answer to a question, or to each of a list, for which the image is encoded once."""
        if isinstance(question, str):
            return self.ask(image, [question])[0]
        if not all(isinstance(text, str) and text.strip() for text in question):
            raise ExportError("The question is empty, or is not text.")
        if not (questions := [tidy(text) for text in question]):
            return []
        if self._abstains:
            questions = [self._scope.wording(text) for text in questions]
        logits, mean_patch = self.outputs(image, questions)
        means = np.stack(len(questions) * [mean_patch])
        return self._scope.answers(self.answers, logits, means, questions, self._abstains)

    def outputs(self, image: Picture, questions: Sequence[str]) -> tuple[Floats, Floats]:
        """What the graph gives for questions in just these words: logits, and the mean patch."""
        size, *statistics = (self._about["image"][name] for name in ("size", "mean", "deviation"))
        buckets, features = zip(*map(self._read, questions), strict=True)
        words = np.zeros((len(questions), max(map(len, buckets)), PIECES), np.int64)
        for padded, own in zip(words, buckets, strict=True):
            padded[: len(own)] = own
        given = {
            "pixels": pixels_of([_opened(image)], size, statistics),
            "words": words,
            "question_features": np.concatenate(features),
        }
        # A graph has no input that its student does not read.
        inputs = {wanted.name: given[wanted.name] for wanted in self._graph.get_inputs()}
        logits, mean_patch = self._graph.run(None, inputs)
        return logits, mean_patch

    def _read_question(self, question: str) -> tuple[NDArray[np.int64], Floats]:
        features = np.zeros((1, 0), np.float32)
        if self._about["text"]:
            tokens = np.array([self._tokenizer.tokens_of(question)], np.int64)
            (features,) = self._text_graph.run(None, {"tokens": tokens})
        return np.array(buckets_of(question)), features


def _opened(image: Picture) -> Image.Image:
    if isinstance(image, Image.Image):
        with reading(None, ExportError):
            return upright(image)
    if not isinstance(image, (Path, str)):
        raise ExportError(
            f"Give the image as a path or a PIL image, not as a {type(image).__name__}. "
            "`PIL.Image.fromarray` makes one from an array of RGB."
        )
    with reading(path := Path(image), ExportError):
        return decode(path.read_bytes(), path.suffix)[0]


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ExportError(f"{file} cannot be read ({error}). Copy the whole export.") from None


def _about(folder: Path) -> dict[str, Any]:
    about = _read_json(folder / ABOUT)
    if (about.get("format"), about.get("format_version")) != (FORMAT, FORMAT_VERSION):
        raise ExportError(f"{folder} is no export that this code reads. Use its own run.py.")
    return about


def _session(file: Path, threads: int) -> Any:
    # It reports home unless this is set before it starts.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised as well.
    options.intra_op_num_threads = threads
    # Or its waiting threads would take the cores from the application's other work.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "50")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(
            file, options, ["CPUExecutionProvider"], disabled_optimizers=SLOW_OPTIMISERS
        )
    except Exception as error:  # Its errors have no class in common.
        raise ExportError(f"ONNX Runtime cannot load {file}: {error}") from None


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description="Print a line of JSON for each question.")
    parser.add_argument("image", nargs="?")
    parser.add_argument("question", nargs="*", help="each in quotes")
    parser.add_argument("--questions", action="store_true", help="list the known questions")
    parser.add_argument("--no-abstain", action="store_true", help="answer whatever is asked")
    given = parser.parse_intermixed_args()
    if not (given.questions or given.question):
        parser.error("give an image and a question")
    try:
        model = ExportedModel(folder, abstain=not given.no_abstain)
        if given.questions:
            lines = model.questions
        else:
            lines = [json.dumps(one.record) for one in model.ask(given.image, given.question)]
    except ExportError as error:
        sys.exit(f"Error: {error}")
    for line in lines:
        print(line)
