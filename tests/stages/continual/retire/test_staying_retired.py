"""A retirement is recorded, covers what was made by hand, can be checked, and is not undone."""

import contextlib
import json
import re
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from helpers import (
    REPOSITORY,
    contents,
    edit_rows,
    holding,
    list_unlabelled,
    read_csv,
    replace_images,
    training_keys,
)
from projects import commit_all, run, run_dvc, set_params, shell

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.files import remove, write_bytes
from logitbank.cache.store import Store
from logitbank.pipeline.api import Model
from logitbank.pipeline.data.task import origin, read_task
from logitbank.stages.project.params import load_yaml

STUDENT = "work/step-2/models/lmt++/seed-0"
BY_HAND = ["row.png", "row.pdf", "row.svg", "answers.csv", "b.h5", "b.zarr"]
BY_HAND += ["review.html", "work/step-2/test/explain-1.png", "prepared"]


@pytest.fixture(scope="module")
def retired_project(small_project, tmp_path_factory, model_folder):
    """`b` is retired after an experiment and much work by hand. `before` is a copy from then."""
    top = tmp_path_factory.mktemp("retired")
    root, encoder = shutil.copytree(small_project, top / "project"), model_folder("resnet")
    remove(root / ".logitbank/projects")
    with contextlib.chdir(root), mock.patch("logitbank.cache.digests.SETTLED_NS", 0):
        commit_all(".")
        assert run_dvc("exp", "run", "--name", "older", "-S", "train.epochs=1") == 0
        shell("git reset --hard")
        assert run_dvc("checkout", "--force") == 0 and run("survey") == 0
        for picture in BY_HAND[:3]:
            assert run("explain", "--step", 2, "--out", picture) == 0
        assert run("explain", "--split", "test") == 0
        assert (
            run("review", "--out", "review.html") == run("review", "--out", top / "far.html") == 0
        )
        for task, out in (("b", "answers.csv"), ("b", "noted.csv"), ("a", "of-a.csv")):
            assert run("predict", STUDENT, task, "--out", out) == 0
        with Path("noted.csv").open("a") as table:
            table.write("a line of my own\n")
        features = "cache-features", "b", "--encoder", encoder, "--grid", 2, "--out"
        assert run(*features, "b.h5") == run(*features, top / "out.h5", "--bank", top / "bank") == 0
        teaching = "--student", STUDENT, "--features", "b.h5", "--out", "b.zarr"
        assert run("cache-teacher", "b", *teaching) == run("prepare", "b", "--out", "prepared") == 0
        with contextlib.chdir(Bank(top / "elsewhere/.logitbank").root.parent):
            assert run("predict", root / STUDENT, root / "b", "--out", root / "from-afar.csv") == 0
        shutil.copytree(root, top / "before")
        traces, files = training_keys("b"), contents(Path("b"))
        assert holding(traces, top / "bank") and holding(traces, top / "elsewhere")
        with contextlib.redirect_stdout((top / "said.txt").open("w", buffering=1)):
            assert run("retire", "b", "--yes") == 0
        assert contents(Path("b")) == files
        shutil.move("noted.csv", top)
        shutil.move(top / "out.h5", top / "moved.h5")
    return SimpleNamespace(top=top, root=root, before=top / "before", traces=traces)


@pytest.fixture
def retired(retired_project, tmp_path, monkeypatch):
    """It is put back at the same path after each test, as origins go by the task's path."""
    root = retired_project.root
    saved = shutil.copytree(root, tmp_path / "saved")
    monkeypatch.chdir(root)
    yield retired_project
    monkeypatch.undo()
    remove(root)
    shutil.move(saved, root)


def plant(retired, path):
    """Put a file or a folder back as it was before the retirement."""
    Path(path).parent.mkdir(exist_ok=True)
    copy = shutil.copytree if (retired.before / path).is_dir() else shutil.copy
    copy(retired.before / path, path)


def check(capsys, *options, task="b"):
    """The status and the words of `retire --check`, which must leave every byte as it is."""
    before = contents(Path())
    capsys.readouterr()
    status = run("retire", task, "--check", *options)
    assert contents(Path()) == before
    return status, "".join(capsys.readouterr())


