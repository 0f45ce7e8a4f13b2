from pathlib import Path
from typing import Annotated, get_args

from typer import Argument, BadParameter, Option

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.defaults import DataSet

FORMATS = f"{', '.join(get_args(DataSet))} or table"


def import_(
    layout: Annotated[str, Argument(metavar="FORMAT", help=FORMATS)],
    source: Annotated[Path, Argument(help="The unpacked data set, or a table.", exists=True)],
    out: Annotated[Path, Option(help="The task's folder.")],
    column: Annotated[
        list[str] | None, Option(help="For `table`: OURS=THEIRS, such as answer=Label; repeat it.")
    ] = None,
    images: Annotated[
        Path | None, Option(help="For `table`: the folder that image paths start from.")
    ] = None,
) -> None:
    """Make a task from a published data set, or from a table with other column names."""
    from logitbank.pipeline.importers import READERS
    from logitbank.pipeline.importers.assembling import assemble
    from logitbank.pipeline.importers.own_table import import_table
    from logitbank.pipeline.settings import unknown

    readers = {str(name): reader for name, reader in READERS.items()}
    if layout == "table":
        lines = import_table(source, out, column or [], images)
    elif layout not in readers:
        raise LogitbankError(unknown("format", layout, [*readers, "table"]))
    elif column or images:
        raise BadParameter("--column and --images go with the format `table`.")
    else:
        lines = assemble(readers[layout](source), layout, out)
    print(f"Wrote {out}:", *lines, sep="\n  ")
