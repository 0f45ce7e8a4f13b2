"""Running a student over a video or a folder of images, a few frames at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.api.model import PAIRS_AT_ONCE, Model
from logitbank.pipeline.data.images.footage import Footage
from logitbank.pipeline.data.rows import pieces, tidy
from logitbank.pipeline.portable.answer import Answer
from logitbank.pipeline.portable.smoothing import PATIENCE, Smoother

FRAMES_AT_ONCE = 4
UNREADABLE = "the image cannot be read"


@dataclass(frozen=True)
class FrameAnswer:
    """What a student says to one question about one frame."""

    image: str  # its path in the folder, or VIDEO#NUMBER
    number: int  # in the video or the folder, from 0
    time: float | None  # in seconds, in a video
    question: str
    prediction: str | None  # after any smoothing, and None if the student abstains
    answer: Answer  # from this frame alone

    @property
    def place(self) -> float:
        """Its time. A folder's images count as a second apart."""
        return self.number if self.time is None else self.time


def predict_frames(
    model: Model,
    source: Path | str,
    questions: str | Sequence[str],
    *,
    every: float | None = None,
    smooth: bool = False,
    patience: float = PATIENCE,
) -> Iterator[FrameAnswer]:
    """An answer for each frame and question, in order, as soon as it is known.

    `every` samples a video, in seconds. `smooth` steadies the predictions, with a `Smoother`.
    """
    footage = Footage(Path(source).expanduser(), every)
    answers = answers_about(footage, model, distinct(questions))
    return smoothed(answers, patience) if smooth else answers


def distinct(questions: str | Sequence[str]) -> list[str]:
    listed = [questions] if isinstance(questions, str) else list(questions)
    if not (listed and all(isinstance(text, str) and text.strip() for text in listed)):
        raise LogitbankError("A question is missing or empty, or is not text.")
    return list(dict.fromkeys(map(tidy, listed)))


def answers_about(footage: Footage, model: Model, questions: list[str]) -> Iterator[FrameAnswer]:
    # So that no frame is split between two of the model's batches, and encoded for both.
    at_once = max(1, min(FRAMES_AT_ONCE, PAIRS_AT_ONCE // len(questions)))
    for frames in pieces(footage, at_once):
        images = [frame.image for frame in frames if frame.image]
        said = iter(model.ask([i for i in images for _ in questions], questions * len(images)))
        for frame in frames:
            for question in questions:
                answer = next(said) if frame.image else Answer({}, UNREADABLE)
                name = str(frame.name)
                yield FrameAnswer(name, frame.number, frame.time, question, answer.answer, answer)


def smoothed(answers: Iterator[FrameAnswer], patience: float) -> Iterator[FrameAnswer]:
    """The answers with steady predictions. Each subfolder is taken for a video of its own."""
    try:
        Smoother(patience)
    except ValueError as error:
        raise LogitbankError(str(error)) from None
    for _, of_video in groupby(answers, lambda said: Path(said.image).parent):
        smoothers = defaultdict[str, Smoother](partial(Smoother, patience))
        for said in of_video:
            yield replace(said, prediction=smoothers[said.question].update(said.answer, said.place))
