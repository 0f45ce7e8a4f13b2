import logging
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Context, Option

from logitbank.pipeline import defaults
from logitbank.stages import options
from logitbank.stages.commands.stages import run_stage

log = logging.getLogger(__name__)


def cache_features(
    context: Context,
    task: options.TaskFolder = None,
    out: Annotated[Path | None, Option(help="The HDF5 file to write.")] = None,
    encoder: Annotated[str, Option(help="A hub name or a folder.")] = defaults.ENCODER,
    grid: Annotated[int, Option(min=1, help="Patches along each side.")] = defaults.GRID,
    size: Annotated[
        int | None,
        Option(
            min=defaults.SMALLEST_SIZE,
            help="The side, in pixels, that images are resized to.",
            show_default="the encoder's usual size",
        ),
    ] = None,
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
    from logitbank.pipeline.scoring import publishing
    from logitbank.pipeline.teachers.encoder import EncoderSpec
    from logitbank.pipeline.teachers.text_encoder import TextEncoderSpec

    require_images(task, "Its features, if any, are in its features.h5.")
    opened = Bank(bank)
    rows = read_task(task, opened).split(split)
    spec, questions = EncoderSpec.find(encoder, grid, opened, size), None
    with Workers(workers or 1, scheduler) as pool:
        if text_encoder:
            Features.require_room(out)
            publishing.adopt_rows(Features, out, rows, opened)
            text_spec = TextEncoderSpec.find(text_encoder, opened)
            questions = publishing.encode_questions(text_spec, rows, opened, pool)
        log.info("%s: %s", out, publishing.cache_features(spec, rows, out, opened, pool, questions))
