import shlex
import shutil
import sysconfig
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from logitbank.stages.options import SettingList


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write the project.")],
    task: Annotated[
        list[Path] | None, Option(help="A task's folder; repeat it, in order. With none: the demo.")
    ] = None,
    teacher: Annotated[
        list[str] | None,
        Option(
            help="A hub name, folder or file; repeat it. With an lvlm preset, the VLM to tune.",
            show_default="InstructBLIP if a GPU can hold it, else SmolVLM",
        ),
    ] = None,
    method: Annotated[list[str] | None, Option(help="A method to run; repeat it.")] = None,
    seed: Annotated[list[int] | None, Option(help="A seed to run; repeat it.")] = None,
    preset: Annotated[
        str | None,
        Option(
            help="transfer: a student taught on unlabelled frames, and its controls. "
            "paper: LMT++ as published. lvlm: tune and ground a VLM. lvlm-paper: at full size."
        ),
    ] = None,
    settings: SettingList = None,
) -> None:
    """Write a project that `dvc repro` runs."""
    from logitbank.pipeline.runtime.device import device_name
    from logitbank.stages.continual import scaffold as continual
    from logitbank.stages.lvlm import scaffold as lvlm
    from logitbank.stages.project.params import assigned
    from logitbank.stages.project.presets import LVLM_PRESETS
    from logitbank.stages.project.scaffold import require_room, write_project

    require_room(folder, demo=not task)
    changes = dict(map(assigned, settings or []))
    device = device_name()
    if preset and preset in LVLM_PRESETS:
        if teacher and len(teacher) > 1:
            raise BadParameter(f"--preset {preset} tunes one model. List others as its `rivals`.")
        if method:
            raise BadParameter(f"--method is for continual learning, not for --preset {preset}.")
        tuning = lvlm.new_project(
            folder, task or [], teacher[0] if teacher else None, seed or [], preset, changes
        )
        write_project(tuning)
        model, name = tuning.params.vlm.model, tuning.params.tasks[0].name
        print(f"Wrote a project that tunes {model} on {name}.")
    else:
        project = continual.new_project(
            folder, task or [], teacher or [], method or [], seed or [], preset, changes
        )
        write_project(project)
        params, models = project.params, []
        if project.uses_vlm:
            models.append(params.teacher.model)
        if "teachers" in project.transfer_sources:
            models += [own.model for own in params.transfer_settings.teachers]
        taught = f", taught by {' and '.join(dict.fromkeys(models))}" if models else ""
        print(f"Wrote a project with {len(params.tasks)} tasks{taught}.")
    print(f"It will run on {device}. Next:")
    if not (shutil.which("logitbank") and shutil.which("dvc")):
        print(f'  export PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"')
    print(f"  cd {shlex.quote(str(folder))}\n  dvc repro")
