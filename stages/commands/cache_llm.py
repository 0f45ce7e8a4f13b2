import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from logitbank.pipeline import defaults
from logitbank.stages import options
from logitbank.stages.options import Split

log = logging.getLogger(__name__)


def cache_llm(
    task: options.TaskFolder = None,
    model: options.Teacher = None,
    out: Annotated[Path | None, Option(help="The Zarr store to write.")] = None,
    labels: options.Labels = None,
    split: options.SplitName = Split.train,
    prompt: options.Prompt = defaults.PROMPT,
    precision: options.Precision = "float32",
    step: options.StepInstead = None,
    workers: options.WorkerCount = None,
    scheduler: options.Scheduler = None,
    bank: options.BankFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Score every row and answer with a vision-language model, into a Zarr store."""
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.data.task import read_task, require_images
    from logitbank.pipeline.data.text import read_labels
    from logitbank.pipeline.runtime.workers import Workers
    from logitbank.pipeline.scoring.publishing import cache_scores
    from logitbank.pipeline.teachers.vlm import VlmSpec

    if step:
        from logitbank.stages.continual.project import Project
        from logitbank.stages.continual.stores import cache_vlm

        own = (prompt, precision, split) != (defaults.PROMPT, "float32", Split.train)
        options.refuse_beside_step(TASK=task, model=model, out=out, labels=labels, settings=own)
        project = Project.open()
        with project.workers(workers, scheduler) as pool:
            hits = cache_vlm(project.step(step), project.bank(bank), pool)
    elif task and model and out:
        require_images(task, "Its scores, if any, are in its teacher.zarr.")
        opened = Bank(bank)
        found = read_task(task, opened)
        rows, answers = found.split(split), read_labels(labels) if labels else found.answers()
        spec = VlmSpec.find(model, prompt, precision, opened)
        if spec.adapter:
            tested, trained = ([r for r in found.rows if r.split == s] for s in ("test", "train"))
            spec.adapter.require_unseen(tested, trained, f"test rows of {task}")
        with Workers(workers or 1, scheduler) as pool:
            hits = cache_scores(spec, rows, answers, out, opened, pool)
    else:
        raise BadParameter("Give TASK, --model and --out, or --step.")
    log.info("%s", hits)
    if as_json:
        print(json.dumps(asdict(hits)))
