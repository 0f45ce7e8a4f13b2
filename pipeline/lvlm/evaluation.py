"""Scores of a VLM's answers and of a grounding model's boxes, and the floors beside them."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from logitbank.pipeline.data.prepared import question_only_scores
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.scores import scores_on
from logitbank.pipeline.lvlm.boxes import Boxes, box_scores, boxes_of, has_box, question_only_boxes
from logitbank.pipeline.lvlm.cached_generator import Said, named_answer
from logitbank.pipeline.lvlm.grounding.checkpoint import GroundingCheckpoint
from logitbank.pipeline.lvlm.grounding.examples import Examples

Scores = dict[str, Any]


def reply_scores(rows: Sequence[Row], said: Sequence[Said], known: Sequence[str]) -> Scores:
    named = fmean(named_answer(own.reply, known) is not None for own in said)
    return scores_on(rows, [own.answer for own in said]) | {"named": named}


def grounding_scores(grounded: GroundingCheckpoint, examples: Examples) -> tuple[Scores, Boxes]:
    from logitbank.pipeline.lvlm.grounding.trainer import predict

    answers, boxes = predict(grounded, examples)
    return {**scores_on(examples.rows, answers), **box_scores(examples.boxes, boxes)}, boxes


def floor_scores(training: Sequence[Row], rows: Sequence[Row]) -> Scores:
    floor, boxes = question_only_scores(training, rows) or {}, boxes_of(training)
    del floor["predictions"]
    if has_box(boxes).any():
        floor |= box_scores(boxes_of(rows), question_only_boxes(training, boxes, rows))
    return floor
