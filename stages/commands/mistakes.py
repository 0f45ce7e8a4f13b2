"""The commands that show where a project's student is wrong, and why."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.defaults import Split

if TYPE_CHECKING:
    from logitbank.stages.continual.step import Step

StudentStep = Annotated[
    int | None, Option(min=1, help="The student's step.", show_default="the last that is evaluated")
]
RunSeed = Annotated[int | None, Option(show_default="the project's first")]


def review(
    out: Annotated[Path, Option(help="The .html file to write.")] = Path("work/review.html"),
    step: StudentStep = None,
    split: Annotated[Literal["test", "val"], Option(help="Which held-out rows.")] = "test",
    method: Annotated[str | None, Option(show_default="the project's first")] = None,
    seed: RunSeed = None,
) -> None:
    """Write a page of the held-out frames on which a student is wrong."""
    from logitbank.cache.files import require_replaceable, write_bytes
    from logitbank.pipeline.data.task import origin
    from logitbank.stages.continual.retire.outputs import PAGE_SUFFIXES, is_review_page
    from logitbank.stages.continual.review import reviewed
    from logitbank.stages.project.by_hand import note_output
    from logitbank.stages.project.git import would_take

    here = _step(step)
    if out.suffix.lower() not in PAGE_SUFFIXES or out.is_dir():
        raise LogitbankError(f"The page is an HTML file, so {out} must be one that ends in .html.")
    require_replaceable(out, "a page that `review` wrote", is_review_page(out))
    if would_take(out):
        raise LogitbankError(
            f"Git would take {out}, and the page holds patients' frames. Choose a path that Git "
            "ignores, or leave out --out."
        )
    found = reviewed(here, split, method, seed)
    write_bytes(out, found.page().encode())
    # As of all splits, because a retirement that keeps the held-out rows keeps no pixel of them.
    note_output(out, [origin(task.rows[0].folder, "all") for task in found.tasks])
    notes = (f"{task.name}: {note}" for task in found.tasks for note in task.notes)
    print(found.summary, *found.notes, *notes, f"Wrote {out}, which holds frames.", sep="\n")


def explain(
    step: StudentStep = None,
    row: Annotated[int, Option(min=1, help="Which of the split's rows, from 1.")] = 1,
    split: Annotated[Split, Option(help="Which rows.")] = "train",
    task: Annotated[
        str | None,
        Option(help="For a held-out row, its task's name.", show_default="the step's own"),
    ] = None,
    method: Annotated[str | None, Option(show_default="lmt++, or the project's first")] = None,
    seed: RunSeed = None,
    out: Annotated[
        Path | None,
        Option(help="A .png, .pdf or .svg file.", show_default="in the task's work folder"),
    ] = None,
) -> None:
    """Draw where the student looked in one row, and its logits beside each teacher's."""
    from logitbank.cache.files import require_replaceable
    from logitbank.pipeline.data.task import origin, require_images
    from logitbank.pipeline.report import figures
    from logitbank.pipeline.report.results import SYNTHETIC
    from logitbank.pipeline.report.table import Table
    from logitbank.pipeline.report.terminal import print_table
    from logitbank.stages.continual.explanation import explained
    from logitbank.stages.continual.retire.outputs import PICTURE_SUFFIXES, is_our_picture
    from logitbank.stages.project.by_hand import note_output

    here = _step(step)
    source = _task_of_row(here, task, split)
    require_images(source.task_folder, "There is nothing to draw.")
    rows, note = source.rows(split), SYNTHETIC if here.project.params.demo else ""
    if row > len(rows):
        raise LogitbankError(
            f"There is no row {row}: {source.task.name} has {len(rows)} in {split}."
        )
    # By default beside the task's other derived files, where `retire` removes it.
    asked, out = rows[row - 1], out or source.folder / split / f"explain-{row}.png"
    if out.suffix not in PICTURE_SUFFIXES:
        raise LogitbankError(f"{out} must end in .png, .pdf or .svg.")
    require_replaceable(out, "a picture that `explain` drew", is_our_picture(out))
    logits, picture = explained(asked, here, method, seed, source)
    table = figures.leading_answers(logits, asked.answer)
    figures.draw_explanation(table, asked, picture, note and f"\n{note}", str(out))
    note_output(out, [origin(asked.folder, "all")])
    title = f"{asked.image}: {asked.question} True answer: {asked.answer}"
    print_table(Table("", title, note, ["answer", *table], list(table.itertuples())))
    print(f"Drew {out}")


def _step(number: int | None) -> "Step":
    """This step of the project in the current folder, or else the last that is evaluated."""
    from logitbank.stages.continual.step import steps_of
    from logitbank.stages.kinds import open_continual

    steps = steps_of(open_continual())
    if number is None:
        return next((step for step in steps[::-1] if step.evaluation_file.exists()), steps[0])
    if number > len(steps):
        raise LogitbankError(f"There is no step {number}: the project has 1 to {len(steps)}.")
    return steps[number - 1]


def _task_of_row(step: "Step", name: str | None, split: str) -> "Step":
    """The step at which the named task was learnt, if its rows can be explained at `step`."""
    learnt = {earlier.task.name: earlier for earlier in step.so_far}
    if not (source := learnt.get(name or step.task.name)):
        raise LogitbankError(
            f"The student of step {step.number} has not learnt {name!r}. "
            f"Choose from: {', '.join(learnt)}."
        )
    if split == "train" and source is not step:
        raise LogitbankError(
            f"{name} is trained on at step {source.number}. Give that step, or --split test."
        )
    if split == "train":
        # This refuses a frozen step.
        step.project.stage("train-student", step.number)
    if source.task.retired:
        raise LogitbankError(f"{source.task.name} is retired, so its frames are not drawn.")
    return source
