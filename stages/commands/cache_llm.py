import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Context, Option

from logitbank.pipeline import defaults
from logitbank.stages import options
from logitbank.stages.commands.stages import run_stage

if TYPE_CHECKING:
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.scoring.passes import TeacherPass

log = logging.getLogger(__name__)


def cache_llm(
    context: Context,
    task: options.TaskFolder = None,
    model: options.Teacher = None,
    out: Annotated[Path | None, Option(help="The Zarr store to write.")] = None,
    labels: options.Labels = None,
    split: options.SplitName = "train",
    prompt: options.Prompt = defaults.PROMPT,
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
    from logitbank.pipeline.training.frozen_teachers import cache_pass

    opened = Bank(bank)
    wanted = teacher_pass(
        task, model, labels, split, prompt, precision, opened, fitted, image_tokens, top, candidates
    )
    with Workers(workers, scheduler) as pool:
        hits = cache_pass(wanted, out, opened, pool)
    log.info("%s", hits)
    if as_json:
        print(json.dumps(asdict(hits)))


def teacher_pass(
    task: Path,
    model: str,
    labels: Path | None,
    split: str,
    prompt: str,
    precision: str,
    bank: "Bank",
    fitted: bool,
    image_tokens: int | None,
    top: int | None,
    candidates: defaults.CandidateChoice,
) -> "TeacherPass":
    """What `cache-llm` scores by hand, and so what `plan` estimates."""
    from logitbank.pipeline.data.task import read_task, require_images
    from logitbank.pipeline.data.text import read_labels
    from logitbank.pipeline.scoring.choosing import (
        find_teacher,
        for_task,
        labels_for,
        require_no_test_rows_met,
        scoring_pass,
    )
    from logitbank.pipeline.settings import FittedSettings, ShortlistSettings

    heads = FittedSettings() if fitted else None
    spec = find_teacher(model, prompt, precision, bank, fitted=heads, image_tokens=image_tokens)
    if spec.reads_images:
        require_images(task, "Its scores, if any, are in its teacher.zarr.")
    found = read_task(task, bank)
    require_no_test_rows_met(spec, found.rows, bank)
    trained = [row for row in found.rows if row.split == "train"]
    spec = for_task(spec, trained)
    answers = read_labels(labels, {r.answer for r in found.rows}) if labels else found.answers()
    wanted = ShortlistSettings(top=top, candidates=candidates)
    return scoring_pass(spec, found.split(split), labels_for(spec, answers), wanted, trained)
