"""Reading and writing params.yaml."""

import pytest
from projects import run, set_params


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
