import shlex
import shutil
import sysconfig
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from logitbank.pipeline.defaults import IMPORTED


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write the project.")],
    task: Annotated[
        list[Path] | None, Option(help="A task's folder; repeat it, in order. With none: the demo.")
    ] = None,
    teacher: Annotated[
        str | None,
        Option(
            help="A hub name or a folder. With an lvlm preset, the model to tune.",
            show_default="InstructBLIP if a GPU can hold it, else SmolVLM",
        ),
    ] = None,
    method: Annotated[list[str] | None, Option(help="A method to run; repeat it.")] = None,
    seed: Annotated[list[int] | None, Option(help="A seed to run; repeat it.")] = None,
    preset: Annotated[
        str | None,
        Option(
            help="paper: LMT++ as published. lvlm: tune and ground a VLM. lvlm-paper: at full size."
        ),
    ] = None,
) -> None:
    """Write a project that `dvc repro` runs."""
    from logitbank.pipeline.teachers.vlm import VlmSpec
    from logitbank.stages.lvlm import scaffold
    from logitbank.stages.project.presets import LVLM_PRESETS
    from logitbank.stages.project.scaffold import new_params, require_room, write_project

    require_room(folder, demo=not task)
    if preset and preset in LVLM_PRESETS:
        if method:
            raise BadParameter(f"--method is for continual learning, not for --preset {preset}.")
        study = scaffold.new_params(folder, task or [], teacher, seed or [], preset)
        scaffold.write_study(folder, study)
        print(f"Wrote a project that tunes {study.vlm.model} on {study.tasks[0].name}. Next:")
    else:
        params = new_params(folder, task or [], teacher, method or [], seed or [], preset)
        if teacher and teacher != IMPORTED:
            VlmSpec.find(teacher)
        write_project(folder, params)
        count, model = len(params.tasks), params.teacher.model
        print(f"Wrote a project with {count} tasks, taught by {model}. Next:")
    if not (shutil.which("logitbank") and shutil.which("dvc")):
        print(f'  export PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"')
    print(f"  cd {shlex.quote(str(folder))}\n  dvc repro")
