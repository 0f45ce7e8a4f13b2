"""dvc.yaml, and whether it tells DVC all that each stage reads."""

from pathlib import Path

from projects import run, set_params

from logitbank.stages.kinds import open_project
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
