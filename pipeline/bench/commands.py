"""`cache-llm` as a whole: its overhead, its memory and its start-up, each in a new process."""

import multiprocessing
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import psutil
import torch

from logitbank.cache.bank import Bank
from logitbank.cache.values import Values
from logitbank.pipeline.bench.models import built_instructblip
from logitbank.pipeline.bench.timing import Figure, interleaved, ratios
from logitbank.pipeline.bench.workload import Workload, made_up_answers
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.defaults import PAPER_ANSWERS
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publish import cache_scores
from logitbank.pipeline.teachers.base import TowerOutput
from logitbank.pipeline.teachers.trie_scorers import InstructBlipScorer
from logitbank.pipeline.teachers.vlm import VlmSpec

WATCH_EVERY_SECONDS = 0.02


@dataclass(frozen=True)
class Metered:
    seconds: float
    scorer_seconds: float
    peak_memory: int


class TimedScorer(InstructBlipScorer):
    seconds = 0.0

    def score_with_tower(
        self, rows: Sequence[Row], answers: Sequence[str]
    ) -> tuple[Values, TowerOutput]:
        started = time.perf_counter()
        scored = super().score_with_tower(rows, answers)
        self.seconds += time.perf_counter() - started
        return scored


def commands(work: Workload) -> Iterator[Figure]:
    model, bank = work.folder / "model", work.folder / "bank"
    for part in built_instructblip(work.size, work.offline):
        part.save_pretrained(model)
    del part
    frames, many = (1, 200) if work.size == "tiny" else (20, 2000)
    small, large, one = (work.rows(n, 5)[0].folder for n in (frames, 10 * frames, 1))
    fewer, more = _metered(model, small, PAPER_ANSWERS), _metered(model, large, PAPER_ANSWERS, bank)
    note = f"{more.seconds:.3g} s, of which the scorer has {more.scorer_seconds:.3g}"
    title = f"`cache-llm` against its scorer alone, {50 * frames:,} rows, loading aside"
    yield Figure(title, [more.seconds / more.scorer_seconds], "×", note)
    yield _memory("Peak memory at 10 times the rows", fewer, more)
    fewer, more = (
        _metered(model, one, answers) for answers in (work.answers, made_up_answers(many))
    )
    yield _memory(f"Peak memory at {many:,} answers against {len(work.answers)}", fewer, more)

    labels = work.folder / "labels.txt"
    labels.write_text("\n".join(PAPER_ANSWERS))
    ours, stores = [sys.executable, "-m", "logitbank.stages.app"], count()
    cached = [*ours, "cache-llm", large, "--model", model, "--labels", labels, "--bank", bank]
    run = partial(subprocess.run, check=True, capture_output=True, cwd=work.folder)
    importing, *others = interleaved(
        3 * work.rounds,
        lambda: run([sys.executable, "-c", "import torch"]),
        lambda: run([*ours, "--help"]),
        lambda: run([*cached, "--out", f"{next(stores)}.zarr"]),
        lambda: run([*cached, "--out", "0.zarr"]),
    )
    fully = f"A fully cached `cache-llm` of {50 * frames:,} rows"
    titles = "`--help`", f"{fully} into a new store", f"{fully} into its own store"
    for title, spent in zip(titles, others, strict=True):
        note = f"{median(spent):.2f} s against {median(importing):.2f}"
        yield Figure(f"{title} against `import torch`", ratios(spent, importing), "×", note)


def _memory(title: str, fewer: Metered, more: Metered) -> Figure:
    note = f"{more.peak_memory / 1e9:.2f} GB against {fewer.peak_memory / 1e9:.2f}"
    return Figure(title, [more.peak_memory / fewer.peak_memory], "×", note)


def _metered(model: Path, task: Path, answers: Sequence[str], bank: Path | None = None) -> Metered:
    bank = bank or task / f"bank-{len(answers)}"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_cache_llm, model, task, answers, bank).result()


def _cache_llm(model: Path, task: Path, answers: Sequence[str], root: Path) -> Metered:
    """All that the command does, with a model that has been found and loaded beforehand."""
    bank = Bank(root)
    found = VlmSpec.find(str(model), memo=bank)
    scorer = TimedScorer(found.loaded())

    class Loaded(VlmSpec):
        def load(self) -> TimedScorer:
            return scorer

    spec = Loaded(**vars(found))
    done, process = threading.Event(), psutil.Process()

    def watch() -> int:
        """The peak memory from now on. The system's figure would be the peak of loading."""
        peak = process.memory_info().rss
        while not done.wait(WATCH_EVERY_SECONDS):
            peak = max(peak, process.memory_info().rss)
        return peak

    with ThreadPoolExecutor(1) as pool:
        peak, started = pool.submit(watch), time.perf_counter()
        try:
            cache_scores(
                TeacherPass(spec, read_task(task, bank).rows, answers), task / "scores.zarr", bank
            )
        finally:
            done.set()
        spent = time.perf_counter() - started
    on_gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    return Metered(spent, scorer.seconds, peak.result() + on_gpu)
