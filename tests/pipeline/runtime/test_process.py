"""The Python API leaves its caller's settings alone, and they do not move its scores."""

import sys

import pytest
from projects import shell

from logitbank.pipeline.runtime import process

# In a process of its own, as much of the harm is done by the first import of a library.
CALLER = """
import ctypes, os, random, sys, warnings
from operator import attrgetter
import huggingface_hub.utils as hub, numpy as np, torch, transformers

class Library(ctypes.CDLL):
    def __getitem__(self, name):
        assert name != "mallopt"
        return super().__getitem__(name)

ctypes.CDLL = Library
SWITCHES = attrgetter(
    *(f"{kind}.fp32_precision" for kind in ("cuda.matmul", "cudnn.conv", "mkldnn.matmul")),
    "cuda.matmul.allow_tf32", "cudnn.allow_tf32",
)

def settings():
    return [
        dict(os.environ), list(warnings.filters), random.getstate(),
        torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype(),
        SWITCHES(torch.backends), torch.get_float32_matmul_precision(),
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled(),
        hub.are_progress_bars_disabled(),
    ]

task, teacher, student = sys.argv[1:]
hub.are_progress_bars_disabled()
before = settings()
from logitbank.pipeline import api
rows = api.read_task(task).rows[:2]

def results(bank):
    store = api.cache_llm(rows, ["yes"], teacher, f"{bank}.zarr", bank=bank)
    return store.read(store.keys).tolist(), api.Model(student).ask(rows[0].path, "What?")

exact = results("first")
assert settings() == before

torch.set_float32_matmul_precision("medium")
torch.set_default_dtype(torch.float64)
transformers.logging.set_verbosity_info()
before, during = settings(), set()
torch.nn.modules.module.register_module_forward_pre_hook(
    lambda *_: during.add(SWITCHES(torch.backends))
)
with torch.autocast("cpu"):
    assert results("second") == exact and torch.is_autocast_enabled("cpu")
assert settings() == before and during == {("ieee", "ieee", "ieee", False, False)}

torch.set_float32_matmul_precision("highest")
torch.backends.cudnn.conv.fp32_precision = "ieee"
torch.backends.cuda.matmul.fp32_precision = "tf32"
try:
    api.cache_llm(rows, [], teacher, "third.zarr")
except api.LogitbankError:
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
else:
    raise AssertionError("no answers, and no error")
"""


def test_the_caller_keeps_its_settings_and_gets_exact_scores(task, model_folder, finished_project):
    student = next(finished_project.glob("work/**/ft/seed-0"))
    shell([sys.executable, "-c", CALLER, task, model_folder("idefics3"), student])


@pytest.mark.skipif(process.platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_only_a_process_of_our_own_has_its_allocator_tuned(monkeypatch):
    calls = []

    class Libc:
        def mallopt(*option):
            calls.append(option)

    with process.borrowed_process():
        monkeypatch.setattr(process.ctypes, "CDLL", lambda _: Libc)
        process.keep_freed_memory()
    assert not calls
    process.keep_freed_memory()
    assert len(calls) == 2
