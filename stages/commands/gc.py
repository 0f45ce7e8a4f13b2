from typing import Annotated

from typer import Option

from logitbank.stages.options import BankFolder


def gc(
    yes: Annotated[bool, Option("--yes", help="Free it. Without this, only list it.")] = False,
    bank: BankFolder = None,
) -> None:
    """Free what in the bank no stage of any of its projects uses."""
    from rich.filesize import decimal

    from logitbank.cache.bank import Bank
    from logitbank.stages.project.garbage import Garbage

    garbage = Garbage(Bank(bank))
    print("Keeping what these projects use:", *garbage.usage.projects, sep="\n  ")
    print("Unused:")
    for kind, (count, size) in garbage.sizes().items():
        print(f"  {count:,} {kind}, {decimal(size)}")
    if yes:
        garbage.free()
    print("Freed." if yes else "This was a dry run. Add --yes to free them.")
