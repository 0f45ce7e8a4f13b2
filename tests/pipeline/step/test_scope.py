"""A student abstains outside what it has learnt, and its probabilities are calibrated."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import edit_rows, flip_bit, holding, make_task, read_csv
from PIL import Image
from projects import run

from logitbank.cache.errors import DamageError
from logitbank.pipeline.api import Answer, Model, Row, Trainer, read_task
from logitbank.pipeline.portable.known_questions import KnownQuestions
from logitbank.pipeline.portable.scope import (
    MISMATCH,
    UNKNOWN_IMAGE,
    UNKNOWN_QUESTION,
    Scope,
    softened,
)
from logitbank.pipeline.step.scope import ScopeFitter, fitted_temperature
from logitbank.pipeline.students.checkpoint import SCOPE, Checkpoint

WIDTH = 32
PHASE, HOOK, LEFT = "What is the surgical phase?", "Is the hook being used?", "Is A left of B?"
ORGANS = ["liver", "kidney", "spleen", "bladder", "stomach", "pancreas", "colon", "aorta"]
STATES = ["enlarged", "calcified", "normal", "inflamed", "displaced", "obstructed", "thickened"]


def video(kind, number, frames=40):
    """Mean patches. A video's frames are more alike than two videos of a kind."""
    draw = np.random.default_rng
    centre = draw(kind).normal(size=WIDTH) + 0.15 * draw([kind, number, 1]).normal(size=WIDTH)
    return centre + 0.1 * draw([kind, number, 2]).normal(size=(frames, WIDTH))


def task(kind, questions_of, videos=5, **more):
    means = np.vstack([video(kind, n) for n in range(videos)])
    rows = [
        Row(Path(), f"{n:03}.png", str(n), question, group=f"video {n // 40}")
        for n in range(len(means))
        for question in questions_of(n)
    ]
    features = SimpleNamespace(mean_patches=lambda keys: means[list(map(int, keys))])
    return json.loads(json.dumps(ScopeFitter(rows, features, {}).task)) | more


def free_text(n):
    return [f"Is the {['left', 'right', 'whole'][n % 3]} {ORGANS[n % 8]} {STATES[n % 7]}?"]


@pytest.fixture(scope="module")
def scope():
    surgery = task(0, lambda n: [PHASE, HOOK, LEFT], temperature=2.0)
    return Scope({"tasks": [surgery, task(1, free_text, temperature=0.5)]})


def reasons(scope, means, question):
    return scope.judge(np.zeros((len(means), 2)), means, len(means) * [question])[1]


def test_new_videos_are_answered_and_other_kinds_of_image_are_not(scope):
    new = np.vstack([video(0, n, frames=5) for n in range(10, 50)])
    assert np.mean([bool(reason) for reason in reasons(scope, new, PHASE)]) < 0.1
    assert set(reasons(scope, video(2, 0), PHASE)) == {UNKNOWN_IMAGE}
    assert set(reasons(scope, video(1, 0), PHASE)) == {MISMATCH}


