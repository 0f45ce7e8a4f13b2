from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from logitbank.pipeline.defaults import ScoreKind
from logitbank.stages.options import BankFolder


def import_scores(
    task: Annotated[Path, Argument(help="A folder with a qa.csv.")],
    file: Annotated[
        Path,
        Argument(
            help="A table: image, question, and each answer's logit.", exists=True, dir_okay=False
        ),
    ],
    out: Annotated[Path, Option(help="The Zarr store to write.")],
    values: Annotated[
        ScoreKind | None,
        Option(help="What the numbers are.", show_default="logits, if they cannot be the other"),
    ] = None,
    bank: BankFolder = None,
) -> None:
    """Make a store from logits that were computed elsewhere. It can then be a task's teacher."""
    from logitbank.cache.bank import Bank
    from logitbank.cache.store import Store
    from logitbank.pipeline.data.task import read_task
    from logitbank.pipeline.scoring.tables import read_logits, write_logits

    Store.require_room(out)
    found = read_task(task, Bank(bank))
    write_logits(*read_logits(found, file), out, name=file.stem, kind=values)
    store, training = Store(out), [row for row in found.rows if row.split == "train"]
    print(f"Wrote {out}: {len(store.keys):,} rows × {len(store.labels):,} answers.")
    if answers := sorted({row.answer for row in training}.difference(store.labels)):
        print(f"It has no column for {len(answers):,} training answers, such as {answers[0]!r}.")
    if others := sorted(set(store.labels).difference(row.answer for row in found.rows)):
        print(f"These columns were taken as answers of other tasks: {', '.join(others[:20])}.")
    if rows := len({row.key for row in training}.difference(store.keys)):
        print(f"It lacks {rows:,} training rows, and cannot teach until it has them.")
