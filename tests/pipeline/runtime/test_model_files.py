"""A model's fingerprint covers every file that is loaded, and its files stay in its folder."""

import json
import shutil
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import flip_bit
from huggingface_hub.errors import RemoteEntryNotFoundError
from projects import run
from safetensors.torch import load_file, save_file

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.api import cache_llm, read_task
from logitbank.pipeline.runtime import hub
from logitbank.pipeline.runtime.model_files import ModelFiles
from logitbank.pipeline.runtime.model_folder import ADAPTER_WEIGHTS, WEIGHTS, WEIGHTS_INDEX
from logitbank.pipeline.runtime.pretrained import load_model
from logitbank.pipeline.teachers.encoders import EncoderSpec, include_encoder
from logitbank.pipeline.teachers.vlm import VlmSpec


@pytest.fixture
def model(model_folder, tmp_path):
    return shutil.copytree(model_folder("idefics3"), tmp_path / "model")


def digests(model):
    return ModelFiles.find(str(model)).digests


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def add_adapter(model, seed):
    torch.manual_seed(seed)
    base = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.from_pretrained(model)
    )
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(model)
    edit(model / "adapter_config.json", base_model_name_or_path=str(model / "another base"))


def test_an_adapter_beside_full_weights_is_applied_and_fingerprinted(model, task):
    def scores(bank="bank"):
        store = cache_llm(read_task(task).rows[:2], ["yes"], model, f"{bank}.zarr", bank=bank)
        return store.read(store.keys, array="loss")

    plain = scores()
    add_adapter(model, 0)
    first, before = scores(), digests(model)
    add_adapter(model, 1)
    second = scores()
    assert min(abs(first - plain).max(), abs(second - first).max()) > 1e-2
    np.testing.assert_array_equal(second, scores("fresh"))

    # A tuned model of version 0.1.0 lists its base without the adapter's weights.
    files = ModelFiles.find(str(model))
    assert not files.matches(before)
    del before[ADAPTER_WEIGHTS]
    assert files.matches(before)
    del before["adapter_config.json"]
    assert not files.matches(before)


def test_an_adapter_is_not_unpickled_and_hides_no_missing_weight(model):
    add_adapter(model, 0)
    weights = load_file(model / WEIGHTS)
    del weights[next(name for name in weights if "down_proj" in name)]
    save_file(weights, model / WEIGHTS)
    with pytest.raises(LogitbankError, match="lacks 1 of the model's weights"):
        VlmSpec.find(str(model)).load()
    (model / ADAPTER_WEIGHTS).rename(model / "adapter_model.bin")
    with pytest.raises(LogitbankError, match="must be safetensors"):
        digests(model)


def test_a_hub_models_adapter_is_fingerprinted_before_it_is_downloaded(model, monkeypatch):
    add_adapter(model, 0)
    expected = digests(model)
    (model / ADAPTER_WEIGHTS).unlink()
    monkeypatch.setattr(hub, "download", lambda *_: model)
    monkeypatch.setattr(hub, "published_digest", lambda name, revision, file: expected[file])
    assert digests("lab/teacher") == expected


@pytest.mark.parametrize(
    ("settings", "changes", "original", "read"),
    [
        ("config.json", {"transformers_weights": "w/b.safetensors"}, WEIGHTS, "w/b.safetensors"),
        ("config.json", {"configuration_files": ["config.4.json"]}, "config.json", "config.4.json"),
        (
            "tokenizer_config.json",
            {"fast_tokenizer_files": ["tokenizer.4.json"]},
            "tokenizer.json",
            "tokenizer.4.json",
        ),
    ],
)
def test_a_file_is_fingerprinted_once_the_settings_name_it(
    model, settings, changes, original, read
):
    before = digests(model)
    (model / read).parent.mkdir(exist_ok=True)
    shutil.copyfile(model / original, model / read)
    assert digests(model) == before
    edit(model / settings, **changes)
    before = digests(model)
    VlmSpec.find(str(model)).load()
    flip_bit(model / read)
    assert digests(model) != before


def test_the_loader_sees_the_fingerprinted_files_and_no_others(model):
    for stray in (ADAPTER_WEIGHTS, "pytorch_model.bin", "notes.json"):
        (model / stray).write_text("{}")
    seen = []

    class Spy:
        def from_pretrained(view, **_):
            seen.extend(path.name for path in view.iterdir())
            raise OSError(f"nothing in {view}")

    with pytest.raises(LogitbankError, match=f"nothing in {model}"):
        load_model(Spy, model)
    assert sorted(seen) == sorted(digests(model)) and ADAPTER_WEIGHTS not in seen