@pytest.mark.parametrize(("strays", "reason"), [(1, UNKNOWN_IMAGE), (6, UNKNOWN_IMAGE), (30, "")])
def test_stray_training_frames_let_no_other_kind_of_image_in(strays, reason):
    means = np.vstack([video(0, n) for n in range(5)])
    means[:strays] = black = video(7, 0, frames=1)
    rows = [Row(Path(), f"{n}.png", str(n), PHASE, group=str(n // 40)) for n in range(200)]
    features = SimpleNamespace(mean_patches=lambda keys: means[list(map(int, keys))])
    scope = Scope({"tasks": [ScopeFitter(rows, features, {}).task]})
    assert reasons(scope, black, PHASE) == [reason]
    assert set(reasons(scope, video(1, 0), PHASE)) == {UNKNOWN_IMAGE}


def test_of_two_questions_with_one_gist_only_the_very_words_choose():
    both = ["Where is the lesion in the image?", "Where is the lesion located?"]
    scope = Scope({"tasks": [task(0, lambda n: both)]})
    assert [scope.wording(text.upper().rstrip("?")) for text in both] == both
    assert scope.wording("Where is the lesion?") == "Where is the lesion?"


def test_some_free_text_does_not_let_a_templates_words_in():
    scope = Scope({"tasks": [task(0, lambda n: [PHASE, *free_text(n)])]})
    assert reasons(scope, video(0, 0)[:1], "What is the next surgical phase?") == [UNKNOWN_QUESTION]


@pytest.mark.parametrize("frames", [40, 41])
def test_one_video_is_enough_even_beside_a_frame_of_another(frames):
    alone = Scope({"tasks": [task(0, lambda n: [PHASE] * (n < frames))]})
    assert set(reasons(alone, video(0, 0), PHASE)) == {""}
    assert set(reasons(alone, video(1, 0), PHASE)) == {UNKNOWN_IMAGE}


@pytest.mark.parametrize(
    ("asked", "trained"),
    [
        ("what's the  surgical phase", PHASE),
        ("Which surgical phase is in this frame?", PHASE),
        ("WHAT IS THE SURGICAL PHASE IN THIS IMAGE, PLEASE?", PHASE),
        ("Is the hook currently used?", HOOK),
        ("What tools can you see?", None),
        ("Is the hook not being used?", None),
        ("Is the clipper being used?", None),
        ("Where is the hook?", None),
        ("Is B left of A?", None),
        ("???", None),
    ],
)
def test_other_words_get_the_trained_question_or_an_abstention(scope, asked, trained):
    assert scope.wording(asked) == (trained or asked)
    assert reasons(scope, video(0, 0)[:1], asked) == ["" if trained else UNKNOWN_QUESTION]


def test_a_question_of_one_video_does_not_make_a_task_free_text():
    record = task(0, lambda n: [HOOK if n < 40 else PHASE])
    assert not Scope({"tasks": [record]}).takes_free_text


def test_a_fixed_set_of_questions_has_its_rare_ones_and_no_other_of_their_words():
    rare = [f"Is the {organ} normal?" for organ in ORGANS]
    record = task(0, lambda n: [rare[n % 8] if n < 24 else PHASE])
    known = KnownQuestions(**record["questions"])
    assert known.listed == [PHASE] and all(map(known.accepts, rare))
    assert not known.accepts("Is the surgical phase normal?")


def test_a_few_images_still_accept_nearly_all_of_their_kind():
    refused = []
    for kind in range(30):
        means = video(kind, 0, frames=112)
        rows = [Row(Path(), f"{n:03}.png", str(n), PHASE) for n in range(12)]
        features = SimpleNamespace(mean_patches=lambda keys, all=means: all[list(map(int, keys))])
        few = Scope({"tasks": [ScopeFitter(rows, features, {}).task]})
        refused += map(bool, reasons(few, means[12:], PHASE))
    assert np.mean(refused) < 0.02


def test_free_text_is_answered_on_its_own_subjects_alone(scope):
    scan = video(1, 0)[:1]
    assert scope.takes_free_text and scope.questions == [LEFT, HOOK, PHASE]
    assert reasons(scope, scan, "Was the spleen normal or enlarged?") == [""]
    for nonsense in ("What is the capital of France?", "xqz vbnm", "?"):
        assert reasons(scope, scan, nonsense) == [UNKNOWN_QUESTION]


def test_nothing_is_kept_of_a_word_that_one_image_has():
    named = task(1, lambda n: ["Is Zbigniew's liver normal?"] if n == 7 else free_text(n))
    assert KnownQuestions(**named["questions"]).share_known("Zbigniew") == 0


def test_a_row_takes_the_temperature_of_its_task(scope):
    logits, means = np.array([[0.0, 2.0]] * 2), np.vstack([video(0, 0)[0], video(1, 0)[0]])
    chances, _ = scope.judge(logits, means, [PHASE, *free_text(0)])
    np.testing.assert_allclose(chances[:, 1], [1 / (1 + np.exp(-1)), 1 / (1 + np.exp(-4))])


@pytest.mark.parametrize("true", [0.5, 1, 4])
def test_the_fitted_temperature_is_the_one_that_the_answers_were_drawn_at(true):
    chance = np.random.default_rng(0)
    logits = true * 2 * chance.normal(size=(4000, 5))
    is_right = chance.random(4000) < softened(logits, true).max(1)
    assert fitted_temperature(logits, is_right) == pytest.approx(true, rel=0.1)


def test_a_few_right_rows_do_not_make_a_student_certain():
    logits = np.array([[1.0, 0.0]] * 3)
    assert softened(logits, fitted_temperature(logits, [True] * 3)).max() < 0.9


@pytest.fixture
def trainer(model_folder):
    features = {"encoder": str(model_folder("resnet")), "grid": 2}
    return Trainer("ft", student={"width": 16}, features=features, train={"epochs": 2})


def test_every_interface_abstains_after_the_task_has_gone(trainer, capsys):
    old, new = (make_task(Path(name), n, train=30, val=4) for n, name in enumerate("ab"))
    edit_rows(old, lambda rows: [rows[0] | {"question": "Is Zbigniew well?"}, *rows[1:]])
    asked = "What organ is being operated on?"
    shutil.copy(read_task(old).split("train")[5].path, "old.png")
    first = trainer.train_step(old, "1")
    shutil.rmtree(old)
    model = trainer.train_step(new, "2", after=first)
    kept, grown = (Checkpoint(folder).scope.record["tasks"] for folder in "12")
    assert grown[0] == kept[0] and all("temperature" in task for task in grown)
    assert not holding({b"Zbigniew", b"zbigniew"}, Path("2"))

    Image.new("RGB", (64, 64), "white").save(new / "blank.png")
    known, refused = model.ask(["old.png", new / "blank.png"], asked)
    assert known.answer == next(iter(known)) and known == known.probabilities
    assert (refused, refused.answer, refused.abstained) == ({}, None, UNKNOWN_IMAGE)
    assert copy.deepcopy(known).answer == known.answer and Answer(iter(known.items())) == known
    assert model.ask("old.png", "what organ is operated on, please") == pytest.approx(known)
    assert Model("2", abstain=False).ask(new / "blank.png", asked) == pytest.approx(
        refused.probabilities
    )

    capsys.readouterr()
    assert run("ask", "2", new / "blank.png", asked, "--json") == 0
    assert json.loads(capsys.readouterr().out)["answer"] is None
    assert run("ask", "2", "old.png", "Which body part is operated on?") == 0
    assert capsys.readouterr().out.splitlines()[::2][:2] == [
        "I don't know: unknown question.",
        f"  {asked}",
    ]
    assert run("questions", "2") == 0
    assert capsys.readouterr().out.splitlines() == model.questions and asked in model.questions

    rows = [row for row in read_task(new).split("train") if row.question == asked]
    strange = [replace(row, question="Qwxz vbnm?") for row in rows]
    assert set(model.predict(strange)["prediction"]) == {""}
    assert model.evaluate(strange) == Model("2", abstain=False).evaluate(strange)
    edit_rows(new, lambda rows: [rows[0] | {"image": "blank.png", "question": asked}, *rows[1:]])
    for flags, reason in (([], UNKNOWN_IMAGE), (["--no-abstain"], "")):
        assert run("predict", "2", new, "--out", "said.csv", *flags) == 0
        line = read_csv(Path("said.csv"))[0]
        assert (line["abstained"], bool(line["prediction"])) == (reason, not reason)
        assert float(line["probability"]) == pytest.approx(max(refused.probabilities.values()))

    assert run("copy-student", "2", "--out", "copy") == 0
    assert Checkpoint("copy").scope.record == Checkpoint("2").scope.record
    flip_bit(Path("copy", SCOPE))
    with pytest.raises(DamageError):
        Model("copy")


def test_a_student_without_a_scope_answers_everything_and_goes_on_so(trainer, caplog):
    old, new = (make_task(Path(name), n, train=6) for n, name in enumerate("ab"))
    trainer.train_step(old, "1")
    Path("1", SCOPE).unlink()
    for model in (Model("1"), trainer.train_step(new, "2", after="1")):
        assert model.ask(Image.new("RGB", (64, 64)), "Qwxz?").answer
    assert caplog.text.count("cannot abstain") == 2
