"""Our scorer against llama.cpp, a real engine, in the quickest of its float32 set-ups."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median

import numpy as np

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.bench.llama_scorer import Language, Library, LlamaScorer, Tower
from logitbank.pipeline.bench.shortlists import TOP, searching
from logitbank.pipeline.bench.timing import Figure, interleaved, ratios
from logitbank.pipeline.bench.workload import Workload
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.device import best_device, seconds
from logitbank.pipeline.teachers.trie_scorers import DecoderScorer
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.decoder import Decoder

# llama.cpp keeps keys and values, and looks activations up, in 16 bits even in a float32 model.
TOLERANCE = 0.25


def llama_cpp(work: Workload) -> Iterator[Figure]:
    spec = VlmSpec.find(work.decoder)
    if spec.files.config.get("model_type") not in ("idefics3", "smolvlm"):
        raise LogitbankError(f"The driver of llama.cpp is for SmolVLM, and not for {spec.name}.")
    if best_device().type != "cpu":
        raise LogitbankError('llama.cpp is timed on the CPU. Set CUDA_VISIBLE_DEVICES="".')
    work.ggufs()
    library, ours = Library(), DecoderScorer(spec.loaded())
    rows, answers = work.rows(4, 4), work.answers
    set_up, peer = _quickest(library, work, ours.decoder, rows[:4])
    difference = np.abs(peer.score(rows, answers) - ours.score(rows, answers)).max()
    if not difference <= TOLERANCE:
        raise LogitbankError(f"llama.cpp's scores differ by {difference} nats. Is it {spec.name}?")
    full = partial(ours.score, rows, answers)
    theirs, *times = interleaved(
        work.rounds, partial(peer.score, rows, answers), full, searching(ours, rows, answers)
    )
    for kind, spent in zip(("The full pass", f"`--top {TOP}`"), times, strict=True):
        title = f"{kind} of {spec.name} against llama.cpp, {len(answers)} answers, 4 a frame"
        note = f"{median(spent) / len(rows):.3g} s a row against {median(theirs) / len(rows):.3g}"
        note += f" ({set_up}); within {difference:.1g} nats"
        yield Figure(title, ratios(theirs, spent), "×", note)


def _quickest(
    library: Library, work: Workload, decoder: Decoder, rows: Sequence[Row]
) -> tuple[str, LlamaScorer]:
    """llama.cpp's quickest set-up, in words and as a scorer. Its two parts are tried apart."""
    model, projector = work.ggufs()
    towers, languages = {}, {}
    # BLAS goes first, as it cannot be taken up again.
    for kernels in ("BLAS", "its own kernels") if library.blas else ("its own kernels",):
        for flash in (True, False):
            name = f"{kernels} {'with' if flash else 'without'} flash attention"
            languages[name] = Language(library, model, flash)
            tokens = decoder.vlm.processor.image_seq_len
            towers[name] = Tower(library, projector, languages[name].model, flash, tokens)
        library.drop_blas()

    def spent(tower: str, language: str) -> float:
        score = partial(LlamaScorer(decoder, towers[tower], languages[language]).score, rows)
        return min(seconds(partial(score, work.answers)) for _ in range(2))

    tower = min(towers, key=partial(spent, language=next(iter(languages))))
    language = min(languages, key=partial(spent, tower))
    scorer = LlamaScorer(decoder, towers[tower], languages[language])
    return f"the tower on {tower}, the rest on {language}", scorer
