import logging
from functools import partial

from logitbank.stages import options

log = logging.getLogger(__name__)


def train_student(
    step: options.Step,
    workers: options.WorkerCount = None,
    scheduler: options.Scheduler = None,
    bank: options.BankFolder = None,
) -> None:
    """Train every method and seed on a step's task, from cached features and logits."""
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.checkpoint import whole_checkpoint
    from logitbank.pipeline.runs import adopt_checkpoint, finished
    from logitbank.stages.project.layout import Project, keep_only
    from logitbank.stages.project.teaching import Teaching

    project, opened = Project.open(), Bank(bank)
    here = project.step(step)
    teaching = Teaching(here)
    runs = {here.model(m.name, seed): teaching.run(m, seed) for m, seed in project.runs}
    for folder in here.models.glob("*/seed-*"):
        adopt_checkpoint(folder, opened)
    if new := [run for run in runs.values() if not whole_checkpoint(opened.run(run.key))]:
        with project.workers(workers, scheduler) as pool:
            list(pool.map(partial(finished, bank=opened), new))
    for folder, run in runs.items():
        finished(run, opened).copy_to(folder)
    keep_only(here.models, list(runs))
    log.info("Step %d: %d students trained, %d reused", step, len(new), len(runs) - len(new))
