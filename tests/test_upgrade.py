"""A project goes on under a later release, and pays for nothing again.

fixtures/v1/project.tar.xz was finished by release 0.1.0, with the real SmolVLM and ResNet-18, on
three drawn tasks, of which the second is retired and deleted.

fixtures/v2/project.tar.xz is the same from commit 6b8acb7, with unlabelled frames. It has the
preset `transfer` on a small `pooling` student, with heads fitted on ResNet-18 as its teacher, and
`lmt++` with a shortlist of SmolVLM's. Its outputs are hard links, as that release made them. To
keep it small, it lacks the figures, the fitted heads and the vision tower's output.
"""

import json
import re
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import yaml
import zarr
from helpers import (
    REPOSITORY,
    contents,
    holding,
    list_unlabelled,
    make_task,
    read_csv,
    training_keys,
)
from projects import cells_scored, run, run_dvc, set_params, shell, step_of, students_trained

from logitbank.cache.files import remove
from logitbank.pipeline.defaults import DINOV2, PROMPT, RESNET, SMOLVLM
from logitbank.pipeline.settings import StudentSettings, checked
from logitbank.pipeline.versions import VERSIONS
from logitbank.stages.continual.params import ContinualParams
from logitbank.stages.continual.retire.stopped_methods import _settings_of
from logitbank.stages.kinds import open_project
from logitbank.stages.project.params import load_yaml, save_yaml

OLD_PARAMS = """\
# My study.
tasks:
  - {name: a, path: a}
methods: [lmt++]  # for now
seeds: [0]
teacher:
  model: my/vlm

# The small one.
features: {}
student:
  heads: 3  # it divides 96, and not 128

# Quick.
train:
  epochs: 3
distill: {}
options: {}
"""


@pytest.fixture
def unpacked(request, tmp_path, monkeypatch):
    archive = REPOSITORY / "tests/fixtures" / getattr(request, "param", "v1") / "project.tar.xz"
    shutil.unpack_archive(archive, tmp_path / "released", filter="data")
    monkeypatch.chdir(tmp_path / "released")
    shell("git init --quiet")
    return tmp_path / "released"


@pytest.fixture
def released(unpacked):
    assert run("write-dvc") == 0
    return unpacked


def test_an_old_params_yaml_keeps_its_values_and_comments(capsys):
    file = Path("params.yaml")
    file.write_text(OLD_PARAMS)
    before = open_project().params
    assert run("survey") == 1 and file.read_text() == OLD_PARAMS
    refusal = capsys.readouterr().err
    assert "features.encoder, features.grid, teacher.tested" in refusal and "write-dvc" in refusal

    assert run("write-dvc") == 0 and "student.kind" in capsys.readouterr().out
    document, text = load_yaml(file), file.read_text()
    assert document["features"] == {"encoder": RESNET, "grid": 5}
    assert document["teacher"] == {"model": "my/vlm", "tested": False, "prompt": PROMPT}
    sizes = {"width": 96, "heads": 3, "layers": 2, "dropout": 0.1}
    assert document["student"] == {"kind": "light", **sizes}
    assert document["train"] == {"rate": 0.001, "epochs": 3, "weight_decay": 0, "curves": False}
    assert text.startswith("# My study.\nformat_version: 2") and "\n# Quick.\ntrain:\n" in text
    assert re.findall("#.*", OLD_PARAMS) == re.findall("#(?! of this file).*", text)
    assert open_project().params.model_dump() == before.model_dump()
    assert run("write-dvc") == 0 and file.read_text() == text


def test_an_old_params_yaml_keeps_the_prompt_of_every_teacher():
    def prompts():
        params = open_project().params
        lists = (params.teachers_of, params.transfer_teachers_of)
        return [[t.prompt for of in lists for t in of(task)] for task in params.tasks]

    listed = ["a", {"model": "b", "top": 3}, {"model": "c", "prompt": "Say: {question}"}]
    task = {"name": "b", "path": "b", "other_teachers": ["d"], "transfer_teachers": ["e"]}
    document = yaml.safe_load(OLD_PARAMS) | {"student": {}, "transfer": {"teachers": ["f"]}}
    document["teacher"]["others"] = listed
    document["tasks"].append(task)
    Path("params.yaml").write_text(yaml.safe_dump(document | {"format_version": 2}))
    assert prompts() == [[None, None, None, "Say: {question}", None], 3 * [None]]

    Path("params.yaml").write_text(yaml.safe_dump(document))
    old = [[PROMPT, PROMPT, PROMPT, "Say: {question}", PROMPT], 3 * [PROMPT]]
    assert prompts() == old
    assert run("write-dvc") == 0 and load_yaml(Path("params.yaml"))["format_version"] == 2
    assert prompts() == old


