"""The plan of the project in the current folder, of either kind."""

from pathlib import Path

from logitbank.pipeline.data.demo import draw_demo
from logitbank.pipeline.scoring.estimating import Item, Planner
from logitbank.stages.continual.frozen import require_frozen_settings
from logitbank.stages.continual.planning import plan_project
from logitbank.stages.continual.project import Project
from logitbank.stages.lvlm.planning import plan_study
from logitbank.stages.lvlm.project import LvlmProject
from logitbank.stages.project.layout import DEMO
from logitbank.stages.project.params import is_study
from logitbank.stages.project.pins import pin_project, pin_study


def plan_here(bank: Path | None, trial: bool) -> list[Item]:
    opened = LvlmProject.open(bank) if is_study() else Project.open()
    if opened.params.demo and not DEMO.exists():
        draw_demo(DEMO)
    if isinstance(opened, LvlmProject):
        pin_study(opened)
        return list(plan_study(opened, Planner(opened.bank, trial)))
    require_frozen_settings(opened)
    pin_project(opened, used := opened.bank(bank))
    return list(plan_project(opened, Planner(used, trial)))
