"""dvc.yaml, and whether it tells DVC all that each stage reads."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import files_in
from projects import model, repro, run, run_of, set_params

from logitbank.cache.files import read_json, remove
from logitbank.stages.continual.params import ContinualParams
from logitbank.stages.kinds import open_project
from logitbank.stages.lvlm.params import LvlmParams
from logitbank.stages.lvlm.project import BANKED
from logitbank.stages.project import dvc_yaml
from logitbank.stages.project.params import load_yaml


def test_write_dvc_follows_the_tasks_and_keeps_the_users_stages(project):
    Path("dvc.yaml").write_text(
        Path("dvc.yaml").read_text().replace("stages:\n", "stages:\n  mine:\n    cmd: echo hi\n")
    )
    set_params(tasks=[{"name": "b", "path": "tasks/b"}])
    assert run("write-dvc") == 0 and run("survey") == 0
    stages = load_yaml(Path("dvc.yaml"))["stages"]
    assert "mine" in stages and "train-student-2" not in stages


def test_no_stage_depends_on_an_earlier_tasks_training_rows(project):
    stages = dvc_yaml.entries(open_project()).items()
    found = [(name, d) for name, stage in stages for d in stage.get("deps", []) if "/train/" in d]
    assert found
    for name, dependency in found:
        assert dependency.startswith(f"work/step-{name.rpartition('-')[2]}/")


@pytest.fixture(scope="session")
def files_opened_by():
    """An audit hook cannot be removed, so there is one, which notes nothing between calls."""
    listeners = []

    def hook(event, arguments):
        if listeners and event == "open" and not isinstance(arguments[0], int):
            listeners[0].add(Path(os.fsdecode(arguments[0])).absolute())

    def opened_by(command):
        listeners.append(set())
        try:
            assert run(*command.split()[1:]) == 0
        finally:
            opened = listeners.pop()
        return opened

    sys.addaudithook(hook)
    return opened_by


def listed(stage, *sections):
    entries = [entry for section in sections for entry in stage.get(section, [])]
    return [Path(entry if isinstance(entry, str) else next(iter(entry))) for entry in entries]


def is_in(path, places):
    return any(map(path.is_relative_to, places))


def undeclared_reads(files_opened_by):
    """Run dvc.yaml from nothing. By stage, the files in work/ that DVC might not have made yet."""
    for folder in ("work", ".logitbank"):
        remove(Path(folder))
    outs, reach, undeclared, seen = {}, {}, {}, set()
    for name, stage in load_yaml(Path("dvc.yaml"))["stages"].items():
        deps, outs[name] = listed(stage, "deps"), listed(stage, "outs", "metrics")
        upstream = [other for other in reach if any(is_in(dep, outs[other]) for dep in deps)]
        reach[name] = {*outs[name], *(out for other in upstream for out in reach[other])}

        there, opened = files_in(Path("work")), files_opened_by(stage["cmd"])
        read = [file for file in there if file.absolute() in opened]
        seen.update(read)
        if stray := [str(file) for file in read if not is_in(file, [*deps, *reach[name]])]:
            undeclared[name] = stray
    assert seen
    return undeclared


def test_a_continual_projects_stages_read_only_what_is_upstream(project, files_opened_by):
    options = {"lmt-recall": {"features": 64, "min_images": 2}}
    set_params(methods=["lmt++", "lmt-recall", "joint"], options=options)
    undeclared = undeclared_reads(files_opened_by)
    # On purpose, `cache-llm` first banks any other step's store. It needs none of them.
    assert all("step-2/train/vlm/" in file for file in undeclared.pop("cache-llm-3", []))
    assert undeclared == {}


def test_an_lvlm_projects_stages_read_only_what_is_upstream(small_lvlm, files_opened_by):
    set_params(writer=small_lvlm.client, judge=small_lvlm.client)
    assert undeclared_reads(files_opened_by) == {}


CONTINUAL_CHANGES = [
    ("demo", True),
    ("tasks", [{"name": "a", "path": "a"}, {"name": "b", "path": "b", "epochs": 3}]),
    ("tasks", [{"name": "a", "path": "a"}, {"name": "renamed", "path": "b"}]),
    ("features", {"grid": 1}),
    ("methods", ["lwf"]),
    ("seeds", [1]),
    ("teacher", {"prompt": "{question}"}),
    ("student", {"width": 8}),
    ("train", {"epochs": 1}),
    ("distill", {"alpha": 0.5}),
    ("options", {"lmt++": {"rate_factor": 0.123}}),
    ("display_names", {"lmt++": "Ours"}),
]
# A value of None stands for one that a fixture gives.
LVLM_CHANGES = [
    ("demo", True),
    ("tasks", [{"name": "renamed", "path": "a"}]),
    ("features", {"grid": 1}),
    ("adapters", ["none"]),
    ("rivals", None),
    ("seed", 1),
    ("vlm", {"prompt": "{question}"}),
    ("writer", None),
    ("tuning", {"rate": 0.05}),
    ("grounding", {"epochs": 2}),
    ("judge", None),
]


def test_every_section_that_decides_a_result_is_changed_below():
    others = "transfer", "compute", "format_version"
    assert set(ContinualParams.model_fields) == {*dict(CONTINUAL_CHANGES), *others}
    assert set(LvlmParams.model_fields) == {*dict(LVLM_CHANGES), "kind", "compute"}


def substance(file):
    """Replies also list the folders that asked for them, and this project is a copy."""
    if file.name == BANKED:
        return {key: record["replies"] for key, record in read_json(file)["records"].items()}
    return file.read_bytes()


def stale_after(section, value):
    """After this change and `dvc repro`, the files that the skipped stages would still alter."""

    def outputs():
        return {f: substance(f) for own in ("work", "results") for f in files_in(Path(own))}

    before = outputs()
    set_params(**{section: value})
    assert run("write-dvc") == 0
    with mock.patch(
        "logitbank.pipeline.data.demo.draw_task", lambda folder, *_: folder.mkdir(parents=True)
    ):
        ran, by_dvc = repro(), outputs()
    for name, stage in load_yaml(Path("dvc.yaml"))["stages"].items():
        if name not in ran:
            assert run(*stage["cmd"].split()[1:]) == 0
    by_all = outputs()
    assert by_all != before
    return sorted(str(file) for file in {*by_dvc, *by_all} if by_dvc.get(file) != by_all.get(file))


@pytest.mark.parametrize(("section", "value"), CONTINUAL_CHANGES)
def test_a_change_to_a_continual_project_leaves_nothing_stale(small, section, value):
    assert stale_after(section, value) == []


@pytest.mark.parametrize(("section", "value"), LVLM_CHANGES)
def test_a_change_to_an_lvlm_project_leaves_nothing_stale(small_lvlm, model_folder, section, value):
    given = [str(model_folder("idefics3"))] if section == "rivals" else small_lvlm.client
    assert stale_after(section, value or given) == []


def test_a_change_to_the_transfer_rows_leaves_nothing_stale(taught):
    set_params(transfer={"questions_per_frame": 2})
    assert {"cache-transfer-1", "train-student-1", "train-student-2", "report"} <= set(repro())
    assert model("lmt-transfer", 2).run == run_of("lmt-transfer", 2).key
