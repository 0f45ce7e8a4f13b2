"""`cache-llm` by hand: its store, what it scores again, and what it refuses."""

import json
import shutil
import sys
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import xarray
import zarr
from helpers import (
    contents,
    edit_rows,
    flip_bit,
    noise_image,
    read_csv,
    rewrite_keeping_size_and_date,
    write_csv,
)
from projects import run, shell

from logitbank.cache import digests
from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.cache.values import inverse
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.defaults import RESNET
from logitbank.pipeline.runtime.model_files import ModelFiles
from logitbank.pipeline.teachers.row_scorers import PlainScorer
from logitbank.pipeline.teachers.vlm import VlmSpec

OUT = Path("out.zarr")


@pytest.fixture
def model(model_folder, tmp_path, monkeypatch):
    # The digests of files this new would not be remembered, and could not go stale.
    monkeypatch.setattr(digests, "SETTLED_NS", 0)
    return shutil.copytree(model_folder("idefics3"), tmp_path / "model")


@pytest.fixture
def cache(task, model, capsys):
    def counts(*options, model=model):
        assert run("cache-llm", task, "--model", model, "--out", OUT, "--json", *options) == 0
        return json.loads(capsys.readouterr().out)

    return counts


def test_the_store_holds_the_plain_scores_and_opens_in_zarr_and_xarray(cache, task, model):
    rows, answers = read_task(task).split("train"), read_task(task).answers()
    cells = len(rows) * len(answers)
    assert cache() == {"rows": len(rows), "labels": len(answers), "scored": cells, "reused": 0}

    group = zarr.open_group(OUT, mode="r")
    expected = PlainScorer(VlmSpec.find(str(model)).load().vlm).score(rows, answers)
    np.testing.assert_allclose(group["loss"][:], expected, rtol=0, atol=2e-3)
    np.testing.assert_array_equal(group["logits"][:], 1 / group["loss"][:])
    assert group["logits"].dtype == np.float32 and group.metadata.zarr_format == 3
    assert group["row"][:].tolist() == [row.key for row in rows]
    assert group.attrs["teacher"]["prompt"] == "Question: {question} Short answer:"
    assert (
        xarray.open_zarr(OUT).loss.sel(label=answers[1]).values.tolist()
        == group["loss"][:, 1].tolist()
    )
    assert str(task.parent).encode() not in b"".join(contents(OUT).values())


def test_a_certain_teacher_has_finite_logits():
    assert inverse(np.float32([0, 4])).tolist() == pytest.approx([1e6, 0.25])


def test_labels_are_scored_as_written(cache):
    Path("labels.txt").write_bytes(
        "\ufeffTissue_Manipulation \r\n\r\nKidney\r\nkidney\r\n".encode()
    )
    cache("--labels", "labels.txt")
    store = Store(OUT)
    assert store.labels == ["Tissue_Manipulation", "Kidney", "kidney"]
    assert len(set(store.read(store.keys[:1])[0])) == 3


def test_shuffled_and_renamed_rows_keep_their_own_logits(cache, task):
    cache()
    keys, before = Store(OUT).keys, zarr.open(OUT / "logits")[:]
    (task / "images").rename(task / "frames")
    edit_rows(task, lambda rows: [r | {"image": "frames" + r["image"][6:]} for r in rows[::-1]])
    shutil.rmtree(OUT)
    assert cache()["scored"] == 0
    np.testing.assert_array_equal(zarr.open(OUT / "logits")[:], before[::-1])
    np.testing.assert_array_equal(Store(OUT).read(keys), before)


def test_a_cached_run_does_not_import_torch(cache, task, model):
    cache()
    arguments = ["cache-llm", str(task), "--model", str(model), "--out", str(OUT)]
    script = (
        "import sys; sys.modules['torch'] = None; from logitbank.stages.app import main; main()"
    )
    assert " 0 scored" in shell([sys.executable, "-c", script, *arguments])


def test_other_image_bytes_cost_that_images_rows(cache, task):
    noise_image(task / "a.bmp", 0)
    edit_rows(task, lambda rows: [*rows, *(r | {"image": "a.bmp"} for r in rows[:2])])
    cache()
    flip_bit(task / "a.bmp")
    counts = cache()
    assert counts["scored"] == 2 * counts["labels"]


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("tokenizer_config.json", b'"<pad>"', b'"</s>" '),
        ("processor_config.json", b"0.5", b"0.4"),
        ("chat_template.jinja", b"{{ message.role }}", b"{{ message.role}} "),
        ("config.json", b"1e-06", b"1e-05"),
    ],
)
def test_other_model_settings_are_another_teacher(model, bank, file, old, new):
    before = VlmSpec.find(str(model), memo=bank).recipe
    rewrite_keeping_size_and_date(model / file, (model / file).read_bytes().replace(old, new))
    assert VlmSpec.find(str(model), memo=bank).recipe != before


def test_other_weights_prompt_or_precision_are_scored_again(cache, model):
    cache()
    assert cache("--prompt", "Say: {question} {}")["reused"] == 0
    assert cache("--precision", "bfloat16")["reused"] == 0
    (model / "eval_results.json").write_text("{}")
    assert cache(model=shutil.copytree(model, "copy"))["scored"] == 0
    flip_bit(model / "model.safetensors")
    assert cache()["reused"] == 0


