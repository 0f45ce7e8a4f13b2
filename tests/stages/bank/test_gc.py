"""`gc` frees what no project asks for, and nothing else."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import contents, edit_rows, flip_bit
from projects import banked, rerun, run, run_stages, set_params

from logitbank.cache.bank import Bank
from logitbank.cache.files import remove
from logitbank.cache.keys import digest

UNUSED = digest("a teacher that no project names")


@pytest.fixture
def shared(project, tmp_path, monkeypatch):
    """The project's bank, moved outside, and a second project on it that has another prompt."""
    bank = Path(shutil.move(project.root / ".logitbank", tmp_path / "bank"))
    monkeypatch.setenv("LOGITBANK_BANK", str(bank))
    assert run("survey") == 0
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir(shutil.copytree(project.root, tmp_path / "second"))
        set_params(teacher={"prompt": "Second: {question}"})
        run_stages()
    return bank


def add_unused(bank, seconds=None):
    bank.partition(UNUSED).add([digest("row")], ["a"], np.float32([[1]]), "somewhere", seconds)


def test_gc_frees_only_what_no_project_uses(project, tmp_path, capsys, monkeypatch):
    bank = project.root / ".logitbank"
    monkeypatch.setenv("LOGITBANK_BANK", str(bank))

    def needs_nothing(folder):
        monkeypatch.chdir(folder)
        remove(Path("work"))
        return rerun(capsys) == (0, [0, 0, 0])

    assert run("survey") == 0
    monkeypatch.chdir(shutil.copytree(project.root, tmp_path / "second"))
    for prompt in ("Unused: {question}", "Used: {question}"):
        set_params(teacher={"prompt": prompt})
        run_stages()
    before = contents(bank / "cells")
    assert run("gc") == 0 and contents(bank / "cells") == before
    assert run("gc", "--yes") == 0 and run("verify", bank) == 0
    assert needs_nothing(project.root) and needs_nothing(tmp_path / "second")
    set_params(teacher={"prompt": "Unused: {question}"})
    assert run("cache-llm", "--step", 2, "--json") == 0
    assert json.loads(capsys.readouterr().out)["reused"] == 0


@pytest.mark.parametrize("where", ["project", "second"])
def test_what_params_ask_for_is_kept_without_work(shared, tmp_path, capsys, monkeypatch, where):
    for name in ("project", "second"):
        remove(tmp_path / name / "work")
    monkeypatch.chdir(tmp_path / where)
    assert run("gc", "--yes") == 0
    for name in ("project", "second"):
        monkeypatch.chdir(tmp_path / name)
        assert rerun(capsys) == (0, [0, 0, 0])


@pytest.mark.network
def test_a_project_that_has_not_run_yet_counts(shared, project, model_folder, capsys, monkeypatch):
    tasks = [word for name in "ab" for word in ("--task", project.root / "tasks" / name)]
    teacher = model_folder("llava")
    assert run("cache-llm", "tasks/b", "--model", teacher, "--out", "by-hand.zarr") == 0
    assert run("init", "../new", *tasks, "--teacher", teacher) == 0
    set_params(Path("../new"), features={"encoder": str(model_folder("resnet"))})
    assert run("gc", "--yes") == 0
    assert run("cache-llm", "tasks/b", "--model", teacher, "--out", "again.zarr", "--json") == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["scored"] == 0


def test_a_project_or_task_that_is_away_keeps_its_work_until_it_is_forgotten(shared, tmp_path):
    before = contents(shared / "cells")
    Path("tasks").rename("unplugged")
    (tmp_path / "second").rename(tmp_path / "moved")
    assert run("gc", "--yes") == 0 and contents(shared / "cells") == before
    assert run("gc", "--yes", "--forget", tmp_path / "second") == 0
    assert len(contents(shared / "cells")) < len(before)


def test_a_moved_project_takes_the_place_of_its_old_self(shared, tmp_path, monkeypatch):
    monkeypatch.chdir((tmp_path / "second").rename(tmp_path / "moved"))
    assert run("gc") == 0
    assert {root.name for root in Bank(shared).register.projects()} == {"project", "moved"}


@pytest.mark.network
def test_a_moved_project_is_spared_when_another_starts_at_its_path(shared, tmp_path, monkeypatch):
    before = contents(shared / "cells")
    (tmp_path / "second").rename(tmp_path / "moved")
    assert run("init", tmp_path / "second", "--task", "tasks/a", "--method", "ft") == 0
    assert run("gc", "--yes") == 0 and contents(shared / "cells") == before
    monkeypatch.chdir(tmp_path / "moved")
    assert run("gc") == 0
    assert {p.name for p in Bank(shared).register.projects()} == {"project", "second", "moved"}


def test_nothing_is_freed_while_a_project_cannot_be_read(shared, tmp_path, capsys):
    add_unused(Bank(shared))
    before = contents(shared / "cells")
    set_params(tmp_path / "second", seed=[1])
    assert run("gc", "--yes") == 1 and "second needs cannot be told" in capsys.readouterr().err
    flip_bit(next(shared.glob("projects/*.json")))
    assert run("verify", shared) == 1 and "projects/" in capsys.readouterr().err
    assert run("gc", "--yes") == 1 and contents(shared / "cells") == before


def test_no_code_of_any_project_is_run(shared, tmp_path):
    for name in ("project", "second"):
        (tmp_path / name / "methods").mkdir()
        (tmp_path / name / "methods/own.py").write_text("raise RuntimeError('it ran')")
    assert run("gc", "--yes") == 0


def test_it_says_how_much_teacher_time_would_go(project, capsys):
    add_unused(Bank(), seconds=2.5 * 3600)
    add_unused(Bank())
    assert run("gc") == 0
    assert re.search(r"2\.50 hours of teacher time, and 1 score whose", capsys.readouterr().out)


def test_what_a_running_stage_has_in_hand_is_spared(project):
    running = Bank()
    add_unused(running)
    running.run(UNUSED).mkdir()
    assert run("gc", "--yes") == 0
    assert running.partition(UNUSED).shards() and running.run(UNUSED).exists()
    del running
    assert run("gc", "--yes") == 0
    assert not Bank().partition(UNUSED).shards() and not Bank().run(UNUSED).exists()


def test_rows_that_a_task_has_gained_are_kept_before_it_is_prepared(project, model_folder, capsys):
    edit_rows(Path("tasks/b"), lambda rows: [*rows, rows[0] | {"question": "A new one?"}])
    by_hand = "cache-llm", "tasks/b", "--model", model_folder("idefics3"), "--json", "--out"
    assert run(*by_hand, "first.zarr") == 0 and run("gc", "--yes") == 0
    assert run(*by_hand, "second.zarr") == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["scored"] == 0


def assert_gc_frees_only_a_strangers_cell():
    before = banked()
    add_unused(Bank())
    assert run("gc", "--yes") == 0 and banked() == before


def test_a_finished_continual_project_loses_nothing(every_method):
    assert_gc_frees_only_a_strangers_cell()


def test_a_finished_lvlm_project_loses_nothing(small_lvlm, model_folder):
    for folder in ("work", ".logitbank"):
        remove(Path(folder))
    set_params(adapters=["none", "lora"], rivals=[str(model_folder("idefics3"))])
    set_params(writer=small_lvlm.client, judge=small_lvlm.client)
    run_stages()
    assert_gc_frees_only_a_strangers_cell()
