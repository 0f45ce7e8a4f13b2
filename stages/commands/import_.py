from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, BadParameter, Option

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.defaults import DataSet

FORMATS = f"{', '.join(get_args(DataSet))} or table"


def _for_tables(text: str, metavar: str | None = None) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel="For the format `table`")


def import_(
    layout: Annotated[str, Argument(metavar="FORMAT", help=FORMATS)],
    out: Annotated[Path, Option(help="The task's folder.")],
    sources: Annotated[
        list[Path] | None,
        Argument(metavar="SOURCE...", help="The unpacked data set, or tables.", exists=True),
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=VALUE", help="Take only such rows, as in type=closed; repeat it."),
    ] = None,
    column: Annotated[
        list[str] | None, _for_tables("Such as answer=Label; repeat it.", "OURS=THEIRS")
    ] = None,
    value: Annotated[
        list[str] | None,
        _for_tables("Such as split:holdout=test; repeat it.", "COLUMN:THEIRS=OURS"),
    ] = None,
    split: Annotated[
        list[str] | None,
        _for_tables("A table's split, where its name does not give it; repeat it.", "SPLIT=FILE"),
    ] = None,
    images: Annotated[Path | None, _for_tables("The folder that holds the images.")] = None,
    question: Annotated[
        str | None,
        _for_tables("One question for a table of labels, or a folder for each label.", "TEXT"),
    ] = None,
) -> None:
    """Make a task from a published data set, or from tables with other column names."""
    from logitbank.pipeline.importers import READERS
    from logitbank.pipeline.importers.assembling import assemble, only_some
    from logitbank.pipeline.importers.own_table import import_tables
    from logitbank.pipeline.importers.table_options import TableOptions
    from logitbank.pipeline.settings import unknown

    readers = {str(name): reader for name, reader in READERS.items()}
    options = TableOptions.parse(
        column or (), value or (), split or (), only or (), images, question
    )
    if layout not in (*readers, "table"):
        raise LogitbankError(unknown("format", layout, [*readers, "table"]))
    if layout == "table" and (sources or split):
        lines = import_tables(sources or [], out, options)
    elif column or value or split or images or question:
        raise BadParameter("--column, --value, --split, --images and --question go with tables.")
    elif not sources or len(sources) > 1:
        raise BadParameter("Give one SOURCE. Only the format `table` takes several.")
    else:
        root = sources[0] if sources[0].is_dir() else sources[0].parent
        source = replace(readers[layout](sources[0]), root=root)
        lines = assemble(only_some(source, options.only), layout, out)
    print(f"Wrote {out}:", *lines, sep="\n  ")