def test_other_weights_under_the_same_hub_name_are_scored_again(
    cache, model, tmp_path, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--lab--teacher"

    def publish(commit):
        shutil.copytree(model, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)

    publish("a" * 40)
    cache(model="lab/teacher")
    publish("b" * 40)
    assert cache(model="lab/teacher")["scored"] == 0
    flip_bit(model / "model.safetensors")
    publish("c" * 40)
    assert cache(model="lab/teacher")["reused"] == 0


@pytest.mark.network
def test_a_hub_model_is_fingerprinted_without_its_weights(tmp_path, monkeypatch):
    downloaded = ModelFiles.find(RESNET).fetch()
    cached, no_weights = downloaded.parents[1], shutil.ignore_patterns("*.safetensors", "blobs")
    shutil.copytree(cached, tmp_path / "hub" / cached.name, ignore=no_weights)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    assert ModelFiles.find(RESNET).digests == ModelFiles.find(str(downloaded)).digests
    assert not list(tmp_path.rglob("*.safetensors"))


def test_unchanged_files_are_not_hashed_again(cache, monkeypatch):
    cache()
    monkeypatch.setattr(digests, "file_digest", lambda path: pytest.fail(f"hashed {path}"))
    assert cache()["scored"] == 0


def test_weights_that_change_during_a_run_are_refused(model):
    spec = VlmSpec.find(str(model))
    flip_bit(model / "model.safetensors")
    with pytest.raises(LogitbankError, match="not the file that this run started with"):
        spec.load()


def test_the_bank_can_be_named_by_option_or_environment(cache, monkeypatch):
    cache("--bank", "shared")
    shutil.rmtree(OUT)
    monkeypatch.setenv("LOGITBANK_BANK", "shared")
    assert cache()["scored"] == 0 and not Path(".logitbank").exists()


MISTAKES = {
    "is missing": lambda task, _: (task / "images/test-001.png").unlink(),
    "train-001.png is unreadable": lambda task, _: (task / "images/train-001.png").write_bytes(
        (task / "images/train-001.png").read_bytes()[:3000]
    ),
    "has no rows": lambda task, _: (task / "qa.csv").write_text("image,question,answer\n"),
    "is empty": lambda task, _: (task / "qa.csv").write_text(""),
    "has no train rows": lambda task, _: edit_rows(task, lambda rows: rows[-1:]),
    "no column named 'answer'": lambda task, _: write_csv(
        task / "qa.csv", [{"image": "a", "question": "b"}]
    ),
    "is not a folder, and the Hugging Face hub": lambda _, model: shutil.rmtree(model),
    "has no model.safetensors": lambda _, model: (model / "model.safetensors").unlink(),
    "transformers cannot load": lambda _, model: (model / "model.safetensors").write_text("cut"),
    "has no image processor": lambda _, model: (model / "processor_config.json").unlink(),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named_and_overwrites_nothing(cache, task, model, capsys, cause):
    cache()
    before = contents(OUT)
    MISTAKES[cause](task, model)
    assert run("cache-llm", task, "--model", model, "--out", OUT, "--prompt", "{question}") == 1
    assert cause in capsys.readouterr().err
    assert contents(OUT) == before


@pytest.mark.parametrize("kind", ["folder", "file", "zarr", "same names"])
def test_out_never_replaces_what_is_not_a_store(task, model, capsys, kind):
    out = Path("mine/out")
    if kind == "zarr":
        zarr.create_group(out, attributes={"format": "our lab's"}).create_array(
            "logits", data=np.ones((2, 2))
        )
    else:
        file = {"folder": out / "thesis.tex", "file": out, "same names": out / "loss/plot.png"}[
            kind
        ]
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    before = contents(Path("mine"))
    assert run("cache-llm", task, "--model", model, "--out", out) == 1
    assert "Choose another path" in capsys.readouterr().err
    assert contents(Path("mine")) == before and not Path(".logitbank/cells").exists()


def test_inspect_gives_the_teachers_accuracy_and_favourites(cache, task, capsys):
    cache()
    assert run("verify", OUT) == 0 and run("inspect", OUT) == 0
    capsys.readouterr()
    assert run("inspect", OUT, "--json") == 0
    about, group = json.loads(capsys.readouterr().out), zarr.open_group(OUT)
    best = group["label"][:][group["loss"][:].argmin(1)].tolist()
    truth = [r["answer"] for r in read_csv(task / "qa.csv") if r["split"] == "train"]
    assert about["accuracy"] == np.mean(np.array(best) == truth)
    favourite, share = next(iter(about["favourites"].items()))
    assert share == max(map(best.count, best)) / len(best) == best.count(favourite) / len(best)
    assert about["entropy"]["negative"] < 0.99 < about["entropy"]["inverse"] <= 1.0001
    flip_bit(OUT / "logits" / "c.0.0")
    assert run("verify", OUT) == 1 and "logits/c.0.0" in capsys.readouterr().err


def test_instructblip_needs_its_second_tokenizer(model_folder):
    shutil.copytree(model_folder("instructblip"), "copy", ignore=shutil.ignore_patterns("qformer*"))
    with pytest.raises(LogitbankError, match="no folder qformer_tokenizer"):
        VlmSpec.find("copy")
