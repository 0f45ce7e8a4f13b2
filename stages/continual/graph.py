"""The stages of a continual-learning project, in order. A new stage is listed here."""

from collections.abc import Iterator

from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.stages.cache_features import CacheFeatures
from logitbank.stages.continual.stages.cache_llm import CacheLlm
from logitbank.stages.continual.stages.cache_teacher import CacheTeacher
from logitbank.stages.continual.stages.cache_transfer import CacheTransfer
from logitbank.stages.continual.stages.evaluate import Evaluate
from logitbank.stages.continual.stages.prepare import Prepare
from logitbank.stages.continual.stages.report import ContinualReporting
from logitbank.stages.continual.stages.survey import ContinualSurvey
from logitbank.stages.continual.stages.train_student import TrainStudent
from logitbank.stages.continual.stages.weights import WeighTeachers
from logitbank.stages.continual.step import steps_of
from logitbank.stages.project.common_stages import DrawDemo
from logitbank.stages.project.stage import Stage


def stages(project: ContinualProject) -> Iterator[Stage]:
    if project.params.demo:
        yield DrawDemo()
    yield ContinualSurvey(project)
    training = None
    for step in steps_of(project):
        yield Prepare(step)
        yield CacheFeatures(step)
        if step.has_transfer:
            yield CacheTransfer(step)
        if step.number > 1:
            yield CacheLlm(step)
            yield CacheTeacher(step)
        yield WeighTeachers(step)
        training = TrainStudent(step, previous=training)
        yield training
        yield Evaluate(step)
    yield ContinualReporting(project)
