from pathlib import Path
from typing import Annotated

from typer import Option

from logitbank.cache.errors import LogitbankError
from logitbank.stages.options import Step


def explain(
    step: Step,
    row: Annotated[int, Option(min=1, help="Which of the task's training rows, from 1.")] = 1,
    method: Annotated[str | None, Option(show_default="lmt++, or the project's first")] = None,
    seed: Annotated[int | None, Option(show_default="the project's first")] = None,
    out: Annotated[
        Path | None,
        Option(help="A .png, .pdf or .svg file.", show_default="in the step's work folder"),
    ] = None,
) -> None:
    """Draw one row's image, and the logits of each teacher, their mix and the student."""
    from logitbank.cache.files import require_replaceable
    from logitbank.pipeline.data.images import load_image
    from logitbank.pipeline.data.task import origin_of, require_images
    from logitbank.pipeline.report import explanation
    from logitbank.pipeline.report.results import SYNTHETIC
    from logitbank.pipeline.report.table import Table
    from logitbank.pipeline.report.terminal import print_table
    from logitbank.stages.continual.explaining import logits_on
    from logitbank.stages.continual.outputs import PICTURE_SUFFIXES, is_our_picture
    from logitbank.stages.continual.step import Step as ProjectStep
    from logitbank.stages.kinds import open_continual
    from logitbank.stages.project.by_hand import note_output

    project = open_continual()
    # It needs what that stage needs.
    project.stage("train-student", step)
    here = ProjectStep(project, step)
    require_images(here.task_folder, "There is nothing to draw.")
    rows, note = here.rows("train"), SYNTHETIC if project.params.demo else ""
    if row > len(rows):
        raise LogitbankError(
            f"There is no row {row}: {here.task.name} has {len(rows)} to train on."
        )
    # By default beside the task's other derived files, where `retire` removes it.
    asked, out = rows[row - 1], out or here.folder / "train" / f"explain-{row}.png"
    if out.suffix not in PICTURE_SUFFIXES:
        raise LogitbankError(f"{out} must end in .png, .pdf or .svg.")
    require_replaceable(out, "a picture that `explain` drew", is_our_picture(out))
    table = explanation.leading_answers(logits_on(asked, here, method, seed), asked.answer)
    explanation.draw_explanation(table, asked, load_image(asked), note and f"\n{note}", str(out))
    note_output(out, [origin_of([asked])])
    title = f"{asked.image}: {asked.question} True answer: {asked.answer}"
    print_table(Table("", title, note, ["answer", *table], list(table.itertuples())))
    print(f"Drew {out}")
