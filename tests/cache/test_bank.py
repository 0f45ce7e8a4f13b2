"""The bank pays for cells, loses no work, and finds damage."""

import errno
import json
import random
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    DAMAGE,
    KnownTeacher,
    contents,
    files_in,
    flip_bit,
    made_up_rows,
    true_scores,
    wait_until,
)

from logitbank.cache import store as store_module
from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import remove
from logitbank.cache.keys import digest
from logitbank.cache.store import Store
from logitbank.pipeline.scoring import jobs
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publish import cache_scores
from logitbank.stages.bank.verification import problems

ROWS, LABELS, OUT = made_up_rows(range(6)), ["a", "b", "c"], Path("out.zarr")
IN_ANOTHER_PROCESS = """
import sys
from helpers import *
from logitbank.cache.bank import Bank
from logitbank.pipeline.scoring import fill, jobs, publish
from logitbank.pipeline.scoring.passes import TeacherPass
jobs.SAVE_EVERY_SECONDS = 0
fill.Agreement.require = lambda *_: None
teacher = KnownTeacher(Path("teacher.log"), seconds=0.05)
rows = made_up_rows(range(int(sys.argv[1]), int(sys.argv[2])))
wanted = TeacherPass(teacher, rows, ["a", "b", "c"])
publish.cache_scores(wanted, Path(sys.argv[3]), Bank("bank"))
"""


