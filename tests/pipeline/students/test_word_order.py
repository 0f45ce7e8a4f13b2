"""Students and the analytic head tell questions apart by the order of their words."""

import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import REPOSITORY
from streams import accuracy_on, run_on

from logitbank.cache.features import Features, write_features
from logitbank.cache.keys import digest
from logitbank.cache.selection import LooseCells
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.methods import recall_heads
from logitbank.pipeline.runtime.tensors import save_tensors
from logitbank.pipeline.scoring.teacher_choice import find_teacher
from logitbank.pipeline.settings import FREE_TEXT, POOLING, FittedSettings
from logitbank.pipeline.step.fitted_heads import head_runs
from logitbank.pipeline.students import word_order
from logitbank.pipeline.students.base import FittedHead
from logitbank.pipeline.students.checkpoint import WEIGHTS, Checkpoint
from logitbank.pipeline.students.factory import (
    KINDS,
    load_student,
    logits_of,
    new_student,
    save_student,
)
from logitbank.pipeline.students.swapped_words import swapped_words
from logitbank.pipeline.students.task_heads import grid_features, routing_features
from logitbank.pipeline.students.words import hashed_words
from logitbank.pipeline.training import trainer
from logitbank.pipeline.training.method import pack

TOOLS = ("grasper", "hook"), ("hook", "grasper")
FILLER = "in this frame of the operation as the surgeon sees it now, "
ENGLISH = [f"Is the {one} left of the {other}?" for one, other in TOOLS]
CHINESE = ["抓钳在电钩的左边吗?", "电钩在抓钳的左边吗?"]
# Each word has the same neighbours in both.
SAME_PAIRS = [f"Is the bag or the {one} or the {other} or the clip first?" for one, other in TOOLS]
LONG = [6 * FILLER + question + 2 * FILLER for question in ENGLISH]


def scenes(questions, seed=0, count=48):
    """Two tools change sides from image to image, and the two questions have opposite answers."""
    background, grasper, hook = np.random.RandomState(0).normal(size=(3, 32))
    patches = background + np.random.RandomState(1 + seed).normal(0, 0.5, (count, 1, 16, 32))
    keys, rows = [digest([seed, n]) for n in range(count)], []
    for n, key in enumerate(keys):
        patches[n, 0, [4, 7] if n % 2 else [7, 4]] += 2 * np.stack([grasper, hook])
        for turn, question in enumerate(questions):
            rows.append(Row(Path("task"), f"{n}.png", key, question, ["no", "yes"][(n + turn) % 2]))
    file, cells = Path(f"{seed}.h5"), LooseCells(keys, ["patches"], np.float32(patches).__getitem__)
    write_features(file, cells, {"kind": "made up"}, digest("made up"))
    return rows, file


def recall(task, bank, parent=None, student=POOLING):
    """A step of `lmt-recall`, with a new project's settings."""
    run = run_on(task, bank, "lmt-recall", parent, student=student, rate=2e-3, epochs=24)
    defaults = run.method.defaults_for(student.kind)
    return replace(run, options=run.options.model_copy(update=defaults)).finished(bank)


def accuracies(task, checkpoint):
    """Of the networks alone, and of the analytic heads alone."""
    (rows, file), student, found = task, load_student(checkpoint), []
    for share in (0, 1):
        for head in (part for part in student.modules() if isinstance(part, FittedHead)):
            head.share.fill_(share)
        best = logits_of(student, rows, Features(file)).argmax(1)
        found.append(np.mean(np.array(student.answers)[best] == [row.answer for row in rows]))
    return found


@pytest.mark.parametrize(
    ("questions", "student"),
    [
        (ENGLISH, POOLING),
        (CHINESE, POOLING),
        (SAME_PAIRS, POOLING),
        (LONG, POOLING),
        (CHINESE, FREE_TEXT),
    ],
)
def test_the_network_and_the_analytic_head_each_learn_it_alone(bank, questions, student):
    trained = recall(scenes(questions), bank, student=student)
    assert min(accuracies(scenes(questions, seed=1), trained)) > 0.97


