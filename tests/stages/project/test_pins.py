"""A project holds each hub model to one commit. The hub here is a folder."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import transformers
from projects import run, set_params

from logitbank.cache import digests
from logitbank.cache.bank import Bank
from logitbank.cache.files import read_json, write_json
from logitbank.pipeline import defaults
from logitbank.pipeline.runtime.model_files import ModelFiles
from logitbank.stages.project.params import load_yaml
from logitbank.stages.project.pins import PINS, pinned, with_commit

NAME, FIRST, SECOND = "lab/teacher", "a" * 40, "b" * 40


@pytest.fixture
def hub(model_folder, tmp_path, monkeypatch):
    """Every name is one model, whose commits differ by a blank line. With no `head`, it is down."""
    state = SimpleNamespace(head=FIRST)

    def model_info(name, revision=None, **_):
        if not state.head:
            raise ConnectionError("no network")
        return SimpleNamespace(sha=state.head if revision in (None, "main") else revision)

    def snapshot_download(name, revision=None, **_):
        commit = model_info(name, revision).sha
        folder = tmp_path / "hub" / f"models--{name.replace('/', '--')}" / "snapshots" / commit
        if not folder.exists():
            shutil.copytree(model_folder("idefics3" if name == NAME else "resnet"), folder)
            with (folder / "config.json").open("a") as file:
                file.write("\n" if commit == SECOND else "")
        return str(folder)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(digests, "SETTLED_NS", 0)
    return state


def models_in(project):
    return re.findall(r'(?:model|encoder): "(.+?)"', (project / "params.yaml").read_text())


@pytest.mark.parametrize("preset", [None, "paper", "lvlm", "lvlm-paper"])
def test_init_pins_every_model_and_works_without_the_hub(hub, preset):
    options = ["--preset", preset] if preset else []
    assert run("init", "p", *options) == 0
    names = models_in(Path("p"))
    assert len(names) >= 2 and all(re.search("@[0-9a-f]{40}$", name) for name in names)
    hub.head = None
    assert run("init", "offline", *options) == 0
    assert models_in(Path("offline")) == [name.removesuffix(f"@{FIRST}") for name in names]


@pytest.mark.parametrize("options", [[], ["--preset", "lvlm"]])
def test_init_pins_the_teacher_that_is_named(hub, options):
    assert run("init", "p", "--teacher", f"{NAME}@main", *options) == 0
    assert f"{NAME}@{FIRST}" in models_in(Path("p"))


def test_without_the_hub_the_downloaded_commit_is_taken(hub):
    refs = ModelFiles.find(NAME).fetch().parents[1] / "refs"
    refs.mkdir()
    (refs / "main").write_text(FIRST)
    hub.head = None
    assert with_commit(NAME) == f"{NAME}@{FIRST}"
    assert with_commit(defaults.INSTRUCTBLIP) == defaults.INSTRUCTBLIP


def surveyed():
    assert run("survey") == 0
    return {path: path.read_bytes() for path in Path("work/inputs").rglob("*.json")}


def test_a_typed_name_stays_at_its_commit_also_in_a_clone_and_an_experiment(
    hub, project, tmp_path, monkeypatch
):
    set_params(teacher={"model": NAME}, features={"encoder": "lab/encoder"})
    params, before = load_yaml(Path("params.yaml")), surveyed()
    assert read_json(PINS) == {"lab/encoder": FIRST, NAME: FIRST}
    hub.head = SECOND
    shutil.rmtree(tmp_path / "hub")
    assert surveyed() == before and load_yaml(Path("params.yaml")) == params
    set_params(teacher={"model": f"{NAME}@main"})
    assert surveyed() != before

    monkeypatch.setenv("DVC_ROOT", str(project.root))
    assert pinned(NAME, tmp_path / "another project") == NAME
    monkeypatch.chdir(tmp_path)
    assert pinned(NAME, Path()) == f"{NAME}@{FIRST}"


def test_a_project_that_ran_unpinned_keeps_the_commit_that_it_scored_with(hub, project, capsys):
    set_params(teacher={"model": NAME})
    ModelFiles.find(NAME, Bank())
    hub.head = SECOND
    ModelFiles.find(NAME)
    surveyed()
    assert read_json(PINS) == {NAME: FIRST}
    PINS.write_text("<<<<<<< HEAD")
    assert run("survey") == 1 and "Restore it from Git" in capsys.readouterr().err


def test_an_lvlm_project_pins_its_local_models_only(hub, task, monkeypatch):
    assert run("init", "p", "--preset", "lvlm", "--task", task) == 0
    monkeypatch.chdir("p")
    endpoint = {"model": "lab/served", "endpoint": "http://127.0.0.1/v1"}
    set_params(vlm={"model": NAME}, writer={"model": "lab/writer"}, judge=endpoint)
    before = surveyed()
    assert read_json(PINS) == {NAME: FIRST, "lab/writer": FIRST}
    hub.head = SECOND
    assert surveyed() == before


def test_the_base_of_a_peft_adapter_is_pinned_too(hub, project, model_folder):
    base = transformers.AutoModelForImageTextToText.from_pretrained(model_folder("idefics3"))
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    tuned.save_pretrained("tuned")
    config = Path("tuned/adapter_config.json")
    write_json(config, read_json(config) | {"base_model_name_or_path": NAME})
    set_params(teacher={"model": "tuned"})
    assert run("survey") == 0 and read_json(PINS) == {NAME: FIRST}
    before, hub.head = read_json(Path("work/inputs/teacher-2.json")), SECOND
    assert run("survey") == 0 and read_json(Path("work/inputs/teacher-2.json")) == before
