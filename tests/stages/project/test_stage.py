"""The record of every stage, in both kinds of project."""

from pathlib import Path

import pytest
import typer
from projects import run

from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.versions import VERSIONS
from logitbank.stages.app import app
from logitbank.stages.kinds import open_project


@pytest.fixture
def stages():
    assert run("init", "continual") == run("init", "lvlm", "--preset", "lvlm") == 0
    return [stage for kind in ("continual", "lvlm") for stage in open_project(Path(kind)).stages]


def test_every_stage_has_a_command_that_takes_its_step(stages):
    commands = typer.main.get_command(app).commands
    assert {stage.command for stage in stages} <= set(commands)
    for stage in stages:
        assert not stage.number or "step" in [o.name for o in commands[stage.command].params]


def test_every_computation_has_a_version_and_every_version_a_stage(stages):
    assert {name for stage in stages for name in stage.computes} == set(VERSIONS) - set(METHODS)
