"""The tables and the findings, in a terminal."""

from dataclasses import replace

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as Grid

from logitbank.pipeline.report.continual_tables import headline, labels
from logitbank.pipeline.report.differences import differences
from logitbank.pipeline.report.findings import findings
from logitbank.pipeline.report.results import Results
from logitbank.pipeline.report.table import Table, shown


def print_table(table: Table) -> None:
    (first, *header), *rows = table.texts()
    grid = Grid(
        Column(first, no_wrap=True),
        *(Column(name, justify="right", overflow="fold") for name in header),
        title=table.title,
        caption=table.caption,
        box=box.SIMPLE_HEAD,
        pad_edge=False,
    )
    for number, row in enumerate(rows, 1):
        grid.add_row(*row, end_section=number in table.rules)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(grid)


def print_headline(results: Results) -> None:
    """Print the final scores, without the last column, whose text would crowd them out."""
    note = " ".join([*results.notices, *results.metrics_notices])
    if results.summary.empty:
        print(note)
        return
    table = headline(results)
    rows = [row[:-1] for row in table.rows]
    print_table(replace(table, note="", notice=note, header=table.header[:-1], rows=rows))
    if (precisions := labels(results)).rows:
        print_table(replace(precisions, note=""))
    gains = next((found for found in differences(results) if found.name == "teacher-gain"), None)
    if gains and gains.rows:
        print_table(replace(gains, note=""))


def print_findings(results: Results) -> None:
    for topic, text in findings(results).items():
        print(f"{topic}: {shown(text)}")
