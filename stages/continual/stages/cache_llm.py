"""The stage `cache-llm`: the frozen teachers' scores for the training rows × the answers so far."""

import logging
from collections.abc import Sequence
from pathlib import Path

from logitbank.pipeline.scoring.passes import HitCounts
from logitbank.stages.continual.stages.teacher_stage import TEACHING, TeacherStage
from logitbank.stages.continual.step import Step, images_of
from logitbank.stages.continual.teachers import ListedTeacher, teachers_of
from logitbank.stages.project.layout import INPUTS

log = logging.getLogger(__name__)


class CacheLlm(TeacherStage):
    command, computes = "cache-llm", TEACHING
    params = ("teacher",)

    def named(self, step: Step) -> Sequence[ListedTeacher]:
        return teachers_of(step)

    @property
    def is_needed(self) -> bool:
        return self.project.uses_vlm

    def deps(self) -> list[Path]:
        totals = [step.prepared.totals_file for step in self.step.so_far]
        return [teacher_stamp(self.step), self.step.rows_folder("train"), *totals]

    def writes(self) -> list[Path]:
        return [self.step.vlm_store.parent, self.step.teacher_file]

    def stamps(self) -> dict[Path, object]:
        stamp = list(map(self.stamp_of, self.teachers(self.step.foreseen)))
        return super().stamps() | {teacher_stamp(self.step): stamp}

    def run(self) -> None:
        step, teachers, hits = self.step, self.teachers(self.step), dict[Path, HitCounts]()
        step.require_prepared()
        self.adopt()
        with self.project.workers() as workers:
            for teacher in teachers:
                hits |= self.publish(teacher, workers)
            is_validated = any(teacher.paths.validation in hits for teacher in teachers)
            rows = [*step.rows("train"), *(step.rows("val") if is_validated else ())]
            step.finish_output("train", step.vlm_store.parent, images_of(rows), hits)
            tested = [self.on_test_rows(teacher, workers) for teacher in teachers]
            self.record(teachers, tested, step.teacher_file)
        self.hits = [hits[teacher.paths.train] for teacher in teachers] or [HitCounts(0, 0, 0, 0)]
        for teacher in teachers:
            log.info("Wrote %s, with %s", teacher.paths.train, hits[teacher.paths.train])
        if not teachers:
            log.info("No method has a teacher to ask at this step.")


def teacher_stamp(step: Step) -> Path:
    return INPUTS / f"teacher-{step.number}.json"