def test_outputs_go_if_they_are_as_written_and_are_named_otherwise(retired):
    said = (retired.top / "said.txt").read_text()
    for name in (*BY_HAND, "from-afar.csv"):
        assert f"  {name} (" in said and not Path(name).exists()
    assert holding(retired.traces, ".", retired.top / "bank", retired.top / "elsewhere") == []
    assert "noted.csv was made from it, and has been changed since" in said
    assert f"{retired.top}/out.h5 was made from it, and lies outside the project" in said
    assert Path("of-a.csv").exists() and "of-a.csv" not in said


def test_the_record_is_dated_and_holds_nothing_of_a_patient(retired):
    text = Path("retirements.json").read_text()
    (entry,) = json.loads(text)["retirements"]
    assert datetime.now(UTC) - datetime.fromisoformat(entry["date"]) < timedelta(hours=1)
    rows = read_task("b").split("train")
    assert (entry["task"], entry["retired"]) == ("b", "training")
    assert entry["removed"]["rows_of_the_task"] == len(rows)
    assert entry["removed"]["files_and_folders_in_the_project"] == len(BY_HAND) + 3  # with far.html
    assert entry["files_named_for_you_to_delete"] == 2
    assert "AUC of 0.94 to 0.998" in entry["risk"] and "test rows" in " ".join(entry["stays"])
    assert "lower for `ft`" in entry["risk"]
    assert not re.search(r"[0-9a-f]{32}|\.(png|csv|h5)", text)
    assert not any(row.question in text for row in rows)


def test_the_check_finds_each_planted_leftover_though_the_images_are_gone(retired, capsys):
    assert check(capsys)[0] == 0
    assert "a is not retired" in check(capsys, task="a")[1]
    remove(Path("b"))
    remove(Path(".dvc/tmp"))
    status, said = check(capsys)
    assert status == 0 and "nothing made from the training rows of b was found" in said

    def gone(pattern):
        paths = (path.relative_to(retired.before) for path in retired.before.glob(pattern))
        return [path for path in paths if not path.exists()]

    memo = Bank(read_only=True).memo(Path("b")).relative_to(Path.cwd())
    # Each with what is then named.
    plants = {
        "work/step-2/train": gone("work/step-2/train"),
        ".dvc/cache/files/md5": gone(".dvc/cache/files/md5/*/*"),
        ".logitbank holds": gone(".logitbank/cells/*/*.safetensors")[:1],
        memo.name: [memo],
        **{name: [Path(name)] for name in BY_HAND[:-1]},
    }
    for named, paths in plants.items():
        for path in paths:
            plant(retired, path)
        status, said = check(capsys)
        assert status == 1 and named in said, named
        for path in paths:
            remove(path)

    for memo in (memos := [Bank().memo(Path("b/sequences")), Bank().memo(Path("b"), "any kind")]):
        write_bytes(memo, b"{}")
    for name in ("lock", "features.h5"):
        write_bytes(Path(".logitbank/.predict.x.partial", name), b"")
    shutil.copytree(retired.before / ".logitbank", "notebooks/.logitbank")
    remove(Path("notebooks/.logitbank/projects"))
    shutil.copy(retired.before / "answers.csv", "mine.csv")
    said = check(capsys)[1]
    assert ".predict.x.partial holds" in said and "notebooks/.logitbank holds" in said
    assert all(memo.name in said for memo in memos) and "mine.csv is a copy of an" in said
    assert run("retire", "b", "--yes") == 0 and holding(retired.traces, ".") == []
    assert check(capsys)[0] == 1 and check(capsys, "--leave", "mine.csv")[0] == 0


def test_outputs_that_no_note_has_are_named_and_never_removed(retired, capsys):
    """As an earlier release or a Python program leaves them."""
    unnoted = [*BY_HAND[:-1], "of-a.csv"]
    for name in BY_HAND[:-1]:
        plant(retired, name)
    remove(Path(".provenance"))
    shutil.copy("results/figures/" + next(Path("results/figures").iterdir()).name, ".")
    assert run("retire", "b", "--yes") == 0 and all(Path(name).exists() for name in unnoted)
    for _ in ("with the images", "without"):
        status, said = check(capsys)
        assert status == 1 and set(re.findall(r"^  (\S+\.\w+) ", said, re.M)) == set(BY_HAND[:-1])
        remove(Path("b"))


def test_the_check_looks_in_gits_history_and_at_what_the_user_gave_to_dvc(retired, capsys):
    assert run_dvc("add", "b") == 0
    shell("git add --force b/images/train-000.png && git commit -qm test && rm -r b/images")
    status, said = check(capsys)
    assert status == 1 and "such as b/images/train-000.png" in said
    assert "/b has a copy in DVC's cache" in said


