"""Planning the pass of any frozen teacher."""

from collections.abc import Iterator

from logitbank.pipeline.scoring.estimate import Estimate, Planner
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.training.fitted_heads import fitting_estimates


def estimates(planner: Planner, stage: str, wanted: TeacherPass) -> Iterator[Estimate]:
    """What `cache_pass` would have to do, for `plan`."""
    if wanted.spec.fitting:
        yield from fitting_estimates(planner, stage, wanted)
    else:
        yield planner.teacher_pass(stage, wanted)
