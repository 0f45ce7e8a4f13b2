import contextlib
import functools
import logging
import os
import shutil
import sysconfig
from types import SimpleNamespace

import pytest
import tiny_models
from helpers import REPOSITORY, KnownTeacher, make_task
from projects import run, run_stages, set_params, shrink

from logitbank.cache.bank import Bank
from logitbank.pipeline.methods import METHODS

BOTH = ("--method", "lmt++", "--method", "ft")


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
        patch.setenv("DVC_NO_ANALYTICS", "1")
        patch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path_factory.mktemp("dvc")))
        for name in ("LOGITBANK_BANK", "DVC_ROOT"):
            patch.delenv(name, raising=False)
        yield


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
def teacher(tmp_path):
    return KnownTeacher(tmp_path / "teacher.log")


@pytest.fixture
def task(tmp_path):
    return make_task(tmp_path / "task")


@pytest.fixture(scope="session")
def finished_project(tmp_path_factory, model_folder):
    root = tmp_path_factory.mktemp("finished")
    tasks = [make_task(root / "tasks" / name, n) for n, name in enumerate("abc")]
    listed = [word for folder in tasks for word in ("--task", folder)]
    with contextlib.chdir(root):
        assert run("init", ".", *listed, *BOTH, "--teacher", model_folder("idefics3")) == 0
        shrink(root, model_folder("resnet"))
        run_stages()
    return root


@pytest.fixture(scope="session")
def finished_study(tmp_path_factory, finished_project):
    root = shutil.copytree(finished_project, tmp_path_factory.mktemp("study") / "project")
    with contextlib.chdir(root):
        set_params(
            methods=list(METHODS), options={"lmt-recall": {"features": 256, "min_images": 2}}
        )
        run_stages()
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
def study(finished_study, tmp_path, monkeypatch):
    """The same, with every method."""
    return enter_copy(finished_study, tmp_path, monkeypatch)
