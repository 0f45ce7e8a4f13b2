"""What the methods that rehearse share: which questions they keep, and how they ask them again."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import attrgetter

from logitbank.pipeline.data.rows import Row, by_frame


def common(rows: Sequence[Row], text_of: Callable[[Row], str], min_images: int) -> list[str]:
    """The questions, or the answers, that go with enough images to single out none."""
    images = Counter(text for text, _ in {(text_of(row), row.image_key) for row in rows})
    return sorted(text for text, count in images.items() if count >= min_images)


def common_questions(rows: Sequence[Row], min_images: int) -> Counter[str]:
    """How many rows ask each of the common questions, in alphabetical order."""
    counts = Counter(row.question for row in rows)
    return Counter(
        {text: counts[text] for text in common(rows, attrgetter("question"), min_images)}
    )


def paired(rows: Sequence[Row], counts: Mapping[str, float], questions_per_image: int) -> list[Row]:
    """Each image of the rows with some of these questions, drawn by their counts."""
    questions, sums = list(counts), list(accumulate(counts.values()))
    return [
        replace(frame[0], question=question, answer="")
        for frame in (by_frame(rows) if counts else ())
        # Drawn for each image by itself, so that new images move no other's pairs.
        for question in random.Random(frame[0].image_key).choices(
            questions, cum_weights=sums, k=questions_per_image
        )
    ]
