"""The stage `survey` of a continual-learning project."""

import difflib
import logging
from collections.abc import Callable, Iterable

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.check import Findings, findings
from logitbank.pipeline.data.images.stills import drawn_image
from logitbank.pipeline.data.task import Task, list_problems, scan_task
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.scoring.features import imported_features
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.own import OwnStudent
from logitbank.stages.continual.overlap import every_task
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.retire.frozen_steps import (
    keep_second_copies,
    require_frozen_steps,
    require_retired_tasks_gone,
)
from logitbank.stages.continual.retire.rollback import note_retirements
from logitbank.stages.continual.step import Step, steps_of
from logitbank.stages.continual.teachers import teachers_of, transfer_teachers_of
from logitbank.stages.project.common_stages import Survey, warn
from logitbank.stages.project.stage import models_in

log = logging.getLogger(__name__)


class ContinualSurvey(Survey):
    project: ContinualProject

    def hub_models(self) -> Iterable[str | None]:
        yield self.project.locate_encoder(self.project.params.features.encoder)
        yield self.project.params.features.text_encoder
        for step in steps_of(self.project):
            if self.project.uses_vlm and not step.frozen:
                yield from (
                    teacher.model for teacher in teachers_of(step) if not teacher.is_imported
                )
            if "teachers" in self.project.transfer_sources and not step.frozen:
                yield from (teacher.model for teacher in transfer_teachers_of(step))

    def findings(self) -> list[Findings]:
        return list(self._reports(lambda step: scan_task(step.task_folder)).values())

    def require_runnable(self) -> None:
        require_retired_tasks_gone(self.project)
        require_frozen_steps(self.project)
        note_retirements(self.project)
        # `dvc checkout` and `dvc pull` link them again.
        keep_second_copies(stage for stage in self.project.stages if stage.frozen)

    def require_sound_tasks(self) -> None:
        project = self.project
        reports = self._reports(lambda step: project.scanned(step.task))
        tasks = {step: project.scanned(step.task) for step in reports if not step.frozen}
        if broken := [step for step in tasks if reports[step].errors]:
            refusals = (list_problems(tasks[step], reports[step].errors) for step in broken)
            raise LogitbankError("\n".join(refusals))
        for step, report in reports.items():
            warn(step.task.name, report)
        answers = [answer for task in tasks.values() for answer in task.listed_answers]
        for spelled in project.params.teacher.spellings.keys() - answers:
            for meant in difflib.get_close_matches(spelled, answers, n=1, cutoff=0.9):
                log.warning("Warning: teacher.spellings has %r. Did you mean %r?", spelled, meant)
        self._try_own_student()

    def _try_own_student(self) -> None:
        """Run the user's student once. This loads the encoders, so a trained one is spared it."""
        project, last = self.project, steps_of(self.project)[-1]
        student, trained = project.student, models_in(Checkpoint, last.models.glob("*/seed-*"))
        if not isinstance(student, OwnStudent) or last.frozen:
            return
        if any(checkpoint.settings == student for checkpoint in trained):
            return
        from logitbank.pipeline.students.factory import QUESTIONS, require_working

        if project.params.features.encoder == IMPORTED:
            shape = imported_features(last.task_folder).description["shape"]
        else:
            shape = project.encoder().load().encode([drawn_image()]).shape[1:]
        text = project.text_encoder()
        require_working(student, shape, text.load().encode(QUESTIONS).shape[1] if text else 0)

    def _reports(self, scan: Callable[[Step], Task]) -> dict[Step, Findings]:
        """The findings of each step that can run, and of a frozen one that overlaps another."""
        steps = steps_of(self.project)
        known = {a for step in steps if step.frozen for a in step.prepared.answer_counts()}
        reports = zip(steps, findings(every_task(steps, scan), known), strict=True)
        return {step: report for step, report in reports if not step.frozen or report.overlap}
