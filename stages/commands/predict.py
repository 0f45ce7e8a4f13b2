import csv
import logging
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from logitbank.cache.errors import LogitbankError
from logitbank.stages import options

log = logging.getLogger(__name__)


def predict(
    checkpoint: Annotated[Path, Argument(help="The folder of a student.")],
    task: Annotated[Path, Argument(help="A folder with a qa.csv, which needs no answers.")],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    split: options.SplitName = "all",
    code: options.StudentCode = None,
    workers: options.WorkerCount = None,
    scheduler: options.Scheduler = None,
    bank: options.BankFolder = None,
) -> None:
    """Write a student's answer and probabilities for every row of a task."""
    from logitbank.cache.files import require_replaceable, write_bytes
    from logitbank.pipeline.data.task import read_task
    from logitbank.pipeline.report.table import csv_text
    from logitbank.pipeline.runtime.workers import Workers
    from logitbank.pipeline.scoring import predicting
    from logitbank.pipeline.students.checkpoint import Checkpoint
    from logitbank.pipeline.students.loading import load_student

    is_ours = predicting.are_prediction_columns(_header_of(out))
    require_replaceable(out, "a table that `predict` wrote", is_ours)
    if out.is_dir():
        raise LogitbankError(f"{out} is a folder. Name a file, such as {out / 'answers.csv'}.")
    trained = Checkpoint.with_code(checkpoint, code)
    student = load_student(trained)
    with predicting.bank_for_predicting(bank) as opened, Workers(workers or 1, scheduler) as pool:
        rows = predicting.rows_to_answer(read_task(task, opened, needs_answers=False), split)
        table = predicting.predict(trained, student, rows, opened, pool)
    write_bytes(out, csv_text(table).encode())
    log.info("%s: %s rows", out, f"{len(table):,}")


def _header_of(path: Path) -> list[str]:
    if path.is_file():
        with suppress(UnicodeError, csv.Error), path.open(encoding="utf-8", newline="") as file:
            return next(csv.reader(file), [])
    return []
