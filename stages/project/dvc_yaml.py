"""dvc.yaml, from the stages' records.

DVC's `foreach` cannot say "every earlier step", so the steps are written out. Commands hold only
step numbers: no text of the user's reaches a shell.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.stages.project.layout import GRAPH
from logitbank.stages.project.params import load_yaml, save_yaml
from logitbank.stages.project.project import Project
from logitbank.stages.project.stage import Stage


def write_graph(project: Project[Any]) -> None:
    """Write our stages. Any that the user has added stay."""
    path = project.root / GRAPH
    document = load_yaml(path) if path.exists() else {"stages": {}, **project.dvc_extras()}
    theirs = {k: v for k, v in document.get("stages", {}).items() if k not in _ours(document)}
    document["stages"] = entries(project) | theirs
    # A project from an earlier release gets the plots that have been added since.
    for plot in project.dvc_extras().get("plots", []) if "plots" in document else ():
        if not any(
            isinstance(own, Mapping) and own.keys() == plot.keys() for own in document["plots"]
        ):
            document["plots"].append(plot)
    save_yaml(path, document)


def require_current_graph(project: Project[Any]) -> None:
    if _ours(load_yaml(GRAPH)) != entries(project):
        raise LogitbankError(
            f"{GRAPH} no longer matches the tasks in params.yaml, or this version of logitbank. "
            "Run `logitbank write-dvc`, and then `dvc repro` again."
        )


def entries(project: Project[Any]) -> dict[str, dict[str, Any]]:
    """With paths from the project's folder. A stage whose outputs are all retired is left out."""
    stages = replace(project, root=Path(), given_bank=None).stages
    return {stage.name: _entry(stage) for stage in stages if stage.outs() or stage.metrics()}


def _entry(stage: Stage) -> dict[str, Any]:
    step = f" --step {stage.number}" if stage.number else ""
    deps = [stage.code_stamp, *stage.deps()] if stage.computes else stage.deps()
    entry = {
        "cmd": f"logitbank {stage.command}{step}",
        "deps": [] if stage.frozen else _listed(deps, {}),
        "params": [] if stage.frozen else list(stage.params),
        "outs": _listed(stage.outs(), stage.marks),
        "metrics": _listed(stage.metrics(), stage.marks),
        "always_changed": stage.always_runs,
        "frozen": stage.frozen,
    }
    return {name: value for name, value in entry.items() if value}


def _listed(paths: Sequence[Path], marks: Mapping[str, bool]) -> list[Any]:
    return [{path.as_posix(): dict(marks)} if marks else path.as_posix() for path in paths]


def _ours(document: Any) -> dict[str, Any]:
    def is_ours(name: str, command: object) -> bool:
        kind, _, number = name.rpartition("-")
        return command in (f"logitbank {name}", f"logitbank {kind} --step {number}")

    return {k: v for k, v in document.get("stages", {}).items() if is_ours(k, v.get("cmd"))}
