"""What bfloat16, int8 and `torch.compile` gain in speed, and how far they move the scores."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from logitbank.pipeline.bench.timing import Figure, interleaved, ratios, seconds
from logitbank.pipeline.bench.workload import Workload
from logitbank.pipeline.kernels import pack_weights
from logitbank.pipeline.teachers.base import Teacher
from logitbank.pipeline.teachers.decoder import DecoderScorer
from logitbank.pipeline.teachers.vlm import VlmSpec


def precisions(work: Workload) -> Iterator[Figure]:
    kinds = ("bfloat16", "int8")
    yield from _against_float32(
        work, {k: VlmSpec.find(work.decoder, precision=k).load() for k in kinds}
    )


def compiled(work: Workload) -> Iterator[Figure]:
    """The vision tower, whose shapes are fixed. The forest's change with every pass."""
    vlm = VlmSpec.find(work.decoder).stock()
    tower = vlm.model.get_encoder(modality="image")
    getattr(tower, "encoder", tower).compile(options={"freezing": True})
    # The tower's layers stay PyTorch's own, which the compiler can fuse.
    pack_weights(vlm.model.get_decoder())
    scorer = DecoderScorer(vlm)
    tower.set_attn_implementation("sdpa")
    spent = seconds(partial(scorer.score, work.rows(1, 1), work.answers[:1]))
    yield from _against_float32(work, {f"a tower compiled in {spent:.0f} s": scorer})


def _against_float32(work: Workload, others: Mapping[str, Teacher]) -> Iterator[Figure]:
    spec, rows = VlmSpec.find(work.decoder), work.rows(3 * work.scale, 4)
    passes = [partial(t.score, rows, work.answers) for t in (spec.load(), *others.values())]
    exact, *rough = (score() for score in passes)
    plain, *times = interleaved(work.rounds, *passes)
    for name, scores, spent in zip(others, rough, times, strict=True):
        moved, same = np.abs(scores - exact), int((scores.argmin(1) == exact.argmin(1)).sum())
        note = (
            f"V moves by a median of {np.median(moved):.1g} nats, and up to {moved.max():.2g}; "
            f"the same best answer in {same} of {len(rows)} rows"
        )
        yield Figure(f"{spec.name} with {name} against float32", ratios(plain, spent), "×", note)
