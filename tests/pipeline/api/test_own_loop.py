"""A dataset of the user's own, with its teachers' logits."""

import gc
import pickle
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REPOSITORY, code_blocks, flip_bit, made_up_rows, true_scores
from torch.utils.data import DataLoader

from logitbank.pipeline.api import LogitbankError, WithLogits, distillation_loss, import_scores

ROWS, ANSWERS = made_up_rows(range(50)), ["a", "b", "c", "d"]


@pytest.fixture
def stores(monkeypatch):
    monkeypatch.setattr("logitbank.cache.store.CHUNK_CELLS", 28)
    return [
        import_scores(ROWS, ANSWERS, true_scores(ROWS, ANSWERS, n), f"{n}.zarr") for n in (1, 2)
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_item_comes_with_what_read_gives_for_its_row(stores, workers):
    rows = [ROWS[n] for n in np.random.default_rng(0).integers(0, len(ROWS), 70)]
    dataset = WithLogits(range(len(rows)), rows, stores[0], "2.zarr", answers=["d", "a"])
    dataset[0]
    met = []
    for items, *logits in DataLoader(dataset, 16, shuffle=True, num_workers=workers):
        met += items.tolist()
        for store, own in zip(stores, logits, strict=True):
            assert np.array_equal(own, store.read([rows[n].key for n in items], ["d", "a"]))
    assert sorted(met) == list(range(len(rows))) and dataset[-1][0] == len(rows) - 1


def test_a_pickled_copy_reads_the_same_and_the_file_goes_with_the_original(stores):
    dataset = WithLogits(range(len(ROWS)), ROWS, stores[0])
    expected, copy = dataset[3][1], pickle.loads(pickle.dumps(dataset))
    assert torch.equal(copy[3][1], expected) and len(pickle.dumps(dataset)) < 12 * len(ROWS) + 600
    del copy
    assert torch.equal(dataset[3][1], expected) and list(Path(".logitbank").glob(".rows*"))
    del dataset
    gc.collect()
    assert not list(Path(".logitbank").glob(".rows*"))


def test_missing_rows_damage_and_a_wrong_length_are_refused(stores):
    with pytest.raises(LogitbankError, match="one row for each"):
        WithLogits(range(3), ROWS, stores[0])
    with pytest.raises(LogitbankError, match="made for other rows"):
        WithLogits(range(2), made_up_rows([99]), stores[0])
    flip_bit(Path("1.zarr/logits/c.3.0"))
    with pytest.raises(LogitbankError, match="checksum"):
        WithLogits(ROWS, ROWS, stores[0])


def test_the_loss_by_hand():
    student, teacher = torch.tensor([[1.0, 4.0]]).log(), torch.tensor([[9.0, 1.0]]).log()
    # At temperature 2 they give (1, 2) / 3 and (3, 1) / 4.
    soft = 0.75 * np.log(3) + 0.25 * np.log(3 / 2)
    assert distillation_loss(student, teacher).item() == pytest.approx(4 * soft)
    assert distillation_loss(student, teacher, scale=False).item() == pytest.approx(soft)


def test_the_example_loop_learns_from_the_example_teacher(task, capsys):
    example = runpy.run_path(REPOSITORY / "examples/loop.py")
    example["main"](str(task), str(REPOSITORY / "examples/teacher.py"))
    losses = list(map(float, re.findall(r"loss (\S+)", capsys.readouterr().out)))
    assert len(losses) == 20 and losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize(
    ("example", "page"), [("teacher", "teachers"), ("student", "students"), ("loop", "python")]
)
def test_the_manual_shows_each_example_as_it_is(example, page):
    source = (REPOSITORY / f"examples/{example}.py").read_text()
    assert source in code_blocks(f"docs/{page}.md", "python")
