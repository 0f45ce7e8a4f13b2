"""The time of a question leaves out what is paid only once."""

from types import SimpleNamespace

import pytest
from helpers import KnownTeacher, made_up_rows

from logitbank.pipeline.runtime import device
from logitbank.pipeline.scoring import jobs
from logitbank.pipeline.scoring.fill import fill
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.students import factory
from logitbank.stages.continual import results
from logitbank.stages.kinds import open_continual


@pytest.fixture
def clock(monkeypatch):
    """The time, which only the test moves."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = clock.perf_counter = lambda: clock.now
    for module in (jobs, device):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_a_teachers_time_leaves_out_its_loading(bank, clock, tmp_path):
    class Slow(KnownTeacher):
        def load(self):
            clock.now += 100
            return super().load()

        def score(self, rows, answers):
            clock.now += len(rows)
            return super().score(rows, answers)

    rows = made_up_rows("abc", 2)
    cells, _ = fill(TeacherPass(Slow(tmp_path / "log"), rows, ["yes"]), bank)
    assert cells.seconds() == pytest.approx(len(rows))


def test_the_first_student_is_not_charged_for_warming_up(taught, clock, monkeypatch):
    def logits_of(student, rows, features):
        clock.now += 0.002 * len(rows) + (0 if clock.now else 100)

    monkeypatch.setattr(factory, "logits_of", logits_of)
    monkeypatch.setattr(results, "_encoders_seconds", lambda *_: 0.01)
    project, methods = open_continual(), ["lmt-transfer", "lmt-self", "no-transfer"]
    for remembered in project.bank.root.glob("digests/*-seconds.json"):
        remembered.unlink()
    found = results.student_costs(project, methods)
    assert found == pytest.approx(dict.fromkeys(methods, 0.012))
    monkeypatch.setattr(factory, "logits_of", None)
    assert results.student_costs(project, methods) == found
