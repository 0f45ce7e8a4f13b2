"""The stage `evaluate-lvlm`: every model's scores on the held-out rows, from its cached replies."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple
from typing import Any

from logitbank.cache.files import write_versioned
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
    EVALUATION,
    FORMAT_VERSION,
    GROUNDING,
    REPLIES,
    SCORES,
    LvlmProject,
    LvlmStage,
)


class EvaluateLvlm(LvlmStage):
    command, computes = "evaluate-lvlm", ("lvlm-evaluation", "grounding")
    params = ("judge",)
    reads, writes = (CONVERSATIONS, ADAPTERS, REPLIES, GROUNDING), EVALUATION

    def stamped(self) -> object:
        params, judge = self.project.params, self.project.client(self.project.params.judge)
        return [judge.recipe if judge else None, params.rivals, params.demo]

    def run(self) -> None:
        from logitbank.pipeline.report.results import FLOOR

        project, params, known = self.project, self.project.params, self.project.main.answers()
        generators, rivals = project.generators(), _rival_labels(project)
        labelled = {rivals.get(name, name): generator for name, generator in generators.items()}
        groundings = {key: GroundingCheckpoint(at) for key, at in project.groundings().items()}
        replies: list[dict[str, Any]] = []
        boxes: list[dict[str, Any]] = []
        for task, split, rows in project.held_out():
            where = {"task": task, "split": split}
            for label, generator in labelled.items():
                said = generator.answers(rows, known)
                scores = reply_scores(rows, said, known) | {"said": list(map(astuple, said))}
                replies.append({"model": label, **where, **scores})
            bare = Examples.of(rows, project.encoder(), project.bank)
            for (model, design), grounded in groundings.items():
                examples = bare.with_replies_of(generators.get(model))
                scores, drawn = grounding_scores(grounded, examples)
                scores["boxes"] = drawn.astype(float).round(4).tolist()
                boxes.append({"model": model, "design": design, **where, **scores})
            floor = {"model": FLOOR, **where, **floor_scores(project.main.split("train"), rows)}
            replies.append(floor)
            boxes.append(floor | {"design": ""})

        judge = project.client(params.judge)
        with project.bank.replies.exported_to(EVALUATION / BANKED):
            verdicts = list(self._verdicts(judge, labelled)) if judge else []
        tuned = [Adapter(project.adapter_folder(k)) for k in params.adapters if k != "none"]
        costs = {
            model.folder.name: {name: model.about[name] for name in ("parameters", "seconds")}
            for model in [*tuned, *groundings.values()]
        }
        found = {
            "replies": replies,
            "boxes": boxes,
            "verdicts": verdicts,
            "judge": judge_label(judge) if judge else None,
            "costs": costs,
            "synthetic": params.demo,
            "splits": {task: asdict(record) for task, record in split_records(project).items()},
        }
        write_versioned(SCORES, found, FORMAT_VERSION)

    def _verdicts(
        self, judge: Client, generators: Mapping[str, CachedGenerator]
    ) -> Iterator[dict[str, Any]]:
        project = self.project
        for task, asked in project.judged_exchanges().items():
            for label, generator in generators.items():
                rows, texts = project.tasks[task].rows, generator.replies([e.turns for e in asked])
                for kind, score in judge_scores(judge, rows, asked, texts, project.bank).items():
                    yield {"model": label, "task": task, "split": "test", "kind": kind, **score}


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
