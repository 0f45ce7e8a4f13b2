from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from logitbank.stages import options


def split_task(
    task: Annotated[Path, Argument(help="A folder with a qa.csv.")],
    out: Annotated[Path, Option(help="The new task's folder, or with --by, a folder of tasks.")],
    validation: Annotated[
        float | None, Option(help="The share of the training groups to validate on, such as 0.15.")
    ] = None,
    single_rows: Annotated[
        bool,
        Option("--single-rows", help="Draw rows, where the test rows ask about training images."),
    ] = False,
    by: Annotated[
        Literal["answer", "type"] | None,
        Option(help="Divide it into class-incremental or type-incremental tasks."),
    ] = None,
    tasks: Annotated[int | None, Option(min=2, help="How many, with --by answer.")] = None,
    seed: options.Seed = 0,
) -> None:
    """Draw validation rows from training rows, or divide a task into tasks to learn in turn."""
    from logitbank.pipeline.data.task import read_task
    from logitbank.pipeline.importers import dividing

    if validation is None and not by:
        raise BadParameter("Give --validation, --by or both.")
    if validation is not None and not 0 < validation < 1:
        raise BadParameter("--validation is a share between 0 and 1, such as 0.15.")
    if single_rows and not validation:
        raise BadParameter("--single-rows needs --validation.")
    if (by == "answer") != bool(tasks):
        raise BadParameter("--by answer and --tasks go together.")
    whole = read_task(task)
    lines, how = dividing.lines_of(whole), []
    if validation:
        draw = dividing.with_validation_rows if single_rows else dividing.with_validation
        lines, unit = draw(lines, validation, seed), "rows" if single_rows else "groups or images"
        how.append(f"drew {100 * validation:g}% of the training {unit} for validation")
    parts = {"": lines}
    if by:
        parts = dividing.by_answer(lines, tasks, seed) if tasks else dividing.by_type(lines)
        how.append(f"divided the rows by {by} into {len(parts)} tasks")
    note = f"From {whole.folder.name}, split-task {' and '.join(how)}, with seed {seed}."
    folders = {out / name: own for name, own in parts.items()}
    written = dividing.write_tasks(whole, folders, note)
    print("Wrote:", *written, sep="\n  ")
