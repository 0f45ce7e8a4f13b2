"""What a teacher pass would score, and about how long it would take. Nothing is kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from logitbank.cache.bank import Bank
from logitbank.cache.keys import digest
from logitbank.pipeline.data.rows import Row, by_frame, in_fixed_order
from logitbank.pipeline.scoring.jobs import HalvingTeacher, has_gpu, whole_frames
from logitbank.pipeline.teachers.base import TeacherSpec

# A trial takes whole frames, and doubles them until it fills a call or runs this long.
PROBE_SECONDS = 4.0


@dataclass(frozen=True)
class Item:
    """A line of the plan. `seconds` is None where it was not timed."""

    stage: str
    unit: str
    cached: int
    to_do: int
    seconds: float | None


class Planner:
    """With `trial`, a few of the missing rows are scored on this machine, and timed."""

    def __init__(self, bank: Bank, trial: bool) -> None:
        self.bank, self.trial = bank, trial
        self._loaded: dict[str, HalvingTeacher] = {}
        self._loading: dict[str, float] = {}

    def scores(
        self, stage: str, spec: TeacherSpec, rows: Sequence[Row], labels: Sequence[str]
    ) -> Item:
        return self._item(stage, "cells", spec, rows, labels, attrgetter("key"))

    def features(self, stage: str, spec: TeacherSpec, rows: Sequence[Row]) -> Item:
        images = [frame[0] for frame in by_frame(rows)]
        return self._item(stage, "images", spec, images, ["patches"], attrgetter("image_key"))

    def _item(
        self,
        stage: str,
        unit: str,
        spec: TeacherSpec,
        rows: Sequence[Row],
        labels: Sequence[str],
        key_of: Callable[[Row], str],
    ) -> Item:
        misses = (
            self.bank.partition(digest(spec.recipe))
            .select(list(map(key_of, rows)), labels)
            .misses()
        )
        missing = sum(len(miss.positions) * len(miss.labels) for miss in misses)
        seconds = None if missing else 0.0
        if missing and self.trial:
            lacking = [
                (in_fixed_order(rows[n] for n in miss.positions), miss.labels) for miss in misses
            ]
            seconds = sum(self._seconds(spec, *miss) for miss in lacking)
            seconds += self._loading[digest(spec.recipe)]
        return Item(stage, unit, len(rows) * len(labels) - missing, missing, seconds)

    def _seconds(self, spec: TeacherSpec, rows: Sequence[Row], labels: Sequence[str]) -> float:
        from logitbank.pipeline.runtime.device import seconds

        if (key := digest(spec.recipe)) not in self._loaded:
            # One model at a time, as in the run itself. The first call is always slow.
            self._loaded.clear()
            self._loading[key] = seconds(
                lambda: self._loaded.update({key: HalvingTeacher(spec.load())})
            )
            self._loaded[key].score(rows[:1], labels[:1])
        size, most = 1, spec.call_size.rows_for(len(labels), has_gpu())
        some_labels = labels[: spec.call_size.answers]
        while True:
            sample = next(whole_frames(rows, size, spec.call_size.frame_rows))
            spent = seconds(partial(self._loaded[key].score, sample, some_labels))
            if len(sample) >= min(most, len(rows)) or spent >= PROBE_SECONDS:
                return spent * len(rows) / len(sample) * len(labels) / len(some_labels)
            size = min(most, 2 * len(sample))
