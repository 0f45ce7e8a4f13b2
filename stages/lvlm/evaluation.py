"""Scoring a study's models on its held-out rows, from their cached replies."""

import json
from collections.abc import Iterator
from dataclasses import asdict, astuple
from itertools import product
from typing import Any

from logitbank.cache.files import write_bytes
from logitbank.pipeline.data.splits import SplitRecord, overlap_across
from logitbank.pipeline.generation.clients import Client
from logitbank.pipeline.lvlm.conversations.judging import judge_label, judge_scores
from logitbank.pipeline.lvlm.evaluation import floor_scores, grounding_scores, reply_scores
from logitbank.pipeline.lvlm.grounding.run import Examples, GroundingCheckpoint
from logitbank.pipeline.report.lvlm import Evaluation
from logitbank.pipeline.report.results import FLOOR
from logitbank.pipeline.runtime.model_files import short_name
from logitbank.pipeline.vlm.adapter import Adapter
from logitbank.stages.lvlm.project import BANKED, EVALUATION, SCORES, LvlmProject
from logitbank.stages.lvlm.running import CachedReplies, judged_exchanges


def write_evaluation(study: LvlmProject) -> None:
    params, cached, known = study.params, CachedReplies(), study.main.answers()
    labels: dict[str, str] = {kind: kind for kind in params.adapters} | _rival_labels(study)
    groundings = {key: GroundingCheckpoint(folder) for key, folder in study.groundings().items()}
    replies: list[dict[str, Any]] = []
    boxes: list[dict[str, Any]] = []
    encoder = study.encoder()
    for task, split, rows in study.held_out():
        where, examples = {"task": task, "split": split}, Examples.of(rows, encoder, study.bank)
        for model, label in labels.items():
            said = cached.said(model, rows)
            scores = reply_scores(rows, said, known) | {"said": [astuple(own) for own in said]}
            replies.append({"model": label, **where, **scores})
        for (model, design), grounded in groundings.items():
            scores, drawn = grounding_scores(
                grounded, examples.with_replies(cached.texts(model, rows))
            )
            scores["boxes"] = drawn.astype(float).round(4).tolist()
            boxes.append({"model": model, "design": design, **where, **scores})
        floor = {"model": FLOOR, **where, **floor_scores(study.main.split("train"), rows)}
        replies.append(floor)
        boxes.append(floor | {"design": ""})

    judge = study.client(params.judge)
    with study.bank.replies.carried_in(EVALUATION / BANKED):
        verdicts = list(_verdicts(study, judge, labels, cached)) if judge else []
    trained = [Adapter(study.adapter_folder(kind)) for kind in params.adapters if kind != "none"]
    costs = {
        saved.folder.name: {name: saved.about[name] for name in ("parameters", "seconds")}
        for saved in [*trained, *groundings.values()]
    }
    label_of_judge = judge_label(judge) if judge else None
    found = Evaluation(replies, boxes, verdicts, label_of_judge, costs, params.demo, splits(study))
    write_bytes(SCORES, json.dumps(asdict(found)).encode())


def splits(study: LvlmProject) -> dict[str, SplitRecord]:
    """Only the first task is trained on, so only it can overlap with the others."""
    (first, main), *outside = study.tasks.items()
    records = {first: main.split_record}
    for name, task in outside:
        how = f"An outside set, which is only tested on. {task.how_split}"
        shared = overlap_across({first: main.rows, name: task.rows})[name]
        records[name] = SplitRecord(how, shared)
    return records


def _verdicts(
    study: LvlmProject, judge: Client, labels: dict[str, str], cached: CachedReplies
) -> Iterator[dict[str, Any]]:
    for (task, asked), (model, label) in product(judged_exchanges(study).items(), labels.items()):
        rows, texts = study.tasks[task].rows, cached.texts(model, asked)
        for kind, score in judge_scores(judge, rows, asked, texts, study.bank).items():
            yield {"model": label, "task": task, "split": "test", "kind": kind, **score}


def _rival_labels(study: LvlmProject) -> dict[str, str]:
    """Short names, as a folder's path tells of the machine, and numbered where they would clash."""
    labels: dict[str, str] = {}
    for number, name in enumerate(study.params.rivals, 1):
        short = short_name(study.locate(name))
        taken = short in (*study.params.adapters, *labels.values())
        labels[name] = f"{short} (rival {number})" if taken else short
    return labels
