"""`lmt-recall`: its analytic head, its experts and its rehearsal."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REPOSITORY, contents, flip_bit
from projects import model, run, run_of, state_of
from safetensors.torch import load_file
from scipy.special import softmax
from sklearn.linear_model import Ridge
from streams import STUDENT, accuracy_on, made_up_task, run_on
from torch.nn.functional import normalize

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features, write_features
from logitbank.cache.selection import LooseCells
from logitbank.pipeline.api import Model
from logitbank.pipeline.methods import recall_heads
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.settings import POOLING, TrainSettings
from logitbank.pipeline.students import analytic_head
from logitbank.pipeline.students.analytic_head import random_features
from logitbank.pipeline.students.asked import Asked
from logitbank.pipeline.students.checkpoint import ANALYTIC_HEAD, WEIGHTS, Checkpoint
from logitbank.pipeline.students.factory import load_student, logits_of
from logitbank.pipeline.students.task_heads import TaskHeads, by_task, grid_features
from logitbank.pipeline.students.words import BUCKETS
from logitbank.pipeline.training import loop
from logitbank.pipeline.training.dataset import StepDataset
from logitbank.pipeline.training.run import train_all

FAST = {"features": 512, "strength": 0, "rehearsal": 0}


def learnt(tasks, bank, parent=None, **options):
    """The checkpoint after each of these tasks, with a small pooling student."""
    small, steps = POOLING.model_copy(update={"width": 16, "dropout": 0}), [parent]
    for task in tasks:
        step = run_on(task, bank, "lmt-recall", steps[-1], student=small, epochs=10, rate=0.02)
        chosen = step.options.model_copy(update=FAST | options)
        steps.append(replace(step, options=chosen, rehearsals={}).finished(bank))
    return steps[1:]


@pytest.mark.parametrize("strength", [0, 300])
def test_the_curves_and_the_finished_student_share_one_fit(bank, monkeypatch, strength):
    fits, fit, task, files = [], recall_heads.fit_ridge, made_up_task(0), []
    monkeypatch.setattr(recall_heads, "fit_ridge", lambda *given: fits.append(1) or fit(*given))
    for curves in (True, False):
        step = run_on(task, bank, "lmt-recall", val=[task], epochs=2, curves=curves)
        options = step.options.model_copy(update=FAST | {"strength": strength})
        files.append(replace(step, options=options).finished(bank).files)
    assert len(fits) == 2 and files[0] == files[1]


@pytest.mark.parametrize("student", [STUDENT, POOLING])
def test_a_first_step_that_watches_plain_training_has_the_bytes_of_its_own_epochs(
    bank, monkeypatch, student
):
    steps, step, task, val = [], loop.train_step, made_up_task(0), [made_up_task(0, seed=1)]
    monkeypatch.setattr(loop, "train_step", lambda *given: steps.append(1) or step(*given))
    plain, recall = (
        run_on(task, bank, name, student=student, val=val, epochs=3, curves=True)
        for name in ("ft", "lmt-recall")
    )
    recall = replace(recall, options=recall.options.model_copy(update={"features": 512}))
    workers, jobs = Workers(), []
    # Backwards, as on many cores any job may be the first to start.
    workers.map = lambda finish, given: jobs.extend(given) or map(finish, given[::-1])
    train_all([plain, recall], bank, workers)
    assert len(steps) == 6 and len(jobs) == 1
    # Here the plain run is finished before it can be watched.
    alone = [contents(one.finished(Bank("other")).folder) for one in (plain, recall)]
    assert len(steps) == 18
    assert alone == [contents(one.finished(bank).folder) for one in (plain, recall)]


def test_with_every_direction_kept_the_head_is_as_if_fitted_on_all_rows(bank, monkeypatch):
    monkeypatch.setattr(recall_heads, "LEAST_WEIGHT", 0)
    monkeypatch.setattr(recall_heads, "MOST_FROM_AN_IMAGE", 2)
    rows, file = made_up_task(0, count=60)
    renamed = [replace(row, answer=row.answer.replace("no", "never")) for row in rows[40:]]
    parts = [rows[:25], rows[25:40], renamed]
    student = load_student(learnt([(part, file) for part in parts], bank, ridge=2.0)[-1]).cpu()
    rows, head = [row for part in parts for row in part], student.analytic
    patches = torch.from_numpy(Features(file).read([row.image_key for row in rows]))
    features = random_features(Asked(patches, [row.question for row in rows]), FAST["features"])
    answers = [[row.answer == student.answers[n] for n in head.common] for row in rows]
    targets = np.hstack([answers, np.eye(3).repeat([25, 15, 20], axis=0)])
    expected = Ridge(2.0, fit_intercept=False).fit(features.double(), targets).coef_.T
    assert sorted(student.answers[n] for n in head.common) == ["never", "no", "yes"]
    np.testing.assert_allclose(head.ridge, expected, atol=1e-3)


@pytest.mark.parametrize("images", [1, 2, 40])
def test_the_kept_directions_do_not_hold_a_row_that_stands_out(bank, images):
    """One image is asked an odd question five times, which makes that row a main direction."""
    rows, file = made_up_task(0, count=images)
    odd = replace(rows[0], question="Which zebra is this?")
    (step,) = learnt([([*rows, *5 * [odd]], file)], bank)
    directions = normalize(state_of(step)["directions"].float())
    patches = torch.from_numpy(Features(file).read([odd.image_key]))
    features = normalize(random_features(Asked(patches, [odd.question]), FAST["features"]))
    assert (features @ directions.T).square().sum() < 0.5
    assert bool(len(directions)) == (images > 2)


def test_answers_that_no_task_has_together_are_told_apart(bank):
    """Each task has one answer to the same question, so no expert learns anything."""
    rows, file = made_up_task(0, count=200)
    tasks = [([row for row in rows if row.answer == answer], file) for answer in ("no", "yes")]
    assert accuracy_on(made_up_task(0, count=200, seed=1), learnt(tasks, bank)[-1]) > 0.85


def test_a_small_task_gains_weight_where_the_rows_leave_doubt(bank):
    rows, file = made_up_task(0, count=40)
    large = [replace(row, answer="large") for row in 4 * rows]
    small = [replace(row, answer="small") for row in rows]
    student = load_student(learnt([(large, file), (small, file)], bank)[-1])
    chances = softmax(logits_of(student, rows, Features(file)), 1).mean(0)
    # The rows say four to one, which the square root of the sizes halves.
    assert dict(zip(student.answers, chances, strict=True)) == pytest.approx(
        {"large": 2 / 3, "small": 1 / 3}, abs=0.05
    )


def test_each_expert_is_its_steps_network(every_method):
    last, patches, questions = model("lmt-recall"), torch.rand(2, 4, 16), ["Where?", "What?"]
    earlier = [model("lmt-recall", step) for step in (1, 2)]
    assert load_file(last.file(WEIGHTS)).keys() == load_file(model("ft").file(WEIGHTS)).keys()
    assert not any(name.startswith("experts.") for name in load_file(last.file(ANALYTIC_HEAD)))
    head = load_student(last).cpu().analytic
    for step, expert in enumerate(head.experts, 1):
        then = load_student(earlier[step - 1]).cpu()
        network = then.head(then.represent(patches, questions))
        torch.testing.assert_close(expert(patches, questions), network)
        taught = np.array(last.answers)[head.taught[step - 1]]
        assert set(taught) == {row.answer for row in run_of("lmt-recall", step).rows}


def test_the_last_student_of_a_project_can_be_moved_alone(every_method, tmp_path):
    last, patches, questions = model("lmt-recall"), torch.rand(2, 4, 16), ["Where?", "What?"]
    before = load_student(last).cpu()(patches, questions)
    moved = shutil.copytree(last.folder, tmp_path / "far/from/the/project/copy")
    shutil.rmtree("work")
    assert run("verify", moved) == 0
    assert torch.equal(load_student(Checkpoint(moved)).cpu()(patches, questions), before)
    flip_bit(moved / "experts/step-2.safetensors")
    with pytest.raises(LogitbankError, match=r"expert of step 2.*step-2.safetensors.*has changed"):
        Model(moved)


def test_an_earlier_student_says_what_it_lacks_unless_the_command_copied_it(
    every_method, tmp_path, capsys
):
    second, patches, questions = model("lmt-recall", 2), torch.rand(2, 4, 16), ["Where?", "What?"]
    assert second.expert_files() == [model("lmt-recall", 1).file(WEIGHTS).resolve()]
    before = load_student(second).cpu()(patches, questions)
    copy = shutil.copytree(second.folder, tmp_path / "far/from/the/project/copy")
    with pytest.raises(LogitbankError, match=r"lacks its expert of step 1.*logitbank copy-student"):
        Model(copy)
    assert run("verify", copy) == 1
    assert "lacks its expert of step 1" in "".join(capsys.readouterr())

    assert run("copy-student", second.folder, "--out", tmp_path / "whole") == 0
    assert run("copy-student", second.folder, "--out", tmp_path / "whole") == 1
    assert "exists and is not an empty folder" in capsys.readouterr().err
    moved = (tmp_path / "whole").rename(tmp_path / "far/moved")
    shutil.rmtree("work")
    assert run("verify", moved) == 0
    assert torch.equal(load_student(Checkpoint(moved)).cpu()(patches, questions), before)


@pytest.mark.parametrize("method", ["er", "der++"])
def test_a_student_that_keeps_old_rows_is_not_copied(method, every_method, tmp_path, capsys):
    assert run("copy-student", model(method, 1).folder, "--out", tmp_path / "copy") == 1
    assert "keeps rows of" in capsys.readouterr().err and not (tmp_path / "copy").exists()


def test_the_options_of_a_later_step_may_drop_the_experts_but_not_resize_the_head(bank):
    tasks = [made_up_task(0), made_up_task(1)]
    _, second = learnt(tasks, bank)
    (third,) = learnt(tasks[:1], bank, second, experts=False)
    assert (len(second.experts), third.experts) == (1, []) and accuracy_on(tasks[0], third) > 0.9
    with pytest.raises(LogitbankError, match="has an analytic head of 512 features"):
        learnt(tasks[:1], bank, second, features=64)


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_a_released_student_goes_on_as_one_expert_and_keeps_its_answers(bank, release):
    fixtures = REPOSITORY / "tests/fixtures"
    shutil.unpack_archive(fixtures / "v2/project.tar.xz", "v2", filter="data")
    folders = {"v1": fixtures / "v1/student", "v2": "v2/work/step-3/models/lmt-recall/seed-0"}
    old = parent = Checkpoint(folders[release])
    about, released = old.about["features"], load_student(old).cpu()
    for number in (0, 1):
        rows, _ = made_up_task(number)
        rows = [replace(row, answer=f"new {number}", question=f"Zebra {number}?") for row in rows]
        patches = np.float32(np.random.RandomState(number).normal(size=(40, 1, *about["shape"])))
        cells = LooseCells([row.image_key for row in rows], ["patches"], patches.__getitem__)
        write_features(Path(f"new-{number}.h5"), cells, about["encoder"], about["fingerprint"])
        task = rows, Path(f"new-{number}.h5")
        step = run_on(task, bank, "lmt-recall", parent, student=old.settings, epochs=2)
        parent = replace(step, options=step.options.model_copy(update=FAST)).finished(bank)
        assert accuracy_on(task, parent) == 1
    assert parent.experts[0]["weights"] == old.files[WEIGHTS] and len(parent.experts) == 2
    student, patches = load_student(parent).cpu(), torch.rand(4, *about["shape"])
    questions = 4 * list(old.state_value("questions"))[:1]
    before, after = (one(patches, questions).exp() for one in (released, student))
    # The router may give a part of these made-up images to the new tasks, but moves no old odds.
    torch.testing.assert_close(normalize(after[:, :-2], p=1), before, atol=1e-4, rtol=0)


def test_a_question_in_new_words_is_left_to_the_networks(every_method):
    student = load_student(model("lmt-recall")).cpu()
    patches, questions = torch.rand(2, 4, 16), ["zebra stripes", "What organ is being operated on?"]
    mixed = student(patches, questions)
    student.analytic.share.zero_()
    pairs = zip(mixed, student(patches, questions), strict=True)
    assert [torch.allclose(*pair, atol=1e-5) for pair in pairs] == [True, False]


def free_text(number):
    """Each question is asked once, and most answers are given once."""
    rows, file = made_up_task(number)
    return [
        replace(
            row,
            question=f"is tool {number} there in case {n}",
            answer=f"finding {number} {n}" if n < 12 else f"{row.answer} {number}",
        )
        for n, row in enumerate(rows)
    ], file


def test_free_text_is_learnt_and_kept_with_no_rare_text_and_no_head_for_a_rare_answer(bank):
    tasks, training = [free_text(0), free_text(1)], {"epochs": 60, "rate": 0.02}
    settings = POOLING.model_copy(update={"width": 16, "dropout": 0})
    first = run_on(tasks[0], bank, "lmt-recall", student=settings, **training)
    first = replace(first, options=first.options.model_copy(update=FAST)).finished(bank)
    second = run_on(tasks[1], bank, "lmt-recall", first, student=settings, **training)
    second = replace(second, options=second.options.model_copy(update=FAST)).finished(bank)
    assert accuracy_on(tasks[0], second) >= accuracy_on(tasks[0], first) - 0.03 > 0.85
    assert second.state_value("questions") == {}
    assert second.about["notes"] == {"rows": 40, "rare_answer_rows": 12}
    student = load_student(second)
    head = student.analytic
    assert [student.answers[n] for n in head.common] == ["no 0", "yes 0", "no 1", "yes 1"]
    assert (head.ridge.shape[1], head.taught.sum(1).tolist()) == (4 + 2, [14, 14])
    assert len(student.answers) == 28


@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, 0.5), ({"inherited": 1}, 1), ({"experts": False}, 1), ({"strength": 1}, 1)],
)
def test_a_step_starts_partly_afresh_only_if_the_network_need_not_remember(bank, options, kept):
    (first,) = learnt([made_up_task(0)], bank)
    step = run_on(made_up_task(1), bank, "lmt-recall", first, student=first.settings)
    step = replace(step, options=step.options.model_copy(update=FAST | options), rehearsals={})
    student = load_student(first)
    student.grow(step.answers)
    student.patch_projection.weight.data.fill_(100)
    step.method(StepDataset(step, student), {}).start(student)
    assert student.patch_projection.weight.mean().item() == pytest.approx(100 * kept, abs=0.5)


def test_leaving_out_unlikely_experts_hardly_moves_a_probability(bank, monkeypatch):
    tasks = [made_up_task(n) for n in range(2)]
    student, (rows, file) = load_student(learnt(tasks, bank)[-1]), tasks[1]
    quick = softmax(logits_of(student, rows, Features(file)), axis=1)
    monkeypatch.setattr(analytic_head, "LEAST_ROUTE", 0)
    whole = softmax(logits_of(student, rows, Features(file)), axis=1)
    assert 0 < np.abs(quick - whole).max() < 0.02


def test_the_heads_share_takes_nothing_from_a_rare_answer(bank):
    rows, file = task = free_text(0)
    student = load_student(learnt([task], bank)[0]).cpu()
    rare = student.columns([row.answer for row in rows[:12]])
    patches = torch.from_numpy(Features(file).read([row.image_key for row in rows]))
    given = patches, [row.question for row in rows]
    network, head = student.head(student.represent(*given)), student.analytic
    mixed = head.with_network(*head.settled(student, Asked(*given)), network)
    torch.testing.assert_close(mixed[:, rare], network.softmax(1)[:, rare])
    assert not torch.allclose(mixed, network.softmax(1), atol=0.01)


def test_the_heads_of_release_one_give_the_logits_that_they_gave(every_method):
    """That release kept one array of tasks × features × all answers, and no experts."""
    student, chance = load_student(model("ft")).cpu(), torch.Generator().manual_seed(0)
    heads = torch.randn(2, 32, len(student.answers), generator=chance)
    heads[0, :, 3:] = 0
    router, patches = torch.randn(32, 2, generator=chance), torch.rand(5, 4, 16, generator=chance)
    old = {"heads": heads, "router": router, "share": torch.tensor(0.5)}
    old["familiar"] = torch.ones(BUCKETS, dtype=torch.bool)
    weights = by_task(student.state_dict() | {f"analytic.{k}": v for k, v in old.items()})
    questions = 5 * ["Where is it?"]
    network = student(patches, questions)
    features = grid_features(patches, questions, 32)
    routes = (10 * features @ router).softmax(1)
    scores = ((features @ heads) * routes.T[..., None]).sum(0).clamp(min=0)
    chances = 0.5 * scores / scores.sum(1, keepdim=True).clamp(min=1) + 0.5 * network.softmax(1)
    student.analytic = TaskHeads.shaped_for(weights, student.answers, None)
    student.load_state_dict(weights)
    torch.testing.assert_close(student(patches, questions), chances.log().log_softmax(1))


def test_old_questions_are_rehearsed_on_new_images_from_the_last_students_store(every_method):
    found = run_of("lmt-recall")
    assert list(found.rehearsals) == [2]
    pairs, targets = found.rehearsals[2].rows, found.rehearsals[2].targets
    old = {row.question for step in (1, 2) for row in run_of("ft", step).rows}
    assert {pair.question for pair in pairs} <= old
    assert {pair.image_key for pair in pairs} == {row.image_key for row in found.rows}
    live = logits_of(load_student(found.parent), pairs, Features(found.features[0]))
    np.testing.assert_allclose(targets.logits, live, atol=1e-3)


def test_rehearsal_keeps_the_network_nearer_its_old_answers(every_method, bank):
    def distance(rehearsal):
        found = replace(
            run_of("lmt-recall", rehearsal=rehearsal, strength=1e-6),
            training=TrainSettings(rate=1e-3, epochs=30, curves=False),
        )
        student = load_student(found.finished(bank))
        student.analytic = None
        torch.manual_seed(0)
        return found.method(StepDataset(found, student), {}).rehearsal_loss(student, 200)

    assert distance(1.0) < distance(0) - 0.05
