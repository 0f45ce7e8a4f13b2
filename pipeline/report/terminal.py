"""The results table, in a terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from logitbank.pipeline.report.results import SYNTHETIC, Results


def print_headline(results: Results) -> None:
    (first, *header), *rows = results.headline()
    table = Table(
        Column(first, no_wrap=True),
        *(Column(name, justify="right", overflow="fold") for name in header),
        title="Test accuracy after the last step",
        caption=SYNTHETIC if results.synthetic else None,
        box=box.SIMPLE_HEAD,
        pad_edge=False,
    )
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