def test_the_check_works_on_a_task_that_an_earlier_release_retired(tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(REPOSITORY / "tests/fixtures/v2/project.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    shell("git init --quiet")
    status, said = check(capsys)
    assert "It has no dated record" in said and status == 0
    shutil.copytree("work/step-1/train", "work/step-2/train")
    assert "work/step-2/train holds some of its data" in check(capsys)[1]


@pytest.mark.parametrize("how", ["dvc exp apply", "git checkout", "git stash", "git reset"])
def test_older_files_do_not_undo_a_retirement(retired, capsys, how):
    params, students = Path("params.yaml").read_text(), contents(Path(STUDENT))
    if how == "dvc exp apply":
        run_dvc("exp", "apply", "older")
        assert load_yaml(Path("params.yaml"))["train"]["epochs"] == 1
    elif how == "git checkout":
        commit_all(".")
        shell("git checkout HEAD~1")
    else:
        shell({"git stash": "git stash -u", "git reset": "git reset --hard"}[how])
    assert "retired" not in load_yaml(Path("params.yaml"))["tasks"][1]
    assert run_dvc("repro") != 0
    for command in (
        ["prepare", "--step", 2],
        ["plan"],
        ["gc", "--yes"],
        ["retire", "b", "--check"],
    ):
        capsys.readouterr()
        assert run(*command) == 1
        assert "b is retired, but params.yaml is from before" in capsys.readouterr().err
    assert holding(retired.traces, ".") == []
    if how == "dvc exp apply":
        with Path("dvc.yaml").open("a") as graph:
            graph.write("# A line of my own\n")
        edited = {name: Path(name).read_text() for name in ("dvc.yaml", "params.yaml")}
        assert run("retire", "b", "--yes") == 0
        assert {name: Path(".provenance/replaced", name).read_text() for name in edited} == edited
        assert Path("params.yaml").read_text() == params and contents(Path(STUDENT)) == students
        assert run_dvc("repro") == 0 and check(capsys)[0] == 0


def test_a_renamed_task_in_older_params_is_the_same_task(retired, capsys):
    a, b = load_yaml(Path("params.yaml"))["tasks"]
    set_params(tasks=[a, {"name": "older name", "path": b["path"]}])
    assert run("survey") == 1 and "The task b is retired, but" in capsys.readouterr().err


def test_no_command_makes_its_data_again_but_its_folder_can_be_reused(retired, capsys):
    for command in (["predict", STUDENT, "b", "--out", "p.csv"], ["add-task", "b"]):
        assert run(*command) == 1 and "still holds the task b" in capsys.readouterr().err
    assert run("predict", STUDENT, "b", "--split", "test", "--out", "p.csv") == 0
    assert holding(retired.traces, ".") == [] and check(capsys)[0] == 0
    replace_images("b", 1, "*")
    assert run("add-task", "b") == 0 and run("survey") == run("prepare", "--step", 3) == 0
    assert run("cache-features", "--step", 3) == 0 and check(capsys)[0] == 0


def test_retiring_again_spares_an_output_of_other_images_in_its_folder(retired, capsys):
    replace_images("b", 1, "*")
    assert run("predict", STUDENT, "b", "--out", "new.csv") == 0 and run_dvc("add", "new.csv") == 0
    table = Path("new.csv").read_bytes()
    assert run("retire", "b", "--yes") == 0 and Path("new.csv").read_bytes() == table
    assert "new.csv was made from its folder, which may have held" in capsys.readouterr().out
    Path("new.csv").unlink()
    assert run_dvc("checkout", "new.csv") == 0 and Path("new.csv").read_bytes() == table


def test_the_held_out_rows_go_from_every_cached_table_of_predictions(retired, capsys):
    table = Path("results/predictions.csv").read_bytes()
    write_bytes(cached := Path(".dvc/cache/files/md5/00", "0" * 30), table)
    assert run("retire", "b", "--held-out", "--yes") == 0 and not cached.exists()
    assert run_dvc("repro") == 0 and check(capsys)[0] == 0
    write_bytes(Path("results/predictions.csv"), table)
    assert "results/predictions.csv holds some of its data" in check(capsys)[1]


def test_a_reused_out_does_not_give_its_rows_to_the_next_task(retired, model_folder):
    for name in ("b.h5", "b.zarr"):
        plant(retired, name)
    old = {*Features("b.h5").keys, *Store("b.zarr").keys}
    encoder, bank = ("--encoder", model_folder("resnet"), "--grid", 2), ("--bank", "new")
    assert run("cache-features", "a", *encoder, "--out", "b.h5", *bank) == 0
    teaching = "--student", STUDENT, "--features", "b.h5", "--out", "b.zarr"
    assert run("cache-teacher", "a", *teaching, *bank) == 0
    shards = [shard for partition in Bank("new").partitions() for shard in partition.shards()]
    assert origin(Path("a"), "train") in {shard.origin for shard in shards}
    assert old.isdisjoint(key.decode() for shard in shards for key in shard.keys)


def test_predict_answers_unlabelled_frames_and_starts_no_bank(
    small_project, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    task = shutil.copytree(small_project / "a", Path("cases"))
    blank = {"split": "unlabelled", "answer": ""}
    edit_rows(task, lambda rows: [r | blank if r["split"] == "val" else r for r in rows])
    list_unlabelled(task)
    assert run("predict", small_project / STUDENT, task, "--out", "p.csv") == 0
    asked = [(row["image"], row["question"]) for row in read_csv(task / "qa.csv")]
    assert [(row["image"], row["question"]) for row in read_csv(Path("p.csv"))] == asked
    assert "2 of the unlabelled frames, such as more/a.png, have no" in capsys.readouterr().err
    model = Model(small_project / STUDENT)
    assert list(model.predict(read_task(task)).image) == [image for image, _ in asked]
    with pytest.raises(LogitbankError, match=r"more/a\.png has no question"):
        model.predict(read_task(task).unlabelled)
    edit_rows(task, lambda rows: [row | blank for row in rows])
    assert run("predict", small_project / STUDENT, task, "--out", "p.csv") == 0
    assert len(read_csv(Path("p.csv"))) == len(asked)
    assert sorted(path.name for path in Path().iterdir()) == ["cases", "p.csv"]


def test_a_file_of_the_users_is_neither_drawn_over_nor_removed(small, capsys):
    image = Path(shutil.copy("a/images/test-000.png", "figure.png"))
    assert run("explain", "--step", 2, "--out", image) == 1
    assert "figure.png exists and is not a picture that `explain` drew" in capsys.readouterr().err
    assert run("prepare", "b", "--out", "prepared") == 0
    Path("prepared/notes.txt").write_text("mine")
    assert run("prepare", "b", "--out", "prepared") == 0
    features = "--features", "work/step-2/train/features/features.h5"
    assert run("cache-teacher", "b", "--student", STUDENT, *features, "--out", "b.zarr") == 0
    assert run("predict", STUDENT, "b", "--out", "moved/answers.csv") == 0
    Path("moved").symlink_to(shutil.move("moved", small.root.parent))
    a, b = load_yaml(Path("params.yaml"))["tasks"]
    set_params(tasks=[a, b | {"other_teachers": ["b.zarr"]}])
    assert run_dvc("repro") == 0 and run("retire", "b", "--yes") == 0
    said = capsys.readouterr().out
    assert "prepared was made from it, and has been changed since" in said
    assert "b.zarr was made from it, and params.yaml names it as a teacher" in said
    assert "moved/answers.csv was made from it, and lies outside the project" in said
    assert Path("moved/answers.csv").exists()
    assert Path("prepared/notes.txt").exists() and Path("b.zarr").exists()
    assert image.read_bytes() == Path("a/images/test-000.png").read_bytes()


def test_a_page_of_frames_goes_wherever_it_is_and_is_not_made_again(retired, capsys):
    assert not (retired.top / "far.html").exists()
    page = (retired.before / "review.html").read_bytes()
    Path("copy.html").write_bytes(page)
    Path("saved.html").write_bytes(page + b"<!-- as a browser saves it -->")
    status, said = check(capsys)
    assert status == 1 and "copy.html is a copy" in said and "saved.html may have been" in said
    Path("copy.html").unlink(), Path("saved.html").unlink()
    assert run("explain", "--split", "test") == 1 and "b is retired" in capsys.readouterr().err
    assert run("review") == 0 and "b is retired, so its frames" in capsys.readouterr().out
    assert "--task b" not in Path("work/review.html").read_text() and check(capsys)[0] == 0
