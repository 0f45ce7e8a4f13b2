"""The plan of the project in the current folder, of either kind."""

from pathlib import Path

from logitbank.pipeline.data.demo import draw_demo
from logitbank.pipeline.planning import Item, Planner
from logitbank.stages.project.frozen import require_frozen_settings
from logitbank.stages.project.layout import DEMO
from logitbank.stages.project.params import is_study
from logitbank.stages.project.pins import pin_project, pin_study
from logitbank.stages.project.planning import plan_project
from logitbank.stages.project.project import Project
from logitbank.stages.study.planning import plan_study
from logitbank.stages.study.study import Study


def plan_here(bank: Path | None, trial: bool) -> list[Item]:
    opened = Study.open(bank) if is_study() else Project.open()
    if opened.params.demo and not DEMO.exists():
        draw_demo(DEMO)
    if isinstance(opened, Study):
        pin_study(opened)
        return list(plan_study(opened, Planner(opened.bank, trial)))
    require_frozen_settings(opened)
    pin_project(opened, used := opened.bank(bank))
    return list(plan_project(opened, Planner(used, trial)))
