"""The stages that end an `lvlm` project: `evaluate-lvlm`, and the `report` of its scores."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from logitbank.cache.files import read_versioned, write_versioned
from logitbank.pipeline.data.splits.overlap import SplitRecord, overlap_across
from logitbank.pipeline.generation.client import Client
from logitbank.pipeline.lvlm.cached_generator import CachedGenerator
from logitbank.pipeline.lvlm.conversations.judge import judge_label, judge_scores
from logitbank.pipeline.lvlm.evaluation import floor_scores, grounding_scores, reply_scores
from logitbank.pipeline.lvlm.grounding.checkpoint import GroundingCheckpoint
from logitbank.pipeline.lvlm.grounding.examples import Examples
from logitbank.pipeline.runtime.model_files import short_name
from logitbank.pipeline.vlm.adapters.adapter import Adapter
from logitbank.stages.lvlm.project import (
    ADAPTERS,
    BANKED,
    CONVERSATIONS,
    GROUNDING,
    REPLIES,
    LvlmProject,
    LvlmStage,
    needed,
)
from logitbank.stages.project.common_stages import Reporting
from logitbank.stages.project.layout import RESULTS, WORK

if TYPE_CHECKING:
    from logitbank.pipeline.report.lvlm import Evaluation, Verdict
    from logitbank.pipeline.report.report import Report

EVALUATION = WORK / "evaluation"
SCORES = EVALUATION / "scores.json"
FORMAT_VERSION = 1  # of that file


class EvaluateLvlm(LvlmStage):
    """Scores every model on the held-out rows, from its cached replies."""

    command, computes = "evaluate-lvlm", ("lvlm-evaluation", "grounding")
    params = ("judge",)
    reads, writes = (CONVERSATIONS, ADAPTERS, REPLIES, GROUNDING), EVALUATION

    def stamped(self) -> object:
        params, judge = self.project.params, self.project.client(self.project.params.judge)
        return [judge.recipe if judge else None, params.rivals, params.demo]

    def run(self) -> None:
        from logitbank.pipeline.report.lvlm import BoxScores, Cost, Evaluation, ReplyScores
        from logitbank.pipeline.report.results import FLOOR

        project, params, known = self.project, self.project.params, self.project.main.answers()
        generators, rivals = project.generators(), _rival_labels(project)
        labelled = {rivals.get(name, name): generator for name, generator in generators.items()}
        groundings = {key: GroundingCheckpoint(at) for key, at in project.groundings().items()}
        replies, boxes = [], []
        for task, split, rows in project.held_out():
            of_replies = partial(ReplyScores, task=task, split=split)
            of_boxes = partial(BoxScores, task=task, split=split)
            for label, generator in labelled.items():
                said = generator.answers(rows, known)
                replies.append(
                    of_replies(model=label, said=said, **reply_scores(rows, said, known))
                )
            bare = Examples.of(rows, project.encoder(), project.bank)
            for (model, design), grounded in groundings.items():
                examples = bare.with_replies_of(generators.get(model))
                scores, drawn = grounding_scores(grounded, examples)
                rounded = drawn.astype(float).round(4).tolist()
                boxes.append(of_boxes(model=model, design=design, boxes=rounded, **scores))
            floor = of_boxes(
                model=FLOOR, design="", **floor_scores(project.main.split("train"), rows)
            )
            boxes.append(floor)
            replies.append(
                of_replies(model=FLOOR, accuracy=floor.accuracy, macro_f1=floor.macro_f1)
            )

        judge = project.client(params.judge)
        with project.bank.replies.exported_to(EVALUATION / BANKED):
            verdicts = list(self._verdicts(judge, labelled)) if judge else []
        tuned = [Adapter(project.adapter_folder(k)) for k in params.adapters if k != "none"]
        costs = {
            model.folder.name: Cost(model.about["parameters"], model.about["seconds"])
            for model in [*tuned, *groundings.values()]
        }
        named = judge_label(judge) if judge else None
        found = Evaluation(
            replies, boxes, verdicts, named, costs, params.demo, split_records(project)
        )
        write_versioned(SCORES, asdict(found), FORMAT_VERSION)

    def _verdicts(
        self, judge: Client, generators: Mapping[str, CachedGenerator]
    ) -> Iterator["Verdict"]:
        from logitbank.pipeline.report.lvlm import Verdict

        project = self.project
        for task, asked in project.judged_exchanges().items():
            for label, generator in generators.items():
                rows, texts = project.tasks[task].rows, generator.replies([e.turns for e in asked])
                for kind, score in judge_scores(judge, rows, asked, texts, project.bank).items():
                    yield Verdict(model=label, task=task, split="test", kind=kind, **score)


def split_records(project: LvlmProject) -> dict[str, SplitRecord]:
    """Only the first task is trained on, so only it can overlap with the others."""
    (first, main), *outside = project.tasks.items()
    records = {first: main.split_record}
    for name, task in outside:
        how = f"An outside set, which is only tested on. {task.how_split}"
        shared = overlap_across({first: main.rows, name: task.rows})[name]
        records[name] = SplitRecord(how, shared)
    return records


def _rival_labels(project: LvlmProject) -> dict[str, str]:
    """Short names, as a folder's path tells of the machine, and numbered where they would clash."""
    labels: dict[str, str] = {}
    for number, name in enumerate(project.params.rivals, 1):
        short = short_name(project.locate(name))
        taken = short in (*project.params.adapters, *labels.values())
        labels[name] = f"{short} (rival {number})" if taken else short
    return labels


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
        print(f"The report is {RESULTS / 'report.html'}, and the adapters are in {ADAPTERS}.")


def _evaluation() -> "Evaluation":
    from logitbank.pipeline.report.lvlm import Evaluation

    return Evaluation.from_json(read_versioned(needed(SCORES, "evaluate-lvlm"), FORMAT_VERSION))
