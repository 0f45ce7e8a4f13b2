"""What each precision and `torch.compile` gain in speed, and how far they move the scores."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from logitbank.pipeline.bench.models import loaded_instructblip
from logitbank.pipeline.bench.timing import Figure, interleaved, ratios
from logitbank.pipeline.bench.workload import Workload
from logitbank.pipeline.runtime.device import seconds
from logitbank.pipeline.runtime.kernels import is_quick, pack_weights
from logitbank.pipeline.teachers.base import Teacher
from logitbank.pipeline.teachers.trie_scorers import DecoderScorer, InstructBlipScorer
from logitbank.pipeline.teachers.vlm import PRECISIONS, VlmSpec


def precisions(work: Workload) -> Iterator[Figure]:
    offered = list(filter(is_quick, PRECISIONS))
    specs = [VlmSpec.find(work.decoder, precision=precision) for precision in offered]
    yield from _against_first(work, specs[0].name, {spec.precision: spec.load() for spec in specs})
    # Four copies at the true size would need 36 GB.
    size = "mid" if work.size == "true" else work.size
    models = {p: InstructBlipScorer(loaded_instructblip(size, work.offline, p)) for p in offered}
    yield from _against_first(work, f"InstructBLIP ({size})", models)


def compiled(work: Workload) -> Iterator[Figure]:
    """The gain from compiling the vision tower, the only part whose shapes are fixed."""
    spec = VlmSpec.find(work.decoder)
    vlm = spec.stock()
    tower = vlm.model.get_encoder(modality="image")
    getattr(tower, "encoder", tower).compile(options={"freezing": True})
    # The tower's layers stay PyTorch's own, which the compiler can fuse.
    pack_weights(vlm.model.get_decoder())
    scorer = DecoderScorer(vlm)
    tower.set_attn_implementation("sdpa")
    spent = seconds(partial(scorer.score, work.rows(1, 1), work.answers[:1]))
    scorers = {"float32": spec.load(), f"a tower compiled in {spent:.0f} s": scorer}
    yield from _against_first(work, spec.name, scorers)


def _against_first(work: Workload, model: str, scorers: Mapping[str, Teacher]) -> Iterator[Figure]:
    rows, others = work.rows(2 * work.scale, 4), list(scorers)[1:]
    passes = [partial(scorer.score, rows, work.answers) for scorer in scorers.values()]
    exact, *rough = (score() for score in passes)
    plain, *times = interleaved(work.rounds, *passes)
    for name, scores, spent in zip(others, rough, times, strict=True):
        moved, same = np.abs(scores - exact), int((scores.argmin(1) == exact.argmin(1)).sum())
        note = (
            f"V moves by a median of {np.median(moved):.2g} nats, and up to {moved.max():.2g}; "
            f"the same best answer in {same} of {len(rows)} rows"
        )
        yield Figure(f"{model} with {name} against float32", ratios(plain, spent), "×", note)
