"""One suite for every method, and what sets each apart."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import code_blocks, contents, files_in, read_csv
from projects import cells_scored, run, run_stages, set_params, step_of, students_trained
from safetensors.torch import load_file
from sklearn.linear_model import Ridge

from logitbank.cache.features import Features
from logitbank.cache.files import remove
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.methods.lmt_recall import common_rows
from logitbank.pipeline.settings import StudentSettings, TrainSettings
from logitbank.pipeline.students.analytic import random_features
from logitbank.pipeline.students.checkpoint import METHOD_STATE, Checkpoint
from logitbank.pipeline.students.loading import KINDS, load_student, logits_of, new_student
from logitbank.pipeline.training import ridge
from logitbank.pipeline.training.dataset import StepDataset
from logitbank.pipeline.training.fisher import fisher, penalty
from logitbank.pipeline.training.method_state import unpack
from logitbank.pipeline.training.targets import logits_from_loss
from logitbank.stages.continual.runs import StepRuns
from logitbank.stages.kinds import open_project

EXEMPLAR_FREE = [name for name, method in METHODS.items() if method.exemplar_free]


def run_of(name, step=3, **options):
    found = StepRuns(step_of(step)).run(METHODS[name], 0)
    return replace(found, options=found.options.model_copy(update=options))


def model(name, step=3):
    return Checkpoint(step_of(step).model(name, 0))


def state_of(checkpoint):
    return load_file(checkpoint.file(METHOD_STATE))


def test_all_fourteen_start_alike_and_end_differently(every_method):
    assert len(METHODS) == 14 and set(METHODS) - set(EXEMPLAR_FREE) == {"er", "joint"}
    assert len({model(name).recipe["weights"] for name in METHODS}) == 14
    first = [model(name, 1).about["losses"] for name in METHODS]
    assert all(losses == pytest.approx(first[0]) for losses in first)


def test_exemplar_free_methods_need_no_old_training_data(every_method, capsys):
    before = {name: contents(model(name).folder) for name in EXEMPLAR_FREE}
    for gone in (
        "tasks/a",
        "tasks/b",
        ".logitbank",
        "work/step-3/models",
        "work/step-3/train/past",
    ):
        remove(Path(gone))
    for step in (1, 2):
        remove(Path(f"work/step-{step}/train"))
    assert run("cache-teacher", "--step", 3) == 0
    assert run("train-student", "--step", 3) == 1
    assert "step-1/train/rows/rows.json is missing" in capsys.readouterr().err
    set_params(methods=EXEMPLAR_FREE)
    assert run("train-student", "--step", 3) == 0
    assert {name: contents(model(name).folder) for name in EXEMPLAR_FREE} == before


def test_adding_a_method_trains_only_that_method(project, capsys):
    set_params(methods=["lmt", "ft", "lmt++"])
    run_stages()
    assert students_trained(capsys.readouterr().err) == [1, 1, 1]
    assert run("cache-llm", "--step", 3) == 0 and cells_scored(capsys.readouterr().err) == 0


def test_the_weights_of_each_method(every_method):
    table = pd.read_csv("results/weights.csv").query("step == 3").set_index("method")
    weights = {name: tuple(row) for name, row in table[["alpha", "beta", "chi"]].iterrows()}
    shift, imbalance = table.loc["ds-only"], np.log(table.imbalance.iloc[0]) / np.log(2000)
    assert shift.beta == pytest.approx(0.2 * shift.acc_past / (shift.acc_past + shift.acc_llm))
    assert weights["di-only"][2] == pytest.approx(0.2 * imbalance / (1 + imbalance))
    assert weights["fixed-weights"] == pytest.approx((0.8, 0.123, 0.077))
    assert weights["no-llm"] == pytest.approx((0.8, 0.2, 0))
    assert weights["lwf"] == (1, run_of("lwf").options.strength, 0)
    teachers = {
        name: len(run_of(name).teachers) for name in ("lmt++", "lmt", "no-llm", "lwf", "ft")
    }
    assert teachers == {"lmt++": 3, "lmt": 2, "no-llm": 2, "lwf": 1, "ft": 0}
    assert not run_of("lwf").distill.scale_by_temperature


def test_the_control_differs_from_lmt_plus_plus_only_in_the_vlms_logits(every_method):
    (weights, flat), (same, real) = (run_of(n, 2).teachers[-1] for n in ("uniform-llm", "lmt++"))
    assert np.array_equal(weights, same) and np.ptp(flat.logits) == 0 < np.ptp(real.logits)


def test_joint_trains_on_every_row_so_far(every_method):
    rows = [row for task in "abc" for row in read_csv(Path("tasks", task, "qa.csv"))]
    assert len(run_of("joint").rows) == sum(row["split"] == "train" for row in rows)


def test_distillation_over_a_grown_head_is_least_where_the_old_answers_agree(every_method):
    found = replace(run_of("lwf"), alpha=0.0)
    student, past = load_student(model("lwf")), found.teachers[0][1]
    dataset, old = StepDataset(found, student), student.columns(past.answers)
    batch = dataset.batch(torch.arange(4))
    logits = 9 * torch.randn(4, len(student.answers), device=dataset.device)
    logits[:, old] = dataset.tensor(past.logits[:4]) + 3
    least = dataset.loss(logits.requires_grad_(), batch)
    assert len(old) < len(student.answers)
    assert torch.autograd.grad(least, logits)[0].abs().max() < 1e-6
    assert all(dataset.loss(logits + torch.randn_like(logits), batch) > least for _ in range(5))


def test_the_transforms_by_hand():
    loss, tokens = np.float32([[2, 8], [4, 4]]), np.float32([2, 4])
    assert logits_from_loss(loss, tokens, "inverse").tolist() == [[0.5, 0.125], [0.25, 0.25]]
    assert logits_from_loss(loss, tokens, "negative").tolist() == [[-2, -8], [-4, -4]]
    assert logits_from_loss(loss, tokens, "normalised").tolist() == [[-1, -2], [-2, -1]]
    assert logits_from_loss(loss, tokens, "centred").tolist() == [[1, -2], [-1, 2]]


def test_per_class_weights_come_from_each_answers_own_rows(project):
    set_params(distill={"per_class": True, "domain_share": 1, "transform": "centred"})
    assert run("weights", "--step", 3) == 0
    found = run_of("lmt++")
    *past, (chi, vlm) = found.teachers
    answers = np.array([row.answer for row in found.rows])
    for answer in set(answers):
        own = answers == answer
        acc_past = np.mean([targets.is_right(found.rows)[own] for _, targets in past])
        acc_llm = vlm.is_right(found.rows)[own].mean()
        expected = 0.2 * acc_llm / (acc_past + acc_llm) if acc_past + acc_llm else 0.1
        np.testing.assert_allclose(chi[own], expected, rtol=1e-6)
    np.testing.assert_allclose(chi + 2 * past[0][0], 0.2, rtol=1e-6)
    assert len(set(chi)) > 1


@pytest.mark.parametrize("kind", KINDS)
def test_fisher_values_match_a_loop_over_rows_at_every_batch_size(project, kind):
    found = run_of("ft", step=1)
    rows = [*found.rows[:6], replace(found.rows[6], question="Is it is it is it?")]
    answers = sorted({row.answer for row in rows})
    student = new_student(StudentSettings(kind=kind, width=16), found.encoder["shape"], answers)
    dataset = StepDataset(replace(found, rows=rows), student)
    expected = {name: torch.zeros_like(weight) for name, weight in student.named_parameters()}
    for batch in map(dataset.batch, torch.arange(7).split(1)):
        student.eval().zero_grad()
        student(batch.patches, batch.questions).log_softmax(1)[0, batch.labels[0]].backward()
        for name, weight in student.named_parameters():
            expected[name] += weight.grad.square() / 7
    for size in range(1, 8):
        values = fisher(student.train(), map(dataset.batch, torch.arange(7).split(size)))
        torch.testing.assert_close(values, expected, rtol=1e-3, atol=1e-8)
        assert student.training


def test_the_ewc_penalty_by_hand_leaves_new_head_rows_free():
    student = new_student(StudentSettings(), (4, 8), ["a", "b"]).cpu()
    student.grow(["c"])
    student.head.bias.data = torch.tensor([1.0, 5.0, 100.0])
    state = {
        "anchor.head.bias": torch.tensor([0.0, 2.0]),
        "fisher.head.bias": torch.tensor([7, 0.5]),
    }
    assert penalty(student, state) == 7 * 1 + 0.5 * 9


def test_online_ewc_adds_the_decayed_old_values_to_the_new(every_method, bank):
    found = run_of("online-ewc", decay=0.5)
    checkpoint = found.finished(bank)
    student = load_student(checkpoint)
    expected = fisher(student, StepDataset(found, student).shuffled())["head.bias"].cpu()
    old = state_of(found.parent)["fisher.head.bias"]
    expected[: len(old)] += 0.5 * old
    torch.testing.assert_close(state_of(checkpoint)["fisher.head.bias"], expected)


def test_ewc_plus_plus_tracks_a_moving_mean_and_freezes_it_scaled(every_method):
    found = run_of("ewc++", step=1, window=2)
    student = load_student(model("ewc++", 1))
    method = METHODS["ewc++"](StepDataset(found, student), {})
    batches = [method.dataset.batch(some) for some in torch.arange(8).split(2)]
    for batch in batches:
        method.loss(student, batch)
    method.finish(student)
    early, late = fisher(student, batches[:2]), fisher(student, batches[2:])
    running = {name: 0.9 * late[name] + 0.1 * 0.9 * early[name] for name in late}
    most = max(value.max() for value in running.values())
    torch.testing.assert_close(method.state["fisher.head.weight"], running["head.weight"] / most)


@pytest.mark.parametrize("name", ["online-ewc", "ewc++"])
def test_a_stronger_penalty_holds_the_weights_closer(every_method, bank, name):
    found = run_of(name)
    students = [load_student(run_of(name, strength=s).finished(bank)).cpu() for s in (1e-3, 1e6)]
    loose, tight = (penalty(student, state_of(found.parent)) for student in students)
    assert tight < loose / 2


def test_the_reservoir_holds_each_row_equally_often(every_method):
    runs = [run_of("er", step, buffer=10) for step in (1, 2)]
    student = load_student(model("er"))
    lessons, old = (
        [StepDataset(found, student) for found in runs],
        {r.image_key for r in runs[0].rows},
    )
    from_first = []
    for seed in range(150):
        torch.manual_seed(seed)
        state = {}
        for dataset in lessons:
            METHODS["er"](dataset, state).finish(student)
        held = unpack(state["rows"])
        from_first.append(np.mean([image in old for image, _, _ in held]))
    assert np.mean(from_first) == pytest.approx(len(runs[0].rows) / state["seen"].item(), abs=0.04)
    for (image, _, _), patches in zip(held, state["patches"], strict=True):
        assert torch.equal(patches, lessons[image not in old].patches([image])[0])


def test_retiring_refuses_replay_and_then_removes_its_buffers(every_method, capsys, monkeypatch):
    monkeypatch.setattr("logitbank.stages.project.dvc_cache.out_of_date", lambda _: [])
    trace = state_of(model("er", 1))["patches"][0].numpy().tobytes()
    assert run("retire", "a", "--yes") == 1 and "er needs the rows" in capsys.readouterr().err
    set_params(methods=EXEMPLAR_FREE)
    run_stages()
    assert run("retire", "a", "--yes") == 0
    assert not [file for file in files_in(every_method.root) if trace in file.read_bytes()]
    set_params(methods=["joint"])
    assert run("survey") == 1 and 'Adding "joint"' in capsys.readouterr().err


def test_a_method_of_ones_own_is_one_file(project, capsys):
    (source,) = code_blocks("docs/methods.md", "python")
    Path("methods").mkdir()
    Path("methods/mine.py").write_text(source)
    set_params(methods=["lmt++", "first-teacher"], options={"first-teacher": {"beta": 0.25}})
    set_params(compute={"workers": 2})
    run_stages()
    assert students_trained(capsys.readouterr().err) == [1, 1, 1]
    assert read_csv(Path("results/weights.csv"))[-1]["beta"] == "0.25"
    stamp = Path("work/inputs/code/train-student.json").read_text()
    Path("methods/mine.py").write_text(source + "# edited\n")
    assert run("survey") == 0 and Path("work/inputs/code/train-student.json").read_text() != stamp
    shutil.copy("methods/mine.py", "methods/twin.py")
    assert run("survey") == 1 and "a name of its own" in capsys.readouterr().err


def test_the_paper_preset_runs_at_a_small_width(model_folder, finished_project, monkeypatch):
    tasks = [w for name in "abcab" for w in ("--task", finished_project / "tasks" / name)]
    assert run("init", "p", "--preset", "paper", *tasks) == 0
    params = open_project(Path("p")).params
    schedule = [(task.rate, task.epochs) for task in params.tasks]
    assert schedule == [(5e-6, 60), (5e-5, 80), (5e-6, 80), (1e-5, 80), (1e-5, 80)]
    assert params.teacher.spellings["tissue manipulation"] == "Tissue_Manipulation"
    assert params.teacher.model == "Salesforce/instructblip-flan-t5-xl"

    monkeypatch.chdir("p")
    set_params(
        tasks=[task.model_dump() | {"epochs": 1} for task in params.tasks[:2]],
        methods=["lmt++", "ewc++"],
        teacher={"model": str(model_folder("instructblip"))},
        features={"encoder": str(model_folder("resnet"))},
        student={"width": 16},
    )
    assert run("write-dvc") == 0
    run_stages()
    assert (
        model("lmt++", 2).settings.kind == "visualbert"
        and len(read_csv(Path("results/summary.csv"))) == 6
    )


@pytest.mark.parametrize(
    ("kind", "published"), [("visualbert", 184_186_900), ("visualbert-resmlp", 159_054_808)]
)
def test_the_papers_students_have_their_published_size(kind, published):
    with torch.device("meta"):
        student = KINDS[kind](
            StudentSettings(width=2048, layers=6, heads=8), 25, 512, [*map(str, range(20))]
        )
    # 4,096 hashed word pieces stand where the paper has a vocabulary of 244.
    assert sum(weight.numel() for weight in student.parameters()) == published + (4096 - 244) * 2048


@pytest.mark.parametrize("few_rows", [True, False])
def test_ridge_regression_agrees_with_scikit_learn(few_rows):
    features, targets = torch.randn(30, 20), torch.randn(30, 3)
    found = ridge.fit(zip(features.split(7), targets.split(7), strict=True), 0.5, few_rows)
    expected = Ridge(0.5, fit_intercept=False).fit(features, targets).coef_.T
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_old_heads_never_change_and_the_router_is_as_if_fitted_on_all_rows(every_method):
    student, options = load_student(model("lmt-recall")), run_of("lmt-recall").options
    features, tasks = [], []
    for step in (1, 2, 3):
        dataset = StepDataset(run_of("lmt-recall", step), student)
        rows = common_rows(dataset.rows, options.min_images)
        patches = dataset.patches([row.image_key for row in rows])
        own = random_features(patches, [row.question for row in rows], options.features).cpu()
        answers = np.float64([[row.answer == name for name in student.answers] for row in rows])
        head = Ridge(options.ridge, fit_intercept=False).fit(own.double(), answers).coef_.T
        np.testing.assert_allclose(student.analytic.heads[step - 1].cpu(), head, atol=1e-3)
        features.append(own)
        tasks += [np.eye(3)[step - 1]] * len(rows)
    router = Ridge(options.ridge, fit_intercept=False).fit(torch.cat(features).double(), tasks)
    np.testing.assert_allclose(student.analytic.router.cpu(), router.coef_.T, atol=1e-3)


def test_a_question_in_new_words_is_left_to_the_network(every_method):
    student = load_student(model("lmt-recall")).cpu()
    patches, questions = torch.rand(2, 4, 16), ["zebra stripes", "What organ is being operated on?"]
    mixed, student.analytic = student(patches, questions), None
    network = student(patches, questions).log_softmax(1)
    assert [torch.allclose(a, b, atol=1e-5) for a, b in zip(mixed, network, strict=True)] == [
        True,
        False,
    ]


def test_a_method_with_its_own_loss_trains_its_own_first_step():
    class Own(METHODS["online-ewc"]):
        def loss(self, student, batch):
            return 2 * super().loss(student, batch)

    assert METHODS["online-ewc"].starts_plainly and not Own.starts_plainly


def test_ablations_take_the_options_of_lmt_plus_plus(project):
    set_params(options={"lmt++": {"rate_factor": 0.5}})
    factors = {name: own.rate_factor for name, own in open_project().options.items()}
    assert factors["no-llm"] == factors["fixed-weights"] == 0.5
    assert run_of("lmt++").training.rate == 0.5 * run_of("lmt++", step=1).training.rate


def test_a_rare_question_or_answer_leaves_nothing_in_what_is_carried(every_method, bank):
    found = run_of("lmt-recall", step=1)
    known = found.rows[0]
    rare = [
        *3 * [replace(known, question="Is this the scar of the patient in bed 4?")],
        replace(known, question="What organ is being operated on?", answer="zebra"),
    ]
    plain, with_rare = (
        replace(found, rows=[*found.rows, *more]).finished(bank) for more in ([], rare)
    )
    for name in ("router.gram", "router.sums", "questions"):
        assert torch.equal(state_of(plain)[name], state_of(with_rare)[name])
    heads = [load_student(checkpoint).analytic.heads for checkpoint in (plain, with_rare)]
    torch.testing.assert_close(heads[0], heads[1][..., :-1])
    assert not heads[1][..., -1].any()


def test_old_questions_are_rehearsed_on_new_images_from_the_last_students_store(every_method):
    found = run_of("lmt-recall")
    pairs, targets = found.rehearsal
    old = {row.question for step in (1, 2) for row in run_of("ft", step).rows}
    assert {pair.question for pair in pairs} <= old
    assert {pair.image_key for pair in pairs} == {row.image_key for row in found.rows}
    live = logits_of(load_student(found.parent), pairs, Features(found.features[0]))
    np.testing.assert_allclose(targets.logits, live, atol=1e-3)


def test_rehearsal_keeps_the_network_nearer_its_old_answers(every_method, bank):
    def distance(rehearsal):
        found = replace(
            run_of("lmt-recall", rehearsal=rehearsal, strength=1e-6),
            training=TrainSettings(epochs=15),
        )
        student = load_student(found.finished(bank))
        student.analytic = None
        torch.manual_seed(0)
        return StepDataset(found, student).rehearsal_loss(student, 200)

    assert distance(1.0) < distance(0) - 0.05
