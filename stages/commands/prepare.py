from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from logitbank.stages.options import BankFolder, StepInstead, TaskFolder, refuse_beside_step


def prepare(
    task: TaskFolder = None,
    out: Annotated[Path | None, Option(help="The folder to write.")] = None,
    step: StepInstead = None,
    bank: BankFolder = None,
) -> None:
    """Read a task, and write each split's rows, the answer counts and the question-only floor."""
    from logitbank.cache.files import require_replaceable
    from logitbank.pipeline.data.leaks import require_no_leaks
    from logitbank.pipeline.data.prepared import Prepared
    from logitbank.pipeline.data.task import read_task
    from logitbank.stages.continual.project import Project
    from logitbank.stages.continual.step import images_of
    from logitbank.stages.continual.surveying import every_task

    if step:
        refuse_beside_step(TASK=task, out=out)
        here = Project.open().step(step)
        opened = here.project.bank(bank)
        found = read_task(here.task_folder, opened)
        require_no_leaks(list(every_task(here.project, opened).values()))
        here.prepared.write(found)
        for split in here.splits:
            file = here.prepared.rows_file(split)
            here.finish_output(split, file.parent, images_of(here.rows(split)), [file])
    elif task and out:
        prepared = Prepared(out)
        if not prepared.rows_file("train").exists():
            require_replaceable(out, set(), "a prepared task")
        require_no_leaks([found := read_task(task)])
        prepared.write(found)
    else:
        raise BadParameter("Give TASK and --out, or --step.")
