import shlex
import shutil
import sysconfig
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from logitbank.pipeline.defaults import IMPORTED


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write the project.")],
    task: Annotated[
        list[Path] | None, Option(help="A task's folder; repeat it, in order. With none: the demo.")
    ] = None,
    teacher: Annotated[
        str | None,
        Option(
            help="A hub name or a folder.",
            show_default="InstructBLIP if a GPU can hold it, else SmolVLM",
        ),
    ] = None,
    method: Annotated[list[str] | None, Option(help="A method to run; repeat it.")] = None,
    seed: Annotated[list[int] | None, Option(help="A seed to run; repeat it.")] = None,
    preset: Annotated[str | None, Option(help="`paper`: the set-up of the LMT++ paper.")] = None,
) -> None:
    """Write a project that `dvc repro` runs."""
    from logitbank.pipeline.teachers.vlm import VlmSpec
    from logitbank.stages.project.scaffold import new_params, require_room, write_project

    require_room(folder, demo=not task)
    params = new_params(folder, task or [], teacher, method or [], seed or [], preset)
    if teacher and teacher != IMPORTED:
        VlmSpec.find(teacher)
    write_project(folder, params)

    print(
        f"Wrote a project with {len(params.tasks)} tasks, taught by {params.teacher.model}. Next:"
    )
    if not (shutil.which("logitbank") and shutil.which("dvc")):
        print(f'  export PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"')
    print(f"  cd {shlex.quote(str(folder))}\n  dvc repro")
