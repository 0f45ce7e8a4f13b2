"""A teacher must still give the values that the bank has from it."""

from dataclasses import replace
from pathlib import Path

import pytest
from helpers import KnownTeacher, contents, made_up_rows, make_task
from projects import run

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import remove
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publish import cache_scores
from logitbank.pipeline.teachers.trie_scorers import DecoderScorer

ROWS, OUT = made_up_rows(range(4)), Path("out.zarr")


class Drifted(KnownTeacher):
    """The same recipe, as a new release of a library might score it."""

    def score(self, rows, answers):
        return super().score(rows, answers) + 0.5


@pytest.mark.parametrize(
    "more", [(ROWS[:4], ["a"]), (ROWS[:2], ["a", "b"])], ids=["rows", "answers"]
)
def test_a_teacher_that_disagrees_with_its_cells_adds_none(bank, more):
    cache_scores(TeacherPass(KnownTeacher(Path("log")), ROWS[:2], ["a"]), OUT, bank)
    before = contents(bank.root / "cells")
    with pytest.raises(LogitbankError, match=r"differ by 0\.5 .*made with logitbank .*, torch"):
        cache_scores(TeacherPass(Drifted(Path("log")), *more), OUT, bank)
    assert contents(bank.root / "cells") == before
    assert cache_scores(TeacherPass(KnownTeacher(Path("log")), *more), OUT, bank).scored == 2
    assert (
        cache_scores(TeacherPass(replace(Drifted(Path("log")), version=2), *more), OUT, bank).reused
        == 0
    )


def test_it_is_found_out_on_a_new_task_too(tmp_path, model_folder, monkeypatch, capsys):
    def score(name, domain):
        task = make_task(tmp_path / name, domain, train=1)
        return run("cache-llm", task, "--model", model_folder("idefics3"), "--out", f"{name}.zarr")

    assert score("old", 0) == 0
    remove(tmp_path / "old")
    assert score("new", 1) == 0
    honest = DecoderScorer.score_with_tower

    def drifted(*given):
        scores, tower = honest(*given)
        return scores + 0.02, tower

    monkeypatch.setattr(DecoderScorer, "score_with_tower", drifted)
    assert score("newer", 2) == 1 and "no longer gives the values" in capsys.readouterr().err
