"""The stage `evaluate`: scores and predictions. They hold no row, and so can outlive a task."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from logitbank.cache.features import Features
from logitbank.cache.files import write_versioned
from logitbank.pipeline.data.rows import Row, scores_on
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.stages.continual.step import FORMAT_VERSION, StepStage


class Evaluate(StepStage):
    command, computes = "evaluate", ("evaluation", "inference")
    params = ("methods", "seeds")

    def deps(self) -> list[Path]:
        deps = [step.models for step in self.step.so_far[-2:]]
        for step in self.step.so_far:
            for split in step.held_out:
                deps += [step.rows_folder(split), step.features(split).parent]
        return deps

    def writes(self) -> list[Path]:
        return [self.step.evaluation_file]

    def run(self) -> None:
        step = self.step
        held_out = {
            (earlier.number, split): (rows, Features(earlier.features(split)))
            for earlier in step.so_far
            for split in earlier.held_out
            if (rows := earlier.rows(split))
        }
        records: dict[str, list[dict[str, Any]]] = {"scores": [], "forward": []}
        for method, seed in self.project.runs:
            run = {"method": method.name, "seed": seed}
            student = step.checkpoint(method.name, seed)
            # So that the report, which times the students, runs again whenever one has changed.
            records.setdefault("students", []).append(run | {"run": student.run})
            if notes := student.about.get("notes"):
                records.setdefault("notes", []).append(run | notes)
            for (task, split), (rows, features) in held_out.items():
                found = scored(student, rows, features)
                records["scores"].append({**run, "task": task, "split": split, **found})
            if step.earlier and (test := held_out.get((step.number, "test"))):
                parent = step.earlier[-1].checkpoint(method.name, seed)
                # By symmetry, a random head picks each of its answers equally often.
                known = fmean(row.answer in student.answers for row in test[0])
                before, untrained = scored(parent, *test)["accuracy"], known / len(student.answers)
                records["forward"].append({**run, "before": before, "untrained": untrained})
        write_versioned(step.evaluation_file, records, FORMAT_VERSION)


def scored(checkpoint: Checkpoint, rows: Sequence[Row], features: Features) -> dict[str, Any]:
    from logitbank.pipeline.students.loading import load_student, logits_of

    checkpoint.require_encoder(features)
    best = logits_of(load_student(checkpoint), rows, features).argmax(1)
    predicted = [checkpoint.answers[n] for n in best]
    return {**scores_on(rows, predicted), "predictions": predicted}
