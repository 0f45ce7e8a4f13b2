"""Writing a new project."""

import logging
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import require_replaceable
from logitbank.pipeline.data.demo import DOMAINS
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.settings import Settings
from logitbank.stages.project.common_stages import keep_data_out_of_git
from logitbank.stages.project.dvc_yaml import write_graph
from logitbank.stages.project.layout import DEMO, GRAPH, PARAMS, RESULTS, WORK
from logitbank.stages.project.params import as_document, save_yaml
from logitbank.stages.project.pins import with_commit
from logitbank.stages.project.project import Project
from logitbank.stages.project.provenance import Provenance

DEMO_TASKS = [{"name": domain.name, "path": (DEMO / domain.name).as_posix()} for domain in DOMAINS]


def empty_sections(kind: type[Settings]) -> dict[str, Any]:
    """Each section that params.yaml must have, with nothing set in it."""
    return {name: {} for name, field in kind.model_fields.items() if field.is_required()}


def model_entry(root: Path, model: str) -> str:
    """Weights outside the project belong to the machine, and keep their whole path."""
    root, found = root.resolve(), Path(model).expanduser()
    if not found.exists():
        return with_commit(model)
    found = found.resolve()
    return (found.relative_to(root) if found.is_relative_to(root) else found).as_posix()


def task_entry(
    root: Path, task: Task, taken: Sequence[str], needs: str = "train"
) -> dict[str, str]:
    """A task as params.yaml lists it, once it has been found usable."""
    task.split(needs)
    name = task.folder.name
    while name in taken:
        name = f"{name}-{len(taken) + 1}"
    return {"name": name, "path": _seen_from(root, task.folder)}


def require_room(root: Path, demo: bool) -> None:
    for file in (PARAMS, GRAPH):
        if (root / file).exists():
            raise LogitbankError(f"{root / file} exists already. Choose another folder.")
    for folder in (WORK, RESULTS, DEMO) if demo else (WORK, RESULTS):
        require_replaceable(root / folder, "empty, and the project would write there")
    if not shutil.which("git"):
        raise LogitbankError("DVC needs Git, which is not installed. Install it.")


def write_project(project: Project[Any]) -> None:
    root = project.root
    _start_repository(root)
    keep_data_out_of_git(project)
    write_graph(project)
    save_yaml(root / PARAMS, as_document(project.params))


def _start_repository(root: Path) -> None:
    from dvc.repo import Repo

    root.mkdir(parents=True, exist_ok=True)
    if not (root / ".git").exists():
        subprocess.run(["git", "init", "--quiet"], cwd=root, check=True)
    logging.getLogger("dvc").setLevel(logging.WARNING)
    opened = Repo if (root / ".dvc" / "config").exists() else Repo.init
    with opened(str(root)) as repo, repo.config.edit() as config:
        config["core"].update(analytics=False, check_update=False)
    if os.environ.get("LOGITBANK_BANK"):
        # Before its first stage, another project's `gc` must already spare what it asks for.
        with Provenance.editing(root) as provenance:
            provenance.add_bank(Bank(), root.resolve())


def _seen_from(root: Path, folder: Path) -> str:
    root, folder = root.resolve(), folder.expanduser().resolve()
    # So that the two can be moved or shared together. What has only the root in common is apart.
    shared = [own for own in (root, *root.parents[:-1]) if folder.is_relative_to(own)]
    return Path(os.path.relpath(folder, root) if shared else folder).as_posix()
