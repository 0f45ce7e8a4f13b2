"""What a student that was trained from Python keeps of the steps so far, in place of a project."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.pipeline.data.rows import counts_by_name
from logitbank.pipeline.students.checkpoint import Checkpoint

HISTORY, FORMAT_VERSION = "history.json", 1


@dataclass(frozen=True)
class PastStep:
    student: Path
    run: str
    task: Path


@dataclass(frozen=True)
class History:
    steps: list[PastStep] = field(default_factory=list)
    answer_counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, student: Path) -> Self:
        """The steps up to and with this student's, none of which may have changed since."""
        if not (student / HISTORY).is_file():
            raise LogitbankError(f"{student} is not a student that `train_step` wrote.")
        record = read_sealed(student / HISTORY, FORMAT_VERSION)
        steps = [
            PastStep((student / s["student"]).resolve(), s["run"], (student / s["task"]).resolve())
            for s in record["steps"]
        ]
        for step in steps:
            if not Checkpoint.is_at(step.student) or Checkpoint(step.student).run != step.run:
                raise LogitbankError(
                    f"{student} learnt after a student that is no longer at {step.student}. "
                    "Put that one back, or train the steps after it again."
                )
        return cls(steps, counts_by_name(record["answer_counts"]))

    def save(self, draft: Path) -> None:
        """Paths start from the last student, so that the folders can be moved together."""
        start = self.steps[-1].student
        steps = [
            {
                "student": os.path.relpath(step.student, start),
                "run": step.run,
                "task": os.path.relpath(step.task, start),
            }
            for step in self.steps
        ]
        record = {"steps": steps, "answer_counts": self.answer_counts}
        write_sealed(draft / HISTORY, record, FORMAT_VERSION)
