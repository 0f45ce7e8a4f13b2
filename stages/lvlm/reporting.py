"""A study's report, from its evaluation."""

from logitbank.cache.files import read_json
from logitbank.pipeline.report.lvlm import Evaluation, write_results
from logitbank.pipeline.report.terminal import print_table
from logitbank.stages.lvlm.project import SCORES, LvlmProject, needed
from logitbank.stages.project.layout import RESULTS


def write_report(study: LvlmProject) -> None:
    test_rows = {task: rows for task, split, rows in study.held_out() if split == "test"}
    write_results(_evaluation(), test_rows, RESULTS)


def print_tables() -> None:
    found = _evaluation()
    for name, table in found.tables().items():
        if name not in ("cost", "splits"):
            print_table(table)
    for notice in found.metrics_notices:
        print(notice)


def _evaluation() -> Evaluation:
    return Evaluation.from_json(read_json(needed(SCORES, "evaluate-lvlm")))
