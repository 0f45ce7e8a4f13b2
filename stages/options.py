"""Arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option


class Split(StrEnum):
    train = "train"
    val = "val"
    test = "test"
    all = "all"


TaskFolder = Annotated[Path | None, Argument(help="A folder with a qa.csv.", show_default=False)]
Step = Annotated[int, Option(min=1, help="The step of the project in this folder, from 1.")]
StepInstead = Annotated[
    int | None, Option(min=1, help="In a project: run this step's stage, as params.yaml sets it.")
]
SplitName = Annotated[Split, Option(help="Which rows.")]
BankFolder = Annotated[
    Path | None, Option(help="The bank.", show_default="$LOGITBANK_BANK, or .logitbank")
]
WorkerCount = Annotated[
    int | None, Option(min=1, help="Start this many Dask workers, at most one for each GPU.")
]
Scheduler = Annotated[str | None, Option(help="Use the Dask cluster at this address.")]
AsJson = Annotated[bool, Option("--json", help="Print one line of JSON.")]
Yes = Annotated[bool, Option("--yes", help="Go ahead without asking.")]


def refuse_beside_step(**given: object) -> None:
    """With --step the settings come from params.yaml, so an option here would be ignored."""
    if names := [name for name, value in given.items() if value]:
        raise BadParameter(f"--step reads params.yaml, so leave out {' and '.join(names)}.")
