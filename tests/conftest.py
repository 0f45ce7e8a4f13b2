import contextlib
import functools
import gc
import json
import logging
import os
import shutil
import sysconfig
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import tiny_models
import torch
from helpers import KEY, REPOSITORY, KnownTeacher, edit_rows, list_unlabelled, make_task
from projects import (
    RECALLING,
    REHEARSING,
    SMALL_HEADS,
    commit_all,
    parse_yaml_once,
    repro,
    run,
    run_dvc,
    run_stages,
    set_params,
    shell,
    shrink,
    start_project,
)

from logitbank.cache.bank import Bank
from logitbank.pipeline.generation import client
from logitbank.pipeline.lvlm.cached_generator import CachedGenerator
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.report import figures
from logitbank.pipeline.runtime import engine
from logitbank.pipeline.scoring.fill import Agreement

# A test that uses one of these fixtures, however indirectly, gets the marker.
MARKED_FIXTURES = {
    "slow": {
        *("finished_project", "finished_lvlm_project", "small_project", "small_lvlm_project"),
        *(
            "two_steps",
            "transfer_project",
            "checkout",
            "released",
            "scheduler",
            "importable_helpers",
        ),
    },
    "network": {"checkout", "released"},
}
RENDER = figures._drawn
LONGEST = "test_the_readme_gets_a_newcomer_to_the_demo_and_to_their_own_data"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for marker, fixtures in MARKED_FIXTURES.items():
            if fixtures.intersection(item.fixturenames):
                item.add_marker(marker)
    # Short tests last, so that no process is left to finish a long one alone.
    items.sort(key=lambda item: (item.name != LONGEST, not item.get_closest_marker("slow")))


@pytest.fixture(autouse=True)
def no_hub_unless_marked(request, tmp_path_factory, monkeypatch):
    """So that a test which lacks the marker `network` fails on every machine."""
    if not request.node.get_closest_marker("network"):
        empty = str(tmp_path_factory.getbasetemp() / "no-hub")
        for name, value in {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": empty}.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setattr(huggingface_hub.constants, name, value)


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
        patch.setenv("DVC_NO_ANALYTICS", "1")
        patch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path_factory.mktemp("dvc")))
        graphs = tmp_path_factory.mktemp("graphs")
        patch.setattr(engine, "graphs_folder", lambda: graphs)
        for role in ("AUTHOR", "COMMITTER"):
            patch.setenv(f"GIT_{role}_NAME", "test")
            patch.setenv(f"GIT_{role}_EMAIL", "test@example.com")
        for name in ("LOGITBANK_BANK", "DVC_ROOT"):
            patch.delenv(name, raising=False)
        for module in ("dvc.utils.serialize", "dvc.utils.serialize._yaml"):
            patch.setattr(f"{module}.parse_yaml", parse_yaml_once)
        # Rendering is most of a report's time. The figures are still put together.
        patch.setattr(figures, "_drawn", lambda *_: figures.Drawing(b"", b""))
        # So that int8 is tested on any processor. It is slow on some, but the models are tiny.
        capabilities = {**torch.cpu.get_capabilities(), "avx512_vnni": True}
        patch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
        # Or each collection walks through all of torch and transformers.
        gc.freeze()
        yield


@pytest.fixture
def rendered_figures(monkeypatch):
    monkeypatch.setattr(figures, "_drawn", RENDER)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # `main` binds its handler to the stream that pytest gave an earlier test.
    logging.getLogger("logitbank").handlers.clear()


@pytest.fixture
def importable_helpers(monkeypatch):
    """For tests whose other processes use `helpers`."""
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / "tests"), prepend=os.pathsep)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp("models") / name
        tiny_models.save(name, folder)
        return folder

    return folder_of


@pytest.fixture
def bank(tmp_path):
    return Bank(tmp_path / "bank")


