"""The command `retire`: what it asks and says around stages/continual/retire."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, confirm

from logitbank.cache.errors import LogitbankError
from logitbank.stages.options import BankFolder, Yes

if TYPE_CHECKING:
    from logitbank.stages.continual.project import ContinualProject
    from logitbank.stages.continual.retire.remains import Remains
    from logitbank.stages.continual.retire.retirement import Retirement
    from logitbank.stages.continual.step import Step


def retire(
    task: Annotated[str, Argument(help="The task's name or folder.")],
    held_out: Annotated[
        bool,
        Option("--held-out", help="Its validation and test rows too; it is then not evaluated."),
    ] = False,
    check: Annotated[
        bool,
        Option("--check", help="Only look for what is left of a retired task, and fail if any is."),
    ] = False,
    leave: Annotated[
        list[Path] | None,
        Option(help="A destroyed bank, .git, or a file that you answer for. Repeat it."),
    ] = None,
    yes: Yes = False,
    bank: BankFolder = None,
) -> None:
    """Freeze the steps up to a task, and remove what was derived from its training images."""
    from logitbank.cache.bank import Bank
    from logitbank.stages.bank.garbage import rows_of_others
    from logitbank.stages.continual.retire.retirement import Retirement
    from logitbank.stages.continual.retire.stopped_methods import (
        methods_taken_out,
        needing_old_rows,
    )
    from logitbank.stages.kinds import as_continual, read_project
    from logitbank.stages.project.layout import RETIREMENTS

    def opened(read_only: bool) -> Retirement:
        project = as_continual(read_project(bank=Bank(bank, read_only) if read_only else bank))
        return Retirement(_step_of(project, task), held_out, leave or [], rows_of_others, read_only)

    if check:
        return _check(opened(read_only=True))
    yes = _put_back(task, held_out, yes) or yes
    retirement = opened(read_only=not yes)
    retirement.step.project.require_known_names()
    methods = needing_old_rows(retirement.step.project)
    retirement.require_ready(buffers_go=bool(methods))
    if names := " and ".join(method.name for method in methods):
        print(f"Without old rows, {names} cannot go on. The scores so far stay in the report.")
        if not yes:
            confirm(f"Take {names} out of the project?", abort=True)
    _announce(retirement)
    if not yes:
        confirm("Go ahead?", abort=True)
        retirement = opened(read_only=False)
        retirement.require_ready(buffers_go=bool(methods))
    if methods:
        with methods_taken_out(retirement.step.project, methods):
            retirement = opened(read_only=False)
            retirement.require_ready()
    retirement.carry_out()
    print(f"{retirement.name} is retired, as {RETIREMENTS} records. You can now delete its images.")
    if retirement.held_out:
        print("Next: dvc repro, which writes the results again without its rows.")
    if yours := _left_to_user(retirement):
        print("Delete these yourself. Until then, `retire --check` fails:", *yours, sep="\n  ")


def _step_of(project: "ContinualProject", task: str) -> "Step":
    from logitbank.stages.continual.step import steps_of

    steps = steps_of(project)
    named = [step for step in steps if step.task.name == task]
    if not (found := named or [s for s in steps if s.task_folder == Path(task).resolve()]):
        names = ", ".join(step.task.name for step in steps)
        raise LogitbankError(f"The project has no task {task!r}. Choose from: {names}.")
    return found[0]


def _put_back(task: str, held_out: bool, yes: bool) -> bool:
    """Restore the task's retirement if Git or DVC has undone it, and say whether it had."""
    from logitbank.stages.continual.retire import rollback

    if not rollback.can_put_back(task):
        return False
    names = ", ".join(str(name) for name in rollback.FILES if (rollback.COPIES / name).exists())
    print(
        f"{task} is retired, but the project's files are from before that. These will be put back "
        f"as they last were: {names}, and the outputs of the frozen steps. Yours will be kept "
        f"in {rollback.REPLACED}. Any data of the task that has come back will go."
    )
    if held_out:
        print("So will its validation and test rows.")
    if not yes:
        confirm("Go ahead?", abort=True)
    rollback.put_back()
    return True


def _announce(retirement: "Retirement") -> None:
    from rich.filesize import decimal

    from logitbank.cache.files import size_of
    from logitbank.pipeline.data.text import counted
    from logitbank.pipeline.scoring.teacher_choice import is_store
    from logitbank.stages.continual.retire.retirement import STUDENTS_REMEMBER
    from logitbank.stages.continual.teachers import teachers_of

    step = retirement.step
    steps = f"Steps 1 to {step.number}" if step.number > 1 else "Step 1"
    print(f"{steps} will be frozen for good, and these will be removed:")
    for path in retirement.files():
        print(f"  {path} ({decimal(size_of(path))})")
    for used in retirement.banks:
        rows = counted(retirement.trace.count_rows(used), "row")
        print(f"  {rows} of scores and features in {used.root}")
    cached = retirement.cached_files()
    size = decimal(sum(map(size_of, cached)))
    print(f"  {counted(len(cached), 'file')} in DVC's cache ({size})")
    print("What stays:", *retirement.what_stays(), *_left_to_user(retirement), sep="\n  ")
    for store in dict.fromkeys(filter(is_store, (teacher.model for teacher in teachers_of(step)))):
        print(f"  Your store {store}, which scores its rows. Delete it, and its table.")
    print(STUDENTS_REMEMBER)
    if obstacles := list(retirement.out_of_reach()):
        print("It cannot finish, and the project will wait until it has:", *obstacles, sep="\n  ")


def _check(remains: "Remains") -> None:
    from logitbank.stages.continual.retire.retirement import now, records, unfinished_retirement

    name, folder = remains.name, remains.step.task_folder
    if remains.begun:
        raise unfinished_retirement(remains.begun["task"])
    if not remains.step.task.retired:
        raise LogitbankError(f"{name} is not retired. Run `logitbank retire` without --check.")
    ours, yours = remains.leftovers(), _left_to_user(remains)
    if ours or yours:
        remedies = [
            *(["Run `logitbank retire` for it again."] if ours else []),
            *(["Delete what is yours, or answer for it with `--leave PATH`."] if yours else []),
        ]
        raise LogitbankError("\n  ".join([f"Some of {name} is left:", *ours, *yours, *remedies]))
    rows = "rows" if remains.held_out else "training rows"
    print(f"At {now()}, nothing made from the {rows} of {name} was found in:")
    places = [Path.cwd(), "its Git history and DVC's cache", *(b.root for b in remains.banks)]
    print(*(f"  {place}" for place in places), sep="\n")
    for path in sorted(remains.left):
        print(f"{path} was left out, on your word.")
    if dates := [entry["date"] for entry in records() if entry["task"] == name]:
        print(f"It was retired at {dates[0]}. The record says what stays, such as the students.")
    else:
        print("It has no dated record. Run `logitbank retire` for it again to write one.")
    if folder.exists():
        print(f"Your own folder {folder} is still there.")


def _left_to_user(remains: "Remains") -> list[str]:
    return [f"{path} {what}." for path, what in remains.left_to_user.items()]
