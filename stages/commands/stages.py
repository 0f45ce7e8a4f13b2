"""The commands that run a project's stages. Some also take a task by hand."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Context, Option

from logitbank.pipeline import defaults
from logitbank.stages import options
from logitbank.stages.options import (
    BankFolder,
    Scheduler,
    Step,
    StepInstead,
    TaskFolder,
    WorkerCount,
)

if TYPE_CHECKING:
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.runtime.workers import Workers
    from logitbank.pipeline.scoring.passes import TeacherPass

# What a stage takes from the command line. All its other settings are in params.yaml.
STAGE_OPTIONS = ("step", "bank", "workers", "scheduler")
log = logging.getLogger(__name__)


def run_stage(context: Context, *also: str) -> None:
    """Run the stage that has this command's name. It may take the options in `also` too."""
    from logitbank.stages.kinds import open_project

    refuse_options(context, *STAGE_OPTIONS, *also)
    step, bank, count, scheduler = map(context.params.get, STAGE_OPTIONS)
    project = open_project(
        bank=Path(bank) if bank else None, workers=given_workers(count, scheduler)
    )
    stage = project.stage(str(context.info_name), step)
    stage.run()
    if context.params.get("as_json"):
        for hits in stage.hits:
            print(json.dumps(asdict(hits)))


def given_workers(count: int | None, scheduler: str | None) -> "Workers | None":
    """The workers that the options name. With None, a project takes those of its params.yaml."""
    from logitbank.pipeline.runtime.workers import Workers

    return Workers(count or 1, scheduler) if count or scheduler else None


def refuse_options(context: Context, *allowed: str) -> None:
    """Refuse all other options, which a project would ignore in favour of params.yaml."""
    names = [
        option.opts[0]
        for option in context.command.params
        if option.name not in allowed
        and context.params[str(option.name)] not in (option.default, (), [])
    ]
    if names:
        other_way = "" if context.params.get("step") else " Give a TASK to run it by itself."
        raise BadParameter(
            f"This reads params.yaml, so leave out {' and '.join(names)}.{other_way}"
        )


def draw_demo() -> None:
    """Draw the demo's three synthetic tasks into data/demo."""
    from logitbank.stages.project.common_stages import DrawDemo

    DrawDemo().run()


def survey(context: Context, bank: BankFolder = None) -> None:
    """Check params.yaml, every task and the models, and note what has changed. Always runs."""
    run_stage(context)


def cache_transfer(
    context: Context,
    step: Step,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    bank: BankFolder = None,
) -> None:
    """Pair a step's frames with its questions, and have the transfer teachers score the pairs."""
    run_stage(context)


def weights(context: Context, step: Step) -> None:
    """Work out the weight of each teacher, from the stores and the answer counts."""
    run_stage(context)


def train_student(
    context: Context,
    step: Step,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    bank: BankFolder = None,
) -> None:
    """Train every method and seed on a step's task, from cached features and logits."""
    run_stage(context)


def evaluate(context: Context, step: Step) -> None:
    """Score a step's students on the held-out rows of every task so far."""
    run_stage(context)


def cache_replies(
    context: Context,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    bank: BankFolder = None,
) -> None:
    """In an `lvlm` project: ask each model every question, once."""
    run_stage(context)


def report(context: Context, bank: BankFolder = None) -> None:
    """Write the tables, metrics, plots and report.html into results/, and print the table."""
    run_stage(context)


def prepare(
    context: Context,
    task: TaskFolder = None,
    out: Annotated[Path | None, Option(help="The folder to write.")] = None,
    step: StepInstead = None,
    bank: BankFolder = None,
) -> None:
    """Read a task, and write each split's rows, the answer counts and the question-only floor."""
    if step:
        return run_stage(context)
    if not (task and out):
        raise BadParameter("Give TASK and --out, or --step.")
    from logitbank.cache.files import require_replaceable
    from logitbank.pipeline.api import read_task
    from logitbank.pipeline.data.prepared import Prepared

    prepared = Prepared(out)
    require_replaceable(out, "a prepared task", prepared.rows_file("train").exists())
    prepared.write(read_task(task))


