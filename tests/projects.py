"""Making and running small projects, in this process or through DVC."""

import contextlib
import functools
import json
import os
import re
import subprocess
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from unittest import mock

import dvc.cli
import dvc.stage.run
import pytest
from dvc.stage.exceptions import StageCmdFailedError
from dvc.utils.serialize import parse_yaml
from helpers import contents
from safetensors.torch import load_file

from logitbank.cache.files import read_json
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.students.checkpoint import METHOD_STATE, Checkpoint
from logitbank.stages.app import main
from logitbank.stages.continual.frozen_settings import write_frozen
from logitbank.stages.continual.runs import builder_of, weighted_run
from logitbank.stages.continual.step import Step
from logitbank.stages.kinds import open_continual
from logitbank.stages.project.params import load_yaml, save_yaml

# With every part of `lmt-recall` at work.
# The tests' tasks have too few images for a prototype of five.
REHEARSING = {"min_images": 2}
RECALLING = {"features": 256, "min_images": 2, "rehearsal": 0.3, "strength": 300}
SMALL_HEADS = {"grid": 3, "heads": 1, "folds": 2, "epochs": 2}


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
        params[section] = (
            {**(params.get(section) or {}), **value} if isinstance(value, dict) else value
        )
    save_yaml(folder / "params.yaml", params)


def shrink(folder, encoder):
    set_params(
        folder,
        features={"encoder": str(encoder), "grid": 2},
        student={"width": 16, "heads": 2},
        transfer={"teachers": [{"model": str(encoder), "fitted": SMALL_HEADS}]},
        train={"epochs": 2, "batch_size": 8},
    )


def start_project(folder, tasks, model_folder):
    """A small project for `lmt++` and `ft`, which has not run."""
    listed = [word for task in tasks for word in ("--task", task)]
    methods = "--method", "lmt++", "--method", "ft"
    assert run("init", folder, *listed, *methods, "--teacher", model_folder("idefics3")) == 0
    shrink(folder, model_folder("resnet"))
    return folder


def run_stages():
    """Every stage of dvc.yaml, in order, without the seconds that DVC and new processes cost."""
    for stage in load_yaml(Path("dvc.yaml"))["stages"].values():
        if not stage.get("frozen"):
            assert run(*stage["cmd"].split()[1:]) == 0, stage["cmd"]


_parse_once = functools.cache(parse_yaml)


def parse_yaml_once(text, path, typ="safe"):
    """In place of DVC's parser, which reads params.yaml anew for each stage."""
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return deepcopy(_parse_once(text, "", typ))


@contextlib.contextmanager
def _modify_as_json(path, fs=None):
    record = parse_yaml_once(Path(path).read_text(), path) if Path(path).exists() else {}
    yield record
    Path(path).write_text(json.dumps(record))


def run_dvc(*arguments):
    """The real DVC's exit status, with its stages run in this process to spare their start-up.

    It writes dvc.lock as JSON, which is YAML too, as YAML's parser would take most of the time.
    """

    def run_stage(_shell, command, cwd, env, **_):
        with contextlib.chdir(cwd), mock.patch.dict(os.environ, env):
            if status := run(*command.split()[1:]):
                raise StageCmdFailedError(command, status)

    with (
        mock.patch("dvc.stage.run._run", run_stage),
        mock.patch("dvc.dvcfile.modify_yaml", _modify_as_json),
        contextlib.chdir(Path.cwd()),
    ):
        return dvc.cli.main([str(argument) for argument in arguments])


def repro():
    """The names of the stages that `dvc repro` runs. It must succeed."""
    with mock.patch("dvc.stage.run.cmd_run", wraps=dvc.stage.run.cmd_run) as running:
        assert run_dvc("repro") == 0
    return [call.args[0].name for call in running.call_args_list]


def stages_run(output):
    return re.findall(r"Running stage '(.+)':", output)


def cells_scored(output):
    counts = re.findall(r"([\d,]+) (?:scored|encoded)", output)
    assert counts, output
    return sum(int(count.replace(",", "")) for count in counts)


def students_trained(output):
    return [int(count) for count in re.findall(r"(\d+) students? trained", output)]


def rerun(capsys):
    capsys.readouterr()
    run_stages()
    log = capsys.readouterr().err
    return cells_scored(log), students_trained(log)


def commit_all(folder):
    shell("git add -A && git commit --allow-empty -qm test", folder)


def step_of(number):
    """A step of the project in the current folder."""
    return Step(open_continual(), number)


def mark_as_retired(number, overlap=None):
    """As `retire` leaves params.yaml and frozen.json. Nothing is removed."""
    project, tasks = open_continual(), load_yaml(Path("params.yaml"))["tasks"]
    write_frozen(project.params, project.options, number, {}, overlap or {})
    tasks[number - 1]["retired"] = "training"
    set_params(tasks=tasks)


def run_of(name, step=3, **options):
    at = step_of(step)
    found = weighted_run(at, builder_of(at), METHODS[name], 0)
    return replace(found, options=found.options.model_copy(update=options))


def model(name, step=3):
    return Checkpoint(step_of(step).model(name, 0))


def state_of(checkpoint):
    return load_file(checkpoint.file(METHOD_STATE))


def prepare(step, change):
    """Prepare a step from changed rows, and leave its students and their scores as they are."""
    here = step_of(step)
    task = read_task(here.task_folder)
    here.prepared.write(replace(task, rows=[change(row) for row in task.rows]))


def banked():
    """The shards, models and replies in the bank of the project in the current folder."""
    shards = {file: file.read_bytes() for file in Path(".logitbank/cells").glob("*/*.safetensors")}
    replies = {file: read_json(file)["replies"] for file in Path(".logitbank").glob("replies/*")}
    return shards, contents(Path(".logitbank/runs")), replies
