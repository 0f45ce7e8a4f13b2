"""The answers that go with a question: those that the training rows give to it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.keys import digest
from logitbank.pipeline.data.rows import Row, grouped

# Fewer frames say too little about a question, which is then treated as any other.
FEWEST_FRAMES = 5


class Candidates:
    """Each question's candidate answers, from the training rows of other frames.

    A row's frame is left out, so that its true answer never makes itself a candidate.
    """

    def __init__(self, training: Sequence[Row], answers: Sequence[str]) -> None:
        self._width, column = len(answers), {answer: n for n, answer in enumerate(answers)}
        self._frames: dict[str, set[str]] = {}
        # For each question, and the column of each of its answers: up to two frames that give it.
        self._givers: dict[str, dict[int, set[str]]] = {}
        for question, rows in grouped(training, lambda row: row.question).items():
            self._frames[question] = {row.image_key for row in rows}
            givers = self._givers.setdefault(question, {})
            for row in rows:
                if row.answer in column and len(givers.setdefault(column[row.answer], set())) < 2:
                    givers[column[row.answer]].add(row.image_key)

    @property
    def key(self) -> str:
        """A digest of all that decides any row's candidates."""
        return digest(
            [
                [
                    question,
                    sorted(frames),
                    {n: sorted(f) for n, f in self._givers[question].items()},
                ]
                for question, frames in sorted(self._frames.items())
            ]
        )

    def of(self, rows: Sequence[Row]) -> NDArray[np.bool_]:
        """Rows × answers. Every answer is a candidate where too little is known of the question."""
        allowed = np.zeros((len(rows), self._width), bool)
        for n, row in enumerate(rows):
            allowed[n, self._columns(row) or slice(None)] = True
        return allowed

    def _columns(self, row: Row) -> list[int]:
        frames, this_frame = self._frames.get(row.question, set()), {row.image_key}
        if len(frames) - (row.image_key in frames) < FEWEST_FRAMES:
            return []
        return [
            column for column, givers in self._givers[row.question].items() if givers != this_frame
        ]
