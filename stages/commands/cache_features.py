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
    from logitbank.pipeline.data.task import read_task, require_images
    from logitbank.pipeline.runtime.workers import Workers
    from logitbank.pipeline.scoring import publishing
    from logitbank.pipeline.teachers.encoder import EncoderSpec

    require_images(task, "Its features, if any, are in its features.h5.")
    opened = Bank(bank)
    rows, spec = read_task(task, opened).split(split), EncoderSpec.find(encoder, grid, opened)
    with Workers(workers or 1, scheduler) as pool:
        log.info("%s: %s", out, publishing.cache_features(spec, rows, out, opened, pool))
