"""No edit of a file reaches the versions that DVC keeps."""

from pathlib import Path

import pytest
from helpers import contents, files_in, flip_bit
from projects import repro, run, run_dvc

TABLE, POINTER = Path("qa.csv"), Path("qa.csv.dvc")


def edit(file, text):
    """In place, and whatever its mode, as root does."""
    mode = file.stat().st_mode
    file.chmod(0o644)
    file.write_text(text)
    file.chmod(mode)


def added_with_links(*files):
    """As under the release that turned hard links on."""
    assert run("init", ".") == 0 and run_dvc("config", "cache.type", "hardlink,copy") == 0
    for file in files:
        file.write_text("old" if file.suffix == ".csv" else file.name)
    assert run_dvc("add", *files) == 0 and all(file.stat().st_nlink > 1 for file in files)


def after_checkout(file):
    file.unlink()
    assert run_dvc("checkout", "--force", f"{file}.dvc") == 0
    return file.read_text()


def test_an_old_version_outlives_an_edit():
    assert run("init", ".") == run("write-dvc") == 0
    TABLE.write_text("old")
    assert run_dvc("add", TABLE) == 0
    old = POINTER.read_text()
    edit(TABLE, "new")
    assert run_dvc("add", TABLE) == 0
    POINTER.write_text(old)
    assert after_checkout(TABLE) == "old"


@pytest.mark.parametrize("pulled", [False, True])
def test_write_dvc_undoes_the_links_of_an_earlier_release(capsys, pulled):
    twin, moved = Path("twin.csv"), Path("moved.txt")
    added_with_links(TABLE, twin, moved)
    if pulled:
        assert run_dvc("config", "--unset", "cache.type") == 0
    moved.rename("elsewhere.txt")
    assert run("write-dvc") == 0 and "no longer hard links" in capsys.readouterr().err
    assert "hardlink" not in Path(".dvc/config").read_text() and TABLE.stat().st_mode & 0o200
    edit(TABLE, "new")
    edit(Path("elsewhere.txt"), "new")
    moved.touch()
    assert twin.read_text() == after_checkout(TABLE) == "old"
    assert after_checkout(moved) == "moved.txt"


def test_a_version_that_was_overwritten_is_named_and_no_longer_served(capsys):
    added_with_links(TABLE)
    edit(TABLE, "new")
    assert run("write-dvc") == 0
    assert "overwritten the version with the MD5 149603e6" in capsys.readouterr().err
    assert TABLE.read_text() == "new"
    assert [file.read_text() for file in files_in(Path(".dvc/cache"))] == ["new"]
    TABLE.unlink()
    assert run_dvc("checkout", "--force", POINTER) != 0 and not TABLE.exists()


def test_the_users_own_choice_of_links_stands():
    added_with_links(TABLE)
    assert run_dvc("config", "cache.type", "hardlink") == run("write-dvc") == 0
    assert TABLE.stat().st_nlink == 2 and "hardlink" in Path(".dvc/config").read_text()


def test_no_stage_runs_under_those_links(project, capsys):
    assert run_dvc("config", "cache.type", "hardlink,copy") == 0
    assert run("survey") == 1 and "Run `logitbank write-dvc`" in capsys.readouterr().err


def test_damage_to_an_output_spares_dvcs_copy_and_the_banks(tracked):
    assert run("train-student", "--step", 3) == 0
    repro()
    assert {file.stat().st_nlink for file in files_in(Path("work"))} == {1}
    assert run("retire", "a", "--yes") == 0
    for step in (1, 3):
        student = Path(f"work/step-{step}/models/ft/seed-0/model.safetensors")
        whole = contents(student.parent)
        flip_bit(student)
        student.unlink()
        assert run_dvc("checkout", "--force") == 0 and contents(student.parent) == whole
    assert run("survey") == run("verify", ".logitbank") == 0
