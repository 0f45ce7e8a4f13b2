"""The readings of a teacher's scores, and what they may and may not learn from the true answers."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import made_up_rows
from scipy.special import softmax

from logitbank.cache.store import Store, write_store
from logitbank.pipeline.settings import DistillSettings
from logitbank.pipeline.training.targets import CachedTeacher, Reading
from logitbank.pipeline.training.transfer import CachedTransfer, best_read

ANSWERS = ["a", "b", "c", "d"]
ONE_TOKEN = np.ones(4, np.float32)


def asked(question, answers, first_frame=0):
    """One frame for each answer."""
    rows = made_up_rows(range(first_frame, first_frame + len(answers)), 1)
    return [replace(r, question=question, answer=a) for r, a in zip(rows, answers, strict=True)]


def fitted(rows, scores, tokens=None, held_out=None, **settings):
    scores, answers = np.float32(scores), ANSWERS[: len(scores[0])]
    return Reading.fit(rows, scores, answers, DistillSettings(**settings), tokens, held_out)


def drawn(count, temperature, first_frame=0):
    """Rows whose answers follow their logits at this temperature."""
    random = np.random.default_rng(first_frame)
    logits = random.normal(0, 3, (count, 4)).astype(np.float32)
    truth = (logits / temperature + random.gumbel(size=logits.shape)).argmax(1)
    return asked("Which?", [ANSWERS[n] for n in truth], first_frame), logits


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        ("inverse", [[0.5, 0.125], [0.25, 0.25]]),
        ("negative", [[-2, -8], [-4, -4]]),
        ("normalised", [[-1, -2], [-2, -1]]),
        ("centred", [[1, -2], [-1, 2]]),
    ],
)
def test_the_transforms_by_hand(transform, expected):
    rows, loss, tokens = asked("Which?", "ab"), np.float32([[2, 8], [4, 4]]), np.float32([2, 4])
    assert fitted(rows, loss, tokens, transform=transform).logits(rows, loss).tolist() == expected
    assert np.array_equal(fitted(rows, loss, transform=transform).logits(rows, loss), loss)


def test_a_rare_or_new_question_is_centred_on_all_rows():
    rows = asked("Common?", "aaaaa") + asked("Rare?", "a")
    loss = np.float32([[1], [2], [3], [4], [5], [15]])
    reading = fitted(rows, loss, ONE_TOKEN[:1], transform="centred-by-question")
    assert reading.logits(rows, loss)[:, 0].tolist() == [2, 1, 0, -1, -2, -10]
    others = asked("Common?", [""], 9) + asked("New?", [""], 9)
    assert reading.logits(others, np.float32([[1], [1]]))[:, 0].tolist() == [2, 4]


def test_the_candidates_come_from_other_frames_or_are_all_answers():
    rows = asked("Common?", "aabbbc") + asked("Rare?", "aaaab") + asked("Odd?", "zzzzzz")
    reading = fitted(rows, np.zeros((len(rows), 4)), candidates="question")

    def candidates(rows):
        return ["".join(np.array(ANSWERS)[own]) for own in reading.candidates.of(rows)]

    assert candidates(rows) == 5 * ["abc"] + ["ab"] + 11 * ["abcd"]
    unlabelled = [row for text in ("Common?", "Rare?", "New?") for row in asked(text, [""], 9)]
    assert candidates(unlabelled) == ["abc", "ab", "abcd"]


@pytest.mark.parametrize("worst", [-3, -1e12])
def test_a_ruled_out_answer_is_finite_and_has_no_probability_after_softening(worst):
    rows, logits = asked("Which?", "aaabbb"), np.float32(6 * [[worst, worst, 50, 0]])
    found = fitted(rows, logits, candidates="question", temperature=8).logits(rows, logits)
    assert found.dtype == np.float32 and np.isfinite(found).all()
    np.testing.assert_allclose(softmax(found / 8, axis=1), 6 * [[0.5, 0.5, 0, 0]], atol=1e-6)


def test_the_temperature_is_the_one_that_the_answers_were_drawn_at():
    rows, logits = drawn(2000, 3)
    reading = fitted(rows, logits, calibrate=True)
    assert reading.temperature == pytest.approx(3, rel=0.1)
    np.testing.assert_allclose(reading.logits(rows, logits), logits / reading.temperature)
    tuned = fitted(rows, logits, held_out=drawn(2000, 0.5, 2000), calibrate=True)
    assert tuned.temperature == pytest.approx(0.5, rel=0.15)


def test_the_temperature_of_a_perfect_a_wrong_and_a_useless_teacher():
    rows, right = asked("Which?", "aaabbb"), np.float32(3 * [[1, 0, 9]] + 3 * [[0, 1, 9]])

    def sureness(logits):
        reading = fitted(rows, logits, candidates="question", calibrate=True)
        return softmax(reading.logits(rows, logits)[0])[0]

    assert sureness(right) == pytest.approx(6.5 / 7, abs=0.01)
    assert sureness(-right) == pytest.approx(0.5, abs=0.01)
    assert fitted(asked("Which?", "zzzzzz"), right, calibrate=True).temperature == 1


@pytest.fixture
def store_of(bank):
    def store(name, rows, loss, kind="vlm"):
        partition, keys = bank.partition(32 * "0"), [row.key for row in rows]
        partition.add(keys, ANSWERS, np.float32(loss), origin="")
        about = {"teacher": {"kind": kind}, "fingerprint": 32 * "0", "quantity": "loss"}
        write_store(
            Path(name), partition.select(keys, ANSWERS), about | {"accuracy": 0, "tokens": {}}
        )
        return Store(name)

    return store


def test_a_cached_teacher_is_measured_and_applied_under_its_reading(store_of):
    """It likes `d` best, and then the true answer. Free text must not make it look right."""
    rows = asked("Which?", "aaabbb") + [asked(f"Free {n}?", "c", n)[0] for n in range(6)]
    loss = [[2 if answer == row.answer else 3 for answer in "abc"] + [1] for row in rows]
    store, spelled = store_of("train", rows, loss), {answer: answer for answer in ANSWERS}
    assert CachedTeacher(store, rows, spelled, DistillSettings()).accuracy == 0
    settings = DistillSettings(transform="negative", candidates="question", calibrate=True)
    teacher = CachedTeacher(store, rows, spelled, settings)
    assert teacher.accuracy_by_answer == {"a": 1, "b": 1, "c": 0}
    unlabelled = [replace(row, answer="") for row in teacher.rows]
    assert np.array_equal(teacher.targets_for(store, unlabelled).logits, teacher.targets.logits)
    assert teacher.targets_for(store, []).logits.shape == (0, 4)

    val = asked("Which?", "ab", 20)
    validation = store_of("val", val, 2 * [[2, 3, 3, 1]]), val
    tuned = CachedTeacher(store, rows, spelled, settings, validation)
    assert tuned.accuracy == 0.5 and tuned.reading.temperature > 100 * teacher.reading.temperature


@pytest.mark.parametrize(
    ("bias", "best"),
    [
        ([0, 0, 0, 0], ("negative", "all")),
        # It likes an answer that never goes with the question, or one that does.
        ([0, 0, 0, 2], ("negative", "question")),
        ([2, 0, 0, 0], ("centred", "all")),
    ],
)
def test_a_transfer_teacher_is_corrected_only_where_the_labelled_rows_say_so(store_of, bias, best):
    rows, spelled = asked("Which?", "aaabbb"), {answer: answer for answer in ANSWERS}
    loss = np.subtract([[4 - (answer == row.answer) for answer in ANSWERS] for row in rows], bias)
    teacher = best_read(partial(CachedTeacher, store_of("train", rows, loss), rows, spelled))
    found = teacher.reading.settings
    assert (found.transform, found.candidates) == best and teacher.accuracy == 1
    assert teacher.reading.temperature < 1
    fitted_store = store_of("fitted", rows, loss, kind="fitted")
    as_it_is = best_read(partial(CachedTeacher, fitted_store, rows, spelled))
    assert as_it_is.reading.settings == DistillSettings()


@pytest.mark.parametrize(("kind", "wanted"), [("vlm", [6, 3, 2, 1]), ("fitted", [1, 1, 1, 1])])
def test_a_transfer_teacher_gets_the_labelled_rows_counts_plus_one(store_of, kind, wanted):
    """Over the labelled rows it expects each answer twice. On the new row it has no preference."""
    rows, spelled = asked("Which?", "aaaaabbc"), {answer: answer for answer in ANSWERS}
    labelled = store_of("train", rows, 1 + np.tile(np.eye(4), (2, 1)), kind=kind)
    teacher, new = CachedTeacher(labelled, rows, spelled, DistillSettings()), asked("Why?", "a", 9)
    store = store_of("transfer", new, np.ones((1, 4)), kind=kind)
    ((_, targets),) = CachedTransfer(new, Path(), [(teacher, store)]).targets
    assert softmax(targets.logits[0]) == pytest.approx(np.divide(wanted, sum(wanted)), abs=1e-3)


def test_an_answer_that_a_row_also_accepts_is_right_and_sets_the_temperature(store_of):
    first = asked("Which?", "aaaccc")
    rows = [replace(row, also_accepted=("b",)) for row in first[:5]] + first[5:]
    as_b = [replace(row, answer="b") for row in first[:5]] + first[5:]
    store, spelled = store_of("train", rows, 6 * [[3, 1, 3, 3]]), {a: a for a in ANSWERS}
    settings = DistillSettings(transform="negative", calibrate=True)
    teacher, twin = (CachedTeacher(store, given, spelled, settings) for given in (rows, as_b))
    assert teacher.accuracy == 5 / 6 and teacher.accuracy_by_answer == {"a": 1, "c": 2 / 3}
    assert teacher.reading.temperature == twin.reading.temperature < 2


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        ("inverse", [[0.5, 0], [0.25, 0.125]]),
        ("negative", [[-2, -32], [-4, -8]]),
        ("centred", [[1, -29], [-1, 0]]),
    ],
)
def test_an_answer_that_was_not_scored_has_an_infinite_loss(transform, expected):
    rows, loss = asked("Which?", "ab"), np.float32([[2, np.inf], [4, 8]])
    reading = fitted(rows, loss, np.float32([1, 1]), transform=transform)
    np.testing.assert_allclose(reading.logits(rows, loss), expected, atol=1e-4)
