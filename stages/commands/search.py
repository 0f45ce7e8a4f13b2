from pathlib import Path
from statistics import fmean
from typing import Annotated

from typer import Argument, BadParameter, Option

from logitbank.stages import options


def search(
    settings: Annotated[
        list[str] | None,
        Argument(
            metavar="NAME=A,B...", help="Such as train.epochs=12,24. Each combination is tried."
        ),
    ] = None,
    file: Annotated[
        Path | None, Option(help="Candidates, one a line: a method, then NAME=VALUE.", exists=True)
    ] = None,
    method: Annotated[
        list[str] | None, Option(help="Choose by this method; repeat it.", show_default="all")
    ] = None,
    seed: Annotated[
        list[int] | None, Option(help="Repeat it.", show_default="the project's")
    ] = None,
    write: Annotated[bool, Option(help="Write the choice into params.yaml.")] = True,
    workers: options.WorkerCount = None,
    scheduler: options.Scheduler = None,
    bank: options.BankFolder = None,
) -> None:
    """Choose settings on validation rows, and write them into params.yaml. No test row is used."""
    from logitbank.stages.commands.stages import given_workers
    from logitbank.stages.continual import searching
    from logitbank.stages.kinds import open_continual
    from logitbank.stages.project.common_stages import begin_outside_dvc
    from logitbank.stages.project.layout import PARAMS
    from logitbank.stages.project.params import changed, load_yaml, save_yaml

    if bool(settings) == bool(file):
        raise BadParameter("Give either settings, such as train.epochs=12,24, or --file.")
    project = open_continual(bank, given_workers(workers, scheduler))
    candidates = searching.grid(settings or [], method or [], project.params.methods)
    if file:
        listed = searching.listed_in(file)
        candidates = [own for own in listed if not method or own.methods[0] in method]
    if not candidates:
        raise BadParameter("There is no candidate to try.")
    begin_outside_dvc(project).require_sound_tasks()
    scores = {}
    for candidate, accuracies in searching.tried(project, candidates, seed or []):
        scores[id(candidate)], by_task = fmean(accuracies), " ".join(f"{a:.3f}" for a in accuracies)
        print(
            f"{fmean(accuracies):.3f} ({by_task}) {', '.join(candidate.methods)}: {candidate}",
            flush=True,
        )
    chosen = searching.winners([(own, scores[id(own)]) for own in candidates])
    for best in chosen:
        print(f"The best for {', '.join(best.methods)} is {best}.")
    if write:
        save_yaml(PARAMS, changed(load_yaml(PARAMS), searching.changes_of(chosen)))
        print(f"Wrote that into {PARAMS}. Next: dvc repro")