def test_it_is_learnt_from_one_question_an_image_and_holds_in_a_longer_wording(bank):
    rows, file = scenes(ENGLISH, count=128)
    once = [row for n, row in enumerate(rows) if n % 2 == n // 4 % 2]
    numbered = [replace(row, question=f"Case {n}: {row.question}") for n, row in enumerate(once)]
    trained = recall((numbered, file), bank)
    reworded = scenes([f"Tell me, {question}" for question in ENGLISH], seed=1)
    assert accuracy_on(reworded, trained) > 0.97


def one_order_each(bank, parent=None):
    """The student of two tasks that differ only in the order of their question's words."""
    for turn in (0, 1):
        rows, file = scenes(ENGLISH, seed=2 + turn)
        parent = recall((rows[turn::2], file), bank, parent)
    return parent


def test_the_analytic_head_tells_tasks_apart_by_it(bank):
    assert min(accuracies(scenes(ENGLISH, seed=1), one_order_each(bank))) > 0.97


def test_a_student_from_before_word_order_keeps_its_task_and_learns_order_next(bank, monkeypatch):
    def as_released(student, folder):
        """Its one task, in the tensors of that release, which had no gain from word order."""
        if not hasattr(student, "analytic"):
            return save_student(student, folder)
        head, weights = student.analytic, student.state_dict()
        network = {n: weights[n] for n in weights if not n.startswith(("order.", "analytic."))}
        parts = {"columns": head.common, "common": head.common, "ridge": head.ridge[:, :-1]}
        parts |= {f"expert.{name}": values for name, values in network.items()}
        heads = {f"tasks.0.{name}": values for name, values in parts.items()}
        heads |= {"router": torch.zeros(256, 1), "familiar": head.familiar, "share": head.share}
        save_tensors(network | {f"analytic.{n}": heads[n] for n in heads}, folder / WEIGHTS)
        return []

    rows, file = scenes(["Which side has smoke"], seed=5)
    old_task = [replace(row, answer=f"{row.answer} side") for row in rows], file
    patches = torch.from_numpy(Features(file).read([row.image_key for row in rows]))
    seen = routing_features(grid_features(patches, [r.question for r in rows], 8192))
    sums = {
        "router.gram": seen.T @ seen,
        "router.sums": seen.sum(0)[:, None],
        "questions": pack({}),
    }
    with monkeypatch.context() as released:
        released.setattr(trainer, "save_student", as_released)
        released.setattr(trainer, "save_tensors", lambda _, file: save_tensors(sums, file))
        released.setattr(
            recall_heads, "random_features", lambda a, n: grid_features(a.patches, a.questions, n)
        )
        old = recall(old_task, bank)
    assert len(load_student(old).analytic.tasks) == 1
    for later in (recall(scenes(ENGLISH), bank, old), one_order_each(bank, old)):
        assert min(accuracies(scenes(ENGLISH, seed=1), later)) > 0.97
        assert accuracies(old_task, later) == accuracies(old_task, old) == [1, 1]


def test_a_released_student_gives_the_logits_that_it_gave():
    shutil.unpack_archive(REPOSITORY / "tests/fixtures/v2/project.tar.xz", "v2", filter="data")
    checkpoint = Checkpoint("v2/work/step-3/models/lmt-recall/seed-0")
    places, width = checkpoint.about["features"]["shape"]
    patches = torch.arange(places * width).sin().view(1, places, width)
    logits = load_student(checkpoint).cpu()(patches, ["Where is the grasper located?"])
    assert logits[0, :4].tolist() == pytest.approx(
        [-2.91174, -3.75065, -2.8855, -2.23277], abs=1e-4
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("questions", [ENGLISH, CHINESE, SAME_PAIRS])
def test_every_kind_gives_another_order_other_logits(kind, questions):
    torch.manual_seed(0)
    settings = POOLING.model_copy(update={"kind": kind, "width": 32})
    student = new_student(settings, (4, 8), ["no", "yes"]).cpu().eval()
    one, other = student(torch.randn(1, 4, 8).expand(2, -1, -1), questions)
    assert (one - other).abs().max() > 1e-6


def test_the_vectors_of_order_are_their_plain_sums_whatever_the_padding():
    words = hashed_words([ENGLISH[0], LONG[0]], torch.device("cpu"))[..., 0]
    codes, ids = word_order._codes(words.device), words[0][words[0] > 0].tolist()
    pairs = sum(
        codes.first[ids[i]] * codes.second[ids[j]] / (j - i)
        for j in range(len(ids))
        for i in range(j)
    )
    torch.testing.assert_close(word_order.word_pairs(words)[0], pairs / pairs.norm())
    alone = torch.tensor([ids])
    assert torch.equal(word_order.whole_sequence(words)[:1], word_order.whole_sequence(alone))
    tools = torch.tensor([[ids[2], ids[6]]])
    chosen = word_order.placed_words(words, torch.isin(words, tools))
    torch.testing.assert_close(chosen, word_order.placed_words(tools, tools > 0).expand(2, -1))


def asked(question, images, answer):
    return [Row(Path("task"), f"{n}.png", str(n), question, answer) for n in images]


@pytest.mark.parametrize(
    ("one", "other", "images", "answer", "swapped"),
    [
        (*ENGLISH, range(2), "no", ["grasper", "hook"]),
        (*ENGLISH, range(2), "yes", []),
        (*ENGLISH, range(5, 10), "yes", ["grasper", "hook"]),
        (*ENGLISH, range(5, 9), "no", []),
        ("in what plane is it", "what plane is it in", range(5, 10), "no", []),
        ("top left?", "left top?", range(2), "no", ["left", "top"]),
    ],
)
def test_words_count_as_swapped_unless_the_questions_seem_to_mean_the_same(
    one, other, images, answer, swapped
):
    assert swapped_words(asked(one, range(5), "yes") + asked(other, images, answer)) == swapped


@pytest.mark.parametrize("questions", [ENGLISH, ["Is it left?", "Is it right?"]])
def test_a_fitted_teacher_reads_order_and_has_new_keys_only_where_words_are_swapped(
    bank, model_folder, questions
):
    rows, file = scenes(questions)
    spec = find_teacher(model_folder("dinov2"), fitted=FittedSettings(epochs=24)).fitted_on(rows)
    run = replace(head_runs(spec)[0], features=[file], encoder=Features(file).description)
    key, head, is_swapped = run.key, run.finished(bank), questions == ENGLISH
    assert ("pooling_version" in spec.recipe) == is_swapped
    with mock.patch.dict("logitbank.pipeline.versions.VERSIONS", pooling=1):
        assert (replace(run).key != key) == is_swapped
    logits = logits_of(load_student(head), scenes(ENGLISH, seed=1)[0][:2], Features("1.h5"))
    assert (np.abs(logits[0] - logits[1]).max() > 1e-4) == is_swapped
    assert not is_swapped or accuracy_on(scenes(ENGLISH, seed=1), head) > 0.97
