"""`top` and `candidates`: the same exact cells, and only those that can matter."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import KnownTeacher, edit_rows, made_up_rows, make_task, true_scores
from projects import cells_scored, rerun, run, set_params

from logitbank.cache import partition, values
from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import size_of
from logitbank.cache.store import Store
from logitbank.pipeline import api
from logitbank.pipeline.data.candidates import Candidates
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.scoring import jobs
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publish import cache_scores
from logitbank.pipeline.teachers import trie_scorers
from logitbank.pipeline.teachers.base import CallSize
from logitbank.pipeline.teachers.row_scorers import PlainScorer
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.stages.bank.verification import problems

OUT, TOLERANCE = Path("out.zarr"), 2e-3
ANSWERS = ["no", "l", "left", "left-top", "left-top corner", "left-top corner of it", "kidney", "2"]


class SearchingTeacher(KnownTeacher):
    """It scores what a perfect search would, and rules out the rest as narrowly as it may."""

    can_search = True

    def score_lacking(self, rows, answers, known):
        exact = np.where(known.lacking, true_scores(rows, answers), np.inf)
        bars = np.sort(np.concatenate([exact, known.best], axis=1))[:, known.best.shape[1] - 1]
        bars[~known.searched] = np.inf
        found = np.where(exact <= bars[:, None], exact, np.inf)
        self._note("score", int(np.isfinite(found).sum()))
        return found, bars, {}


def loss_in(store):
    return Store(store).read(Store(store).keys, array="loss")


def best_of(exact, top, allowed=None):
    allowed = np.ones(exact.shape, bool) if allowed is None else allowed
    bars = np.sort(exact)[:, min(top or exact.shape[1], exact.shape[1]) - 1]
    bars[~allowed.all(1)] = np.inf
    return np.where(allowed & (exact <= bars[:, None]), exact, np.inf)


@pytest.mark.parametrize("kind", [KnownTeacher, SearchingTeacher])
@pytest.mark.parametrize("seed", range(5))
def test_any_history_of_shortlists_agrees_with_a_plain_array_and_pays_for_no_cell_twice(
    teacher, bank, monkeypatch, kind, seed
):
    monkeypatch.setattr(jobs, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(partition, "WORTH_MERGING", 2)
    monkeypatch.setattr(values, "BLOCK_CELLS", 40)
    chance, teacher, cells = random.Random(seed), kind(teacher.log), set()
    every = [f"answer {n}" for n in range(14)]
    train = [replace(row, answer=chance.choice(every[:6])) for row in made_up_rows(range(8), 1)]
    labels = every[:9]
    for turn in range(8):
        rows = made_up_rows(chance.sample(range(8), 5))
        labels = chance.choice([labels, chance.sample(every, chance.randrange(5, 14))])
        top, candidates = chance.choice([None, 1, 3, 3, 20]), None
        if chance.random() < 0.3:
            candidates = Candidates(train, labels)
        wanted = TeacherPass(teacher, rows, labels, top=top, candidates=candidates)
        hits = cache_scores(wanted, OUT, bank)
        expected = best_of(true_scores(rows, labels), top, candidates and candidates.of(rows))
        np.testing.assert_array_equal(loss_in(OUT), expected)
        assert hits.scored + hits.reused == np.isfinite(expected).sum()
        cells |= {(row.key, label) for row in rows for label in labels}
        assert teacher.cells <= len(cells)

        loads = len(teacher.noted("load"))
        assert cache_scores(wanted, Path("again.zarr"), bank).scored == 0
        # As after `dvc pull`, the store alone serves a new bank.
        assert cache_scores(wanted, Path("again.zarr"), Bank(f"empty-{turn}")).scored == 0
        np.testing.assert_array_equal(loss_in("again.zarr"), expected)
        assert len(teacher.noted("load")) == loads
    assert not list(problems(bank.root))


def test_a_larger_top_a_new_answer_and_a_full_pass_pay_only_for_what_is_lacking(teacher, bank):
    teacher, rows = SearchingTeacher(teacher.log), made_up_rows(range(3))
    labels = [f"answer {n}" for n in range(20)]

    def paid(labels, top):
        before = teacher.cells
        hits = cache_scores(TeacherPass(teacher, rows, labels, top=top), OUT, bank)
        return hits.scored, teacher.cells - before

    assert [paid(labels, top) for top in (3, 2, 5)] == [(18, 18), (0, 0), (12, 12)]
    asked, better = paid([*labels, "new"], 5)
    assert asked == 6 > better == np.isfinite(loss_in(OUT)[:, -1]).sum()
    assert paid(labels, None) == (90, 90)


def test_the_store_and_the_bank_stay_small_with_many_answers(teacher, bank):
    class Quick(KnownTeacher):
        can_search = True

        def score_lacking(self, rows, answers, known):
            found = np.full(known.values.shape, np.inf, np.float32)
            found[:, :: len(answers) // 10] = 1 + np.arange(10)
            return found, np.full(len(rows), 10, np.float32), {}

    rows, labels = made_up_rows(range(200)), [str(n) for n in range(20_000)]
    cache_scores(TeacherPass(Quick(teacher.log), rows, labels, top=10), OUT, bank)
    assert Store(OUT).cell_count() == 4000
    assert size_of(OUT) + size_of(bank.root) < 0.02 * 4 * len(rows) * len(labels)


def test_a_teacher_that_cannot_search_keeps_its_call_size_and_can_be_halved(teacher, bank):
    class Cramped(KnownTeacher):
        call_size = CallSize(rows=1, gpu_rows=1, answers=8)

        def score(self, rows, answers):
            assert len(answers) <= 8
            if len(rows) * len(answers) > 3:
                raise torch.OutOfMemoryError
            return true_scores(rows, answers)

    rows, labels = made_up_rows([0]), [str(n) for n in range(20)]
    cache_scores(TeacherPass(Cramped(teacher.log), rows, labels, top=2), OUT, bank)
    np.testing.assert_array_equal(loss_in(OUT), best_of(true_scores(rows, labels), 2))


def test_only_what_the_first_release_would_misread_has_a_later_version(teacher, bank):
    def versions(**shortlist):
        cache_scores(
            TeacherPass(teacher, made_up_rows([len(shortlist)]), "ab", **shortlist), OUT, bank
        )
        store, manifest = map(
            Path.read_text, [OUT / "zarr.json", *bank.root.glob("cells/*/*.json")]
        )
        return json.loads(store)["attributes"]["format_version"], json.loads(manifest)[
            "format_version"
        ]

    assert [versions(), versions(top=1)] == [(1, 1), (2, 2)]


@pytest.mark.parametrize(
    "name", ["idefics3", "gemma3", "qwen3-vl", "instructblip", "llava-mistral"]
)
def test_a_vlms_best_answers_are_the_plain_scorers(task, model_folder, bank, monkeypatch, name):
    spec, rows = VlmSpec.find(str(model_folder(name))), read_task(task).rows[3:7]
    exact = PlainScorer(spec.stock()).score(rows, ANSWERS)
    for labels, top in ((ANSWERS[:6], 2), (ANSWERS, 4), (ANSWERS, None)):
        cache_scores(TeacherPass(spec, rows, labels, top=top), OUT, bank)
        expected = best_of(exact[:, : len(labels)], top)
        np.testing.assert_allclose(loss_in(OUT), expected, rtol=0, atol=TOLERANCE)
        # From here on, with room for so few nodes that a search has to run some again.
        monkeypatch.setattr("logitbank.pipeline.vlm.model.LoadedVlm.tokens_at_once", lambda _: 2)
        monkeypatch.setattr(trie_scorers, "PASSES_KEPT", 1)


def test_a_search_that_meets_no_number_is_an_error(task, model_folder, bank, monkeypatch, teacher):
    spec = VlmSpec.find(str(model_folder("idefics3")))
    vlm = spec.loaded()
    vlm.model.get_output_embeddings().weight.data[5] = np.nan
    monkeypatch.setattr(VlmSpec, "loaded", lambda _: vlm)
    with pytest.raises(LogitbankError, match="not finite"):
        cache_scores(TeacherPass(spec, read_task(task).rows[:2], ANSWERS, top=2), OUT, bank)


def test_by_command_and_from_python(model_folder, capsys):
    task, model = make_task(Path("task"), train=6), model_folder("idefics3")
    edit_rows(task, lambda rows: [rows[0] | {"question": "Asked but once?"}, *rows[1:]])
    rows, answers = read_task(task).split("train"), read_task(task).answers()
    options = task, "--model", model, "--top", 2, "--candidates", "question"
    assert run("plan", *options, "--json") == 0
    (planned,) = json.loads(capsys.readouterr().out)["stages"]
    assert run("cache-llm", *options, "--out", OUT, "--json") == 0
    assert json.loads(capsys.readouterr().out)["scored"] == planned["to_do"]
    assert run("inspect", OUT) == 0 and "top          2" in capsys.readouterr().out

    short = api.cache_llm(rows, answers, model, "api.zarr", top=2, candidates="question")
    assert short.checksum == Store(OUT).checksum
    exact = loss_in(api.cache_llm(rows, answers, model, "full.zarr").path)
    expected = best_of(exact, 2, Candidates(rows, answers).of(rows))
    np.testing.assert_array_equal(loss_in(OUT), expected)
    assert np.isfinite(expected[0]).sum() == 2 and np.isinf(expected[1:]).any()
    items = api.WithLogits(rows, rows, short, answers=answers[::-1])
    np.testing.assert_array_equal([logits for _, logits in items], 1 / expected[:, ::-1])

    # As a teacher, the store gives what it has, and says so of what it lacks.
    shutil.rmtree(".logitbank")
    assert run("plan", task, "--model", short.path) == 0
    assert api.cache_llm(rows, answers, short, "copy.zarr").shortlist == short.shortlist
    np.testing.assert_array_equal(loss_in("copy.zarr"), expected)
    with pytest.raises(LogitbankError, match="only some answers of each row"):
        api.cache_llm(rows, answers, short, "copy.zarr", top=5)
    with pytest.raises(LogitbankError, match="top"):
        api.cache_llm(rows, answers, model, "copy.zarr", top=0)


@pytest.mark.parametrize("transform", ["inverse", "centred-by-question"])
def test_a_project_trains_on_a_shortlist_of_the_cells_that_it_has(project, capsys, transform):
    set_params(teacher={"top": 3}, distill={"transform": transform, "calibrate": True})
    assert run("weights", "--step", 2) == 1 and "shortlist" in capsys.readouterr().err
    assert run("cache-llm", "--step", 2) == 0 and cells_scored(capsys.readouterr().err) == 0
    assert rerun(capsys)[1] == [0, 1, 1]
    assert (np.isfinite(loss_in("work/step-3/train/vlm/scores.zarr")).sum(1) == 3).all()
    assert run("gc", "--yes") == 0 and rerun(capsys) == (0, [0, 0, 0])
