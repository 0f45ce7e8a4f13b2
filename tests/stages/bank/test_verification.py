"""`verify` looks at every file."""

from pathlib import Path

import pytest
from helpers import flip_bit
from projects import run

STUDENT = Path("work/step-1/models/ft/seed-0")


@pytest.mark.parametrize(
    "pattern", [".logitbank/origins/*.json", f"{STUDENT}/encoder/model.safetensors"]
)
def test_verify_names_every_kind_of_file(project, capsys, pattern):
    file = next(Path().glob(pattern))
    whole = file.parents[1]
    assert run("verify", whole) == 0
    flip_bit(file)
    assert run("verify", whole) == 1 and file.name in capsys.readouterr().err
