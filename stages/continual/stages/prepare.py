"""The stage `prepare`: each split's rows, the answer counts and the question-only floors."""

from dataclasses import asdict
from pathlib import Path

from logitbank.pipeline.data.boxes import boxes_of
from logitbank.pipeline.data.check import require_no_leaks
from logitbank.pipeline.data.rows import SPLITS
from logitbank.pipeline.settings import POOLING_KINDS
from logitbank.stages.continual.overlap import every_task
from logitbank.stages.continual.step import StepStage, images_of, steps_of
from logitbank.stages.project.layout import INPUTS


class Prepare(StepStage):
    command, computes = "prepare", ("preparation",)

    def deps(self) -> list[Path]:
        return [self._task_stamp]

    def writes(self) -> list[Path]:
        prepared = self.step.prepared
        return [*map(self.step.rows_folder, SPLITS), prepared.totals_file, prepared.floors_file]

    def stamps(self) -> dict[Path, object]:
        task = self.step.read_task()
        task.split("train")
        params = self.project.params
        if params.train.box_weight and params.student.kind in POOLING_KINDS:
            # This refuses a box that is not in the image's pixels, and can still name its line.
            boxes_of(task.rows)
        rows = [
            [r.image, r.key, r.answer, r.split, r.group, r.type, r.also_accepted, r.id, r.box]
            for r in task.with_unlabelled
        ]
        split = [asdict(task.split_record), task.declares_overlap]
        # The outputs carry the task's name, by which `retire` finds them.
        stamp = [self.step.task.name, rows, split, *task.possible_answers]
        return super().stamps() | {self._task_stamp: stamp}

    def run(self) -> None:
        step, project, task = self.step, self.project, self.step.read_task()
        tasks = every_task(steps_of(project), lambda other: project.scanned(other.task))
        require_no_leaks(tasks, involving=step.number - 1)
        step.prepared.write(task)
        for split in SPLITS:
            file = step.prepared.rows_file(split)
            images = images_of(step.rows_with_unlabelled([split]))
            step.finish_output(split, file.parent, images, [file, step.prepared.unlabelled_file])

    @property
    def _task_stamp(self) -> Path:
        return INPUTS / f"task-{self.number}.json"