def test_a_file_that_appears_during_a_run_is_refused(model):
    files = ModelFiles.find(str(model))
    add_adapter(model, 0)
    with pytest.raises(LogitbankError, match="not the file that this run started with"):
        files.fetch()


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors"])
def test_a_name_cannot_leave_its_folder(model, tmp_path, name):
    name = name.format(tmp_path)
    (model / WEIGHTS).rename(tmp_path / "outside.safetensors")
    (model / WEIGHTS_INDEX).write_text(json.dumps({"weight_map": {"weight": name}}))
    encoder = {"kind": "encoder", "name": "a/b", "revision": None, "files": {name: ""}, "grid": 2}
    for attempt in (
        lambda: digests(model),
        lambda: include_encoder(Path("student"), encoder, str(model)),
        lambda: EncoderSpec.saved_with(Path("student"), encoder),
        lambda: EncoderSpec.saved_with(Path("student"), encoder | {"files": {}, "revision": name}),
    ):
        with pytest.raises(LogitbankError, match="not inside its folder"):
            attempt()


def test_a_hub_model_without_safetensors_is_not_taken_for_a_fault_of_the_network(monkeypatch):
    def absent(_):
        raise RemoteEntryNotFoundError("404", response=mock.MagicMock())

    with pytest.raises(LogitbankError, match="Check the network"):
        hub.published_digest("lab/deit", "main", WEIGHTS)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", absent)
    with pytest.raises(LogitbankError, match=r"has no model.safetensors.*save_pretrained"):
        hub.published_digest("lab/deit", "main", WEIGHTS)


@pytest.fixture
def gated_hub(monkeypatch):
    """A hub that lists a model's files for anyone, and gives none, as it does for a gated model."""
    said = "Access to model lab/locked is restricted. You must have access to it."

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_open, listed = self.path.startswith("/api/"), "config.json"
            about = {"id": "lab/locked", "sha": 40 * "a", "siblings": [{"rfilename": listed}]}
            tree = [{"type": "file", "path": listed, "size": 2, "oid": 40 * "b"}]
            body = json.dumps(tree if "/tree/" in self.path else about).encode() if is_open else b""
            self.send_response(200 if is_open else 401)
            if not is_open:
                self.send_header("X-Error-Code", "GatedRepo")
                self.send_header("X-Error-Message", said)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in (settings | {"HF_HUB_CACHE": str(Path("hub").resolve())}).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield
        server.shutdown()


@pytest.mark.parametrize("has_readme", [False, True])
def test_a_gated_model_is_called_gated(gated_hub, has_readme):
    if has_readme:
        snapshot = Path("hub/models--lab--locked/snapshots", 40 * "a")
        snapshot.mkdir(parents=True)
        (snapshot / "README.md").touch()
    for ask in (ModelFiles.find, lambda name: hub.published_digest(name, "main", WEIGHTS)):
        with pytest.raises(LogitbankError, match=r"restricted.*It is gated: accept.*HF_TOKEN"):
            ask("lab/locked")


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        ("open_clip_config.json", {"model_cfg": {}}, "describes no image tower"),
        ("config.json", {"layers": 3}, "has no model_type in its config.json"),
    ],
)
def test_a_model_of_no_known_library_is_refused_as_that(
    task, capsys, monkeypatch, file, settings, cause, on_hub
):
    (folder := Path("saved").resolve()).mkdir()
    (folder / file).write_text(json.dumps(settings))

    def download(name, revision, patterns):
        assert any(fnmatch(file, pattern) for pattern in patterns)
        return folder

    monkeypatch.setattr(hub, "download", download)
    for command, option in {"cache-features": "--encoder", "cache-llm": "--model"}.items():
        assert run(command, task, option, "lab/saved" if on_hub else folder, "--out", "out") == 1
        assert cause in " ".join(capsys.readouterr().err.split())


def test_a_model_that_is_saved_for_open_clip_as_well_is_loaded(model):
    (model / "open_clip_config.json").write_text("{}")
    assert ModelFiles.find(str(model)).config["model_type"] == "idefics3"


def test_offline_the_cache_that_from_pretrained_filled_is_enough(model, monkeypatch, tmp_path):
    trees = pytest.importorskip("huggingface_hub._tree_cache")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    home, commit = tmp_path / "models--lab--teacher", 40 * "a"
    snapshot = shutil.copytree(model, home / "snapshots" / commit)
    listed = [*(file.name for file in model.iterdir()), "pytorch_model.bin.index.json"]
    entry = trees.TreeCacheEntry(size=1, blob_id=commit)
    trees.write_tree_cache(str(home), commit, dict.fromkeys(listed, entry))
    spec = VlmSpec.find(f"lab/teacher@{commit}")
    assert spec.files.digests == digests(model) and spec.load()
    (snapshot / "chat_template.jinja").unlink()
    with pytest.raises(LogitbankError, match=r"lacks files.*chat_template"):
        VlmSpec.find(f"lab/teacher@{commit}")
