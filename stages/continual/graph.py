"""dvc.yaml. DVC's `foreach` cannot say "every earlier step", so the steps are written out.

Commands hold only step numbers: no text of the user's reaches a shell.
"""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import SPLITS
from logitbank.stages.continual.project import Project
from logitbank.stages.continual.step import Step
from logitbank.stages.project.layout import DEMO, INPUTS, RESULTS
from logitbank.stages.project.params import load_yaml, save_yaml

GRAPH = Path("dvc.yaml")
RESULT_FILES = (
    "summary.csv",
    "validation.csv",
    "weights.csv",
    "predictions.csv",
    "accuracy.csv",
    "accuracy.vega.json",
    "report.html",
    "tables",
)
Stage = dict[str, Any]
IN_GIT = {"cache": False}
# The stage itself banks what the old output holds, and then replaces it. Left to DVC, a store
# that came by `dvc pull` would be deleted first, and a failed stage would leave nothing.
KEPT = {"persist": True}


def code_stamp(kind: str) -> Path:
    return INPUTS / "code" / f"{kind}.json"


def task_stamp(step: Step) -> Path:
    return INPUTS / f"task-{step.number}.json"


def teacher_stamp(step: Step) -> Path:
    return INPUTS / f"teacher-{step.number}.json"


def first_stages(demo: bool) -> dict[str, Stage]:
    drawing = {"draw-demo": {"cmd": "logitbank draw-demo", "outs": [DEMO.as_posix()]}}
    survey = {
        "cmd": "logitbank survey",
        **({"deps": [DEMO.as_posix()]} if demo else {}),
        "outs": marked([INPUTS], IN_GIT | KEPT),
        "always_changed": True,
    }
    return {**(drawing if demo else {}), "survey": survey}


def stages(project: Project) -> dict[str, Stage]:
    project = copy.copy(project)
    project.root = Path()
    graph = first_stages(project.params.demo)
    for step in project.steps:
        for kind, stage in _step_stages(step).items():
            stage = {"cmd": f"logitbank {kind} --step {step.number}", **stage}
            stage["deps"] = marked([code_stamp(kind), *stage["deps"]])
            if step.frozen:
                stage = {k: v for k, v in stage.items() if k in ("cmd", "outs", "metrics")}
                stage["frozen"] = True
            if stage.get("outs") or stage.get("metrics"):
                graph[f"{kind}-{step.number}"] = stage
    graph["report"] = _report_stage(project)
    return graph


def write_graph(project: Project) -> None:
    plot = {"x": "step", "y": "accuracy", "template": (RESULTS / "accuracy.vega.json").as_posix()}
    plots = [{(RESULTS / "accuracy.csv").as_posix(): plot}]
    save_graph(project.root, stages(project), {"plots": plots})


def save_graph(root: Path, ours: dict[str, Stage], at_first: dict[str, Any]) -> None:
    """Write our stages. Any that the user has added stay."""
    path = root / GRAPH
    document: Any = load_yaml(path) if path.exists() else {"stages": {}, **at_first}
    theirs = {k: v for k, v in document.get("stages", {}).items() if k not in _ours(document)}
    document["stages"] = ours | theirs
    save_yaml(path, document)


def require_current_graph(ours: dict[str, Stage]) -> None:
    if _ours(load_yaml(GRAPH)) != ours:
        raise LogitbankError(
            f"{GRAPH} no longer matches the tasks in params.yaml, or this version of logitbank. "
            "Run `logitbank write-dvc`, and then `dvc repro` again."
        )


def _ours(document: Any) -> dict[str, Stage]:
    def is_ours(name: str, command: object) -> bool:
        kind, _, number = name.rpartition("-")
        return command in (f"logitbank {name}", f"logitbank {kind} --step {number}")

    return {k: v for k, v in document.get("stages", {}).items() if is_ours(k, v.get("cmd"))}


def _step_stages(step: Step) -> dict[str, Stage]:
    rows = {split: step.prepared.rows_file(split).parent for split in SPLITS}
    features = {split: step.features(split).parent for split in SPLITS}
    totals = [earlier.prepared.totals_file for earlier in step.so_far]
    models = [earlier.models for earlier in step.so_far[:-1]]
    teachers = [step.vlm_store.parent, step.past_stores] if step.number > 1 else []
    held_out = [
        file.parent
        for earlier in step.so_far
        for split in earlier.held_out
        for file in (earlier.prepared.rows_file(split), earlier.features(split))
    ]
    runs = ["methods", "seeds"]

    graph: dict[str, Stage] = {}
    graph["prepare"] = {
        "deps": [task_stamp(step)],
        "outs": marked([*(rows[s] for s in step.splits), totals[-1], step.prepared.floors_file]),
    }
    graph["cache-features"] = {
        "deps": [INPUTS / "encoder.json", *rows.values()],
        "params": ["features"],
        "outs": marked([features[split] for split in step.splits], KEPT),
    }
    if teachers:
        vlm, past = ([folder] * ("train" in step.splits) for folder in teachers)
        graph["cache-llm"] = {
            "deps": [teacher_stamp(step), rows["train"], *totals],
            "params": ["teacher"],
            "outs": marked([*vlm, step.teacher_file], KEPT),
        }
        graph["cache-teacher"] = {
            "deps": [rows["train"], features["train"], *models],
            "params": [*runs, "options"],
            "outs": marked(past, KEPT),
        }
    graph["weights"] = {
        "deps": [rows["train"], *totals, *teachers, *[teacher_stamp(step)] * bool(teachers)],
        "params": [*runs, "options", "distill", "teacher"],
        "metrics": marked([step.weights_file]),
    }
    graph["train-student"] = {
        "deps": [rows["train"], features["train"], *teachers, step.weights_file, *models[-1:]],
        "params": [*runs, "options", "student", "train", "distill", f"tasks.{step.number - 1}"],
        "outs": marked([step.models], KEPT),
    }
    graph["evaluate"] = {
        "deps": [*models[-1:], step.models, *held_out],
        "params": runs,
        "outs": marked([step.evaluation_file]),
    }
    return graph


def _report_stage(project: Project) -> Stage:
    deps = [code_stamp("report")]
    for step in project.steps:
        deps += [step.prepared.totals_file, step.prepared.floors_file, step.weights_file]
        deps += [step.evaluation_file, *[step.teacher_file] * (step.number > 1)]
        deps += [step.prepared.rows_file("test").parent] * ("test" in step.splits)
    return {
        "cmd": "logitbank report",
        "deps": marked(deps),
        "params": ["tasks", "methods", "seeds", "train"],
        "outs": marked([RESULTS / name for name in RESULT_FILES], IN_GIT),
        "metrics": marked([RESULTS / "metrics.json"], IN_GIT),
    }


def marked(paths: Iterable[Path], marks: dict[str, bool] | None = None) -> list[Any]:
    return [{path.as_posix(): dict(marks)} if marks else path.as_posix() for path in paths]
