"""Tasks with made-up features, and students trained on them with no project.

All numbers come from NumPy's frozen generator, so they are the same on every machine.
"""

import math
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from logitbank.cache.features import Features, write_features
from logitbank.cache.keys import digest
from logitbank.cache.selection import LooseCells
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.settings import StudentSettings, TrainSettings
from logitbank.pipeline.step.builder import Learner, RunBuilder
from logitbank.pipeline.students.factory import load_student, logits_of
from logitbank.pipeline.training import loop
from logitbank.pipeline.training.inputs import Validation

STUDENT = StudentSettings(kind="light", width=16, heads=2, layers=1, dropout=0)
TRAINING = {"rate": 1e-3, "epochs": 10, "curves": False}


def made_up_task(number, count=40, seed=0):
    """Rows and their features file. Each task asks which of its own two features is larger."""
    chance = np.random.RandomState([number, seed])
    patches = np.float32(chance.normal(size=(count, 1, 1, 4)).repeat(4, axis=2))
    leads = patches[:, 0, 0, 2 * number] - patches[:, 0, 0, 2 * number + 1]
    keys = [digest([number, seed, n]) for n in range(count)]
    rows = [
        Row(Path("task"), f"{n}.png", key, f"Is tool {number} there?", "yes" if value > 0 else "no")
        for n, (key, value) in enumerate(zip(keys, leads, strict=True))
    ]
    file, cells = Path(f"{number}-{seed}.h5"), LooseCells(keys, ["patches"], patches.__getitem__)
    write_features(file, cells, {"kind": "made up"}, digest("made up"))
    return rows, file


def run_on(task, bank, method="ft", parent=None, seed=0, student=STUDENT, val=(), **training):
    """At the rate given, whatever factor the method would apply to it."""
    rows, file = task
    counts = Counter(row.answer for row in rows)
    settings, validation = TrainSettings(**TRAINING | training), [Validation(*own) for own in val]
    builder = RunBuilder(
        rows, file, counts, student, settings, has_task_rate=True, validation=validation
    )
    earlier = [parent.folder] if parent else []
    if parent and parent.experts:
        # The bank's copy has no experts.
        earlier = [Path(tempfile.mkdtemp(dir="."))]
        parent.save_whole(earlier[0])
    learner = Learner(METHODS[method], METHODS[method].Options(), seed, earlier, Path("past"))
    builder.cache_past_students(learner, bank)
    return builder.run(learner, builder.weights(learner))


def accuracy_on(task, checkpoint):
    rows, file = task
    best = logits_of(load_student(checkpoint), rows, Features(file)).argmax(1)
    return np.mean([checkpoint.answers[n] == row.answer for n, row in zip(best, rows, strict=True)])


def leave_unfinished(run, bank, steps):
    """The folder of its progress, after Ctrl-C in the step that follows these."""
    with (
        mock.patch.multiple(loop, SAVE_EVERY_SECONDS=0, SAVED_BYTES_A_SECOND=math.inf),
        mock.patch.object(loop, "train_step", wraps=loop.train_step) as step,
        pytest.raises(KeyboardInterrupt),
    ):
        step.side_effect = [mock.DEFAULT] * steps + [KeyboardInterrupt]
        run.finished(bank)
    (folder,) = bank.kept("unfinished")
    return folder
