"""The tables that say how a study was run, for a reader who has only the report."""

import platform
from collections.abc import Iterator

from logitbank.cache.software import in_words, software
from logitbank.pipeline.report.results import Results
from logitbank.pipeline.report.table import Cell, Table

COUNTS = ("rows", "images", "groups")


def set_up_tables(results: Results) -> Iterator[Table]:
    sizes: list[list[Cell]] = [
        [task, split, *(own[count] or "" for count in COUNTS)]
        for task, splits in results.sizes.items()
        for split, own in splits.items()
    ]
    note = "A group is a video or a patient."
    yield Table("sizes", "The size of each split", note, ["task", "split", *COUNTS], sizes)
    machine = {
        "software": f"{in_words(software())}, Python {platform.python_version()}",
        "trained on": ", ".join(results.devices) or "not recorded",
    }
    rows = [list(pair) for pair in (machine | results.set_up).items()]
    note = "The settings are named as in params.yaml, with the defaults filled in."
    yield Table("set-up", "How the study was run", note, ["part", "value"], rows)
