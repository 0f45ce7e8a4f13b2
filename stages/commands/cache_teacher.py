import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Context, Option

from logitbank.stages import options
from logitbank.stages.commands.stages import run_stage

log = logging.getLogger(__name__)


def cache_teacher(
    context: Context,
    task: options.TaskFolder = None,
    student: Annotated[Path | None, Option(help="A checkpoint folder.")] = None,
    code: options.StudentCode = None,
    features: Annotated[Path | None, Option(help="The task's features file.")] = None,
    out: Annotated[Path | None, Option(help="The Zarr store to write.")] = None,
    split: options.SplitName = "train",
    step: options.StepInstead = None,
    bank: options.BankFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a past student's logits on a task into a Zarr store."""
    if step:
        return run_stage(context, "as_json")
    if not (task and student and features and out):
        raise BadParameter("Give TASK, --student, --features and --out, or --step.")
    from logitbank.cache.bank import Bank
    from logitbank.cache.features import Features
    from logitbank.pipeline.data.task import read_task
    from logitbank.pipeline.scoring.passes import TeacherPass
    from logitbank.pipeline.scoring.publishing import cache_scores
    from logitbank.pipeline.students.checkpoint import Checkpoint
    from logitbank.pipeline.teachers.past_student import StudentSpec

    opened, spec = (
        Bank(bank),
        StudentSpec.on(Checkpoint.with_code(student, code), Features(features)),
    )
    rows = read_task(task, opened).split(split)
    hits = cache_scores(TeacherPass(spec, rows, spec.checkpoint.answers), out, opened)
    log.info("%s: %s", out, hits)
    if as_json:
        print(json.dumps(asdict(hits)))
