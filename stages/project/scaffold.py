"""Writing a new project, and the presets that `init --preset` puts in its params.yaml."""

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
from logitbank.pipeline import defaults
from logitbank.pipeline.data.demo import DOMAINS
from logitbank.pipeline.data.rows import answer_name
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.methods import (
    ABLATIONS,
    BASELINES,
    TRANSFER,
    LmtPlusPlus,
    LmtRecall,
    LmtRehearse,
)
from logitbank.pipeline.settings import Settings
from logitbank.stages.project.common_stages import keep_data_out_of_git
from logitbank.stages.project.dvc_yaml import write_graph
from logitbank.stages.project.layout import DEMO, GRAPH, PARAMS, RESULTS, WORK
from logitbank.stages.project.params import save_yaml, settings_document
from logitbank.stages.project.pins import with_commit
from logitbank.stages.project.project import Project
from logitbank.stages.project.provenance import Provenance

# EndoVis17, EndoVis18, DAISI-VQA and LRSP-VQA. Any later task takes the last one's.
PAPER_RATES_AND_EPOCHS = [(5e-6, 60), (5e-5, 80), (5e-6, 80), (1e-5, 80)]
PAPER_SPELLINGS = [text for text in defaults.PAPER_ANSWERS if text != answer_name(text)]
# The paper's DeiT has the same layers, but we load only safetensors, which this one has.
VIT_BASE = "google/vit-base-patch16-224"
# The paper's Qwen-VL-Chat runs code from its own repository. This is its successor of that size.
LVLM_PAPER = {
    # Qwen-VL-Chat gives every image 256 tokens.
    "vlm": {"model": "Qwen/Qwen2-VL-7B-Instruct", "precision": "bfloat16", "image_tokens": 256},
    "tuning": {
        "rate": 1e-5,
        "epochs": 20,
        "batch_size": 16,
        "rank": 64,
        "alpha": 16,
        "targets": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj"],
        # At the input, the VSS blocks of this model would have 10 billion weights.
        "placement": "low-rank",
    },
    "features": {"encoder": defaults.RESNET, "grid": 5},
    "grounding": {
        **{"rate": 1e-5, "epochs": 20, "batch_size": 16, "weight_decay": 0.0},
        **{"width": 768, "heads": 8, "coattention_layers": 6, "encoder_layers": 12},
        **{"encoder": VIT_BASE, "gate": "flat", "readout": "mean"},
    },
}
LVLM_PRESETS: dict[str, dict[str, Any]] = {"lvlm": {}, "lvlm-paper": LVLM_PAPER}
DEMO_TASKS = [{"name": domain.name, "path": (DEMO / domain.name).as_posix()} for domain in DOMAINS]


def paper(tasks: list[dict[str, Any]]) -> dict[str, Any]:
    """The set-up of the LMT++ paper."""
    schedule = PAPER_RATES_AND_EPOCHS + PAPER_RATES_AND_EPOCHS[-1:] * len(tasks)
    return {
        "tasks": [t | {"rate": r, "epochs": e} for t, (r, e) in zip(tasks, schedule, strict=False)],
        "methods": [method.name for method in (*BASELINES, LmtPlusPlus, *ABLATIONS)],
        "teacher": {
            "model": defaults.INSTRUCTBLIP,
            "spellings": {answer_name(text): text for text in PAPER_SPELLINGS},
        },
        "features": {"encoder": defaults.RESNET, "grid": 5},
        "student": {"kind": "visualbert", "width": 2048, "layers": 6, "heads": 8},
        "train": {"rate": 1e-3, "epochs": 10, "schedule": "constant", "curves": False},
    }


def paper_small(tasks: list[dict[str, Any]]) -> dict[str, Any]:
    """The paper's comparison and `lmt-rehearse`, with a student and a teacher for a laptop."""
    published = paper(tasks)
    return {
        "methods": [LmtRehearse.name, *published["methods"]],
        "features": published["features"],
        # The methods' default options were searched with this student and this training.
        "student": {"kind": "light"},
        "train": {"rate": 1e-3, "epochs": 10, "curves": False},
    }


def transfer(tasks: list[dict[str, Any]]) -> dict[str, Any]:
    """`lmt-transfer`, its controls and a baseline, on a cheaper encoder than its teachers'."""
    return {
        "methods": [method.name for method in TRANSFER],
        "features": {"encoder": defaults.RESNET, "grid": 5, "views": 2},
        # The best of this baseline's candidates, on this encoder.
        "options": {"lmt-recall": {"strength": 300, "rehearsal": 0.3}},
    }


def accurate(tasks: list[dict[str, Any]]) -> dict[str, Any]:
    """`lmt-recall` with the top of its encoder tuned, on all of that encoder's patches."""
    return {
        "methods": [LmtRecall.name],
        "features": {"grid": 16, "tuned_blocks": 4},
        "train": {"epochs": 16, "curves": False},
        # The analytic head sees only the trunk's states.
        "options": {LmtRecall.name: {"analytic_share": 0.3}},
    }


def demo(tasks: list[dict[str, Any]]) -> dict[str, Any]:
    """`init`'s methods and `lmt-transfer`, made small. One encoder serves at two sizes of image."""
    teacher = {"model": defaults.RESNET, "fitted": {"grid": 4, "size": 128, "folds": 2}}
    small = {"features": 1024, "analytic_share": 0.2}
    return transfer(tasks) | {
        "methods": ["lmt-rehearse", "lmt++", "ft", "lmt-recall", "lmt-transfer", "lmt-self"],
        "seeds": [0, 1, 2],
        "features": {"encoder": defaults.RESNET, "grid": 2, "size": 64},
        "teacher": dict(teacher),
        "transfer": {"teachers": [teacher]},
        "student": {"width": 64},
        "train": {"rate": 5e-3, "epochs": 40, "curves": False},
        "options": {"lmt-recall": small, "lmt-transfer": small | {"epoch_factor": 3}},
    }


PRESETS = {"accurate": accurate, "paper": paper, "paper-small": paper_small, "transfer": transfer}


def empty_sections(kind: type[Settings]) -> dict[str, Any]:
    """Each section that params.yaml must have, with nothing set in it."""
    return {name: {} for name, field in kind.model_fields.items() if field.is_required()}


def model_entry(root: Path, model: str) -> str:
    """A model as params.yaml names it. One outside the project keeps its whole path."""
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
    save_yaml(root / PARAMS, settings_document(project.params, project.unused_sections()))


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
    """A task's path from the project, so that the two can be moved or shared together.

    It is the whole path where they have only the file system's root in common.
    """
    root, folder = root.resolve(), folder.expanduser().resolve()
    shared = any(map(folder.is_relative_to, (root, *root.parents[:-1])))
    return Path(os.path.relpath(folder, root) if shared else folder).as_posix()
