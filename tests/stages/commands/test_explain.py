"""`explain`."""

import pytest
from PIL import Image
from projects import run, step_of

from logitbank.cache.store import Store
from logitbank.pipeline.report.figures import MIX
from logitbank.stages.continual.explanation import explained


def test_explain_shows_a_rows_own_logits(project, capsys):
    step = step_of(3)
    row, store = step.rows("train")[4], Store(step.vlm_store)
    shown = explained(row, step, None, None)[0]
    assert (
        shown.filter(like="idefics3").loc[store.labels].iloc[:, 0].tolist()
        == store.read([row.key])[0].tolist()
    )
    assert shown.shape[1] == 5 and shown[MIX].sum() == pytest.approx(1)
    assert run("explain", "--step", 3, "--row", 5, "--out", "row.png") == 0
    assert (
        row.question in " ".join(capsys.readouterr().out.split())
        and Image.open("row.png").width > 1000
    )
    assert run("explain", "--step", 1, "--method", "ft") == 0
    assert (
        run("explain", "--step", 3, "--row", 999) == run("explain", "--step", 3, "--seed", 9) == 1
    )
