from pathlib import Path
from typing import Annotated

from typer import Argument, Option, confirm

from logitbank.cache.errors import LogitbankError
from logitbank.stages.options import BankFolder, Yes


def retire(
    task: Annotated[str, Argument(help="The task's name or folder.")],
    held_out: Annotated[
        bool,
        Option("--held-out", help="Its validation and test rows too; it is then not evaluated."),
    ] = False,
    yes: Yes = False,
    bank: BankFolder = None,
) -> None:
    """Freeze the steps up to a task, and remove what was derived from its training images."""
    from rich.filesize import decimal

    from logitbank.cache.files import size_of
    from logitbank.stages.project.project import Project
    from logitbank.stages.project.retirement import plan_retirement

    steps = Project.open().steps
    named = [step for step in steps if step.task.name == task]
    if not (found := named or [s for s in steps if s.task_folder == Path(task).resolve()]):
        names = ", ".join(step.task.name for step in steps)
        raise LogitbankError(f"The project has no task {task!r}. Choose from: {names}.")
    step = found[0]
    step.project.bank(bank)
    plan = plan_retirement(step, held_out)

    print(f"Steps 1 to {step.number} will be frozen for good, and these will be removed:")
    for path in plan.files:
        print(f"  {path} ({decimal(size_of(path))})")
    for used in plan.banks:
        print(f"  {plan.banked_rows(used):,} rows of scores and features in {used.root}")
    print(
        f"  {len(plan.cached):,} files in DVC's cache ({decimal(sum(map(size_of, plan.cached)))})"
    )
    staying = "the students, the answer counts and the results"
    print(
        f"What stays: {staying}{'' if held_out else ', and the held-out rows and their features'}."
    )
    print(f"Your own files in {step.task_folder} and any DVC remote are not touched.")
    if not yes:
        confirm("Go ahead?", abort=True)
    plan.carry_out()
    print(f"{step.task.name} is retired. You can now delete its images.")
