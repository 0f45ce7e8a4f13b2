"""The benchmarks still run, and what grows with the data stays within bounds."""

import json
import re
import sys
import time
from types import SimpleNamespace

import pytest
import reading
from helpers import REPOSITORY, KnownTeacher, made_up_rows, needs_bfloat16
from projects import run, shell

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.bench import shortlists
from logitbank.pipeline.bench.scorers import race
from logitbank.pipeline.bench.timing import Figure
from logitbank.pipeline.bench.workload import made_up_answers
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.report import lvlm as lvlm
from logitbank.pipeline.runtime.kernels import has_quick_bfloat16


@pytest.mark.slow
def test_bench_measures_every_part(capsys, model_folder):
    tiny = "--size", "tiny", "--model", model_folder("idefics3")
    assert run("bench", *tiny, "--rounds", 1, "--json") == 0
    printed = json.loads(capsys.readouterr().out)
    assert "PyTorch" in printed["hardware"]
    assert len(printed["figures"]) == 22 + 2 * has_quick_bfloat16()
    assert all(figure["median"] > 0 for figure in printed["figures"])


@pytest.mark.network
def test_the_plain_scorers_time_is_scaled_to_all_the_answers(
    capsys, model_folder, monkeypatch, task
):
    def timed(_, *works):
        for work in works:
            work()
        return [[3.0], [2.0]]

    monkeypatch.setattr(shortlists, "BLIP", str(model_folder("blip-vqa")))
    monkeypatch.setattr(shortlists, "interleaved", timed)
    assert run("bench", "blip", "--task", task, "--json") == 0
    (figure,) = json.loads(capsys.readouterr().out)["figures"]
    rows, answers = int(re.search(r"(\d+) rows", figure["note"])[1]), read_task(task).answers()
    assert figure["median"] == pytest.approx((2 / 4 * len(answers)) / (3 / rows))


def test_a_figure_has_three_digits_and_no_exponent():
    assert (
        str(Figure("a", [0.12345, 5126.0, 12345.0], "×")) == "| a | 5,130× (0.123 to 12,300) |  |"
    )


def test_the_peer_says_what_it_lacks(capsys, model_folder, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    command = "bench", "llama-cpp", "--model", model_folder("idefics3"), "--gguf", tmp_path
    assert run(*command) == 1 and "two .gguf files" in capsys.readouterr().err
    for name in ("model.gguf", "mmproj.gguf"):
        (tmp_path / name).touch()
    assert run(*command) == 1 and "needs llama-cpp-python" in capsys.readouterr().err


def test_a_baseline_with_other_scores_stops_the_benchmark(teacher):
    baselines = {"": KnownTeacher(teacher.log, version=2)}
    with pytest.raises(LogitbankError, match="the scores differ"):
        race("race", teacher, baselines, made_up_rows([0]), ["a"], rounds=1, baseline_rows=1)


@pytest.mark.slow
def test_the_encoders_rivals_give_its_features(model_folder):
    """In a process of its own, so that the rivals' native libraries do not stay in this one."""
    command = ["logitbank", "bench", "encoders", "--encoder", model_folder("dinov2"), "--json"]
    printed = next(line for line in shell(command).splitlines() if line.startswith("{"))
    exact = [figure for figure in json.loads(printed)["figures"] if "float32" in figure["name"]]
    assert len(exact) == 3 and all(float(f["note"].split()[-1]) < 1e-4 for f in exact)


@needs_bfloat16
def test_mixed_is_raced_against_lavis_on_the_same_weights(capsys):
    assert run("bench", "instructblip-mixed", "--size", "tiny", "--rounds", 1, "--json") == 0
    (figure,) = json.loads(capsys.readouterr().out)["figures"]
    assert float(re.search(r"within (\S+) nats", figure["note"])[1]) < 0.5


def test_made_up_answers_are_distinct():
    assert len(set(made_up_answers(2000))) == 2000


@pytest.mark.slow
def test_a_large_store_takes_little_memory_and_few_files():
    """Its two arrays take 160 MB. In a process of its own, as it measures that process's growth."""
    script = "import scale; print(scale.measure(20_000, 1000))"
    printed = shell([sys.executable, "-c", script], REPOSITORY / "benchmarks")
    line = next(line for line in printed.splitlines() if line.startswith("|"))
    rows, _, _, _, memory, bank_files, store_files, _ = line.strip("| ").split(" | ")
    assert rows == "20,000" and int(memory.removesuffix(" MB")) < 150
    assert int(bank_files) < 50 and int(store_files) < 60


def test_reading_a_task_takes_a_time_in_proportion_to_its_rows(monkeypatch):
    # The processor's time, which a busy machine does not stretch.
    monkeypatch.setattr(reading, "time", SimpleNamespace(perf_counter=time.process_time))
    reading.measure(100)
    assert 0 < reading.measure(5000) < 30 * reading.measure(500)
