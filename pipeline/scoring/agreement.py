"""Before a teacher adds to banked cells, it scores a few of them again, and must agree.

A fingerprint cannot see a new release of torch or transformers that moves the scores.
"""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from logitbank.cache.bank import PROBE, Bank
from logitbank.cache.errors import LogitbankError, OwnCodeError
from logitbank.cache.features import LABELS
from logitbank.cache.files import write_bytes
from logitbank.cache.keys import KEY_LENGTH, bytes_digest, digest, key_array
from logitbank.cache.partition import Partition
from logitbank.cache.selection import Selection
from logitbank.cache.software import in_words, software
from logitbank.cache.values import Values
from logitbank.pipeline.data.images import drawn_image
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.teachers.base import TeacherSpec

PROBED_ROWS, PROBED_LABELS = 2, 4
# The cells of a drawn image, which are there to compare with when old tasks' images are not.
PROBE_KEY = digest("probe")
Scorer = Callable[[Sequence[Row], Sequence[str]], Values]


@dataclass(frozen=True)
class Agreement:
    spec: TeacherSpec
    bank: Bank
    partition: Partition
    score: Scorer
    name: str
    # Of a VLM's vision tower, whose banked output may come from another teacher's pass.
    tower: "Agreement | None" = None

    def require(self, cells: Selection, rows: Sequence[Row]) -> None:
        """`cells` has what the bank holds of `rows`."""
        if self.tower:
            self.tower.probe(LABELS)
        positions, labels = cells.banked()
        if labels and math.isfinite(self.spec.tolerance):
            keys = {rows[n]: cells.keys[n] for n in positions[: PROBED_ROWS * 16]}
            sample = by_frame(keys)[0][:PROBED_ROWS]
            self._compare(sample, [keys[row] for row in sample], labels[:PROBED_LABELS])
        if self.spec.reads_images:
            self.probe(cells.labels[:PROBED_LABELS])

    def probe(self, labels: Sequence[str]) -> None:
        """Compare the drawn image's cells, or bank them if this is the first time."""
        row, key = _probe_row(self.bank), key_array([PROBE_KEY])
        for shard in self.partition.shards():
            if (shard.keys == key).any():
                return self._compare([row], [PROBE_KEY], shard.labels)
        # A teacher of the user's own may not take a question that is not its task's.
        try:
            values = self.score([row], labels)
        except OwnCodeError:
            return
        self.partition.add([PROBE_KEY], labels, values, origin="")

    def _compare(self, rows: Sequence[Row], keys: Sequence[str], labels: Sequence[str]) -> None:
        banked = self.partition.select(keys, labels)
        difference = float(np.abs(self.score(rows, labels) - banked.read()).mean())
        if difference > self.spec.tolerance:
            then = "; ".join(map(in_words, banked.software())) or "releases that are not recorded"
            raise LogitbankError(
                f"{self.name} no longer gives the values that are in the bank: a few that "
                f"were made again differ by {difference:.3g} on average, so old and new cannot be "
                f"mixed. They were made with {then}, and this is {in_words(software())}. Install "
                f"the earlier releases. To make all of them again instead, delete "
                f"{self.partition.folder} and the stores or features that were published from it."
            )


def _probe_row(bank: Bank) -> Row:
    """Its file is in the bank, where every worker can read it."""
    content = io.BytesIO()
    drawn_image().save(content, "PPM")
    file = bank.root / PROBE
    if not file.exists() or file.read_bytes() != content.getvalue():
        write_bytes(file, content.getvalue())
    return Row(bank.root, PROBE, bytes_digest(content.getvalue())[:KEY_LENGTH], "What is shown?")
