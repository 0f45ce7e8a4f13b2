"""Students train on every core unasked, to the same bytes."""

import multiprocessing
import os
import py_compile
import shutil
import signal
import time
from pathlib import Path

import pytest
from helpers import contents
from projects import run, set_params

from logitbank.pipeline.runtime import workers
from logitbank.pipeline.runtime.own_code import load_own_file
from logitbank.pipeline.runtime.workers import side_by_side
from logitbank.pipeline.training import run as runs

pytestmark = pytest.mark.slow


def test_the_students_have_the_same_bytes(project, monkeypatch, capsys):
    models = project.work / "step-2/models"
    expected = contents(models)
    monkeypatch.setattr(runs, "WORTH_PROCESSES", 0)
    monkeypatch.setattr(workers, "usable_cores", lambda: 2)
    monkeypatch.setattr(multiprocessing, "parent_process", lambda: None)
    for count, said in ((None, "on 2 cores"), (1, "on the CPU")):
        shutil.rmtree(models), shutil.rmtree(".logitbank/runs")
        set_params(compute={"workers": count})
        assert (
            run("train-student", "--step", 2) == 0 and f"Training {said}" in capsys.readouterr().err
        )
        assert contents(models) == expected


def test_an_error_stops_the_other_jobs_at_once():
    started = time.monotonic()
    with pytest.raises(TypeError):
        side_by_side(time.sleep, [300, "no number"], 2)
    assert time.monotonic() - started < 100


def test_the_jobs_of_a_killed_process_are_done_in_this_one():
    parent = os.getpid()

    def job(name):
        if os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        Path(name).touch()

    side_by_side(job, "abc", 2)
    assert all(map(os.path.exists, "abc"))


def test_another_process_runs_no_stale_bytecode_of_the_users():
    helper, file = Path("late_in_a_job.py"), Path("jobs.py")
    file.write_text("def job(_):\n    import late_in_a_job\n")
    helper.write_text("open('stale', 'w').close()")
    py_compile.compile(helper, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    helper.write_text("open('fresh', 'w').close()")
    side_by_side(load_own_file(file, Path())[0].job, [1], 1)
    assert Path("fresh").exists() and not Path("stale").exists()
