"""The stage `cache-llm`: the frozen teachers' scores for the training rows × the answers so far."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from logitbank.cache.errors import DamageError
from logitbank.cache.files import read_json, write_versioned
from logitbank.cache.store import Store
from logitbank.pipeline.scoring.choosing import adapter_of, is_own_file, spelled_for
from logitbank.pipeline.scoring.estimating import Estimate, Planner
from logitbank.pipeline.scoring.filling import HitCounts, TeacherPass
from logitbank.pipeline.scoring.imported import copy_scores, imported_scores
from logitbank.pipeline.scoring.publishing import cache_scores
from logitbank.stages.continual.step import FORMAT_VERSION, Step, StepStage, images_of, steps_of
from logitbank.stages.continual.teachers import StepTeacher, teachers_of
from logitbank.stages.continual.tuned import require_fair
from logitbank.stages.project.layout import INPUTS
from logitbank.stages.project.pins import as_last_used
from logitbank.stages.project.stage import BankingStage
from logitbank.stages.project.usage import Usage

log = logging.getLogger(__name__)


class CacheLlm(StepStage, BankingStage):
    command, computes = "cache-llm", ("scoring", "contrastive", "own-teacher", "vlm-states")
    params = ("teacher",)

    def deps(self) -> list[Path]:
        totals = [step.prepared.totals_file for step in self.step.so_far]
        return [teacher_stamp(self.step), self.step.rows_folder("train"), *totals]

    def writes(self) -> list[Path]:
        return [self.step.vlm_store.parent, self.step.teacher_file]

    def stamps(self) -> dict[Path, object]:
        step, stamp = self.step.foreseen, list[object]()
        for teacher in self._teachers(step):
            if teacher.is_imported:
                store = imported_scores(step.task_folder)
                store.read([row.key for row in step.rows("train")], store.labels[:1])
                stamp.append(store.fingerprint)
                continue
            spec, (scores, *validation) = teacher.spec(), _fair_passes(teacher).values()
            if scores.banked(self.project.bank).misses():
                spec.check(scores.rows, scores.labels)
            held_out = [[row.key, row.answer] for wanted in validation for row in wanted.rows]
            stamp.append([spec.name, spec.recipe, held_out])
        return super().stamps() | {teacher_stamp(step): stamp}

    def run(self) -> None:
        step, project, teachers = self.step, self.project, self._teachers(self.step)
        step.require_prepared()
        self._adopt()
        rows, hits = step.rows("train"), dict[Path, HitCounts]()
        images = images_of(rows)
        with project.workers() as workers:
            for teacher in teachers:
                if teacher.is_imported:
                    copy_scores(step.task_folder, rows, teacher.store)
                    labels = len(Store(teacher.store).labels)
                    hits[teacher.store] = HitCounts(len(rows), labels, 0, len(rows) * labels)
                    continue
                spelled = spelled_for(teacher.spec().answers, step.spelled_answers())
                for out, wanted in _fair_passes(teacher).items():
                    cells = wanted.spec, wanted.rows, wanted.labels
                    hits[out] = cache_scores(*cells, out, project.bank, workers, spelled)
                    images |= images_of(wanted.rows)
        step.finish_output("train", step.vlm_store.parent, images, hits)
        about, *others = [self._about(teacher) for teacher in teachers] or [{}]
        record = about | {"others": others} if others else about
        write_versioned(step.teacher_file, record, FORMAT_VERSION)
        self.hits = [hits[teacher.store] for teacher in teachers] or [HitCounts(0, 0, 0, 0)]
        for own in self.hits:
            log.info("%s", own)

    def plan(self, planner: Planner) -> Iterator[Estimate]:
        self._adopt()
        for teacher in self._teachers(self.step.foreseen):
            if not teacher.is_imported:
                first, *others = _fair_passes(teacher).values()
                rows = [row for wanted in (first, *others) for row in wanted.rows]
                name = self.name if teacher.number == 1 else f"{self.name}: {first.spec.name}"
                yield planner.teacher_pass(name, TeacherPass(first.spec, rows, first.labels))

    def keep(self, usage: Usage) -> None:
        """Also while no method uses the scores, as they are the costliest thing in the bank."""
        for path in self.step.vlm_store.parent.glob("*.zarr"):
            with suppress(DamageError):
                usage.teachers.add(Store(path).fingerprint)
        for teacher in teachers_of(self.step):
            if self.frozen or teacher.is_imported:
                continue
            if not is_own_file(teacher.model):
                usage.add_teacher(teacher.spec(as_last_used(teacher.model, usage.bank)))
            elif not teacher.is_published:
                # Only its code could tell its fingerprint, so it may be any that was ever used.
                usage.teachers |= usage.bank.register.used(self.project.root) or set()

    def _teachers(self, step: Step) -> list[StepTeacher]:
        return teachers_of(step) if self.project.uses_vlm else []

    def _adopt(self) -> None:
        """Every step's stores, as the tasks may have been reordered since they were pulled."""
        for step in steps_of(self.project):
            origin = step.origin_of_output(step.vlm_store.parent, "train")
            for teacher in teachers_of(step):
                if not teacher.is_imported:
                    Store.adopt(teacher.store, self.project.bank, origin)

    def _about(self, teacher: StepTeacher) -> dict[str, Any]:
        """What the report says of the teacher. It outlives the store."""
        file, store = self.step.teacher_file, Store(teacher.store)
        about = {"fingerprint": store.fingerprint, "cells": len(store.keys) * len(store.labels)}
        partition = self.project.bank.partition(store.fingerprint)
        seconds = partition.select(store.keys, store.labels).seconds()
        before = read_json(file) if file.exists() else {}
        for earlier in (before, *before.get("others", ())):
            # The store came from another machine, together with the time that it took there.
            if seconds is None and about.items() <= earlier.items():
                seconds = earlier["seconds"]
        tuned = teacher.validation_store.exists()
        return about | {
            "name": store.teacher["name"],
            "accuracy": (Store(teacher.validation_store) if tuned else store).accuracy,
            "split": "val" if tuned else "train",
            "seconds": seconds or None,
        }


def teacher_stamp(step: Step) -> Path:
    return INPUTS / f"teacher-{step.number}.json"


def _fair_passes(teacher: StepTeacher) -> dict[Path, TeacherPass]:
    if adapter := adapter_of(teacher.spec()):
        require_fair(adapter, teacher.step)
    return teacher.passes()
