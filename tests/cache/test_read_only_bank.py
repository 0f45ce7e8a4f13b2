"""What a bank does with other software, with files from elsewhere, and where it cannot write."""

import json
import os
import shutil
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest
from helpers import KnownTeacher, contents, flip_bit, made_up_rows, make_task
from projects import rerun, run, run_dvc, set_params

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.files import read_sealed, remove, write_sealed
from logitbank.cache.keys import digest, file_digest
from logitbank.cache.store import Store
from logitbank.pipeline.scoring.publishing import cache_scores
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.teachers.decoder_scorer import DecoderScorer

ROWS, OUT = made_up_rows(range(4)), Path("out.zarr")
STUDENT = Path("work/step-1/models/ft/seed-0")


class Drifted(KnownTeacher):
    """The same recipe, as a new release of a library might score it."""

    def score(self, rows, answers):
        return super().score(rows, answers) + 0.5


@pytest.mark.parametrize(
    "more", [(ROWS[:4], ["a"]), (ROWS[:2], ["a", "b"])], ids=["rows", "answers"]
)
def test_a_teacher_that_disagrees_with_its_cells_adds_none(bank, more):
    cache_scores(KnownTeacher(Path("log")), ROWS[:2], ["a"], OUT, bank)
    before = contents(bank.root / "cells")
    with pytest.raises(LogitbankError, match=r"differ by 0\.5 .*made with logitbank .*, torch"):
        cache_scores(Drifted(Path("log")), *more, OUT, bank)
    assert contents(bank.root / "cells") == before
    assert cache_scores(KnownTeacher(Path("log")), *more, OUT, bank).scored == 2
    assert cache_scores(replace(Drifted(Path("log")), version=2), *more, OUT, bank).reused == 0


def test_it_is_found_out_on_a_new_task_too(tmp_path, model_folder, monkeypatch, capsys):
    def score(name, domain):
        task = make_task(tmp_path / name, domain, train=1)
        return run("cache-llm", task, "--model", model_folder("idefics3"), "--out", f"{name}.zarr")

    assert score("old", 0) == 0
    remove(tmp_path / "old")
    assert score("new", 1) == 0
    honest = DecoderScorer.score
    monkeypatch.setattr(DecoderScorer, "score", lambda *given: honest(*given) + 0.02)
    assert score("newer", 2) == 1 and "no longer gives the values" in capsys.readouterr().err


def test_what_is_written_names_its_software_also_through_a_new_bank(project, capsys, monkeypatch):
    releases = {name: version(name) for name in ("logitbank", "torch", "transformers")}
    assert Checkpoint(STUDENT).about["software"] == releases
    remove(Path(".logitbank"))
    monkeypatch.setattr("logitbank.cache.partition.software", lambda: {"torch": "a later one"})
    assert rerun(capsys) == (0, [0, 0, 0])
    assert Store("work/step-2/train/vlm/scores.zarr").software == [releases]
    assert Features("work/step-2/train/features/features.h5").software == [releases]


def test_a_read_only_bank_serves_what_it_has(project, tmp_path, capsys, monkeypatch):
    bank, access = Path(shutil.move(".logitbank", tmp_path / "bank")), os.access
    monkeypatch.setenv("LOGITBANK_BANK", str(bank))
    # The tests may run as root, whom no file mode stops.
    monkeypatch.setattr(
        os, "access", lambda *asked, **how: asked != (bank, os.W_OK) and access(*asked, **how)
    )
    remove(bank / "locks")
    remove(Path("work"))
    before = contents(bank)
    assert run("plan", "--json") == 0
    planned = json.loads(capsys.readouterr().out)["stages"]
    assert not any(item["to_do"] for item in planned if item["unit"] != "students")
    assert rerun(capsys) == (0, [0, 0, 0]) and run("verify", bank) == 0
    set_params(teacher={"spellings": {"liver": "hepar"}}, seeds=[1])
    assert run("weights", "--step", 1) == 0
    for stage in (["cache-llm", "--step", 2], ["train-student", "--step", 1], ["gc", "--yes"]):
        assert run(*stage) == 1 and "is read-only" in capsys.readouterr().err
    assert contents(bank) == before and not (bank / "locks").exists()


@pytest.mark.parametrize(
    "change", [{"run": "../../../escaped"}, {"files": {"../../../../../params.yaml": ""}}], ids=str
)
def test_a_pulled_checkpoint_names_no_path(project, change):
    about = read_sealed(STUDENT / "student.json", 1) | change
    about["files"] = {name: file_digest(STUDENT / name) for name in about["files"]}
    write_sealed(STUDENT / "student.json", about, 1)
    assert run("verify", STUDENT) == 1
    assert run("train-student", "--step", 1) == 0 and run("verify", STUDENT) == 0
    assert not list(project.root.parent.rglob("escaped"))


def test_a_pulled_store_names_no_path(tmp_path, bank, teacher):
    cache_scores(teacher, ROWS, ["a"], OUT, bank)
    root = json.loads((OUT / "zarr.json").read_text())
    root["attributes"]["fingerprint"] = "../../escaped"
    del root["attributes"]["checksum"]
    root["attributes"]["checksum"] = digest(root)
    (OUT / "zarr.json").write_text(json.dumps(root))
    cache_scores(teacher, ROWS, ["a"], OUT, Bank("empty"))
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(
    "pattern", [".logitbank/origins/*.json", f"{STUDENT}/encoder/model.safetensors"]
)
def test_verify_names_every_kind_of_file(project, capsys, pattern):
    file = next(Path().glob(pattern))
    whole = file.parents[1]
    assert run("verify", whole) == 0
    flip_bit(file)
    assert run("verify", whole) == 1 and file.name in capsys.readouterr().err


@pytest.mark.parametrize("link", ["symlink", "hardlink"])
def test_a_stage_by_hand_never_writes_into_dvcs_cache(tracked, capsys, link):
    assert run_dvc("config", "cache.type", link) == run_dvc("checkout", "--relink") == 0
    assert Path("work/step-2/weights.json").is_symlink() == (link == "symlink")
    before = contents(Path(".dvc/cache"))
    set_params(features={"grid": 1}, distill={"alpha": 0.5})
    assert rerun(capsys)[1] == [2, 2, 2]
    assert contents(Path(".dvc/cache")) == before
