"""Where students train when there is a GPU, and how they use its memory."""

import multiprocessing
from types import SimpleNamespace

import pytest
import torch
from helpers import contents
from simulated_gpu import MEMORY, NAME, simulated_gpu
from streams import STUDENT, made_up_task, run_on
from torch import nn

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import CHUNK_IMAGES, Features
from logitbank.pipeline.runtime import workers
from logitbank.pipeline.runtime.device import fits
from logitbank.pipeline.settings import POOLING, StudentSettings
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.own import OwnStudent
from logitbank.pipeline.training import dataset, loop
from logitbank.pipeline.training import run as runs
from logitbank.pipeline.vlm.model import FEWEST_TOKENS, LoadedVlm

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
GPU = torch.device("cuda")


@pytest.fixture
def gpu():
    with simulated_gpu() as simulated:
        yield simulated


class Adaptive(Student):
    kind = "adaptive"

    def __init__(self, settings, patches, features, answers, question_width):
        super().__init__(2, answers)
        self.see = nn.Sequential(nn.Linear(features, 4), nn.AdaptiveAvgPool2d((1, 2)), nn.Flatten())

    def represent(self, patches, questions):
        return self.see(patches)


def test_a_small_student_has_the_same_bytes_as_without_a_gpu(bank):
    run = run_on(made_up_task(0), bank, student=POOLING, epochs=1)
    expected = contents(run.finished(bank).folder)
    with simulated_gpu() as gpu:
        assert contents(run.finished(Bank("other")).folder) == expected
    assert gpu.bytes_sent == 0


@pytest.mark.parametrize("student", [STUDENT, StudentSettings(width=512)])
def test_any_other_student_trains_on_the_gpu(gpu, bank, student):
    trained = run_on(made_up_task(0), bank, student=student, epochs=1).finished(bank)
    assert NAME in trained.about["device"] and gpu.operations > 10


@pytest.mark.parametrize(
    ("student", "count", "cores"), [(POOLING, None, [3]), (POOLING, 2, [2]), (STUDENT, None, [])]
)
def test_only_small_students_go_side_by_side(gpu, bank, monkeypatch, student, count, cores):
    started, task = [], made_up_task(0)
    monkeypatch.setattr(runs, "side_by_side", lambda _, jobs, count: started.append(count))
    monkeypatch.setattr(runs, "WORTH_PROCESSES", 0)
    monkeypatch.setattr(workers, "usable_cores", lambda: 16)
    monkeypatch.setattr(multiprocessing, "parent_process", lambda: None)
    three = [run_on(task, bank, seed=seed, student=student, epochs=1) for seed in range(3)]
    runs.train_all(three, bank, workers.Workers(count))
    assert started == cores


def test_features_pass_through_the_host_a_few_at_a_time(gpu, monkeypatch):
    features, sent, send = Features(made_up_task(0, 200)[1]), [], dataset.send
    monkeypatch.setattr(dataset, "send", lambda *given: sent.append(len(given[0])) or send(*given))
    table = dataset.PatchTable([features], 0, GPU)
    assert sum(sent) == 200 and max(sent) <= CHUNK_IMAGES
    held = table.at(table.places(features.keys))
    assert held.is_cuda and (held.cpu().numpy() == features.read(features.keys)).all()


def test_pytorchs_cached_blocks_count_as_free(gpu, monkeypatch):
    config = SimpleNamespace(intermediate_size=64, num_hidden_layers=2, hidden_size=16)
    model = SimpleNamespace(device=GPU, dtype=torch.float32)
    model.config = SimpleNamespace(text_config=config)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (0, MEMORY))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda *_: MEMORY)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda *_: MEMORY // 2)
    assert fits(MEMORY // 4, GPU) and not fits(MEMORY // 4 + 1, GPU)
    assert LoadedVlm.tokens_at_once(SimpleNamespace(model=model)) > FEWEST_TOKENS


def test_only_the_users_code_is_spared_strict_determinism(gpu, bank, monkeypatch):
    modes, step = set(), loop.train_step

    def noting(*given):
        is_on = torch.are_deterministic_algorithms_enabled()
        modes.add((is_on, torch.is_deterministic_algorithms_warn_only_enabled()))
        return step(*given)

    monkeypatch.setattr(loop, "train_step", noting)
    run_on(made_up_task(0), bank, epochs=1).finished(bank)
    assert modes == {(True, False)}
    own = OwnStudent("adaptive", "source", {}, Adaptive)
    assert NAME in run_on(made_up_task(0), bank, student=own).finished(bank).about["device"]
    assert modes == {(True, False), (True, True)}


def test_a_student_that_runs_out_of_memory_is_told_what_to_change(gpu, bank, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(loop, "train_step", fail)
    with pytest.raises(LogitbankError, match=r"too little memory.*train.batch_size"):
        run_on(made_up_task(0), bank).finished(bank)
