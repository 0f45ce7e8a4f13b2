from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from logitbank.cache.errors import LogitbankError

if TYPE_CHECKING:
    from logitbank.pipeline.data.task import Task


def add_unlabelled(
    task: Annotated[Path, Argument(help="A folder with a qa.csv.")],
    sources: Annotated[list[Path], Argument(help="Videos, or folders of images or of videos.")],
    group: Annotated[
        str | None,
        Option(help="The video or patient that they all show.", show_default="each video's name"),
    ] = None,
    every: Annotated[float, Option(metavar="SECONDS", help="Between a video's frames.")] = 1.0,
    compare: Annotated[bool, Option(help="Refuse frames that look like held-out images.")] = True,
) -> None:
    """Add frames without answers to a task, for teachers to be asked about."""
    from logitbank.pipeline.importers.unlabelled import add_frames

    folder = task.expanduser().resolve()
    print(add_frames(folder, sources, group, every, compare, _other_tasks(folder)))


def _other_tasks(folder: Path) -> "list[Task]":
    """Those of the project in the current folder, if it learns this task."""
    from logitbank.pipeline.data.task import scan_task
    from logitbank.stages.continual.overlap import every_task
    from logitbank.stages.continual.project import ContinualProject
    from logitbank.stages.continual.step import steps_of
    from logitbank.stages.kinds import open_project
    from logitbank.stages.project.layout import PARAMS

    project = open_project(Path()) if PARAMS.is_file() else None
    steps = steps_of(project) if isinstance(project, ContinualProject) else []
    if not (own := [step for step in steps if step.task_folder == folder]):
        return []
    if own[-1].frozen:
        raise LogitbankError(
            f"The step of {own[-1].task.name} is frozen, and would never learn from the frames. "
            "Add them to a later task."
        )
    others = [step for step in steps if step not in own]
    return every_task(others, lambda step: scan_task(step.task_folder))