@pytest.fixture
def teacher(tmp_path, monkeypatch):
    """It scores no cell again to compare, so that every cell that it scores can be counted."""
    monkeypatch.setattr(Agreement, "require", lambda *_: None)
    return KnownTeacher(tmp_path / "teacher.log")


@pytest.fixture
def task(tmp_path):
    return make_task(tmp_path / "task")


@pytest.fixture(scope="session")
def finished_project(tmp_path_factory, model_folder):
    root = tmp_path_factory.mktemp("finished")
    tasks = [make_task(root / "tasks" / name, n) for n, name in enumerate("abc")]
    with contextlib.chdir(start_project(root, tasks, model_folder)):
        run_stages()
    return root


@pytest.fixture(scope="session")
def every_method_project(tmp_path_factory, finished_project, model_folder):
    root = shutil.copytree(finished_project, tmp_path_factory.mktemp("every-method") / "project")
    with contextlib.chdir(root):
        set_params(
            methods=list(METHODS),
            options={
                "lmt-transfer": RECALLING,
                "lmt-recall": RECALLING,
                "lmt-rehearse": REHEARSING,
            },
        )
        shrink(Path(), model_folder("resnet"))
        assert run("write-dvc") == 0
        run_stages()
    return root


@pytest.fixture(scope="session")
def committed_project(tmp_path_factory, finished_project):
    root = shutil.copytree(finished_project, tmp_path_factory.mktemp("committed") / "project")
    with contextlib.chdir(root):
        assert run_dvc("repro") == 0
    commit_all(root)
    return root


def enter_copy(original, tmp_path, monkeypatch):
    root = shutil.copytree(original, tmp_path / "project")
    shutil.rmtree(root / ".logitbank" / "projects")
    monkeypatch.chdir(root)
    return SimpleNamespace(root=root, work=root / "work", results=root / "results")


@pytest.fixture
def project(finished_project, tmp_path, monkeypatch):
    """A copy of a three-step project that has run `lmt++` and `ft`, as the current folder."""
    return enter_copy(finished_project, tmp_path, monkeypatch)


@pytest.fixture
def tracked(committed_project, tmp_path, monkeypatch):
    """The same, with its outputs in DVC's cache and its files in Git."""
    return enter_copy(committed_project, tmp_path, monkeypatch)


@pytest.fixture
def every_method(every_method_project, tmp_path, monkeypatch):
    """The same, with every method."""
    return enter_copy(every_method_project, tmp_path, monkeypatch)


@pytest.fixture
def server(monkeypatch):
    """Answers with each of `script`'s statuses, and then with `reply`, which may be a function.

    A reply that is a pair is a status and the whole body.
    """
    state = SimpleNamespace(script=[], requests=[], reply="Q: Is the grasper there?\nA: Yes.")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append((self.path, self.headers["Authorization"], body))
            status = state.script.pop(0) if state.script else 200
            reply = state.reply(body) if callable(state.reply) else state.reply
            choice = {"message": {"content": reply}, "finish_reason": "stop"}
            answer = {"choices": [choice], "echo": KEY}
            status, answer = reply if isinstance(reply, tuple) else (status, answer)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(answer).replace("/", "\\/").encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv(client.KEY_VARIABLE, KEY)
    monkeypatch.setattr(client, "RETRIES", client.RETRIES.new(backoff_factor=0))
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        state.options = "--model", "writer", "--endpoint", f"http://127.0.0.1:{http.server_port}/v1"
        yield state
        http.shutdown()


@pytest.fixture(scope="session")
def finished_lvlm_project(tmp_path_factory, model_folder):
    root = tmp_path_factory.mktemp("lvlm")
    for n, name in enumerate("ab"):
        make_task(root / "tasks" / name, n)
    # As EndoVis-17: test rows alone. Its text must stay text in the page.
    edit_rows(
        root / "tasks/b",
        lambda rows: [r | {"split": "test", "question": f"<b>{r['question']}"} for r in rows],
    )
    with contextlib.chdir(root):
        tasks = "--task", "tasks/a", "--task", "tasks/b"
        assert (
            run("init", ".", "--preset", "lvlm", *tasks, "--teacher", model_folder("qwen2-vl")) == 0
        )
        set_params(
            tuning={"epochs": 12, "rate": 0.02, "rank": 8, "targets": ["v_proj", "down_proj"]},
            features={"encoder": str(model_folder("resnet")), "grid": 2},
            grounding={"epochs": 2, "width": 16},
        )
        run_stages()
    return root


