"""A step's scores and predictions. They hold no row, and so can outlive a retired task."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from logitbank.cache.features import Features
from logitbank.cache.files import write_versioned
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.metrics import scores
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.loading import load_student, logits_of
from logitbank.stages.continual.step import FORMAT_VERSION, Step


def write_evaluation(step: Step) -> None:
    held_out = {
        (earlier.number, split): (rows, Features(earlier.features(split)))
        for earlier in step.so_far
        for split in earlier.held_out
        if (rows := earlier.rows(split))
    }
    records: dict[str, list[dict[str, Any]]] = {"scores": [], "forward": []}
    for method, seed in step.project.runs:
        run = {"method": method.name, "seed": seed}
        student = Checkpoint(step.model(method.name, seed))
        for (task, split), (rows, features) in held_out.items():
            records["scores"].append(
                {**run, "task": task, "split": split, **scored(student, rows, features)}
            )
        if step.number > 1 and (test := held_out.get((step.number, "test"))):
            parent = Checkpoint(step.so_far[-2].model(method.name, seed))
            # By symmetry, a random head picks each of its answers equally often.
            untrained = fmean(row.answer in student.answers for row in test[0]) / len(
                student.answers
            )
            before = scored(parent, *test)["accuracy"]
            records["forward"].append({**run, "before": before, "untrained": untrained})
    write_versioned(step.evaluation_file, records, FORMAT_VERSION)


def scored(checkpoint: Checkpoint, rows: Sequence[Row], features: Features) -> dict[str, Any]:
    checkpoint.require_encoder(features)
    best = logits_of(load_student(checkpoint), rows, features).argmax(1)
    predicted = [checkpoint.answers[n] for n in best]
    return {**scores([row.answer for row in rows], predicted), "predictions": predicted}
