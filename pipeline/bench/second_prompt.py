"""A pass with a second prompt, which finds the vision tower's output in the bank."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from statistics import median

from logitbank.cache.bank import Bank
from logitbank.pipeline.bench.timing import Figure, interleaved, ratios
from logitbank.pipeline.bench.workload import Workload
from logitbank.pipeline.defaults import PROMPT
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publishing import cache_scores
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.model import LoadedVlm

OTHER_PROMPT = "Answer briefly: {question} Short answer:"


def second_prompt(work: Workload) -> Iterator[Figure]:
    rows = work.rows((2 if work.size == "tiny" else 16) * work.scale, 4)
    specs = [_preloaded(VlmSpec.find(work.decoder, prompt)) for prompt in (PROMPT, OTHER_PROMPT)]

    def score(spec: VlmSpec, rounds: Iterator[int]) -> None:
        folder = work.folder / f"prompts-{next(rounds)}"
        cache_scores(TeacherPass(spec, rows, work.answers), folder / "out", Bank(folder / "bank"))

    first, second = interleaved(work.rounds, *(partial(score, spec, count()) for spec in specs))
    title = f"A second prompt against the first: {specs[0].name}, {len(work.answers)} answers"
    note = (
        f"{median(second):.3g} s against {median(first):.3g}, for {len(rows)} rows, loading aside"
    )
    yield Figure(title, ratios(first, second), "×", note)


def _preloaded(spec: VlmSpec) -> VlmSpec:
    vlm = spec.loaded()

    class Preloaded(VlmSpec):
        def loaded(self) -> LoadedVlm:
            return vlm

    return Preloaded(**vars(spec))