@pytest.fixture
def lvlm(finished_lvlm_project, tmp_path, monkeypatch):
    """A copy of an LVLM project that has run, as the current folder."""
    return enter_copy(finished_lvlm_project, tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def small_project(tmp_path_factory, model_folder):
    """Two steps of `lmt++`, run under DVC."""
    root = tmp_path_factory.mktemp("small")
    tasks = [make_task(root / name, n, train=2, test=1) for n, name in enumerate("ab")]
    with contextlib.chdir(start_project(root, tasks, model_folder)):
        set_params(methods=["lmt++"])
        repro()
    return root


@pytest.fixture(scope="session")
def transfer_project(tmp_path_factory, model_folder):
    """Two steps of `--preset transfer` under DVC, with a fitted encoder and a VLM as teachers."""
    root, listed = tmp_path_factory.mktemp("transfer"), []
    for n, name in enumerate("ab"):
        list_unlabelled(make_task(root / name, n), count=3, seed=n)
        listed += ["--task", root / name]
    with contextlib.chdir(root):
        assert run("init", ".", "--preset", "transfer", *listed) == 0
        shrink(Path(), model_folder("resnet"))
        fitted = {"model": str(model_folder("dinov2")), "fitted": SMALL_HEADS}
        set_params(
            features={"views": 1},
            teacher=fitted,
            transfer={
                "teachers": [fitted, str(model_folder("idefics3"))],
                "questions_per_frame": 4,
            },
            options={
                name: {"features": 64, "min_images": 2} for name in ("lmt-transfer", "lmt-recall")
            },
        )
        repro()
    return root


@pytest.fixture
def taught(transfer_project, tmp_path, monkeypatch):
    return enter_copy(transfer_project, tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def small_lvlm_project(tmp_path_factory, model_folder):
    """One task and one adapter, run under DVC."""
    root = tmp_path_factory.mktemp("small-lvlm")
    given = "--task", make_task(root / "a", train=2, test=1), "--teacher", model_folder("llava")
    with contextlib.chdir(root):
        assert run("init", ".", "--preset", "lvlm", *given) == 0
        set_params(
            adapters=["lora"],
            tuning={"epochs": 1, "rank": 4, "rate": 0.02},
            features={"encoder": str(model_folder("resnet")), "grid": 2},
            grounding={"epochs": 1, "width": 16},
        )
        repro()
    return root


@pytest.fixture
def small(small_project, tmp_path, monkeypatch):
    return enter_copy(small_project, tmp_path, monkeypatch)


@pytest.fixture
def small_lvlm(small_lvlm_project, tmp_path, monkeypatch, server):
    """With `client`, the params of a writer or a judge that replies as either would."""
    monkeypatch.setattr(CachedGenerator.replies, "__defaults__", (4,))
    server.reply = lambda sent: "8 4" if sent["temperature"] else "Q: Is it there?\nA: It is."
    copy = enter_copy(small_lvlm_project, tmp_path, monkeypatch)
    copy.client = {"model": "remote", "endpoint": server.options[-1]}
    return copy


@pytest.fixture
def checkout(tmp_path):
    """A copy of the working tree, with nothing that Git ignores."""
    copy = tmp_path / "a checkout"
    for name in shell("git ls-files -z --cached --others --exclude-standard", REPOSITORY).split(
        "\0"
    ):
        if name and name != "dvc.lock" and (REPOSITORY / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(REPOSITORY / name, copy / name, follow_symlinks=False)
    shell("git init -q", copy)
    commit_all(copy)
    return copy
