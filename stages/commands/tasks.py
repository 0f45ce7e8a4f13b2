"""The commands that make, check and divide tasks."""

import json
import tempfile
from collections import Counter
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from typer import Argument, BadParameter, Exit, Option

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.defaults import DataSet
from logitbank.stages import options
from logitbank.stages.options import AsJson, BankFolder, Endpoint

if TYPE_CHECKING:
    from logitbank.pipeline.data.check import Findings
    from logitbank.pipeline.data.task import Task

ANSWERS_SHOWN = 8
EXAMPLES_SHOWN = 3
FORMATS = f"{', '.join(get_args(DataSet))} or table"


def check(
    folder: Annotated[Path, Argument(metavar="TASK", help="A task or a project.")] = Path(),
    every: Annotated[
        bool, Option("--all", help="List every problem, and not a few of each kind.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Read a task, or a project's tasks, and say what is in them and what is wrong."""
    from logitbank.pipeline.data.check import findings
    from logitbank.pipeline.data.task import scan_task
    from logitbank.stages.project.layout import PARAMS

    if is_project := (folder / PARAMS).is_file():
        from logitbank.stages.kinds import open_project
        from logitbank.stages.project.common_stages import Survey

        reports = Survey.of(open_project(folder)).findings()
    else:
        reports = findings([scan_task(folder)])
    if as_json:
        documents = list(map(asdict, reports))
        print(json.dumps({"tasks": documents} if is_project else documents[0]))
    else:
        print("\n\n".join(_in_words(report, every) for report in reports))
    raise Exit(any(report.errors or report.warnings for report in reports))


def _in_words(report: "Findings", every: bool) -> str:
    from logitbank.pipeline.data.text import counted

    splits = ", ".join(f"{count:,} {split}" for split, count in report.splits.items())
    lines = [
        f"{counted(report.rows, 'row')} ({splits or 'none usable'}) "
        f"on {counted(report.images, 'image')}",
        f"split: {report.split}",
        *(f"overlap: {overlap}" for overlap in report.overlap),
        _commonest(report.answers, "answer"),
    ]
    if added := report.added_answers:
        shown = ", ".join(map(repr, added if every else added[:ANSWERS_SHOWN]))
        more = "" if every or len(added) <= ANSWERS_SHOWN else ", and more, which --all lists"
        lines.append(f"possible-answers.txt adds {len(added):,}: {shown}{more}")
    if report.types:
        lines.append(_commonest(report.types, "type"))
    if report.imbalance is not None:
        lines.append(f"imbalance ratio in train: {report.imbalance:.1f}")
    if report.question_only_accuracy is not None:
        lines.append(f"question-only accuracy on test: {report.question_only_accuracy:.3f}")
    if count := report.unanswerable:
        lines.append(f"test rows whose answer no training row has: {count:,}")
    return "\n  ".join([report.task, *lines, *_problems(report, every)])


def _commonest(counts: dict[str, int], noun: str) -> str:
    from logitbank.pipeline.data.text import counted

    shown = [f"{name} {count:,}" for name, count in islice(counts.items(), ANSWERS_SHOWN)]
    more = ", …" if len(counts) > ANSWERS_SHOWN else ""
    return f"{counted(len(counts), noun)}: {', '.join(shown)}{more}"


def _problems(report: "Findings", every: bool) -> list[str]:
    """Lines that count the problems of each kind, and then list those that are shown."""
    from logitbank.pipeline.data.text import counted

    sums, listed = [], []
    counts = Counter[tuple[str, str]]()
    by_level = {"error": report.errors, "warning": report.warnings, "note": report.notes}
    for level, problems in by_level.items():
        for problem in problems:
            counts[level, problem.kind] += 1
            if every or not problem.kind or counts[level, problem.kind] <= EXAMPLES_SHOWN:
                listed.append(f"{level}{', ' if problem.line else ': '}{problem}")
    for (level, kind), count in counts.items():
        sums.append(f"{counted(count, level)}: {kind or 'about the whole task'}")
    if hidden := counts.total() - len(listed):
        listed.append(f"and {hidden:,} more, which --all lists")
    return [*sums, *listed]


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
        _for_tables(
            "One question for a table of labels, or a folder for each label. With {label} in it, "
            "a yes-or-no question for each of an image's labels.",
            "TEXT",
        ),
    ] = None,
    label_columns: Annotated[
        str | None, _for_tables("Columns of 1 and 0, one for each {label}.", "NAME,NAME")
    ] = None,
) -> None:
    """Make a task from a published data set, or from tables with other column names."""
    from logitbank.pipeline.importers.datasets import READERS
    from logitbank.pipeline.importers.datasets.assembly import assemble, only_some
    from logitbank.pipeline.importers.table.importer import import_tables
    from logitbank.pipeline.importers.table.options import TableOptions
    from logitbank.pipeline.settings import unknown

    readers = {str(name): reader for name, reader in READERS.items()}
    options = TableOptions.parse(
        column or (), value or (), split or (), only or (), images, question, label_columns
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


def generate_qa(
    sources: Annotated[
        list[Path],
        Argument(help="Videos, tables of image and description, or folders of these.", exists=True),
    ],
    out: Annotated[Path, Option(help="The task's folder.")],
    model: Annotated[
        str, Option(help="A chat model's hub name or folder, or its name at --endpoint.")
    ],
    endpoint: Endpoint = None,
    labels: Annotated[Path | None, Option(help="The allowed answers, one a line.")] = None,
    examples: Annotated[
        Path | None, Option(help="A table of description, question and answer, to show the model.")
    ] = None,
    transcript: Annotated[
        Path | None, Option(help="SRT or WebVTT.", show_default="the one named like the video")
    ] = None,
    segment_seconds: Annotated[float, Option(min=1, help="The longest segment.")] = 20,
    frames_per_segment: Annotated[int, Option(min=1)] = 3,
    bank: BankFolder = None,
    as_json: AsJson = False,
) -> None:
    """Have a language model write a task, from described images or narrated video."""
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.data.task import require_unedited
    from logitbank.pipeline.data.text import counted, read_labels
    from logitbank.pipeline.generation import narration, pairs, passages
    from logitbank.pipeline.generation.client import find_client
    from logitbank.pipeline.generation.task_writer import REJECTED, generate_task

    require_unedited(out)
    allowed, opened = read_labels(labels) if labels else [], Bank(bank)
    shown = pairs.read_examples(examples) if examples else pairs.EXAMPLES
    client = find_client(model, endpoint, opened)
    cutting = narration.Cutting(segment_seconds, frames_per_segment)
    with tempfile.TemporaryDirectory() as scratch:
        found = passages.gather(sources, transcript, cutting, Path(scratch))
        counts = generate_task(found, client, shown, allowed, out, opened)
    if as_json:
        print(json.dumps(asdict(counts)))
        return
    print(
        f"Wrote {counted(counts.rows, 'model-labelled row')} to {out}. Review them before use.",
        f"{counts.usable_replies:,} of {counted(counts.replies, 'reply', 'replies')} were usable.",
        *(f"Rejected, and kept in {REJECTED}: {why} ({n:,})" for why, n in counts.rejected.items()),
        sep="\n",
    )


def add_unlabelled(
    task: Annotated[Path, Argument(help="A folder with a qa.csv, or one to start a task in.")],
    sources: Annotated[list[Path], Argument(help="Videos, or folders of images or of videos.")],
    group: Annotated[
        str | None,
        Option(help="The video or patient that they all show.", show_default="each video's name"),
    ] = None,
    every: Annotated[float, Option(metavar="SECONDS", help="Between a video's frames.")] = 1.0,
    compare: Annotated[bool, Option(help="Refuse frames that look like held-out images.")] = True,
) -> None:
    """Add frames without answers to a task, for teachers to be asked about or for you to label."""
    from logitbank.pipeline.importers.unlabelled import add_frames

    folder = task.expanduser().resolve()
    print(add_frames(folder, sources, group, every, compare, _other_tasks(folder)))


def _other_tasks(folder: Path) -> "list[Task]":
    """The other tasks of the project in the current folder, if it learns this task."""
    from logitbank.pipeline.data.task import scan_task
    from logitbank.stages.continual.overlap import every_task
    from logitbank.stages.continual.project import ContinualProject
    from logitbank.stages.continual.step import steps_of
    from logitbank.stages.kinds import open_project
    from logitbank.stages.project.layout import PARAMS

    project = open_project(Path()) if PARAMS.is_file() else None
    steps = steps_of(project) if isinstance(project, ContinualProject) else []
    if not (using := [step for step in steps if step.task_folder == folder]):
        return []
    if using[-1].frozen:
        raise LogitbankError(
            f"The step of {using[-1].task.name} is frozen, and would never learn from the frames. "
            "Add them to a later task."
        )
    others = [step for step in steps if step not in using]
    return every_task(others, lambda step: scan_task(step.task_folder))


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
    labelled: Annotated[
        float | None,
        Option(help="The share of the training groups that keep their answers, such as 0.1."),
    ] = None,
    list_answers: Annotated[
        bool,
        Option("--list-answers", help="List all the training answers in possible-answers.txt."),
    ] = False,
    by: Annotated[
        Literal["answer", "type"] | None,
        Option(help="Divide it into class-incremental or type-incremental tasks."),
    ] = None,
    tasks: Annotated[int | None, Option(min=2, help="How many, with --by answer.")] = None,
    seed: options.Seed = 0,
) -> None:
    """Draw validation rows, withhold labels, or divide a task into tasks to learn in turn."""
    from logitbank.pipeline.data.task import read_task
    from logitbank.pipeline.data.text import counted
    from logitbank.pipeline.importers import split_task

    if validation is None and labelled is None and not by:
        raise BadParameter("Give --validation, --labelled or --by.")
    for name, share in {"--validation": validation, "--labelled": labelled}.items():
        if share is not None and not 0 < share < 1:
            raise BadParameter(f"{name} is a share between 0 and 1, such as 0.15.")
    if single_rows and not validation:
        raise BadParameter("--single-rows needs --validation.")
    if list_answers and (by or not labelled):
        raise BadParameter("--list-answers needs --labelled, and does not go with --by.")
    if (by == "answer") != bool(tasks):
        raise BadParameter("--by answer and --tasks go together.")
    whole = read_task(task)
    lines, how = split_task.lines_of(whole), []
    if validation:
        draw = split_task.with_validation_rows if single_rows else split_task.with_validation
        lines, unit = draw(lines, validation, seed), "rows" if single_rows else "groups or images"
        how.append(f"drew {100 * validation:g}% of the training {unit} for validation")
    answers = split_task.training_answers(lines) if list_answers else set()
    if labelled:
        lines = split_task.with_few_labels(lines, labelled, seed)
        how.append(f"kept the answers of {100 * labelled:g}% of the training groups or images")
    if answers:
        how.append(f"listed the {counted(len(answers), 'answer')} of all the training rows")
    parts = {"": lines}
    if by:
        parts = split_task.by_answer(lines, tasks, seed) if tasks else split_task.by_type(lines)
        how.append(f"divided the rows by {by} into {counted(len(parts), 'task')}")
    note = f"From {whole.folder.name}, split-task {' and '.join(how)}, with seed {seed}."
    folders = {out / name: part for name, part in parts.items()}
    written = split_task.write_tasks(whole, folders, note, answers)
    print("Wrote:", *written, sep="\n  ")
