"""Whatever happens to a project, it ends as a fresh one would, has paid for each cell once, and
keeps nothing of a retired task."""

import contextlib
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import (
    edit_rows,
    holding,
    interrupted_after,
    read_csv,
    replace_images,
    training_keys,
)
from projects import commit_all, run, run_dvc, run_stages

from logitbank.cache.bank import Bank
from logitbank.cache.features import Features
from logitbank.cache.files import remove
from logitbank.cache.keys import digest
from logitbank.cache.partition import Partition
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.stages.continual.step import steps_of
from logitbank.stages.continual.teachers import ListedTeacher
from logitbank.stages.kinds import open_project, read_project
from logitbank.stages.project.params import load_yaml, save_yaml

EVENTS = ("edit", "replace", "rerun", "experiment", "move", "clear", "gc", "interrupt")
SEEDS = range(int(os.environ.get("HISTORIES", 2)))


class History:
    def __init__(self, seed, outside):
        self.chance, self.outside, self.turn = random.Random(seed), outside, 0
        # The tasks as they last stood, for the fresh project.
        self.tasks = shutil.copytree("tasks", outside / "last")
        self.traces = {name: set() for name in "abc"}
        self.retired, self.repaid = [], []
        self.banked = self.costly_cells(Bank())
        self.look()

    def costly_cells(self, bank):
        shards = [shard for partition in bank.partitions() for shard in partition.shards()]
        return {
            (shard.path.parent.name, key.decode(), label)
            for shard in shards
            for key in shard.keys
            for label in shard.labels
        }

    def needed(self):
        """The VLM's cells and the features that the steps which can still run ask for."""
        project, answers, cells = read_project(bank=Bank()), set(), set()
        for step in steps_of(project):
            rows = read_task(self.tasks / step.task.name).rows
            answers.update(row.answer for row in rows if row.split == "train")
            if not step.frozen:
                teacher = ListedTeacher(step, 1, project.params.teacher).ready.spec
                encoder, vlm = (digest(spec.recipe) for spec in (project.encoder(), teacher))
                cells.update((encoder, row.image_key, "patches") for row in rows)
                taught = [row for row in rows if row.split == "train" and step.number > 1]
                cells.update((vlm, row.key, answer) for row in taught for answer in answers)
        return cells

    @contextlib.contextmanager
    def watching(self):
        add = Partition.add

        def noting(partition, keys, labels, values, origin, seconds=None, **known):
            add(partition, keys, labels, values, origin, seconds, **known)
            cells = {(partition.folder.name, key, label) for key in keys for label in labels}
            self.repaid += cells & self.banked if seconds else []
            self.banked |= cells

        with mock.patch.object(Partition, "add", noting):
            yield

    def look(self):
        """Note what could give each task away, before it is changed."""
        for number, name in enumerate("abc", 1):
            if name in self.retired:
                continue
            self.traces[name] |= training_keys(self.tasks / name)
            step = Path(f"work/step-{number}/train")
            self.traces[name].update(f.read_bytes() for f in step.glob("**/l*s*/c.0.0"))
            for file in step.glob("features/features.h5"):
                features = Features(file)
                self.traces[name].add(features.read(features.keys[:1]).tobytes())

    def open_task(self):
        return self.chance.choice("abc"[open_project().params.frozen_steps :])

    def change(self, how):
        name = self.open_task()
        for folder in (Path("tasks", name), self.tasks / name):
            how(folder)

    def edit(self):
        new = {"question": f"Question {self.turn}?", "answer": f"answer {self.turn % 2}"}
        self.change(
            lambda task: edit_rows(task, lambda rows: [rows[0] | new, *rows[:1], *rows[2:]])
        )

    def replace(self):
        pattern = self.chance.choice(["train-000*", "train-*"])
        self.change(lambda task: replace_images(task, self.turn, pattern))

    def rerun(self):
        if not Path("work").exists() and self.retired:
            assert run_dvc("repro") != 0
            run_dvc("checkout", "--force")
        assert run_dvc("repro") == 0

    def experiment(self):
        """Its copy of the project stays behind, as when it is killed."""
        self.rerun()
        commit_all(".")
        with mock.patch("dvc.repo.experiments.executor.local.remove"):
            change = f"tasks.2.epochs={self.chance.choice([1, 3])}"
            assert run_dvc("exp", "run", "--temp", "-S", f"+{change}") == 0

    def move(self):
        os.chdir(Path.cwd().rename(self.outside / f"moved-{self.turn}"))

    def clear(self):
        remove(Path("work"))

    def gc(self):
        needed = self.needed() & self.banked
        assert run("gc", "--yes") == 0
        self.banked = self.costly_cells(Bank())
        assert needed <= self.banked

    def interrupt(self):
        self.replace()
        self.look()
        with interrupted_after(self.chance.randrange(10, 60)):
            run_dvc("repro")

    def retire(self):
        self.rerun()
        self.look()
        name = self.chance.choice([name for name in "ab" if name not in self.retired])
        with interrupted_after(self.chance.choice([3, 10, 30, 10**6])):
            status = run("retire", name, "--yes")
        assert status == 0 or run("retire", name, "--yes") == 0
        self.retired.append(name)
        remove(Path("tasks", name))
        self.require_no_trace()

    def require_no_trace(self):
        for name in self.retired:
            assert holding(self.traces[name], ".", Bank().root) == []


def results():
    students = sorted(Path("work").glob("step-*/models/*/seed-0"))
    losses = [Checkpoint(folder).about["losses"] for folder in students]
    return read_csv(Path("results/summary.csv")), losses


@pytest.mark.parametrize("seed", SEEDS)
def test_any_history_ends_as_a_fresh_project_would(tracked, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("logitbank.cache.digests.SETTLED_NS", 0)
    if seed % 2:
        monkeypatch.setenv("LOGITBANK_BANK", str(shutil.move(".logitbank", tmp_path / "shared")))
    history, params = History(seed, tmp_path), load_yaml(Path("params.yaml"))
    events = [*EVENTS, "retire", history.chance.choice([*EVENTS, "retire"])]
    history.chance.shuffle(events)
    with history.watching():
        for history.turn, event in enumerate([*events, "rerun"]):
            print("Event:", event)
            getattr(history, event)()
            history.look()
    assert history.repaid == []
    history.require_no_trace()
    assert run("verify", Bank().root) == 0
    summary, losses = results()

    monkeypatch.delenv("LOGITBANK_BANK", raising=False)
    os.chdir(shutil.copytree(history.tasks, tmp_path / "fresh/tasks").parent)
    save_yaml(Path("params.yaml"), params)
    assert run("write-dvc") == 0
    run_stages()
    assert summary == results()[0]
    # A score's last bits depend on the rows that were scored with it.
    np.testing.assert_allclose(losses, results()[1], rtol=1e-4)
