from pathlib import Path
from typing import Annotated

from typer import Argument

from logitbank.cache.errors import MEND, LogitbankError


def verify(
    path: Annotated[Path, Argument(help="A store, a features file, a trained model or a bank.")],
) -> None:
    """Exit with 0 only if every file is there and matches its checksum."""
    from logitbank.stages.bank.verification import problems

    if findings := [f"  {problem.finding}" for problem in problems(path)]:
        raise LogitbankError("\n".join([f"{path} is damaged. {MEND}", *findings]))
    print(f"{path} is whole.")
