"""`check`."""

import json
import shutil
from pathlib import Path

from helpers import edit_rows, noise_image
from projects import run

TABLE = """image,question,answer,split,group
a.png,Where?,left,train,one
a.png,Where?,Left,train,one
a.png,Where?,right,train,one
b.png,What?,left,train,one
absent.png,,left,train,one
broken.png,What?,left,sometimes,one
copy.png,What?,left,test,two
c.png,Where?,up,test,one
"""


def check(capsys, *arguments):
    status = run("check", *arguments, "--json")
    return status, json.loads(capsys.readouterr().out)


def test_every_problem_at_once_with_its_line(capsys):
    for n, name in enumerate("abc"):
        noise_image(Path(f"{name}.png"), n)
    shutil.copy("b.png", "copy.png")
    Path("broken.png").write_text("not an image")
    Path("qa.csv").write_text(TABLE)
    status, found = check(capsys, ".")
    assert (status, found["rows"], found["answers"]) == (1, 8, {"left": 6, "right": 1, "up": 1})
    assert (found["imbalance"], found["question_only_accuracy"]) == (3, 0.5)
    expected = {
        "errors": [
            (6, "is missing"),
            (6, "question is empty"),
            (7, "unreadable"),
            (7, "'sometimes'"),
        ],
        "warnings": [
            (4, "'left' on line 2"),
            (8, "copy.png is in train too, on line 5"),
            (9, "group 'one'"),
        ],
        "notes": [(9, "the answer 'up'")],
    }
    for kind, problems in expected.items():
        for problem, (line, text) in zip(found[kind], problems, strict=True):
            assert problem["line"] == line and text in problem["message"]
    assert run("check", ".") == 1 and "warning, line 4: " in capsys.readouterr().out


def test_a_clean_task_passes_and_an_unreadable_one_still_gives_json(task, capsys):
    assert check(capsys, task)[0] == 0
    (task / "qa.csv").write_text("file,question\n")
    status, found = check(capsys, task)
    assert (status, found["rows"], found["answers"]) == (1, 0, {})


def test_a_leak_across_tasks_is_found_by_check_and_by_the_survey(project, capsys):
    assert check(capsys)[0] == 0
    shutil.copy("tasks/a/images/test-000.png", "tasks/c/leak.png")
    edit_rows(Path("tasks/c"), lambda rows: [rows[0] | {"image": "leak.png"}, *rows])
    status, found = check(capsys)
    (warning,) = found["tasks"][0]["warnings"]
    assert status == 1 and warning["message"].endswith(f"on line 2 of {project.root}/tasks/c")
    assert run("survey") == 0 and warning["message"] in capsys.readouterr().err
