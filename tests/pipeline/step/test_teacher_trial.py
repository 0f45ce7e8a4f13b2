"""A frozen teacher is set beside the floor, by `plan` and early in its pass, at no extra cost."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from helpers import KnownTeacher, made_up_rows

from logitbank.cache.store import Store
from logitbank.pipeline.scoring.estimate import Planner
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.settings import DistillSettings
from logitbank.pipeline.step import teacher_trial
from logitbank.pipeline.step.teacher_trial import TeacherTrial
from logitbank.pipeline.step.teachers import cache_pass, estimates
from logitbank.pipeline.teachers.base import CallSize

ANSWERS = ["no", "yes", "other"]
# The question alone is right on three quarters of these.
ROWS = [
    replace(row, answer="yes" if n % 4 == 0 else "no")
    for n, row in enumerate(made_up_rows(range(200), questions=1))
]
HELD_OUT = [replace(row, split="test", answer="no") for row in made_up_rows(range(200, 220), 1)]


@dataclass(frozen=True)
class Biased(KnownTeacher):
    """It knows each row's answer, but likes `other` better still. It takes one answer at a time."""

    call_size = CallSize(rows=10, gpu_rows=10, answers=1)

    def score(self, rows, answers):
        assert not set(rows) & set(HELD_OUT)
        super().score(rows, answers)
        losses = [[1 if a == "other" else 3 - (a == r.answer) for a in answers] for r in rows]
        return np.array(losses, np.float32)


@pytest.fixture
def biased(teacher):
    return Biased(teacher.log)


def planned(teacher, bank, rows, *readings, probes=True):
    trial = TeacherTrial(TeacherPass(teacher, rows, ANSWERS))
    trial = replace(trial, readings=readings or trial.readings)
    (estimate,) = estimates(Planner(bank, probes), "cache-llm", trial)
    return estimate


def test_plan_tries_a_sample_under_each_reading_and_the_pass_reuses_it(biased, bank):
    assert planned(biased, bank, ROWS, probes=False).trials == [] and biased.cells == 0
    readings = [DistillSettings(alpha=0.5), DistillSettings(), DistillSettings(transform="centred")]
    estimate = planned(biased, bank, HELD_OUT + ROWS, *readings)
    plain, centred = estimate.trials
    assert (estimate.cached, estimate.to_do, biased.cells) == (300, 360, 300)
    sample = sorted(ROWS, key=lambda row: row.image_key)[:100]
    assert plain.floor == centred.floor == sum(row.answer == "no" for row in sample) / 100
    assert (plain.rows, plain.accuracy, plain.verdict) == (100, 0, "below")
    assert plain.interval == pytest.approx((0, 0.0247), abs=1e-4)
    assert (centred.accuracy, centred.verdict) == (1, "above")
    assert "`centred` among all answers" in str(centred)

    assert cache_pass(TeacherPass(biased, ROWS, ANSWERS), Path("s.zarr"), bank).scored == 300
    assert biased.cells == len(Store("s.zarr").keys) * len(ANSWERS)
    # Only held-out rows are left, and they are timed without being scored.
    estimate = planned(biased, bank, HELD_OUT + ROWS)
    assert (estimate.to_do, estimate.trials[0].rows, biased.cells) == (60, 200, 600)
    assert estimate.seconds > 0


def test_a_slow_teacher_is_judged_on_the_rows_that_there_is_time_for(teacher, bank, monkeypatch):
    monkeypatch.setattr("logitbank.pipeline.scoring.estimate.TRIAL_SECONDS", 0)
    (trial,) = planned(teacher, bank, ROWS).trials
    assert (trial.rows, trial.verdict, teacher.cells) == (2, "unclear", 6)


def test_the_floor_has_seen_neither_a_rows_label_nor_its_video(teacher, bank):
    asked_once = [
        replace(row, question=row.image, answer="yes") if row.answer == "yes" else row
        for row in ROWS[:40]
    ]
    assert planned(teacher, bank, asked_once).trials[0].floor == 0.75
    videos = [replace(row, group=row.answer) for row in ROWS[:40]]
    assert planned(teacher, bank, videos).trials[0].floor == 0


def test_a_long_pass_warns_once_and_early(biased, bank, monkeypatch):
    monkeypatch.setattr("logitbank.pipeline.scoring.jobs.SAVE_EVERY_SECONDS", 0)
    said = []
    monkeypatch.setattr(teacher_trial.log, "log", lambda *told: said.append((*told, biased.cells)))
    cache_pass(TeacherPass(biased, ROWS, ANSWERS), Path("s.zarr"), bank)
    ((level, _, trial, cells),) = said
    assert (level, cells, biased.cells) == (logging.WARNING, 30, 600)
    assert "known is right on 0%" in str(trial) and "Warning: it is below the floor" in str(trial)


def test_the_interval_covers_the_truth_where_a_frames_rows_go_together():
    chance, frames, covered, verdicts = np.random.default_rng(0), np.arange(120) // 5, [], []
    for _ in range(400):
        right, floor = chance.random((2, 120)) < chance.beta(0.6, 1.4, (2, 24))[:, frames]
        low, high = teacher_trial._interval(right, frames)
        covered.append(low <= 0.3 <= high)
        verdicts.append(teacher_trial._verdict(right.astype(float) - floor, frames))
    assert 0.91 < np.mean(covered) < 0.99 and 0.92 < verdicts.count("unclear") / 400 < 0.98
