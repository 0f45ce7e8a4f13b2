"""`explain`."""

import pytest
from PIL import Image
from projects import run, step_of

from logitbank.cache.files import read_json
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


def test_a_held_out_row_of_an_earlier_task_has_the_evaluated_answer(project, capsys):
    step, source = step_of(3), step_of(2)
    shown = explained(source.rows("test")[1], step, "lmt++", 0, source)[0]
    assert [*shown] == ["student of step 1", "student of step 2", "idefics3", "student"]
    scores = read_json(step.evaluation_file)["scores"]
    scored = next(s for s in scores if (s["method"], s["task"], s["split"]) == ("lmt++", 2, "test"))
    assert shown.student.idxmax() == scored["predictions"][1]
    assert run("explain", "--split", "val") == 0
    assert "idefics3 has no cached answers" in capsys.readouterr().err
    assert run("explain", "--task", "a") == 1 and "trained on at step 1" in capsys.readouterr().err
    assert run("explain", "--step", 1, "--task", "b", "--split", "test") == 1


def test_transfer_teachers_are_drawn_with_their_own_logits(taught):
    step = step_of(1)
    row, store = step.rows("train")[2], Store(step.transfer_features.with_name("scores.zarr"))
    shown = explained(row, step, "lmt-transfer", 0)[0].filter(like="transfer teacher")
    assert shown.shape[1] == 2
    assert shown.iloc[:, 0][store.labels].tolist() == store.read([row.key])[0].tolist()
    assert [*shown, "student"] == [*explained(step.rows("test")[0], step, None, 0)[0]]
    assert [*explained(row, step, "lmt-recall", 0)[0]] == ["student"]
