"""Scale-out, against real Dask processes on loopback."""

import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import contents, made_up_rows, make_task, true_scores, wait_until
from projects import run, run_stages, set_params, students_trained
from safetensors.torch import load_file

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import remove
from logitbank.cache.store import Store
from logitbank.pipeline.runtime.workers import Workers, worker_environments
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publish import cache_scores

pytestmark = pytest.mark.usefixtures("importable_helpers")
ROWS, LABELS, OUT = made_up_rows(range(40), questions=3), ["a", "b"], Path("out.zarr")


@pytest.fixture
def scheduler(tmp_path):
    """A scheduler and two workers, started as docs/scaling.md says."""
    file = tmp_path / "scheduler.json"
    private = (
        f"--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0 --scheduler-file {file}"
    )
    worker = f"dask worker {private} --no-nanny --nthreads 1 --memory-limit 0"
    commands = [f"dask scheduler {private} --port 0", worker, worker]
    processes = [subprocess.Popen(c.split(), stderr=subprocess.DEVNULL) for c in commands]
    try:
        wait_until(lambda: file.exists() and file.stat().st_size)
        address = json.loads(file.read_text())["address"]
        with Workers(scheduler=address) as workers:
            wait_until(lambda: len(workers.everywhere(os.getpid)) == 2)
        yield address
    finally:
        for process in processes:
            process.kill()
            process.wait()


def assert_scores_are_right():
    np.testing.assert_array_equal(
        Store(OUT).read([row.key for row in ROWS], array="loss"), true_scores(ROWS, LABELS)
    )


def test_a_local_cluster_loads_once_a_worker_and_listens_on_loopback_only(teacher, bank):
    with Workers(2) as workers:
        cache_scores(TeacherPass(replace(teacher, seconds=0.05), ROWS, LABELS), OUT, bank, workers)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        listening = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    loaders = [process for process, _ in teacher.noted("load")]
    assert len(loaders) == len(set(loaders)) == 2 and os.getpid() not in loaders
    assert teacher.cells == 240
    assert_scores_are_right()


def test_a_killed_worker_loses_nothing(teacher, bank, scheduler):
    def kill_a_worker():
        wait_until(lambda: teacher.cells > 30)
        os.kill(teacher.noted("score")[-1][0], signal.SIGKILL)

    killer = threading.Thread(target=kill_a_worker)
    killer.start()
    with Workers(scheduler=scheduler) as workers:
        cache_scores(TeacherPass(replace(teacher, seconds=0.05), ROWS, LABELS), OUT, bank, workers)
        assert len(workers.everywhere(os.getpid)) == 1
    killer.join()
    assert_scores_are_right()


def test_work_in_flight_is_bounded(scheduler):
    drawn = []
    with Workers(scheduler=scheduler) as workers:
        for done, _ in enumerate(workers.map(abs, (drawn.append(n) or n for n in range(30)))):
            assert len(drawn) - done <= 4
    assert len(drawn) == 30


def test_a_cluster_gives_the_scores_and_the_students_of_one_process(project, scheduler, capsys):
    step = project.work / "step-2"
    store, models = Store(step / "train/vlm/scores.zarr"), contents(step / "models")
    expected = store.read(store.keys, array="loss")
    set_params(compute={"scheduler": scheduler})
    for path in (step / "models", project.root / ".logitbank"):
        remove(path)
    assert run("train-student", "--step", 2) == 0
    assert students_trained(capsys.readouterr().err) == [2]
    assert contents(step / "models") == models

    remove(store.path)
    assert run("cache-llm", "--step", 2, "--json") == 0
    assert json.loads(capsys.readouterr().out)["scored"] == expected.size
    found = Store(store.path).read(store.keys, array="loss")
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def test_a_cluster_tunes_and_replies_as_one_process_does(model_folder, scheduler, monkeypatch):
    given = "--task", make_task(Path("a"), train=2, test=1), "--teacher", model_folder("llava")
    assert run("init", ".", "--preset", "lvlm", *given) == 0
    set_params(tuning={"epochs": 1, "rank": 2}, adapters=["lora", "vp-lora"])

    def outcome(bank, *options):
        remove(Path("work/adapters")), remove(Path("work/replies"))
        assert [run(command, "--bank", bank, *options) for command in stages] == [0, 0]
        weights = [load_file(file) for file in sorted(Path("work").rglob("*.safetensors"))]
        records = json.loads(Path("work/replies/banked.json").read_text())["records"].values()
        return weights, sorted(text for own in records for text in own["replies"].values())

    stages = ["tune-lvlm", "cache-replies"]
    assert run("write-conversations") == 0
    weights, replies = outcome("one")
    monkeypatch.setattr("logitbank.pipeline.vlm.model.LoadedVlm.on_cpu", None)
    shared, their_replies = outcome("two", "--scheduler", scheduler)
    torch.testing.assert_close(shared, weights, rtol=0, atol=1e-4)
    assert len(weights) == 2 and their_replies == replies != []


def test_nothing_to_do_starts_no_cluster(project, monkeypatch):
    monkeypatch.setattr(Workers, "_client", property(lambda _: pytest.fail("started a cluster")))
    set_params(compute={"workers": 2})
    before = contents(project.results)
    run_stages()
    assert contents(project.results) == before


def test_each_gpu_gets_one_worker():
    pinned = worker_environments(4, ["2", "5"], cores=8)
    assert [(e["CUDA_VISIBLE_DEVICES"], e["OMP_NUM_THREADS"]) for e in pinned] == [
        ("2", "4"),
        ("5", "4"),
    ]
    assert [e["OMP_NUM_THREADS"] for e in worker_environments(3, [], cores=2)] == ["1"] * 3


TOUCHES_CUDA = """
import os
from unittest import mock
from logitbank.pipeline.runtime.workers import Workers

# CUDA reads this once, when it is first touched. Each worker imports this file again.
SEEN = os.environ.get("CUDA_VISIBLE_DEVICES")

def seen():
    import __main__
    return __main__.SEEN

if __name__ == "__main__":
    with mock.patch("torch.cuda.device_count", lambda: 2), Workers(2) as workers:
        print(*sorted(workers.everywhere(seen)), os.environ["CUDA_VISIBLE_DEVICES"])
"""


def test_a_worker_has_its_gpu_before_it_imports_the_users_script(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    Path("script.py").write_text(TOUCHES_CUDA)
    said = subprocess.check_output([sys.executable, "script.py"], text=True)
    assert said.split() == ["2", "5", "2,5"]


def test_a_local_cluster_whose_workers_are_all_gone_stops_the_run(monkeypatch):
    monkeypatch.setattr("logitbank.pipeline.runtime.workers.RESTART_SECONDS", 0.1)
    with Workers(2) as workers:
        workers._client.retire_workers(list(workers._client.nthreads()), close_workers=True)
        with pytest.raises(LogitbankError, match="Every worker has died"):
            list(workers.map(abs, [1]))
