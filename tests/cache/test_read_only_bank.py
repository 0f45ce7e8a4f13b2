"""A bank that cannot be written to."""

import json
import os
import shutil
from pathlib import Path

from helpers import contents
from projects import rerun, run, set_params

from logitbank.cache.files import remove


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
