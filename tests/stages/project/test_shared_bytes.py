"""A project's outputs take their room once, unless they could not be made again."""

import shutil
from pathlib import Path

import pytest
from helpers import contents, cut, flip_bit
from projects import repro, run, run_dvc, set_params

STUDENT = "work/step-{}/models/ft/seed-0/model.safetensors"


def test_a_student_is_on_disk_once_until_its_step_is_frozen(tracked):
    for folder in (".logitbank/runs", ".dvc/cache", *Path("work").glob("*/models")):
        shutil.rmtree(folder)
    set_params(train={"epochs": 1})
    repro()
    first, last = (Path(STUDENT.format(step)) for step in (1, 3))
    # In the bank, in DVC's cache, and here.
    assert last.stat().st_nlink == 3 and not last.stat().st_mode & 0o222
    assert Path("work/step-3/test/features/features.h5").stat().st_nlink == 2

    assert run("retire", "a", "--yes") == 0
    whole = contents(first.parent)
    for _ in range(2):
        flip_bit(first)
        first.unlink()
        assert run_dvc("checkout", "--force") == 0 and contents(first.parent) == whole
        assert run("survey") == 0


def test_write_dvc_links_an_older_project_and_leaves_the_users_choice(project):
    config = Path(".dvc/config")
    for before, after in (("[core]\n", "hardlink"), ("[cache]\ntype = copy\n", "type = copy")):
        config.write_text(before)
        assert run("write-dvc") == 0 and after in config.read_text()


@pytest.mark.parametrize("by_hand", [False, True])
def test_damage_to_a_linked_output_does_not_stay_in_dvcs_cache(tracked, by_hand):
    assert run_dvc("checkout", "--relink") == 0
    file = Path("work/step-3/test/features/features.h5")
    whole = file.read_bytes()
    assert file.stat().st_nlink == 2
    cut(file)
    if by_hand:
        assert run("cache-features", "--step", 3) == 0
    repro()
    file.unlink()
    assert run_dvc("checkout", "--force") == 0 and file.read_bytes() == whole