def cache_features(
    context: Context,
    task: options.TaskFolder = None,
    out: Annotated[Path | None, Option(help="The HDF5 file to write.")] = None,
    encoder: Annotated[
        str, Option(help="A hub name, a folder or a Python file.")
    ] = defaults.ENCODER,
    grid: Annotated[int, Option(min=1, help="Patches along each side.")] = defaults.GRID,
    size: Annotated[
        int | None,
        Option(
            min=defaults.SMALLEST_SIZE,
            help="The side, in pixels, that images are resized to.",
            show_default="the encoder's usual size",
        ),
    ] = None,
    tuned_blocks: Annotated[
        int, Option(min=0, help="Leave out this many last blocks, for a student to tune.")
    ] = 0,
    precision: Annotated[
        defaults.EncoderPrecision, Option(help="Only float32 is exact.")
    ] = "float32",
    text_encoder: Annotated[
        str | None, Option(help="Encode the questions too, with this hub name or folder.")
    ] = None,
    split: options.SplitName = "all",
    step: options.StepInstead = None,
    workers: options.WorkerCount = None,
    scheduler: options.Scheduler = None,
    bank: options.BankFolder = None,
) -> None:
    """Run a frozen encoder over a task's images, into an HDF5 file."""
    if step:
        return run_stage(context)
    if not (task and out):
        raise BadParameter("Give TASK and --out, or --step.")
    from logitbank.cache.bank import Bank
    from logitbank.cache.features import Features
    from logitbank.pipeline.data.task import read_task, require_images
    from logitbank.pipeline.runtime.workers import Workers
    from logitbank.pipeline.scoring import publish
    from logitbank.pipeline.teachers.encoders import TextEncoderSpec
    from logitbank.pipeline.teachers.own_encoder import find_encoder

    require_images(task, "Its features, if any, are in its features.h5.")
    opened = Bank(bank)
    rows = read_task(task, opened).split(split)
    spec, questions = find_encoder(encoder, grid, opened, size, tuned_blocks, precision), None
    with Workers(workers or 1, scheduler) as pool:
        if text_encoder:
            Features.require_room(out)
            publish.adopt_rows(Features, out, rows, opened)
            text_spec = TextEncoderSpec.find(text_encoder, opened)
            questions = publish.encode_questions(text_spec, rows, opened, pool)
        hits = publish.cache_features(spec, rows, out, opened, pool, questions)
    log.info("Wrote %s, with the features of %s", out, hits.of_features("image"))


def cache_llm(
    context: Context,
    task: options.TaskFolder = None,
    model: options.Teacher = None,
    out: Annotated[Path | None, Option(help="The Zarr store to write.")] = None,
    labels: options.Labels = None,
    split: options.SplitName = "train",
    prompt: options.Prompt = None,
    precision: options.Precision = "float32",
    image_tokens: options.ImageTokens = None,
    fitted: options.Fitted = False,
    top: options.Top = None,
    candidates: options.Candidates = "all",
    step: options.StepInstead = None,
    workers: options.WorkerCount = None,
    scheduler: options.Scheduler = None,
    bank: options.BankFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Score every row and answer with a frozen teacher, into a Zarr store."""
    if step:
        return run_stage(context, "as_json")
    if not (task and model and out):
        raise BadParameter("Give TASK, --model and --out, or --step.")
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.runtime.workers import Workers
    from logitbank.pipeline.step.teachers import cache_pass

    opened = Bank(bank)
    wanted = pass_of_options(context, task, opened)
    with Workers(workers, scheduler) as pool:
        hits = cache_pass(wanted, out, opened, pool)
    log.info("Wrote %s, with %s", out, hits)
    if as_json:
        print(json.dumps(asdict(hits)))


def pass_of_options(context: Context, task: Path, bank: "Bank") -> "TeacherPass":
    """What `cache-llm` scores by hand with the command's options, and so what `plan` estimates."""
    from logitbank.pipeline.data.task import read_task
    from logitbank.pipeline.data.text import read_labels
    from logitbank.pipeline.settings import checked
    from logitbank.pipeline.step.teachers import DirectChoice, direct_pass

    given, found = context.params, read_task(task, bank)
    settings = {name: given[name] for name in DirectChoice.model_fields}
    choice, labels = checked(DirectChoice, settings, source="the options"), given["labels"]
    known = {row.answer for row in found.rows}
    answers = read_labels(Path(labels), known) if labels else found.answers()
    return direct_pass(choice, found.split(given["split"]), answers, found.rows, bank)


def cache_teacher(
    context: Context,
    task: options.TaskFolder = None,
    student: Annotated[Path | None, Option(help="A checkpoint folder.")] = None,
    code: options.StudentCode = None,
    features: Annotated[Path | None, Option(help="The task's features file.")] = None,
    out: Annotated[Path | None, Option(help="The Zarr store to write.")] = None,
    split: options.SplitName = "train",
    step: options.StepInstead = None,
    bank: options.BankFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a past student's logits on a task into a Zarr store."""
    if step:
        return run_stage(context, "as_json")
    if not (task and student and features and out):
        raise BadParameter("Give TASK, --student, --features and --out, or --step.")
    from logitbank.cache.bank import Bank
    from logitbank.cache.features import Features
    from logitbank.pipeline.data.task import read_task
    from logitbank.pipeline.scoring.passes import TeacherPass
    from logitbank.pipeline.scoring.publish import cache_scores
    from logitbank.pipeline.students.checkpoint import Checkpoint
    from logitbank.pipeline.teachers.past_student import StudentSpec

    opened = Bank(bank)
    spec = StudentSpec.on(Checkpoint.with_code(student, code), Features(features))
    rows = read_task(task, opened).split(split)
    hits = cache_scores(TeacherPass(spec, rows, spec.checkpoint.answers), out, opened)
    log.info("Wrote %s, with %s", out, hits)
    if as_json:
        print(json.dumps(asdict(hits)))
