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
    from logitbank.pipeline.scoring.asking import include_encoder
    from logitbank.pipeline.students.checkpoint import Checkpoint
    from logitbank.pipeline.training.run import finished
    from logitbank.stages.continual.project import Project
    from logitbank.stages.continual.runs import StepRuns

    project = Project.open()
    here, opened = project.step(step), project.bank(bank)
    step_runs = StepRuns(here)
    runs = {here.model(m.name, seed): step_runs.run(m, seed) for m, seed in project.runs}
    for folder in here.models.glob("*/seed-*"):
        Checkpoint.adopt(folder, opened)
    if new := [run for run in runs.values() if not Checkpoint.whole(opened.run(run.key))]:
        with project.workers(workers, scheduler) as pool:
            list(pool.map(partial(finished, bank=opened), new))
    held_images = []
    for folder, run in runs.items():
        checkpoint = finished(run, opened)
        checkpoint.copy_to(folder)
        held_images += checkpoint.about["held_images"]
        include_encoder(
            folder, run.encoder["encoder"], project.locate(project.params.features.encoder)
        )
    here.finish_output("buffers", here.models, held_images, runs)
    log.info("Step %d: %d students trained, %d reused", step, len(new), len(runs) - len(new))
