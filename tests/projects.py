"""Making and running small projects, in this process or through DVC."""

import re
import subprocess
from pathlib import Path

import pytest

from logitbank.stages.app import main
from logitbank.stages.project.params import load_yaml, save_yaml


def run(*arguments):
    """The command's exit status. An exception that would show a traceback fails the test."""
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return ended.value.code


def shell(command, cwd=None, check=True):
    done = subprocess.run(
        command, shell=isinstance(command, str), cwd=cwd, capture_output=True, text=True
    )
    assert (done.returncode == 0) == check, done.stdout + done.stderr
    return done.stdout + done.stderr


def set_params(folder=Path(), **changes):
    """A dict is merged into its section; anything else replaces it."""
    params = load_yaml(folder / "params.yaml")
    for section, value in changes.items():
        params[section] = {**params.get(section, {}), **value} if isinstance(value, dict) else value
    save_yaml(folder / "params.yaml", params)


def shrink(folder, encoder):
    set_params(
        folder,
        features={"encoder": str(encoder), "grid": 2},
        student={"width": 16, "heads": 2},
        train={"epochs": 2, "batch_size": 8},
    )


def run_stages():
    """Every stage of dvc.yaml, in order, without the seconds that DVC and new processes cost."""
    for stage in load_yaml(Path("dvc.yaml"))["stages"].values():
        if not stage.get("frozen"):
            assert run(*stage["cmd"].split()[1:]) == 0, stage["cmd"]


def stages_run(output):
    return re.findall(r"Running stage '(.+)':", output)


def cells_scored(output):
    counts = re.findall(r"([\d,]+) scored", output)
    assert counts, output
    return sum(int(count.replace(",", "")) for count in counts)


def students_trained(output):
    return [int(count) for count in re.findall(r"(\d+) students trained", output)]


def commit_all(folder):
    shell(
        "git add -A && git -c user.name=test -c user.email=test@example.com commit -qm test", folder
    )
