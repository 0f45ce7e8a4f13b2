"""The measures and the floor, by hand and against scikit-learn."""

import random
from pathlib import Path

import pytest
import sklearn.metrics

from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.scores import (
    Floor,
    accuracy,
    average_precision,
    balanced_accuracy,
    macro_f1,
    marked,
    token_f1,
)


def test_metrics_by_hand():
    # F1: a is 2/3, b is 1/2, the unseen c is 0, and so is d, which is only predicted.
    truth, predicted = "aabbc", "abbdd"
    assert accuracy(truth, predicted) == 2 / 5
    assert macro_f1(truth, predicted) == pytest.approx((2 / 3 + 1 / 2) / 4)


@pytest.mark.parametrize("seed", range(3))
def test_metrics_agree_with_scikit_learn(seed):
    chance = random.Random(seed)
    truth, predicted = chance.choices("abcde", k=40), chance.choices("cdefg", k=40)
    assert accuracy(truth, predicted) == sklearn.metrics.accuracy_score(truth, predicted)
    expected = sklearn.metrics.f1_score(truth, predicted, average="macro")
    assert macro_f1(truth, predicted) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_balanced_accuracy_agrees_with_scikit_learn():
    chance = random.Random(0)
    truth, predicted = chance.choices("aaabc", k=40), chance.choices("abcd", k=40)
    expected = sklearn.metrics.balanced_accuracy_score(truth, predicted)
    assert balanced_accuracy(truth, predicted) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("true", "guess", "expected"),
    [
        ("the left lung", "left, lung", 1),
        ("right upper lobe", "right", 0.5),
        ("x-ray", "xray", 1),
        ("t2-weighted", "t1-weighted", 0),
        ("a", "a", 1),
        ("+", "-", 0),
    ],
)
def test_token_f1_by_hand(true, guess, expected):
    assert token_f1(true, guess) == expected


def row(question, answer, **more):
    return Row(Path("task"), "a.png", "key", question, answer, **more)


def test_rows_are_marked_by_type_and_by_any_accepted_answer():
    rows = [
        row("which?", "left lung", type="open", also_accepted=("lung",)),
        row("which?", "left kidney", type="open", also_accepted=("kidney",)),
        row("is it?", "no", type="closed"),
    ]
    found = marked(rows, ["lung", "right kidney", "no"])
    assert (found["accuracy"], found["token_f1"]) == pytest.approx((2 / 3, (1 + 2 / 3 + 1) / 3))
    assert marked(rows[:1] * 2, ["lung", "left lung"])["balanced_accuracy"] == 1
    assert marked(rows[:1] * 3, ["lung", "no", "no"])["balanced_accuracy"] == 1 / 3
    by_type = {kind: (own["rows"], own["accuracy"]) for kind, own in found["by_type"].items()}
    assert by_type == {"open": (2, 0.5), "closed": (1, 1)}


def test_the_floor_of_several_tasks_is_that_of_all_their_rows():
    first, second = [row("which?", a) for a in "aab"], [row("which?", a) for a in "bbc"]
    second.append(row("where?", "c"))
    pooled = Floor.pooled([Floor.of(first), Floor.of(second)])
    assert pooled == Floor.of(first + second)
    asked = [row(question, "") for question in ("which?", "where?", "new?")]
    assert pooled.guesses(asked) == ["b", "c", "b"]
    assert pooled.guesses(asked, among={"a"}) == ["a", "a", "a"]


@pytest.mark.parametrize("levels", [1, 2, 5, 1000])
def test_average_precision_is_scikit_learns_with_ties(levels):
    draw = random.Random(levels)
    present = [draw.random() < 0.3 for _ in range(60)]
    scores = [draw.randrange(levels) / levels for _ in present]
    expected = sklearn.metrics.average_precision_score(present, scores)
    assert average_precision(present, scores) == pytest.approx(expected)