@pytest.mark.parametrize(
    ("more", "factor"),
    [
        ({}, 0.3),
        ({"options": {"ewc++": {"rate_factor": 2}}}, 2),
        ({"format_version": 2}, 0.1),
    ],
)
def test_an_old_params_yaml_keeps_a_listed_methods_options(more, factor):
    document = yaml.safe_load(OLD_PARAMS) | {"methods": ["ewc++"], "student": {"kind": "pooling"}}
    Path("params.yaml").write_text(yaml.safe_dump(document | more))
    assert open_project().options["ewc++"].rate_factor == factor
    assert run("write-dvc") == 0 and open_project().options["ewc++"].rate_factor == factor


def test_an_old_params_yaml_keeps_its_default_teacher():
    save_yaml(Path("params.yaml"), yaml.safe_load(OLD_PARAMS) | {"teacher": {}})
    assert open_project().params.teacher.model == SMOLVLM
    assert run("write-dvc") == 0 and load_yaml(Path("params.yaml"))["teacher"]["model"] == SMOLVLM


def test_a_student_of_the_users_own_gains_no_settings():
    document = yaml.safe_load(OLD_PARAMS) | {"student": {"kind": "mine"}}
    assert checked(ContinualParams, document).student.model_dump() == {"kind": "mine"}


def test_a_params_yaml_of_a_later_release_is_refused(capsys):
    Path("params.yaml").write_text(f"format_version: 3\nnovelty: 1\n{OLD_PARAMS}")
    assert run("write-dvc") == 1 and "params.yaml has format version 3" in capsys.readouterr().err


def test_a_left_out_setting_is_migrated_to_its_frozen_value(unpacked):
    document, frozen = load_yaml(Path("params.yaml")), Path("frozen.json").read_bytes()
    del document["student"]["width"], document["train"]["epochs"]
    save_yaml(Path("params.yaml"), document)
    assert run("write-dvc") == 0
    document = load_yaml(Path("params.yaml"))
    assert (document["student"]["width"], document["train"]["epochs"]) == (4, 2)
    assert Path("frozen.json").read_bytes() == frozen


def test_a_setting_that_every_frozen_task_has_for_itself_keeps_its_old_default(unpacked):
    document = load_yaml(Path("params.yaml"))
    for task in document["tasks"][:2]:
        task["epochs"] = 2
    del document["train"]["epochs"]
    save_yaml(Path("params.yaml"), document)
    assert open_project().params.train.epochs == 10


@pytest.mark.parametrize(
    ("unpacked", "recorded"),
    [("v1", "e3e34253e1170408c7eadafae2374832"), ("v2", "5e80de1b8965f3566661119e794766c5")],
    indirect=["unpacked"],
)
def test_a_stopped_methods_scores_still_match_their_settings(released, recorded):
    """The digests are those that 6b8acb7 puts into stopped.json."""
    assert _settings_of(step_of(3)) == recorded


def test_a_released_project_goes_on_and_scores_nothing_again(released, capsys, monkeypatch):
    summary = read_csv(Path("results/summary.csv"))
    assert run("verify", ".logitbank") == 0
    # So that the bank alone has the last step's cells and students.
    remove(Path("work/step-3"))
    assert run("gc", "--yes") == 0
    with monkeypatch.context() as no_model:
        no_model.setattr("logitbank.pipeline.scoring.fill.score_job", None)
        assert run_dvc("repro") == 0
    log = capsys.readouterr().err
    assert (cells_scored(log), students_trained(log)) == (0, [0])
    assert read_csv(Path("results/summary.csv")) == summary

    # The real teacher is loaded for this one, and must agree with the released cells.
    shutil.copytree("tasks/c", "tasks/d")
    with Path("tasks/d/qa.csv").open("a") as table:
        table.write("images/train-000.png,What organ is this?,bowel,train,,,,\n")
    assert run("add-task", "tasks/d") == 0 and run_dvc("repro") == 0
    assert read_csv(Path("results/summary.csv"))[-1]["task"] == "d"
    traces = training_keys("tasks/a")
    assert run("retire", "a", "--yes") == 0 and holding(traces, ".") == []


