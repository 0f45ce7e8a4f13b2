"""A table of probabilities is easily taken for one of logits."""

import pytest
from helpers import write_csv
from projects import run

from logitbank.pipeline.api import read_task


@pytest.mark.parametrize(("first", "is_warned"), [(0.7, True), (2.7, False)])
def test_probabilities_get_a_warning(task, tmp_path, capsys, first, is_warned):
    found = read_task(task)
    values = dict(zip(found.answers(), [first, 0.3], strict=False))
    rows = [{"image": row.image, "question": row.question, **values} for row in found.rows]
    write_csv(tmp_path / "table.csv", rows)
    assert run("import-scores", task, "table.csv", "--out", "s.zarr") == 0
    assert ("logarithms" in capsys.readouterr().err) == is_warned
