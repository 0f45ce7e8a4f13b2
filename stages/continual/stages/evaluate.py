"""The stage `evaluate`: scores and predictions. They hold no row, and so can outlive a task."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logitbank.cache.features import Features
from logitbank.cache.files import write_versioned
from logitbank.cache.keys import digest
from logitbank.pipeline.data.boxes import box_fault, boxes_of, iou
from logitbank.pipeline.data.rows import Row, answer_name, grouped
from logitbank.pipeline.data.scores import YES, Floor, is_label, label_scores, marked, scores_on
from logitbank.pipeline.portable.scope import Scope
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.stages.continual.step import FORMAT_VERSION, StepStage

if TYPE_CHECKING:
    from logitbank.pipeline.students.base import Student

DECIMALS = 5
Records = dict[str, list[dict[str, Any]]]


class Evaluate(StepStage):
    command, computes = "evaluate", ("evaluation", "inference")
    params = ("methods", "seeds")

    def deps(self) -> list[Path]:
        deps = [step.models for step in self.step.so_far[-2:]]
        for step in self.step.so_far:
            deps += [step.prepared.totals_file, *map(step.rows_folder, step.held_out)]
            deps += [step.features(split).parent for split in step.held_out]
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
        floors = [earlier.prepared.floor_with(earlier.held_out) for earlier in step.so_far]
        floor = Floor.pooled(floors)
        records = Records(floors=[], students=[], scores=[], forward=[])
        trained_on = sorted(step.answer_counts().items())
        for (task, split), (rows, _) in held_out.items():
            # By this digest, the kept scores of a stopped method are known to be of these rows.
            of = digest([trained_on, [[row.key, row.answer, *row.also_accepted] for row in rows]])
            where = {"task": task, "split": split, "of": of}
            blindly = marked(rows, floor.guesses(rows)) | label_scores(rows, [0] * len(rows))
            records["floors"].append(where | blindly)
        found: dict[tuple[str, int, str], dict[str, Any]] = {}

        # A student serves all tasks, and may have an expert of each to load.
        load = lru_cache(maxsize=1)(loaded)

        def scores(student: Checkpoint, task: int, split: str) -> dict[str, Any]:
            """Its scores, worked out once, as most methods have the same student at step 1."""
            if (key := (digest([student.recipe, student.scope.record]), task, split)) not in found:
                rows, features = held_out[task, split]
                student.require_encoder(features)
                found[key] = scored(load(student), student.scope, rows, features, split == "test")
            return found[key]

        for method, seed in self.project.runs:
            run, student = {"method": method.name, "seed": seed}, step.checkpoint(method.name, seed)
            # With its key, so that the report, which times the students, runs when one has changed.
            summary = {
                name: student.about.get(name) for name in ("run", "device", "losses", "curves")
            }
            records["students"].append(run | summary)
            if notes := student.about.get("notes"):
                records.setdefault("notes", []).append(run | notes)
            for task, split in held_out:
                where = {"task": task, "split": split}
                records["scores"].append(run | where | scores(student, task, split))
            if step.earlier and (test := held_out.get((step.number, "test"))):
                parent = step.earlier[-1].checkpoint(method.name, seed)
                known = set(map(answer_name, parent.answers))
                blind = scores_on(test[0], floors[-1].guesses(test[0], known))
                before = scores(parent, step.number, "test")["accuracy"]
                records["forward"].append({**run, "before": before, "blind": blind["accuracy"]})
        write_versioned(step.evaluation_file, records, FORMAT_VERSION)


def loaded(checkpoint: Checkpoint) -> "Student":
    from logitbank.pipeline.students.factory import load_student, speed_up

    return speed_up(load_student(checkpoint))


def scored(
    student: "Student",
    scope: Scope,
    rows: Sequence[Row],
    features: Features,
    with_boxes: bool = False,
) -> dict[str, Any]:
    from logitbank.pipeline.students.factory import logits_of

    logits, answers = logits_of(student, rows, features), student.answers
    means = features.mean_patches([row.image_key for row in rows])
    chances, reasons = scope.judge(logits, means, [row.question for row in rows])
    columns = grouped(range(len(answers)), lambda n: answer_name(answers[n]))
    of_truth = [
        sum(of_row[n] for name in (row.answer, *row.also_accepted) for n in columns.get(name, ()))
        for row, of_row in zip(rows, chances, strict=True)
    ]
    return marked(rows, [answers[n] for n in logits.argmax(1)]) | {
        "probabilities": chances.max(1).round(DECIMALS).tolist(),
        "answer_probabilities": [round(float(chance), DECIMALS) for chance in of_truth],
        **({"abstained": [bool(reason) for reason in reasons]} if scope.is_whole else {}),
        **_label_scores(rows, chances[:, columns.get(YES, [])].sum(1).tolist()),
        **(_box_scores(student, rows, features) if with_boxes else {}),
    }


def _label_scores(rows: Sequence[Row], of_yes: list[float]) -> dict[str, Any]:
    if not (scores := label_scores(rows, of_yes)):
        return {}
    # Not rounded, which would tie the rows that a student is sure of.
    kept = [chance if is_label(row) else None for row, chance in zip(rows, of_yes, strict=True)]
    return {**scores, "yes_probabilities": kept}


def _box_scores(student: "Student", rows: Sequence[Row], features: Features) -> dict[str, float]:
    """The mean IoU of the box that it looks at, over the rows that have a true one, if any do."""
    from logitbank.pipeline.students.attention import box_of
    from logitbank.pipeline.students.factory import attention_of

    boxed = [row for row in rows if row.box and row.size]
    # Unusable boxes are refused only where they would be learnt from.
    if not boxed or any(map(box_fault, boxed)):
        return {}
    if (attention := attention_of(student, boxed, features)) is None:
        return {}
    overlaps = iou(box_of(attention).clamp(0, 1).numpy(), boxes_of(boxed))
    return {"miou": round(float(overlaps.mean()), DECIMALS)}
