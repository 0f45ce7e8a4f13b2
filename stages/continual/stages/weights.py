"""The stage `weights`: each run's α, β and χ."""

from pathlib import Path
from typing import Any

from logitbank.cache.files import write_versioned
from logitbank.stages.continual.runs import builder_of, learner_of, teachers_outputs
from logitbank.stages.continual.stages.cache_llm import teacher_stamp
from logitbank.stages.continual.step import FORMAT_VERSION, StepStage


class WeighTeachers(StepStage):
    command, computes = "weights", ("weights",)
    runs_methods = True
    params = ("methods", "seeds", "options", "distill", "teacher")

    def deps(self) -> list[Path]:
        step, totals = self.step, [step.prepared.totals_file for step in self.step.so_far]
        stamps = [teacher_stamp(step)] if step.number > 1 else []
        return [step.rows_folder("train"), *totals, *teachers_outputs(step), *stamps]

    def writes(self) -> list[Path]:
        return [self.step.weights_file]

    def stamped(self) -> object:
        return [super().stamped(), self.project.params.demo]

    def run(self) -> None:
        builder, record = builder_of(self.step), dict[str, Any]()
        for method, seed in self.project.runs:
            learner = learner_of(self.step, method, seed)
            weights = builder.weights(learner)
            weights["seal"] = builder.seal(learner, weights)
            record.setdefault(method.name, {})[f"seed-{seed}"] = weights
        marked = {"synthetic": record} if self.project.params.demo else record
        write_versioned(self.step.weights_file, marked, FORMAT_VERSION)