@pytest.mark.parametrize("unpacked", ["v2"], indirect=True)
def test_a_project_with_transfer_and_a_shortlist_goes_on_and_scores_nothing_again(
    released, capsys, monkeypatch, model_folder
):
    shortlisted = Path("work/step-3/train/vlm/scores.zarr")
    stores = [shortlisted, *Path("work/step-3/train/transfer").glob("*.zarr")]
    logits = [zarr.open_group(store)["logits"][:] for store in stores]
    assert len(stores) > 1 and zarr.open_group(shortlisted).attrs["shortlist"]["top"] == 2
    frozen = {step: contents(Path("work", step)) for step in ("step-1", "step-2")}
    assert run("verify", ".logitbank") == 0
    # So that the bank alone has the last step's cells and features.
    remove(Path("work/step-3"))
    assert run("gc", "--yes") == 0
    with monkeypatch.context() as no_model:
        no_model.setattr("logitbank.pipeline.scoring.fill.score_job", None)
        assert run_dvc("repro", "--no-run-cache") == 0
    assert cells_scored(capsys.readouterr().err) == 0
    for store, before in zip(stores, logits, strict=True):
        np.testing.assert_array_equal(zarr.open_group(store)["logits"][:], before)

    list_unlabelled(make_task(Path("tasks/d"), 1, train=3, test=1), seed=3)
    assert run("add-task", "tasks/d") == 0
    *tasks, last = load_yaml(Path("params.yaml"))["tasks"]
    set_params(tasks=[*tasks, {**last, "teacher": str(model_folder("idefics3"))}])
    assert run_dvc("repro") == 0
    scored = {(row["method"], row["task"]) for row in read_csv(Path("results/summary.csv"))}
    assert scored >= set(product(["lmt-transfer", "lmt-self", "lmt-recall", "lmt++"], "abcd"))
    assert frozen == {step: contents(Path("work", step)) for step in frozen}
    traces = training_keys("tasks/a")
    assert run("retire", "a", "--yes") == 0 and holding(traces, ".") == []


def test_a_new_setting_or_default_does_not_lock_it_out(released, capsys):
    frozen, params = json.loads(Path("frozen.json").read_text()), load_yaml(Path("params.yaml"))
    # As if `dropout` and `schedule` were new, `patience` had gone, and two defaults had moved.
    del frozen["student"]["dropout"], params["student"]["dropout"]
    for step in frozen["tasks and train"]:
        step["patience"] = step.pop("schedule")
    del params["student"]["width"], params["train"]["epochs"]
    Path("frozen.json").write_text(json.dumps(frozen))
    save_yaml(Path("params.yaml"), params)
    assert run("survey") == 0
    opened = open_project()
    assert opened.params.student.width == 4 != StudentSettings().width
    assert opened.params.training_of(opened.params.tasks[2]).epochs == 2
    set_params(student={"dropout": 0.3})
    assert run("survey") == 1
    assert "Changing `student.dropout` from 0.1 to 0.3" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["frozen.json", "work/step-3/weights.json"])
def test_a_file_of_a_later_release_is_refused_by_name(tracked, capsys, file):
    assert run("retire", "b", "--yes") == 0
    record = json.loads(Path(file).read_text())
    assert record["format_version"] == 1
    Path(file).write_text(json.dumps(record | {"format_version": 2}))
    assert run("report") == 1 and "format version 2" in capsys.readouterr().err


def test_new_versions_of_our_code_do_not_lock_it_out(tracked, monkeypatch, capsys):
    assert run("retire", "b", "--yes") == 0
    for name in VERSIONS.keys() - {"scoring"}:
        monkeypatch.setitem(VERSIONS, name, VERSIONS[name] + 1)
    capsys.readouterr()
    assert run_dvc("repro") == 0
    assert students_trained(capsys.readouterr().err) == [2]


@pytest.mark.parametrize(("version", "heads"), [(1, (8, False)), (2, (12, True))])
def test_an_old_projects_heads_on_dinov2_keep_their_settings(version, heads):
    document = yaml.safe_load(OLD_PARAMS) | {"format_version": version, "student": {}}
    document |= {"teacher": {"model": DINOV2}, "features": {"encoder": DINOV2, "grid": 12}}
    params = checked(ContinualParams, document)
    fitted = params.teachers_of(params.tasks[0])[0].fitted
    assert (fitted.grid, fitted.by_frame) == heads


def test_they_do_so_beside_a_task_that_has_its_own_teacher():
    document = yaml.safe_load(OLD_PARAMS) | {"student": {}}
    document |= {"teacher": {"model": DINOV2}, "features": {"encoder": DINOV2, "grid": 12}}
    document["tasks"] = [{"name": "a", "path": "a"}, {"name": "b", "path": "b", "teacher": "x/vlm"}]
    params = checked(ContinualParams, document)
    teachers = [params.teachers_of(task)[0] for task in params.tasks]
    assert [(t.model, t.fitted) for t in teachers] == [(DINOV2, None), ("x/vlm", None)]
