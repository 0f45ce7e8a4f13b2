from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, confirm

from logitbank.cache.errors import LogitbankError
from logitbank.stages.options import BankFolder, Yes

if TYPE_CHECKING:
    from logitbank.stages.continual.retirement import Retirement


def retire(
    task: Annotated[str, Argument(help="The task's name or folder.")],
    held_out: Annotated[
        bool,
        Option("--held-out", help="Its validation and test rows too; it is then not evaluated."),
    ] = False,
    leave: Annotated[
        list[Path] | None,
        Option(help="A bank that is destroyed, or .git: finish without it. Repeat it."),
    ] = None,
    yes: Yes = False,
    bank: BankFolder = None,
) -> None:
    """Freeze the steps up to a task, and remove what was derived from its training images."""
    from logitbank.stages.bank.garbage import rows_of_others
    from logitbank.stages.continual.retirement import Retirement
    from logitbank.stages.continual.step import steps_of
    from logitbank.stages.continual.stopping import needing_old_rows, stopping
    from logitbank.stages.kinds import open_continual

    steps = steps_of(open_continual(bank))
    named = [step for step in steps if step.task.name == task]
    if not (found := named or [s for s in steps if s.task_folder == Path(task).resolve()]):
        names = ", ".join(step.task.name for step in steps)
        raise LogitbankError(f"The project has no task {task!r}. Choose from: {names}.")
    step = found[0]
    with ExitStack() as undoing:
        if methods := needing_old_rows(step.project):
            names = " and ".join(method.name for method in methods)
            print(f"Without old rows, {names} cannot go on. The scores so far stay in the report.")
            if not yes:
                confirm(f"Take {names} out of the project?", abort=True)
            undoing.enter_context(stopping(step.project, methods))
            step = steps_of(open_continual(bank))[step.number - 1]
        retirement = Retirement(step, held_out, leave or [], rows_of_others)
        _announce(retirement)
        if not yes:
            confirm("Go ahead?", abort=True)
    retirement.carry_out()
    print(f"{step.task.name} is retired. You can now delete its images.")


def _announce(retirement: "Retirement") -> None:
    from rich.filesize import decimal

    from logitbank.cache.files import size_of
    from logitbank.pipeline.scoring.choosing import is_store
    from logitbank.stages.continual.teachers import teachers_of

    step = retirement.step
    print(f"Steps 1 to {step.number} will be frozen for good, and these will be removed:")
    for path in retirement.files():
        print(f"  {path} ({decimal(size_of(path))})")
    for used in retirement.banks:
        print(f"  {retirement.trace.count_rows(used):,} rows of scores and features in {used.root}")
    cached = retirement.cached_files()
    print(f"  {len(cached):,} files in DVC's cache ({decimal(sum(map(size_of, cached)))})")
    also = "" if retirement.held_out else ", and the held-out rows and their features"
    print(f"What stays: the students, the answer counts and the results{also}.")
    print(f"Your own files in {step.task_folder} and any DVC remote are not touched.")
    for store in dict.fromkeys(filter(is_store, (own.model for own in teachers_of(step)))):
        print(f"Nor is your store {store}, which scores its rows. Delete it, and its table.")
    if obstacles := list(retirement.out_of_reach()):
        print("It cannot finish, and the project will wait until it has:", *obstacles, sep="\n  ")
