"""A file from another machine cannot lead out of its folder."""

import json
from pathlib import Path

import pytest
from helpers import made_up_rows
from projects import run

from logitbank.cache.bank import Bank
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import digest, file_digest
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publish import cache_scores

ROWS, OUT = made_up_rows(range(4)), Path("out.zarr")
STUDENT = Path("work/step-1/models/ft/seed-0")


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
    cache_scores(TeacherPass(teacher, ROWS, ["a"]), OUT, bank)
    root = json.loads((OUT / "zarr.json").read_text())
    root["attributes"]["fingerprint"] = "../../escaped"
    del root["attributes"]["checksum"]
    root["attributes"]["checksum"] = digest(root)
    (OUT / "zarr.json").write_text(json.dumps(root))
    cache_scores(TeacherPass(teacher, ROWS, ["a"]), OUT, Bank("empty"))
    assert not list(tmp_path.rglob("escaped"))
