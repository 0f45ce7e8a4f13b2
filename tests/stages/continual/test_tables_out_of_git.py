"""Tables that quote a task's rows stay out of Git, whatever they are called."""

from pathlib import Path

import pytest
from helpers import write_csv
from projects import run, shell

from logitbank.pipeline.api import read_task

pytestmark = pytest.mark.slow


def test_git_takes_no_table_of_logits_and_no_predictions(project):
    task = read_task("tasks/b")
    logits = dict.fromkeys(task.answers(), 0.5)
    rows = [{"image": row.image, "question": row.question, **logits} for row in task.rows]
    write_csv(Path("logits [1].csv"), rows)
    assert run("import-scores", "tasks/b", "logits [1].csv", "--out", "elsewhere") == 0
    assert run("predict", "work/step-3/models/ft/seed-0", "tasks/b", "--out", "answers.csv") == 0
    taken = shell("git add --dry-run .")
    assert "params.yaml" in taken and "logits [1]" not in taken and "answers.csv" not in taken
