"""The page of `review`: the held-out frames on which a student is wrong."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jinja2

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images.cores import on_cores
from logitbank.pipeline.data.images.stills import bare_jpeg, load_image
from logitbank.pipeline.data.rows import Row, grouped
from logitbank.pipeline.data.text import counted

# At the top of the template. `retire` knows a page by it.
PAGE_MARK = b'<meta name="generator" content="logitbank review">'
FRAME_SIDE, FRAME_QUALITY = 400, 70


@dataclass(frozen=True)
class Mistake:
    row: Row
    prediction: str
    probability: float | None
    abstained: bool
    teachers: Mapping[str, str | None]  # each one's answer, if it is cached
    command: str  # which explains the row


@dataclass(frozen=True)
class TaskReview:
    name: str
    rows: Sequence[Row]
    mistakes: Sequence[Mistake]
    notes: Sequence[str]


@dataclass(frozen=True)
class Review:
    student: str
    split: str
    tasks: Sequence[TaskReview]
    notes: Sequence[str]

    @property
    def summary(self) -> str:
        wrong = sum(len(task.mistakes) for task in self.tasks)
        rows = counted(sum(len(task.rows) for task in self.tasks), f"{self.split} row")
        return f"The student ({self.student}) is wrong on {wrong:,} of {rows}."

    def page(self) -> str:
        """One HTML file that loads nothing. Each frame comes once, the surest mistake first."""
        mistakes = [(n, mistake) for n, task in enumerate(self.tasks) for mistake in task.mistakes]
        mistakes.sort(key=lambda pair: -(pair[1].probability or 0))
        by_frame = grouped(mistakes, lambda pair: f"{pair[0]} {pair[1].row.image_key}").values()
        frames = [(pairs[0][0], [mistake for _, mistake in pairs]) for pairs in by_frame]
        jpegs = on_cores(_small_jpeg, [of_frame[0].row for _, of_frame in frames])
        loader = jinja2.FileSystemLoader(Path(__file__).parent)
        pages = jinja2.Environment(
            loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
        )
        return pages.get_template("review.html.jinja").render(
            review=self, frames=zip(frames, jpegs, strict=True), questions=self._questions()
        )

    def _questions(self) -> list[tuple[int, str, int, int]]:
        """Each task's place, a question, its mistakes and its rows, the most mistakes first."""
        listed = []
        for n, task in enumerate(self.tasks):
            asked = Counter(row.question for row in task.rows)
            wrong = Counter(mistake.row.question for mistake in task.mistakes)
            listed += [(n, text, count, asked[text]) for text, count in wrong.most_common()]
        return listed


def _small_jpeg(row: Row) -> str | None:
    """The row's frame in base64, or None if its file has gone or now holds another image."""
    with suppress(LogitbankError, OSError):
        image = load_image(row)
        image.thumbnail((FRAME_SIDE, FRAME_SIDE))
        return bare_jpeg(image, FRAME_QUALITY)
    return None
