"""Scores of a VLM's answers and of a grounding model's boxes, and the floors beside them."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.boxes import Boxes, box_scores, boxes_of, has_box, question_only_boxes
from logitbank.pipeline.data.check import require_no_leaks
from logitbank.pipeline.data.conversations import Conversation
from logitbank.pipeline.data.rows import Row, in_split
from logitbank.pipeline.data.scores import Floor, scores_on
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.generation.client import Client
from logitbank.pipeline.lvlm.cached_generator import CachedGenerator, Said, as_tuned, named_answer
from logitbank.pipeline.lvlm.conversations.judge import judge_label, judge_scores, to_judge
from logitbank.pipeline.lvlm.grounding.checkpoint import GroundingCheckpoint
from logitbank.pipeline.lvlm.grounding.examples import Examples
from logitbank.pipeline.lvlm.tuning.run import conversations_in
from logitbank.pipeline.teachers.encoders import EncoderSpec
from logitbank.pipeline.vlm.adapters.adapter import Adapter

Scores = dict[str, Any]


def reply_scores(rows: Sequence[Row], said: Sequence[Said], known: Sequence[str]) -> Scores:
    named = fmean(named_answer(one.reply, known) is not None for one in said)
    return scores_on(rows, [one.answer for one in said]) | {"named": named}


def grounding_scores(grounded: GroundingCheckpoint, examples: Examples) -> tuple[Scores, Boxes]:
    from logitbank.pipeline.lvlm.grounding.trainer import predict

    answers, boxes = predict(grounded, examples)
    return {**scores_on(examples.rows, answers), **box_scores(examples.boxes, boxes)}, boxes


def floor_scores(training: Sequence[Row], rows: Sequence[Row]) -> Scores:
    floor, boxes = Floor.of(training).scores(rows) or {}, boxes_of(training)
    del floor["predictions"]
    if has_box(boxes).any():
        floor |= box_scores(boxes_of(rows), question_only_boxes(training, boxes, rows))
    return floor


class Examination:
    """One model's evaluation on one task, outside a project."""

    def __init__(self, model: str, task: Task, split: str, bank: Bank) -> None:
        self._task, self._split, self._rows, self._bank = task, split, task.split(split), bank
        self._training = in_split(task.rows, "train")
        self._grounded = GroundingCheckpoint(model) if GroundingCheckpoint.is_at(model) else None
        vlm = self._grounded.adapter_folder if self._grounded else model
        self._adapter = Adapter(vlm) if vlm and Adapter.is_at(vlm) else None
        self._model = CachedGenerator(as_tuned(str(vlm), bank), bank) if vlm else None
        held_out = [row for row in self._rows if row.split != "train"]
        for trained in filter(None, [self._adapter, self._grounded]):
            trained.require_unseen(held_out, self._training, "held-out rows")
        if held_out and self._training and (self._adapter or self._grounded):
            require_no_leaks([task.labelled_only()])

    def scores(self, known: Sequence[str]) -> Scores:
        """The model's scores and the floor's. Accuracy is the VLM's, if there is a VLM."""
        rows, found = self._rows, Scores()
        if self._model:
            tuned_on = self._adapter.answers if self._adapter else []
            known = known or tuned_on or self._task_answers()
            found = reply_scores(rows, self._model.answers(rows, known), known)
        if grounded := self._grounded:
            encoder = EncoderSpec.saved_with(grounded.folder, grounded.about["encoder"], self._bank)
            examples = Examples.of(rows, encoder, self._bank).with_replies_of(self._model)
            found = grounding_scores(grounded, examples)[0] | found
        floor = {"question_only": floor_scores(self._training, rows)} if self._training else {}
        split = self._task.split_record
        overlap = {"overlap": "; ".join(split.overlap)} if split.overlap else {}
        return {"rows": len(rows), **found, **floor, "split": split.how, **overlap}

    def judged(self, judge: Client, conversations: Sequence[Conversation]) -> Scores:
        if not self._model:
            raise LogitbankError(
                "This model reads the question alone, and has no replies to judge."
            )
        held_out = conversations_in(
            conversations, self._task.rows, self._split, otherwise=self._split
        )
        if conversations and not held_out:
            raise LogitbankError(f"None of the conversations is about a {self._split} image.")
        asked = to_judge(self._rows, held_out, self._model.spec.prompt)
        replies = self._model.replies([exchange.turns for exchange in asked])
        by_kind = judge_scores(judge, self._task.rows, asked, replies, self._bank)
        return {"judge": judge_label(judge), "judge_score": by_kind}

    def _task_answers(self) -> list[str]:
        if not self._training:
            raise LogitbankError(f"{self._task.folder} has no training answers. Give --labels.")
        return self._task.answers()


def in_words(scores: Scores, indent: str = "") -> Iterator[str]:
    for name, value in scores.items():
        if isinstance(value, dict):
            yield f"{indent}{name}:"
            yield from in_words(value, f"{indent}  ")
        elif value is not None:
            yield f"{indent}{name}: {f'{value:.3f}' if isinstance(value, float) else value}"
