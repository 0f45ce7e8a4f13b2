"""`survey` refuses a teacher or a student that cannot work, and gives the true reason."""

from pathlib import Path

import pytest
from helpers import REPOSITORY
from projects import run, set_params

pytestmark = pytest.mark.slow


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("logits.csv", "image,question,yes,no", "`logitbank import-scores`"),
        ("own.py", "def load(): return lambda i, q, a: [[1e999] * len(a)] * len(i)", "not finite"),
    ],
)
def test_a_teacher(project, capsys, name, text, cause):
    write(name, text)
    set_params(teacher={"model": name})
    assert run("survey") == 1 and cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("import math", "import no_such_package", "No module named 'no_such_package'"),
        ("import math", "def (:", "SyntaxError"),
        ("super().__init__(", "print(", 'mine.py", line 2'),
        ("+ asked) + asked)", "+ asked) + asked)[:, :3]", "which here is (2, 16)"),
        ("pieces[..., :1] > 0", "pieces[..., :1] >= 0", "Mask the padding"),
    ],
)
def test_a_student(project, capsys, old, new, cause):
    source = (REPOSITORY / "examples/student.py").read_text()
    write("students/mine.py", source.replace(old, new))
    set_params(student={"kind": "conv-gru", "heads": 4})
    assert run("survey") == 1 and cause in capsys.readouterr().err
