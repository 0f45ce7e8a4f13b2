"""Reading and writing params.yaml."""

from pathlib import Path

import pytest
import yaml
from helpers import edit_rows, make_task
from projects import run, set_params

from logitbank.pipeline.settings import Settings
from logitbank.stages.continual import scaffold as continual
from logitbank.stages.kinds import open_project
from logitbank.stages.lvlm import scaffold as lvlm
from logitbank.stages.project.params import as_document, checked, load_yaml, save_yaml
from logitbank.stages.project.scaffold import LVLM_PRESETS, PRESETS


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"distill": {"temprature": 2}},
            "distill: unknown setting 'temprature'. Did you mean 'temperature'?",
        ),
        ({"seed": [1]}, "unknown setting 'seed'. Did you mean 'seeds'?"),
        ({"methods": ["lmt+"]}, "unknown method 'lmt+'. Did you mean 'lmt++'?"),
        ({"train": {"epochs": 0}}, "train.epochs: Input should be greater than 0"),
        ({"student": {"width": 15}}, "must be a multiple of heads"),
        ({"seeds": [1, 1]}, "seeds: 1 is listed twice"),
        ({"tasks": [{"name": "a", "path": "tasks/a"}]}, "Run `logitbank write-dvc`"),
        ({"teacher": {"model": "/no/such/model"}}, "'/no/such/model' is not a folder"),
    ],
)
def test_the_survey_names_a_mistake_in_params(project, capsys, change, cause):
    set_params(**change)
    assert run("survey") == 1
    assert cause in capsys.readouterr().err


def assert_it_lists_every_field(settings, document, unused=frozenset()):
    assert set(document) - unused == set(type(settings).model_fields) - unused
    for name, value in settings:
        if isinstance(value, Settings) and name not in unused:
            assert_it_lists_every_field(value, document[name])


def assert_it_reads_back_as(params, file):
    """Also in the older YAML of `dvc exp run -S`, where a bare `no` is false."""
    for document in (load_yaml(file), yaml.safe_load(file.read_text())):
        assert checked(type(params), document).model_dump(mode="json") == params.model_dump(
            mode="json"
        )


@pytest.mark.parametrize("preset", [None, *PRESETS, *LVLM_PRESETS])
def test_init_writes_every_setting_in_use_and_it_reads_back_the_same(preset):
    task, root = make_task(Path("no")), Path("p")
    assert run("init", root, "--task", task, *(["--preset", preset] if preset else [])) == 0
    document = load_yaml(root / "params.yaml")
    if preset in LVLM_PRESETS:
        project = lvlm.new_project(root, [task], None, [], preset, {})
    else:
        project = continual.new_project(root, [task], None, [], [], preset, {})
        for method in project.methods:
            own, shared = (document["options"].get(n, {}) for n in (method.name, method.varies))
            # An empty `distill` is left out, as the section of that name has its settings.
            assert {*own, *shared, "distill"} == set(method.Options.model_fields), method.name
    assert_it_lists_every_field(project.params, document, project.unused_sections())
    assert_it_reads_back_as(project.params, root / "params.yaml")


@pytest.mark.parametrize(
    ("method", "used"),
    [
        ("ft", []),
        ("lwf", ["distill"]),
        ("lmt++", ["teacher", "distill"]),
        ("lmt-transfer", ["transfer"]),
    ],
)
def test_init_writes_only_what_the_methods_use(task, method, used):
    assert run("init", "p", "--task", task, "--method", method) == 0
    document = load_yaml(Path("p/params.yaml"))
    assert [name for name in ("teacher", "transfer", "distill") if document.get(name)] == used
    assert list(document["options"]) == [method]


def test_init_keeps_a_given_setting_that_no_method_uses_yet(task):
    assert run("init", "p", "--task", task, "--method", "ft", "--set", "distill.alpha=0.5") == 0
    assert load_yaml(Path("p/params.yaml"))["distill"] == {"alpha": 0.5}


@pytest.mark.parametrize("answers", [0, 101])
def test_a_setting_that_is_left_out_is_as_init_writes_it(task, answers):
    more = [{"question": f"What is {n}?", "answer": f"thing {n}"} for n in range(answers)]
    edit_rows(task, lambda rows: rows + [rows[0] | row for row in more])
    assert run("init", "p", "--task", task) == 0
    written = open_project(Path("p"))
    emptied = {name: {} for name in ("features", "teacher", "train", "distill", "options")}
    emptied["student"] = {"kind": "pooling-standardised"} if answers else {}
    save_yaml(Path("p/params.yaml"), {**load_yaml(Path("p/params.yaml")), **emptied})
    bare = open_project(Path("p"))
    assert bare.params.model_dump(exclude={"options"}) == written.params.model_dump(
        exclude={"options"}
    )
    assert bare.options == written.options


def test_spellings_that_yaml_could_misread_stay_text():
    words = ["no", "yes", "on", "off", "y", "n", "true", "null", "~", "1", "1.0", "1:30"]
    params = continual.new_project(Path(), [], None, [], [], None, {}).params
    teacher = params.teacher.model_copy(update={"spellings": {word: word for word in words}})
    params = params.model_copy(update={"teacher": teacher})
    save_yaml(Path("params.yaml"), as_document(params))
    assert_it_reads_back_as(params, Path("params.yaml"))
