"""The stage `survey` of an `lvlm` project."""

from collections.abc import Iterable
from dataclasses import replace

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_json, write_json
from logitbank.pipeline.data.check import Findings, findings, require_no_leaks
from logitbank.pipeline.data.task import Problem, require_images, scan_task
from logitbank.pipeline.lvlm.boxes import boxes_of
from logitbank.pipeline.lvlm.grounding.run import require_boxes
from logitbank.stages.lvlm.project import LvlmProject, as_outside
from logitbank.stages.project.common_stages import Survey, warn
from logitbank.stages.project.layout import INPUTS

BOXES_CHECKED = INPUTS / "boxes.json"


class LvlmSurvey(Survey):
    project: LvlmProject

    def hub_models(self) -> Iterable[str | None]:
        params = self.project.params
        encoders = [params.features.encoder, params.grounding.encoder]
        local = [client.model for client in (params.writer, params.judge) if not client.endpoint]
        return [params.vlm.model, *params.rivals, *encoders, *local]

    def findings(self) -> list[Findings]:
        """What `check` says of each task, where all but the first are only tested on."""
        folders = [self.project.locate(task.path) for task in self.project.params.tasks]
        main, *others = (scan_task(folder).labelled_only() for folder in folders)
        tasks = [main]
        for task in others:
            try:
                tasks.append(as_outside(task, main) if task.rows else task)
            except LogitbankError as error:
                problems = [*task.problems, Problem(None, str(error))]
                tasks.append(replace(task, rows=[], problems=problems))
        return findings(tasks)

    def require_sound_tasks(self) -> None:
        project, tasks = self.project, list(self.project.tasks.values())
        for task in tasks:
            require_images(task.folder, "A VLM needs them.")
        require_boxes(project.main.split("train"))
        require_no_leaks(tasks)
        for name, report in zip(project.tasks, findings(tasks), strict=True):
            warn(name, report)
        if not BOXES_CHECKED.exists() or read_json(BOXES_CHECKED) != project.content:
            # This opens the images, so it is done only after a change.
            boxes_of(project.used_rows)
            write_json(BOXES_CHECKED, project.content)
