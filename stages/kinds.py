"""Opening a project of either kind. This is the only place that tells them apart."""

from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.settings import checked
from logitbank.stages.continual import graph
from logitbank.stages.continual.frozen_settings import read_params
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.retire.rollback import require_retirements_stand
from logitbank.stages.project.layout import PARAMS
from logitbank.stages.project.params import load_yaml
from logitbank.stages.project.project import Project


def read_project(
    root: Path = Path(), bank: Bank | Path | None = None, workers: Workers | None = None
) -> Project[Any]:
    """The project in a folder. None of the user's code runs, so its names are not checked."""
    if not (root / PARAMS).is_file():
        raise LogitbankError(
            f"There is no {PARAMS} here. Give a TASK if the command takes one, go to a project's "
            "folder, or run `logitbank init`."
        )
    document = load_yaml(root / PARAMS)
    if not (isinstance(document, dict) and "kind" in document):
        params = read_params(document, root)
        require_retirements_stand(params, root)
        return ContinualProject(params, graph.stages, root, bank, workers)
    from logitbank.stages.lvlm.params import LvlmParams
    from logitbank.stages.lvlm.project import LvlmProject
    from logitbank.stages.lvlm.stages import stages

    return LvlmProject(checked(LvlmParams, document), stages, root, bank, workers)


def open_project(
    root: Path = Path(), bank: Path | None = None, workers: Workers | None = None
) -> Project[Any]:
    """The project in a folder, with the user's student and methods loaded and checked."""
    project = read_project(root, bank, workers)
    project.require_known_names()
    return project


def open_continual(bank: Path | None = None, workers: Workers | None = None) -> ContinualProject:
    return as_continual(open_project(bank=bank, workers=workers))


def as_continual(project: Project[Any]) -> ContinualProject:
    if not isinstance(project, ContinualProject):
        raise LogitbankError(
            "This is an `lvlm` project, and that command is for continual learning. "
            "Here, edit params.yaml and run `dvc repro`."
        )
    return project
