"""dvc.yaml, from the stages' records.

DVC's `foreach` cannot say "every earlier step", so the steps are written out. Commands hold only
step numbers: no text of the user's reaches a shell.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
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
    path, plots = project.root / GRAPH, project.plots()
    empty: Any = {"stages": {}, "plots": []} if plots else {"stages": {}}
    document = load_yaml(path) if path.exists() else empty
    document["stages"] = entries(project) | _users_stages(document)
    # A user who has deleted the whole section gets no plots back.
    if (listed := document.get("plots")) is not None:
        drawn = {file for plot in listed if isinstance(plot, Mapping) for file in plot}
        listed.extend({file: plot} for file, plot in plots.items() if file not in drawn)
    save_yaml(path, document)


def require_current_graph(project: Project[Any]) -> None:
    """Refuse a project that `write-dvc` has yet to bring up to date."""
    project.require_migrated()
    if _our_stages(load_yaml(GRAPH)) != entries(project):
        raise LogitbankError(
            f"{GRAPH} no longer matches the tasks in params.yaml, or this version of logitbank. "
            "Run `logitbank write-dvc`, and then `dvc repro` again."
        )


def users_outputs_in_git(root: Path) -> Iterator[str]:
    """Patterns for the outputs that the user has added to dvc.yaml, and that DVC leaves to Git.

    DVC fills in each `${…}`, as a wildcard in its place would let in any file.
    """
    from logitbank.stages.project.dvc import users_uncached_outputs

    document = load_yaml(root / GRAPH) if (root / GRAPH).exists() else {}
    paths = [Path(path) for path in document.get("metrics", ())]
    paths += users_uncached_outputs(root) if _users_stages(document) else []
    for path in paths:
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", path.as_posix())
        yield from (pattern, f"{pattern}/**")


def entries(project: Project[Any]) -> dict[str, dict[str, Any]]:
    """Our stages as dvc.yaml has them. One whose outputs are all retired is left out."""
    stages = replace(project, root=Path(), given_bank=None).stages
    return {stage.name: _entry(stage) for stage in stages if stage.outs() or stage.metrics()}


def _entry(stage: Stage) -> dict[str, Any]:
    step = f" --step {stage.number}" if stage.number else ""
    deps = [stage.code_stamp, *stage.deps()] if stage.computes else stage.deps()
    entry = {
        "cmd": f"logitbank {stage.command}{step}",
        "deps": [] if stage.frozen else [path.as_posix() for path in deps],
        "params": [] if stage.frozen else list(stage.params),
        "outs": _marked(stage, stage.outs()),
        "metrics": _marked(stage, stage.metrics()),
        "always_changed": stage.always_runs,
        "frozen": stage.frozen,
    }
    return {name: value for name, value in entry.items() if value}


def _marked(stage: Stage, outs: Sequence[Path]) -> list[Any]:
    marked = {out.as_posix(): dict(stage.marks_of(out)) for out in outs}
    return [{path: marks} if marks else path for path, marks in marked.items()]


def _users_stages(document: Any) -> dict[str, Any]:
    ours = _our_stages(document)
    return {name: entry for name, entry in document.get("stages", {}).items() if name not in ours}


def _our_stages(document: Any) -> dict[str, Any]:
    def is_ours(name: str, command: object) -> bool:
        kind, _, number = name.rpartition("-")
        return command in (f"logitbank {name}", f"logitbank {kind} --step {number}")

    stages = document.get("stages", {})
    return {name: entry for name, entry in stages.items() if is_ours(name, entry.get("cmd"))}
