"""Collecting every step's scores, weights and predictions."""

import pandas as pd

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_json
from logitbank.pipeline.report.results import PREDICTIONS, SUMMARY, WEIGHTS, Results
from logitbank.stages.project.layout import Project


def gather_results(project: Project) -> Results:
    steps = project.steps
    if unfinished := [step.number for step in steps if not step.evaluation_file.exists()]:
        raise LogitbankError(f"Step {unfinished[0]} has no results yet. Run `dvc repro`.")
    evaluations = {step: read_json(step.evaluation_file) for step in steps}
    test_rows = {step.number: step.rows("test") for step in steps if "test" in step.splits}
    scores: dict[str, list[dict[str, object]]] = {"val": [], "test": []}
    weights, predictions = [], []
    for method, seed in project.runs:
        for step in steps:
            run = {"method": method.name, "seed": seed, "step": step.number}
            weights.append({**run, **step.weights(method.name, seed)})
            for record in evaluations[step]:
                if (record["method"], record["seed"]) != (method.name, seed):
                    continue
                task = steps[record["task"] - 1].task.name
                scores[record["split"]].append({**record, **run, "task": task})
                if record["split"] == "test" and (rows := test_rows.get(record["task"])):
                    predictions += [
                        (*run.values(), task, row.image, row.question, row.answer, predicted)
                        for row, predicted in zip(rows, record["predictions"], strict=True)
                    ]
    if not scores["test"]:
        raise LogitbankError("No task has test rows. Mark some in a `split` column.")
    floors = {step.task.name: step.prepared.floor("test") for step in steps}
    return Results(
        summary=pd.DataFrame(scores["test"], columns=SUMMARY),
        validation=pd.DataFrame(scores["val"], columns=SUMMARY),
        weights=pd.DataFrame(weights, columns=WEIGHTS),
        predictions=pd.DataFrame(predictions, columns=PREDICTIONS),
        floors={name: floor for name, floor in floors.items() if floor is not None},
        synthetic=project.params.demo,
    )
