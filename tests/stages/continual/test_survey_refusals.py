"""`survey` refuses a teacher or a student that cannot work, and gives the true reason."""

from pathlib import Path

import pytest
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
