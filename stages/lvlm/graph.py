"""The stages of an `lvlm` project, in order. A new stage is listed here."""

from collections.abc import Iterator

from logitbank.stages.lvlm.cache_replies import CacheReplies
from logitbank.stages.lvlm.evaluate_lvlm import EvaluateLvlm
from logitbank.stages.lvlm.project import LvlmProject
from logitbank.stages.lvlm.report import LvlmReporting
from logitbank.stages.lvlm.survey import LvlmSurvey
from logitbank.stages.lvlm.train_grounding import TrainGrounding
from logitbank.stages.lvlm.tune_lvlm import TuneLvlm
from logitbank.stages.lvlm.write_conversations import WriteConversations
from logitbank.stages.project.common_stages import DrawDemo
from logitbank.stages.project.stage import Stage


def stages(project: LvlmProject) -> Iterator[Stage]:
    if project.params.demo:
        yield DrawDemo()
    yield LvlmSurvey(project)
    yield WriteConversations(project)
    yield TuneLvlm(project)
    yield CacheReplies(project)
    yield TrainGrounding(project)
    yield EvaluateLvlm(project)
    yield LvlmReporting(project)
