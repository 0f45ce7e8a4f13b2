"""What a grounding model reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from logitbank.cache.bank import Bank
from logitbank.cache.values import Values
from logitbank.pipeline.data.boxes import Boxes, boxes_of
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.lvlm.cached_generator import CachedGenerator
from logitbank.pipeline.scoring.fill import fill
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.teachers.encoders import EncoderSpec


@dataclass(frozen=True)
class Examples:
    """Rows, with all that the grounding model reads of them."""

    rows: Sequence[Row]
    boxes: Boxes
    patches: Values  # of each image
    image_of_row: Sequence[int]
    replies: Sequence[str]

    @classmethod
    def of(cls, rows: Sequence[Row], encoder: EncoderSpec, bank: Bank) -> Self:
        boxes = boxes_of(rows)
        cells, _ = fill(TeacherPass.of_images(encoder, rows), bank)
        place = {key: n for n, key in enumerate(cells.keys)}
        image_of_row = [place[row.image_key] for row in rows]
        return cls(rows, boxes, cells.read()[:, 0], image_of_row, len(rows) * [""])

    def with_replies_of(self, generator: CachedGenerator | None) -> Self:
        return replace(self, replies=generator.short_replies(self.rows)) if generator else self
