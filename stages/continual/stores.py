"""Writing a step's features and stores."""

import logging
from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.features import Features
from logitbank.cache.files import read_json, remove, write_versioned
from logitbank.cache.store import Store
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import origin_of, read_task
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring import imported
from logitbank.pipeline.scoring.filling import HitCounts
from logitbank.pipeline.scoring.publishing import (
    adopt_features,
    adopt_store,
    cache_features,
    cache_scores,
)
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.teachers.past_student import StudentSpec
from logitbank.stages.continual.step import FORMAT_VERSION, Step, images_of
from logitbank.stages.continual.tuned import require_fair, validation_rows

log = logging.getLogger(__name__)


def cache_step_features(step: Step, bank: Bank, workers: Workers) -> None:
    project, settings = step.project, step.project.params.features
    for split, rows in step.current_rows(bank).items():
        file = step.features(split)
        if rows and settings.encoder == IMPORTED:
            imported.copy_features(step.task_folder, rows, file)
        elif rows:
            adopt_features(file, bank, step.origin_of_output(file.parent, split))
            log.info(
                "%s: %s", file, cache_features(project.encoder(bank), rows, file, bank, workers)
            )
        step.finish_output(split, file.parent, images_of(rows), [file] if rows else [])


def cache_vlm(step: Step, bank: Bank, workers: Workers) -> HitCounts:
    project, splits, out = step.project, step.current_rows(bank), step.vlm_store
    rows, held_out = splits["train"], list[Row]()
    # Every step's, as the tasks may have been reordered since the stores were pulled.
    for other in project.steps:
        if not other.has_imported_teacher:
            adopt_store(
                other.vlm_store, bank, other.origin_of_output(other.vlm_store.parent, "train")
            )
    hits = HitCounts(0, 0, 0, 0)
    if project.uses_vlm and step.has_imported_teacher:
        imported.copy_scores(step.task_folder, rows, out)
        labels = len(Store(out).labels)
        hits = HitCounts(len(rows), labels, 0, len(rows) * labels)
    elif project.uses_vlm:
        spelled = step.spelled_answers()
        texts = list(dict.fromkeys(spelled.values()))
        teacher = step.teacher(bank)
        if teacher.adapter:
            live = [other for other in project.steps if not other.frozen]
            known = {other.number: read_task(other.task_folder, bank).rows for other in live}
            require_fair(teacher.adapter, step, known)
        hits = cache_scores(teacher, rows, texts, out, bank, workers, spelled)
        if held_out := validation_rows(teacher.adapter, step, [*rows, *splits["val"]]):
            cache_scores(teacher, held_out, texts, step.validation_store, bank, workers, spelled)
    stores = [out] * project.uses_vlm + [step.validation_store] * bool(held_out)
    step.finish_output("train", out.parent, images_of([*rows, *held_out]), stores)
    about = _about_teacher(step, Store(out), bank) if project.uses_vlm else {}
    write_versioned(step.teacher_file, about, FORMAT_VERSION)
    return hits


def _about_teacher(step: Step, store: Store, bank: Bank) -> dict[str, Any]:
    """What the report says of the teacher. It outlives the store."""
    about = {"fingerprint": store.fingerprint, "cells": len(store.keys) * len(store.labels)}
    seconds = bank.partition(store.fingerprint).select(store.keys, store.labels).seconds()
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


def cache_past_students(step: Step, bank: Bank) -> dict[Path, HitCounts]:
    rows, features, hits_by_store = step.rows("train"), Features(step.features("train")), {}
    if step.origin_of_output(step.past_stores, "train") != origin_of(rows):
        remove(step.past_stores)
    for method, seed in step.project.runs:
        wanted = [
            (step.past_store(method.name, seed, number), number, rows)
            for number in method.past_steps(step.number)
        ]
        if pairs := step.rehearsal(method, seed):
            wanted.append((step.rehearsal_store(method.name, seed), step.number - 1, pairs))
        for store, number, asked in wanted:
            student = Checkpoint(step.so_far[number - 1].model(method.name, seed))
            spec = StudentSpec.on(student, features)
            hits_by_store[store] = cache_scores(spec, asked, student.answers, store, bank)
    step.finish_output("train", step.past_stores, images_of(rows), hits_by_store)
    return hits_by_store


def banked_keys(step: Step, split: str) -> set[str]:
    """Every key under which the bank may hold something made from this split's images."""
    if not step.prepared.rows_file(split).exists():
        return set()
    keys = {key for row in step.rows(split) for key in (row.key, row.image_key)}
    rehearsals = step.past_stores.glob("*/*/rehearsal.zarr") if split == "train" else ()
    return keys.union(*(Store(path).keys for path in rehearsals))
