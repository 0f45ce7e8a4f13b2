"""A step prepares its unlabelled frames with its training rows, and keeps them as long."""

import shutil

import pytest
from helpers import list_unlabelled
from projects import mark_as_retired, run, shell, step_of

from logitbank.cache.errors import LogitbankError
from logitbank.stages.project.stage import Usage


def test_new_frames_are_foreseen_and_then_prepared(project):
    list_unlabelled("tasks/b")
    step = step_of(2)
    assert step.unlabelled() == [] and len(step.foreseen.unlabelled()) == 2
    with pytest.raises(LogitbankError, match="has changed"):
        step.require_prepared()
    assert run("prepare", "--step", 2) == 0
    step.require_prepared()
    usage = Usage(step.project.bank)
    usage.add_task(step.task_folder)
    assert {row.image_key for row in step.unlabelled()} < usage.rows


def test_retire_waits_for_new_frames_and_names_their_table_in_git(tracked, capsys):
    list_unlabelled("tasks/b")
    assert run("retire", "b", "--yes") == 1 and "prepare-2 is not up to" in capsys.readouterr().err
    shell("git add --force tasks/b/unlabelled.csv && rm tasks/b/unlabelled.csv")
    assert run("retire", "b", "--yes") == 1
    assert "such as tasks/b/unlabelled.csv" in capsys.readouterr().err


def test_a_later_task_may_not_test_on_the_frames_of_a_frozen_step(project, capsys):
    list_unlabelled("tasks/a")
    assert run("prepare", "--step", 1) == 0
    mark_as_retired(2)
    shutil.copy("tasks/a/more/a.png", "tasks/c/images/test-000.png")
    assert run("check") == 1
    assert "1 test image is also in unlabelled of a" in capsys.readouterr().out
