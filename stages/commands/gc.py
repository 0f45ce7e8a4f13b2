from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from logitbank.stages.options import BankFolder


def gc(
    yes: Annotated[bool, Option("--yes", help="Free it. Without this, only list it.")] = False,
    forget: Annotated[
        list[Path] | None, Option(help="A project whose work need no longer be kept. Repeat it.")
    ] = None,
    bank: BankFolder = None,
) -> None:
    """Free what in the bank no stage of any of its projects uses."""
    from rich.filesize import decimal

    from logitbank.cache.bank import Bank
    from logitbank.stages.bank.garbage import Garbage, projects_on
    from logitbank.stages.kinds import read_project
    from logitbank.stages.project.layout import PARAMS

    opened = read_project(bank=bank).bank if PARAMS.exists() else Bank(bank)
    if yes:
        opened.require_writable()
    projects, forgotten = projects_on(opened), {path.resolve() for path in forget or []}
    if unknown := sorted(forgotten.difference(projects)):
        raise BadParameter(f"{unknown[0]} is not one of the bank's projects.")
    projects = [root for root in projects if root not in forgotten]
    with opened.lease.freeing() if yes else nullcontext(opened.running()) as leased:
        garbage = Garbage(opened, projects, leased)
        print("Keeping what these projects use:")
        for root in projects:
            absent = " (not there now, so all that it ever used is kept; see --forget)"
            print(f"  {root}{'' if (root / PARAMS).exists() else absent}")
        print("Unused:")
        for kind, (count, size) in garbage.sizes().items():
            print(f"  {count:,} {kind}, {decimal(size)}")
        seconds, untimed = garbage.teacher_time()
        more = f", and {untimed:,} cells whose time is not known" if untimed else ""
        print(f"That is {seconds / 3600:,.2f} hours of teacher time{more}.")
        if yes:
            garbage.free()
            for root in forgotten:
                opened.register.remove(root)
    print("Freed." if yes else "This was a dry run. Add --yes to free them.")
