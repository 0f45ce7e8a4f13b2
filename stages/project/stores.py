"""Writing a step's stores."""

from pathlib import Path

from logitbank.cache.bank import Bank
from logitbank.cache.files import read_json, write_json
from logitbank.cache.store import Store
from logitbank.pipeline.caching import adopt_store, cache_scores
from logitbank.pipeline.checkpoint import Checkpoint
from logitbank.pipeline.data.task import origin
from logitbank.pipeline.filling import Tally
from logitbank.pipeline.past_student import StudentSpec
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.workers import Workers
from logitbank.stages.project.layout import Step, finish_output, images_of


def cache_vlm(step: Step, bank: Bank, workers: Workers) -> Tally:
    project, rows = step.project, step.rows("train")
    # Every step's, as the tasks may have been reordered since the stores were pulled.
    for other in project.steps:
        adopt_store(other.vlm_store, bank, origin(other.task_folder, "train"))
    if not project.uses_vlm:
        finish_output(step.vlm_store.parent, images_of(rows), [])
        write_json(step.teacher_file, {})
        return Tally(0, 0, 0, 0)
    teacher = project.params.teacher
    spec = VlmSpec.find(project.locate(teacher.model), teacher.prompt, teacher.precision, bank)
    labels = list(dict.fromkeys(step.spelled_answers().values()))
    tally = cache_scores(spec, rows, labels, step.vlm_store, bank, workers)
    finish_output(step.vlm_store.parent, images_of(rows), [step.vlm_store])
    _write_teacher_file(step, Store(step.vlm_store), bank)
    return tally


def _write_teacher_file(step: Step, store: Store, bank: Bank) -> None:
    """What the report says of the teacher. It outlives the store."""
    about = {"fingerprint": store.fingerprint, "cells": len(store.keys) * len(store.labels)}
    seconds = bank.shelf(store.fingerprint).select(store.keys, store.labels).seconds()
    before = read_json(step.teacher_file) if step.teacher_file.exists() else {}
    if seconds is None and about.items() <= before.items():
        # The store came from another machine, together with the time that it took there.
        seconds = before["seconds"]
    write_json(step.teacher_file, about | {"accuracy": store.accuracy, "seconds": seconds})


def cache_past_students(step: Step, bank: Bank) -> dict[Path, Tally]:
    rows, tallies = step.rows("train"), {}
    for method, seed in step.project.runs:
        wanted = [
            (step.past_store(method.name, seed, number), number, rows)
            for number in method.past_steps(step.number)
        ]
        if pairs := step.rehearsal(method, seed):
            wanted.append((step.rehearsal_store(method.name, seed), step.number - 1, pairs))
        for store, number, asked in wanted:
            student = Checkpoint(step.so_far[number - 1].model(method.name, seed))
            spec = StudentSpec(student, step.features("train"))
            tallies[store] = cache_scores(spec, asked, student.answers, store, bank)
    finish_output(step.past_stores, images_of(rows), tallies)
    return tallies


def banked_keys(step: Step, split: str) -> set[str]:
    """Every key under which the bank may hold something made from this split's images."""
    if not step.prepared.rows_file(split).exists():
        return set()
    keys = {key for row in step.rows(split) for key in (row.key, row.image_key)}
    rehearsals = step.past_stores.glob("*/*/rehearsal.zarr") if split == "train" else ()
    return keys.union(*(Store(path).keys for path in rehearsals))
