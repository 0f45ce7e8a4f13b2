"""Try settings on the validation rows of the project in the current folder, which has run.

Each line of CANDIDATES is a method, and the YAML of the params that differ. No test row is read.
"""

import argparse
import contextlib
import io
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from ruamel.yaml import YAML

from logitbank.cache.bank import Bank
from logitbank.cache.features import Features
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.settings import checked
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.stages.continual import graph
from logitbank.stages.continual.evaluate import scored
from logitbank.stages.continual.params import ContinualParams
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.step import steps_of
from logitbank.stages.kinds import open_continual
from logitbank.stages.project.layout import PARAMS
from logitbank.stages.project.params import load_yaml

TRAINING = ("cache-teacher", "weights", "train-student")
SHARED = ("totals.json", "val", "train/rows", "train/features", "train/vlm", "train/transfer")


def merged(base: Any, change: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    return {**base, **{key: merged(base.get(key), value) for key, value in change.items()}}


def validate(candidate: str, seed: int) -> list[float]:
    """Each task's validation accuracy after the last step."""
    name, _, change = candidate.partition(" ")
    document = merged(load_yaml(PARAMS), YAML().load(change) or {})
    params = checked(ContinualParams, document | {"methods": [name], "seeds": [seed]})
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stderr(io.StringIO()):
        project = ContinualProject(params, graph.stages, Path(root), Bank(), Workers())
        steps = steps_of(project)
        for step, original in zip(steps, steps_of(open_continual()), strict=True):
            (step.folder / "train").mkdir(parents=True)
            for shared in SHARED:
                (step.folder / shared).symlink_to(original.folder.resolve() / shared)
        for stage in project.stages:
            if stage.command in TRAINING:
                stage.run()
        student = Checkpoint(steps[-1].model(name, seed))
        return [
            scored(student, step.rows("val"), Features(step.features("val")))["accuracy"]
            for step in steps
        ]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("candidates", type=Path)
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args(arguments)
    steps = steps_of(open_continual())
    if retired := [step.task.name for step in steps if step.task.retired]:
        parser.error(f"The search trains on every task, and {retired[0]} is retired.")
    if lacking := [step.task.name for step in steps if not step.rows("val")]:
        parser.error(
            f"The mean must cover every task, and there are no validation rows in "
            f"{', '.join(lacking)}. Mark some as `val`, and run `dvc repro`."
        )
    lines = options.candidates.read_text().splitlines()
    candidates = [line for line in lines if line.strip() and not line.startswith("#")]
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(partial(validate, seed=options.seed), candidates)
        for candidate, scores in zip(candidates, results, strict=True):
            by_task = " ".join(f"{score:.2f}" for score in scores)
            print(f"{fmean(scores):.3f} ({by_task}) {candidate}", flush=True)


if __name__ == "__main__":
    main()
