"""A retirement that Git or DVC has undone, by bringing back a project's older files.

What is retired is also noted in .provenance/, which neither of them touches.
"""

import os
from pathlib import Path

from logitbank.cache.bank import project_home
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import write_bytes
from logitbank.pipeline.data.rows import SPLITS
from logitbank.pipeline.settings import checked
from logitbank.stages.continual.params import ContinualParams
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.step import Step, steps_of
from logitbank.stages.project.by_hand import image_sets
from logitbank.stages.project.layout import (
    FROZEN,
    GRAPH,
    LOCK,
    PARAMS,
    PROVENANCE,
    RETIREMENTS,
    STOPPED,
)
from logitbank.stages.project.params import load_yaml
from logitbank.stages.project.provenance import Provenance

COPIES = PROVENANCE / "frozen"
# params.yaml is last, so that an interrupted `put_back` still counts as a rollback.
FILES = (FROZEN, STOPPED, RETIREMENTS, LOCK, GRAPH, PARAMS)
REPLACED = PROVENANCE / "replaced"


def _undone_retirements(params: ContinualParams, home: Path) -> list[str]:
    """The tasks that are retired in this copy of the project, and that `params` would read."""
    provenance, marks = Provenance.of(home), {task.name: task.retired for task in params.tasks}
    folders = {str((home / Path(task.path).expanduser()).resolve()) for task in params.tasks}
    return [
        name
        for name, extent in provenance.retired.items()
        if marks.get(name) not in (extent, "all")
        and (name in marks or not folders.isdisjoint(provenance.folders.get(name, ())))
    ]


def require_retirements_stand(params: ContinualParams, root: Path) -> None:
    home = project_home() if root == Path() else root
    if not (undone := _undone_retirements(params, home)):
        return
    if home.resolve() != root.resolve():
        raise LogitbankError(
            f"This experiment is from before {undone[0]} was retired. Queue it again."
        )
    way_back = "Go back to a commit or an experiment from after it, and run `dvc checkout`"
    if (home / COPIES / PARAMS).exists():
        way_back += ", or run `logitbank retire` for that task, which puts the files back"
    raise LogitbankError(
        f"The task {undone[0]} is retired, but {PARAMS} is from before that, as after `dvc exp "
        "apply`, `git checkout`, `git reset` or `git stash`. Nothing runs, as it would make the "
        f"task's data again. {way_back}. To learn from that task again, start a project in "
        "another folder."
    )


def note_retirements(project: ContinualProject) -> None:
    """Note what is retired, and copy the files that say so. Call it only when they are sound."""
    retired = [step for step in steps_of(project) if step.task.retired]
    if retired and project_home().resolve() == Path.cwd() and os.access(".", os.W_OK):
        with Provenance.editing(Path()) as provenance:
            for step in retired:
                provenance.retired[step.task.name] = str(step.task.retired)
                provenance.add_tasks({step.task.name: step.task_folder})
                provenance.add_image_sets(step.task.name, prepared_image_sets(step))
            _copy(Path(), COPIES)


def prepared_image_sets(step: Step) -> set[str]:
    prepared = (split for split in SPLITS if step.prepared.rows_file(split).exists())
    return image_sets(row for split in prepared for row in step.rows(split))


def can_put_back(task: str) -> bool:
    """Whether a retired task, by name or folder, has been rolled back and can be restored."""
    provenance = Provenance.of(Path())
    folders = [folder for name in provenance.retired for folder in provenance.folders.get(name, ())]
    is_retired = task in provenance.retired or str(Path(task).resolve()) in folders
    if not (is_retired and (COPIES / PARAMS).exists()):
        return False
    params = checked(ContinualParams, load_yaml(PARAMS))
    return bool(_undone_retirements(params, Path())) or not FROZEN.exists()


def put_back() -> None:
    """Restore the files as they last were with the retirement, and the frozen steps' outputs.

    The files that it replaces are kept, as the user may have edited params.yaml or dvc.yaml.
    """
    from logitbank.stages.project.dvc import check_out_frozen_stages

    _copy(Path(), REPLACED)
    _copy(COPIES, Path())
    check_out_frozen_stages()


def _copy(source: Path, target: Path) -> None:
    for name in (name for name in FILES if (source / name).exists()):
        content = (source / name).read_bytes()
        if not ((target / name).exists() and (target / name).read_bytes() == content):
            write_bytes(target / name, content)
