"""`init`, and the project that it writes."""

import contextlib
from pathlib import Path

import pytest
from helpers import REPOSITORY, contents, edit_rows, make_task, read_csv
from projects import model, run, run_stages, set_params, shell

from logitbank.pipeline import defaults
from logitbank.pipeline.report import lvlm as lvlm
from logitbank.stages.kinds import open_project
from logitbank.stages.project.params import load_yaml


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


def test_the_lvlm_papers_preset_opens(task):
    assert run("init", "paper", "--preset", "lvlm-paper", "--task", task) == 0
    with contextlib.chdir("paper"):
        params = open_project().params
    assert (params.tuning.rank, params.tuning.rate, params.grounding.width) == (64, 1e-5, 768)


def test_init_keeps_odd_names_as_text_and_images_out_of_git(tmp_path):
    names = ["no", "a: b #c", "${x} 'é' [1]"]
    tasks = [make_task(tmp_path / "p" / name, train=1) for name in names]
    tasks.append(make_task(tmp_path / "elsewhere" / "no", train=1))
    assert (
        run("init", "p", *(w for t in tasks for w in ("--task", t)), "--seed", 3, "--method", "ft")
        == 0
    )
    params = open_project(Path("p")).params
    assert [task.name for task in params.tasks] == [*names, "no-4"]
    assert (params.seeds, params.methods) == ([3], ["ft"])
    assert ".png" not in shell("git status --porcelain -uall", "p")
    assert shell("dvc config core.analytics", "p").lower() == "false\n"
    assert "train-student-4" in shell("dvc stage list", "p")


def test_the_default_teacher_is_fitted_on_the_students_encoder_unless_one_is_named(
    task, model_folder
):
    assert run("init", "p", "--task", task) == 0
    params = open_project(Path("p")).params
    assert params.teacher.model == params.features.encoder == defaults.DINOV2
    assert params.methods[:2] == ["lmt-rehearse", "lmt++"]
    # The demo's teacher has settings for its heads, which a VLM must not inherit.
    assert run("init", "demo", "--teacher", model_folder("idefics3")) == 0
    teacher = open_project(Path("demo")).params.teacher
    assert (Path(teacher.model).name, teacher.fitted) == ("idefics3", None)


@pytest.mark.parametrize(
    ("given", "heads"),
    [
        ([], (defaults.GRID, None)),
        (["features.grid=6", "features.size=112"], (6, 112)),
        (["teacher.fitted.grid=3"], (3, None)),
        (["features.tuned_blocks=2"], None),
        (["teacher.model=a/vlm"], None),
        (["tasks.0.teacher=a/vlm"], None),
    ],
)
def test_the_default_teacher_takes_the_students_features(task, given, heads):
    assert run("init", "p", "--task", task, *(f"--set={setting}" for setting in given)) == 0
    params = open_project(Path("p")).params
    fitted = params.teachers_of(params.tasks[0])[0].fitted
    assert (fitted and (fitted.grid, fitted.size)) == heads


def test_paper_small_has_the_papers_methods_and_loss(task):
    for preset in ("paper", "paper-small"):
        assert run("init", preset, "--preset", preset, "--task", task) == 0
    paper, small = (open_project(Path(preset)) for preset in ("paper", "paper-small"))
    assert small.params.methods == ["lmt-rehearse", *paper.params.methods]
    assert small.params.distill == paper.params.distill
    assert small.options["lmt++"] == paper.options["lmt++"]
    assert (small.params.student.kind, small.params.teacher.model) == ("light", defaults.DINOV2)


@pytest.mark.parametrize("mine", ["params.yaml", "results/table.csv", "work/draft.txt"])
def test_init_overwrites_nothing(mine):
    Path("p", mine).parent.mkdir(parents=True)
    Path("p", mine).write_text("mine")
    assert run("init", "p") == 1
    assert contents(Path("p")) == {Path(mine): b"mine"}


def test_the_repository_is_the_demo_that_init_writes():
    assert run("init", "p") == 0
    for name in ("params.yaml", "dvc.yaml", ".dvc/config"):
        assert Path("p", name).read_text() == (REPOSITORY / name).read_text()


def test_free_text_gets_its_own_student_and_set_has_the_last_word(task):
    def written(folder, *options):
        assert run("init", folder, "--task", task, *options) == 0
        params = load_yaml(Path(folder, "params.yaml"))
        assert params["tasks"][0]["path"] == "../task"
        return params["student"]["kind"], params["train"]["weight_decay"]

    assert written("few") == ("pooling", 0)
    many = [{"question": f"What is {n}?", "answer": f"thing {n}"} for n in range(201)]
    edit_rows(task, lambda rows: rows + [rows[0] | own for own in many])
    assert written("many") == ("pooling-standardised", 0.3)
    assert written("set", "--set", "train.weight_decay=0.1") == ("pooling-standardised", 0.1)


def test_the_options_of_a_control_an_ablation_and_an_unlisted_method_are_kept(task):
    given = ["no-llm.rate_factor=0.77", "ds-only.distill.alpha=0.33", "er.buffer=9"]
    methods = "--method", "lmt++", "--method", "no-llm", "--method", "ds-only"
    assert run("init", "p", "--task", task, *methods, *(f"--set=options.{s}" for s in given)) == 0
    options = open_project(Path("p")).options
    assert options["no-llm"].rate_factor == 0.77 != options["lmt++"].rate_factor
    assert (options["ds-only"].distill["alpha"], options["er"].buffer) == (0.33, 9)


def test_a_model_that_is_set_in_the_demo_does_not_inherit_its_heads():
    assert run("init", "p", "--set", "teacher.model=a/vlm") == 0
    params = open_project(Path("p")).params
    assert params.teacher.fitted is None and params.transfer.teachers[0].fitted.size == 128
    given = "transfer.teachers.0.fitted.grid=3", "transfer.teachers.0.model=a/vlm"
    assert run("init", "q", *(f"--set={setting}" for setting in given)) == 0
    fitted = open_project(Path("q")).params.transfer.teachers[0].fitted
    assert (fitted.grid, fitted.size) == (3, None)
