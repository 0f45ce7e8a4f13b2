"""The stage `report` of an `lvlm` project."""

from pathlib import Path
from typing import TYPE_CHECKING

from logitbank.cache.files import read_versioned
from logitbank.stages.lvlm.project import EVALUATION, FORMAT_VERSION, SCORES, LvlmProject, needed
from logitbank.stages.project.common_stages import Reporting

if TYPE_CHECKING:
    from logitbank.pipeline.report.lvlm import Evaluation
    from logitbank.pipeline.report.report import Report


class LvlmReporting(Reporting):
    project: LvlmProject
    computes, files = ("lvlm-report",), ("lvlm.csv", "validation.csv", "predictions.csv")
    # The page's gallery shows patients' images.
    private = ("predictions.csv", "report.html")

    def deps(self) -> list[Path]:
        return [EVALUATION]

    def stamped(self) -> object:
        return [self.project.content, self.project.params.demo]

    def report(self) -> "Report":
        from logitbank.pipeline.report.lvlm import lvlm_report

        tested = {task: rows for task, split, rows in self.project.held_out() if split == "test"}
        return lvlm_report(_evaluation(), tested)

    def show(self) -> None:
        from logitbank.pipeline.report.terminal import print_table

        found = _evaluation()
        for name, table in found.tables().items():
            if name not in ("cost", "splits"):
                print_table(table)
        for notice in found.metrics_notices:
            print(notice)


def _evaluation() -> "Evaluation":
    from logitbank.pipeline.report.lvlm import Evaluation

    return Evaluation.from_json(read_versioned(needed(SCORES, "evaluate-lvlm"), FORMAT_VERSION))