@pytest.fixture(autouse=True)
def small_shards(monkeypatch, teacher):
    monkeypatch.setattr(jobs, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(store_module, "CHUNK_CELLS", 12)


def cache(teacher, bank, rows=ROWS, labels=LABELS, out=OUT):
    """The number of cells scored, once the store has been found right."""
    before = teacher.cells
    hits = cache_scores(TeacherPass(teacher, rows, labels), out, bank)
    store = Store(out)
    assert (store.keys, store.labels) == ([row.key for row in rows], list(labels))
    expected = true_scores(rows, labels, teacher.version)
    np.testing.assert_array_equal(store.read(store.keys, array="loss"), expected)
    cells = len(set(store.keys)) * len(labels)
    assert hits.scored == teacher.cells - before == cells - hits.reused
    return hits.scored


def start(*arguments):
    return subprocess.Popen([sys.executable, "-c", IN_ANOTHER_PROCESS, *map(str, arguments)])


def test_new_rows_and_answers_cost_only_themselves(teacher, bank):
    assert cache(teacher, bank) == 36
    assert cache(teacher, bank, made_up_rows(range(7))) == 6
    assert cache(teacher, bank, made_up_rows(range(8)), ["d", *LABELS]) == 14 + 8


def test_rearranged_rows_and_answers_cost_nothing_and_load_no_model(teacher, bank):
    cache(teacher, bank)
    moved = [replace(row, folder=Path("elsewhere"), image="renamed.png") for row in ROWS]
    assert cache(teacher, bank, moved[::-1] + ROWS[:3], LABELS[::-1], Path("other.zarr")) == 0
    assert len(teacher.noted("load")) == 1


def test_duplicated_rows_are_scored_once(teacher, bank):
    assert cache(teacher, bank, ROWS + ROWS) == 36


def test_a_store_from_elsewhere_fills_an_empty_bank(teacher, bank):
    cache(teacher, bank)
    assert cache(teacher, Bank("empty"), ROWS, [*LABELS, "d"]) == 12


def test_the_first_value_written_stays(bank):
    partition, keys = bank.partition(digest("teacher")), [row.key for row in ROWS[:2]]
    partition.add(keys[:1], ["a"], np.float32([[1]]), "")
    partition.add(keys, ["b", "a"], np.float32([[2, 3], [4, 5]]), "")
    assert partition.select(keys, ["a", "b"]).read().tolist() == [[1, 2], [5, 4]]


def test_one_bank_always_publishes_the_same_bytes(teacher, bank):
    cache(teacher, bank)
    cache(teacher, bank, out=Path("again.zarr"))
    assert contents(OUT) == contents(Path("again.zarr"))


def test_ctrl_c_keeps_finished_cells_and_the_old_store(teacher, bank, monkeypatch):
    monkeypatch.setattr(jobs, "SAVE_EVERY_SECONDS", 3600)
    cache(teacher, bank, ROWS[:2])
    old = contents(OUT)
    with pytest.raises(KeyboardInterrupt):
        cache(replace(teacher, interrupt_after=3), bank)
    assert contents(OUT) == old
    assert cache(teacher, bank) == 18


@pytest.mark.usefixtures("importable_helpers")
def test_kill_9_loses_at_most_the_job_in_hand(teacher, bank):
    process = start(0, 40, OUT)
    wait_until(lambda: teacher.cells >= 60)
    process.kill()
    process.wait()
    assert not OUT.exists()
    cache(teacher, bank, made_up_rows(range(40)))
    assert teacher.cells <= 240 + 6


def test_a_full_disk_at_any_write_loses_only_the_job_in_hand(tmp_path, monkeypatch):
    from logitbank.cache import files

    sync, left = files._sync, [0]

    def filling_up(path):
        left[0] -= 1
        if left[0] < 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    for room in range(0, 48, 3):
        teacher, bank = KnownTeacher(tmp_path / f"{room}.log"), Bank(f"bank-{room}")
        remove(OUT)
        left[0] = room
        monkeypatch.setattr(files, "_sync", filling_up)
        with suppress(LogitbankError):
            cache(teacher, bank)
        monkeypatch.setattr(files, "_sync", sync)
        assert not OUT.exists() or not list(problems(OUT))
        cache(teacher, bank)
        assert teacher.cells <= 36 + 6 and not list(problems(bank.root))


@pytest.mark.usefixtures("importable_helpers")
def test_runs_at_once_share_a_bank_and_pay_for_the_same_work_once(teacher, bank):
    processes = [start(0, 20, OUT), start(0, 20, OUT), start(20, 30, "other.zarr")]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert teacher.cells == 180 and not list(problems(OUT))
    assert cache(teacher, bank, made_up_rows(range(30)), out=Path("all.zarr")) == 0


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_to_a_shard_is_named_and_costs_that_shard(teacher, bank, damage):
    cache(teacher, bank)
    remove(OUT)
    shard = sorted(bank.root.glob("cells/*/*.safetensors"))[2]
    damage(shard)
    assert [shard.name in str(problem) for problem in problems(bank.root)] == [True]
    assert cache(teacher, bank) == 6
    assert not list(problems(bank.root))


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("pattern", ["bank.json", "cells/*/ledger.json", "cells/*/00000002-*"])
def test_the_bank_is_mended_for_nothing_while_the_store_is_whole(teacher, bank, damage, pattern):
    cache(teacher, bank)
    (file,) = bank.root.glob(pattern)
    damage(file)
    assert file.name in str(next(problems(bank.root)))
    assert cache(teacher, Bank(bank.root)) == 0
    assert not list(problems(bank.root))


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_to_any_file_of_a_store_is_named_and_mended(teacher, bank, damage):
    cache(teacher, bank)
    whole = contents(OUT)
    for file in files_in(OUT):
        damage(file)
        assert str(file) in str(next(problems(OUT)))
        assert cache_scores(TeacherPass(teacher, ROWS, LABELS), OUT, bank).scored == 0
        assert contents(OUT) == whole


def test_without_a_bank_only_the_damaged_chunk_is_scored_again(teacher, bank):
    cache(teacher, bank)
    flip_bit(OUT / "loss" / "c.1.0")
    assert cache(teacher, Bank("empty")) == 12


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_that_is_not_finite_is_an_error_and_is_not_kept(teacher, bank, value):
    class Broken(KnownTeacher):
        def score(self, rows, answers):
            return np.full((len(rows), len(answers)), value, np.float32)

    with pytest.raises(LogitbankError, match="not finite"):
        cache(Broken(teacher.log), bank)
    assert not OUT.exists() and cache(teacher, bank) == 36


@pytest.mark.parametrize("name", ["thesis.tex", "runs/first try/events"])
def test_a_folder_of_other_things_does_not_become_a_bank(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(LogitbankError, match=r"a bank\. Choose another"):
        Bank(tmp_path)
    assert files_in(tmp_path) == [tmp_path / name]


def test_a_newer_bank_is_refused_by_name(bank):
    (bank.root / "bank.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(LogitbankError, match="format version 2"):
        Bank(bank.root)


@pytest.mark.parametrize("seed", range(6))
def test_any_history_agrees_with_a_plain_array(tmp_path, bank, seed):
    chance = random.Random(seed)
    frames, labels, version = [0, 1], ["a"], 1
    paid, lost = set(), 0

    for turn in range(16):
        teacher = KnownTeacher(tmp_path / f"{turn}.log", version)
        match chance.choice(["rows", "answer", "edit", "shuffle", "teacher", "store", "bank"]):
            case "rows":
                frames += [chance.randrange(20) for _ in range(3)]
            case "answer":
                labels.append(f"answer {turn}")
            case "edit":
                frames[chance.randrange(len(frames))] = 100 + turn
            case "shuffle":
                chance.shuffle(frames)
                chance.shuffle(labels)
            case "teacher":
                version = 3 - version
                teacher = replace(teacher, version=version)
            case "store" if OUT.exists():
                chance.choice([*DAMAGE.values()])(chance.choice(files_in(OUT)))
            case "bank" if shards := bank.partition(digest(teacher.recipe)).shards():
                shard = chance.choice(shards)
                lost += len(shard.keys) * len(shard.labels)
                chance.choice([*DAMAGE.values()])(shard.path)
        rows = made_up_rows(frames)
        with suppress(KeyboardInterrupt):
            cache(replace(teacher, interrupt_after=chance.randrange(4)), bank, rows, labels)
        cache(teacher, bank, rows, labels)

        needed = {(version, row.key, label) for row in rows for label in labels}
        paid_again = teacher.cells - len(needed - paid)
        assert 0 <= paid_again <= lost
        paid, lost = paid | needed, lost - paid_again
