from pathlib import Path
from typing import Annotated

from typer import BadParameter, Context, Option

from logitbank.stages.commands.stages import run_stage
from logitbank.stages.options import BankFolder, StepInstead, TaskFolder


def prepare(
    context: Context,
    task: TaskFolder = None,
    out: Annotated[Path | None, Option(help="The folder to write.")] = None,
    step: StepInstead = None,
    bank: BankFolder = None,
) -> None:
    """Read a task, and write each split's rows, the answer counts and the question-only floor."""
    if step:
        return run_stage(context)
    if not (task and out):
        raise BadParameter("Give TASK and --out, or --step.")
    from logitbank.cache.files import require_replaceable
    from logitbank.pipeline.api import read_task
    from logitbank.pipeline.data.prepared import Prepared

    prepared = Prepared(out)
    require_replaceable(out, "a prepared task", prepared.rows_file("train").exists())
    prepared.write(read_task(task))
