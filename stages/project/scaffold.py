"""Writing a new project."""

import json
import logging
import os
import shutil
import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import require_replaceable, write_bytes
from logitbank.pipeline import defaults
from logitbank.pipeline.data.demo import DOMAINS
from logitbank.pipeline.data.task import read_task, set_without_images
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.settings import unknown
from logitbank.stages.continual.graph import GRAPH, write_graph
from logitbank.stages.continual.project import Project
from logitbank.stages.project.git import ignore
from logitbank.stages.project.layout import DEMO, PARAMS, RESULTS, WORK
from logitbank.stages.project.params import Params, checked
from logitbank.stages.project.pins import with_commit
from logitbank.stages.project.presets import LVLM_PRESETS, PRESETS

# Its 4 billion float32 weights take 15 GiB, and a batch needs room beside them.
INSTRUCTBLIP_GPU_BYTES = 20 * 2**30
# Predictions quote the test questions, which should not end up in Git's history.
IGNORED = ("/.logitbank/", "/work/", "/dvc_plots/", "/results/predictions.csv")
DEFAULT_METHODS = ("lmt++", "lmt-recall", "ft")
DEMO_TASKS = [{"name": domain.name, "path": (DEMO / domain.name).as_posix()} for domain in DOMAINS]


def new_params(
    root: Path,
    tasks: Sequence[Path],
    teacher: str | None,
    methods: Sequence[str],
    seeds: Sequence[int],
    preset: str | None,
) -> Params:
    """The defaults, then the preset over them, and what the user gave over both."""
    entries: list[dict[str, str]] = []
    for folder in tasks:
        entries.append(task_entry(root, folder, [entry["name"] for entry in entries]))
    params: dict[str, Any] = {
        "demo": not tasks,
        "tasks": entries or DEMO_TASKS,
        "methods": DEFAULT_METHODS,
        "seeds": list(seeds or [0]),
        **{section: {} for section in ("teacher", "features", "student", "train", "distill")},
    }
    if preset:
        if preset not in PRESETS:
            raise LogitbankError(unknown("preset", preset, [*PRESETS, *LVLM_PRESETS]))
        params |= PRESETS[preset](params["tasks"])
    if any(map(set_without_images, tasks)):
        params["features"]["encoder"] = IMPORTED
        if all(map(set_without_images, tasks[1:])):
            params["teacher"]["model"] = IMPORTED
    params["methods"] = list(methods or params["methods"])
    if teacher:
        params["teacher"]["model"] = model_entry(root, teacher)
    else:
        default = params["teacher"].get("model") or (_best_teacher() if tasks else defaults.SMOLVLM)
        params["teacher"]["model"] = with_commit(default)
    return checked(Params, params | {"options": {}})


def model_entry(root: Path, model: str) -> str:
    return (
        _seen_from(root, Path(model)) if Path(model).expanduser().is_dir() else with_commit(model)
    )


def task_entry(
    root: Path, folder: Path, taken: Sequence[str], needs: str = "train"
) -> dict[str, str]:
    """A task as params.yaml lists it, once it has been read and found usable."""
    task = read_task(folder)
    task.split(needs)
    name = task.folder.name
    while name in taken:
        name = f"{name}-{len(taken) + 1}"
    return {"name": name, "path": _seen_from(root, folder)}


def require_room(root: Path, demo: bool) -> None:
    for file in (PARAMS, GRAPH):
        if (root / file).exists():
            raise LogitbankError(f"{root / file} exists already. Choose another folder.")
    for folder in [WORK, RESULTS, *[DEMO] * demo]:
        require_replaceable(root / folder, set(), "empty, and the project would write there")
    if not shutil.which("git"):
        raise LogitbankError("DVC needs Git, which is not installed. Install it.")


def write_project(root: Path, params: Params) -> None:
    project = Project(params, root)
    project.check_methods()
    start_repository(root, params.demo, [])
    project.keep_inputs_out_of_git()
    write_graph(project)
    write_bytes(root / PARAMS, render_params(project).encode())


def start_repository(root: Path, demo: bool, private: Sequence[str]) -> None:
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
        Bank().serve(root.resolve())
    ignore(root, [*IGNORED, *private, *([f"/{DEMO.as_posix()}/"] if demo else [])])


def render_params(project: Project) -> str:
    names = dict.fromkeys(method.varies or method.name for method in project.methods)
    options = {name: project.options[name].model_dump() for name in names}
    template = Path(__file__).with_name("params.yaml.jinja")
    return filled(template, project.params.model_dump() | {"options": options})


def filled(template: Path, values: dict[str, Any]) -> str:
    environment = jinja2.Environment(keep_trailing_newline=True)
    # JSON is YAML, and keeps any text as text.
    environment.filters["quoted"] = partial(json.dumps, ensure_ascii=False)
    return environment.from_string(template.read_text("utf-8")).render(values)


def _seen_from(root: Path, folder: Path) -> str:
    root, folder = root.resolve(), folder.expanduser().resolve()
    return (folder.relative_to(root) if folder.is_relative_to(root) else folder).as_posix()


def _best_teacher() -> str:
    import torch

    fits = torch.cuda.is_available() and torch.cuda.mem_get_info()[1] >= INSTRUCTBLIP_GPU_BYTES
    return defaults.INSTRUCTBLIP if fits else defaults.SMOLVLM
