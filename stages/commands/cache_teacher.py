import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from logitbank.stages import options
from logitbank.stages.options import Split

log = logging.getLogger(__name__)


def cache_teacher(
    task: options.TaskFolder = None,
    student: Annotated[Path | None, Option(help="A checkpoint folder.")] = None,
    features: Annotated[Path | None, Option(help="The task's features file.")] = None,
    out: Annotated[Path | None, Option(help="The Zarr store to write.")] = None,
    split: options.SplitName = Split.train,
    step: options.StepInstead = None,
    bank: options.BankFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a past student's logits on a task into a Zarr store."""
    from logitbank.cache.bank import Bank
    from logitbank.cache.features import Features
    from logitbank.pipeline.data.task import read_task
    from logitbank.pipeline.scoring.publishing import cache_scores
    from logitbank.pipeline.students.checkpoint import Checkpoint
    from logitbank.pipeline.teachers.past_student import StudentSpec
    from logitbank.stages.continual.project import Project
    from logitbank.stages.continual.stores import cache_past_students

    if step:
        given = {"TASK": task, "student": student, "features": features, "out": out}
        options.refuse_beside_step(**given, split=split != Split.train)
        project = Project.open()
        hits_by_store = cache_past_students(project.step(step), project.bank(bank))
    elif task and student and features and out:
        opened, spec = Bank(bank), StudentSpec.on(Checkpoint(student), Features(features))
        rows = read_task(task, opened).split(split)
        hits_by_store = {out: cache_scores(spec, rows, spec.checkpoint.answers, out, opened)}
    else:
        raise BadParameter("Give TASK, --student, --features and --out, or --step.")
    for store, hits in hits_by_store.items():
        log.info("%s: %s", store, hits)
        if as_json:
            print(json.dumps(asdict(hits)))
