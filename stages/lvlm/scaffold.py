"""A new `lvlm` project."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.boxes import boxes_of
from logitbank.pipeline.data.task import read_task, require_images
from logitbank.pipeline.defaults import AdapterKind
from logitbank.pipeline.lvlm.grounding.run import require_boxes
from logitbank.pipeline.lvlm.tuning.run import require_tunable
from logitbank.pipeline.settings import checked
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.stages.lvlm.params import LvlmParams
from logitbank.stages.lvlm.project import LvlmProject, as_outside
from logitbank.stages.lvlm.stages import stages
from logitbank.stages.project import scaffold
from logitbank.stages.project.params import changed
from logitbank.stages.project.pins import with_commit
from logitbank.stages.project.scaffold import LVLM_PRESETS


def new_project(
    root: Path,
    tasks: Sequence[Path],
    model: str | None,
    seeds: Sequence[int],
    preset: str,
    changes: Mapping[str, Any],
) -> LvlmProject:
    if len(seeds) > 1:
        raise LogitbankError("This preset takes one seed. Run others with `dvc exp run -S seed=1`.")
    entries: list[dict[str, str]] = []
    read = []
    for folder in tasks:
        require_images(folder, "A VLM needs them.")
        read.append(task := read_task(folder))
        entries.append(scaffold.task_entry(root, task, [e["name"] for e in entries], "all"))
    if tasks:
        main, *others = read
        require_boxes(main.split("train"))
        boxes_of(main.split("test") + main.split("train"))
        boxes_of([row for task in others for row in as_outside(task, main).rows])
    params = scaffold.empty_sections(LvlmParams) | LVLM_PRESETS[preset]
    if model:
        require_tunable(VlmSpec.find(model))
        params["vlm"] = params["vlm"] | {"model": scaffold.model_entry(root, model)}
    elif "model" in params["vlm"]:
        params["vlm"] = params["vlm"] | {"model": with_commit(params["vlm"]["model"])}
    if vit := params["grounding"].get("encoder"):
        params["grounding"] = params["grounding"] | {"encoder": with_commit(vit)}
    params |= {"kind": "lvlm", "demo": not tasks, "tasks": entries or scaffold.DEMO_TASKS[:2]}
    params |= {"adapters": list(get_args(AdapterKind)), "rivals": [], "seed": next(iter(seeds), 0)}
    return LvlmProject(checked(LvlmParams, changed(params, changes)), stages, root)
