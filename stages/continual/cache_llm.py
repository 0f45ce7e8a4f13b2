"""The stage `cache-llm`: the VLM's scores for the training rows × the answers so far."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from logitbank.cache.errors import DamageError
from logitbank.cache.files import read_json, write_versioned
from logitbank.cache.store import Store
from logitbank.pipeline.scoring.estimating import Estimate, Planner
from logitbank.pipeline.scoring.filling import HitCounts, TeacherPass
from logitbank.pipeline.scoring.imported import copy_scores, imported_scores
from logitbank.pipeline.scoring.publishing import cache_scores
from logitbank.stages.continual.step import FORMAT_VERSION, Step, StepStage, images_of, steps_of
from logitbank.stages.continual.tuned import require_fair, validation_rows
from logitbank.stages.project.layout import INPUTS
from logitbank.stages.project.pins import as_last_used
from logitbank.stages.project.stage import BankingStage
from logitbank.stages.project.usage import Usage

log = logging.getLogger(__name__)


class CacheLlm(StepStage, BankingStage):
    command, computes = "cache-llm", ("scoring",)
    params = ("teacher",)

    def deps(self) -> list[Path]:
        totals = [step.prepared.totals_file for step in self.step.so_far]
        return [teacher_stamp(self.step), self.step.rows_folder("train"), *totals]

    def writes(self) -> list[Path]:
        return [self.step.vlm_store.parent, self.step.teacher_file]

    def stamps(self) -> dict[Path, object]:
        step, teacher = self.step.foreseen, list[object]()
        if self.project.uses_vlm and step.has_imported_teacher:
            store = imported_scores(step.task_folder)
            store.read([row.key for row in step.rows("train")], store.labels[:1])
            teacher = [store.fingerprint]
        elif self.project.uses_vlm:
            scores, *validation = _passes(step).values()
            held_out = [[row.key, row.answer] for wanted in validation for row in wanted.rows]
            teacher = [scores.spec.name, scores.spec.recipe, held_out]
        return super().stamps() | {teacher_stamp(step): teacher}

    def run(self) -> None:
        step, project = self.step, self.project
        step.require_prepared()
        self._adopt()
        rows, hits = step.rows("train"), dict[Path, HitCounts]()
        images = images_of(rows)
        if project.uses_vlm and step.has_imported_teacher:
            copy_scores(step.task_folder, rows, step.vlm_store)
            labels = len(Store(step.vlm_store).labels)
            hits[step.vlm_store] = HitCounts(len(rows), labels, 0, len(rows) * labels)
        elif project.uses_vlm:
            with project.workers() as workers:
                for out, wanted in _passes(step).items():
                    cells = wanted.spec, wanted.rows, wanted.labels
                    spelled = step.spelled_answers()
                    hits[out] = cache_scores(*cells, out, project.bank, workers, spelled)
                    images |= images_of(wanted.rows)
        step.finish_output("train", step.vlm_store.parent, images, hits)
        write_versioned(step.teacher_file, self._about() if hits else {}, FORMAT_VERSION)
        self.hits = [hits.get(step.vlm_store, HitCounts(0, 0, 0, 0))]
        log.info("%s", *self.hits)

    def plan(self, planner: Planner) -> Iterator[Estimate]:
        if self.project.uses_vlm and not self.step.has_imported_teacher:
            self._adopt()
            first, *others = _passes(self.step.foreseen).values()
            rows = [row for wanted in (first, *others) for row in wanted.rows]
            yield planner.teacher_pass(self.name, TeacherPass(first.spec, rows, first.labels))

    def keep(self, usage: Usage) -> None:
        """Also while no method uses the scores, as they are the costliest thing in the bank."""
        step = self.step
        if not (step.frozen or step.has_imported_teacher):
            usage.add_vlm(step.teacher(as_last_used(step.teacher_name, usage.bank)))
        for path in step.vlm_store.parent.glob("*.zarr"):
            with suppress(DamageError):
                usage.teachers.add(Store(path).fingerprint)

    def _adopt(self) -> None:
        """Every step's store, as the tasks may have been reordered since they were pulled."""
        for step in steps_of(self.project):
            if not step.has_imported_teacher:
                origin = step.origin_of_output(step.vlm_store.parent, "train")
                Store.adopt(step.vlm_store, self.project.bank, origin)

    def _about(self) -> dict[str, Any]:
        """What the report says of the teacher. It outlives the store."""
        step, store = self.step, Store(self.step.vlm_store)
        about = {"fingerprint": store.fingerprint, "cells": len(store.keys) * len(store.labels)}
        partition = self.project.bank.partition(store.fingerprint)
        seconds = partition.select(store.keys, store.labels).seconds()
        before = read_json(step.teacher_file) if step.teacher_file.exists() else {}
        if seconds is None and about.items() <= before.items():
            # The store came from another machine, together with the time that it took there.
            seconds = before["seconds"]
        tuned = step.validation_store.exists()
        return about | {
            "name": store.teacher["name"],
            "accuracy": (Store(step.validation_store) if tuned else store).accuracy,
            "split": "val" if tuned else "train",
            "seconds": seconds or None,
        }


def teacher_stamp(step: Step) -> Path:
    return INPUTS / f"teacher-{step.number}.json"


def _passes(step: Step) -> dict[Path, TeacherPass]:
    """What each of the step's stores is to hold."""
    teacher, labels = step.teacher(), list(dict.fromkeys(step.spelled_answers().values()))
    if teacher.adapter:
        require_fair(teacher.adapter, step)
    passes = {step.vlm_store: TeacherPass(teacher, step.rows("train"), labels)}
    if held_out := validation_rows(teacher.adapter, step):
        passes[step.validation_store] = TeacherPass(teacher, held_out, labels)
    return passes
