"""Our scorer against llama.cpp, a real engine, in the quickest of its set-ups.

llama.cpp is driven through llama-cpp-python, and is given our own pixels and tokens of SmolVLM.
Each frame is encoded once, and its questions and answers go through as a trie: every answer is one
of llama.cpp's sequences, and a token belongs to all those that begin with it.
"""

import ctypes
import importlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import median
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from logitbank.cache.errors import LogitbankError
from logitbank.cache.values import Values
from logitbank.pipeline.bench.shortlists import TOP, searching
from logitbank.pipeline.bench.timing import Figure, interleaved, ratios
from logitbank.pipeline.bench.workload import Workload
from logitbank.pipeline.data.conversations import asking
from logitbank.pipeline.data.images.stills import load_image
from logitbank.pipeline.data.rows import Row, by_frame, pieces
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.runtime.device import best_device, seconds
from logitbank.pipeline.runtime.kernels import is_quick
from logitbank.pipeline.teachers.trie_scorers import DecoderScorer
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.decoder import Decoder
from logitbank.pipeline.vlm.images import ImageEmbeddings
from logitbank.pipeline.vlm.trie import ROOT, Tokens, Trie

# llama.cpp's limit, less the one that holds the image.
SEQUENCES, CONTEXT = 255, 2048
# llama.cpp keeps keys and values, and looks activations up, in 16 bits even in a float32 model.
TOLERANCE = 0.25
# The type in a file's name, such as bf16 or q8_0, with the bits of a weight.
TYPE = re.compile(r"(?:f|q)(\d+)", re.IGNORECASE)
TRIES = 2
Part = TypeVar("Part")
# Each race: our precision, the fewest bits that llama.cpp's weights may have, and that in words.
RACES = [("float32", 32, "in float32"), ("mixed", 16, "in 16 bits"), ("mixed", 0, "of any type")]


class Library:
    def __init__(self) -> None:
        try:
            self.llama: Any = importlib.import_module("llama_cpp")
        except ImportError:
            raise LogitbankError(
                "This needs llama-cpp-python. docs/speed.md says how to set it up."
            ) from None
        self.mtmd: Any = importlib.import_module("llama_cpp.mtmd_cpp")
        # The package has several copies of ggml. Through libllama we reach the one that it uses.
        self._ggml = ggml = self.llama.llama_cpp._lib
        self._silent = self.llama.llama_log_callback(lambda *_: None)
        self.llama.llama_log_set(self._silent, None)
        self.mtmd.mtmd_log_set(self._silent, None)
        self.llama.llama_backend_init()
        ggml.ggml_backend_dev_by_name.restype = ctypes.c_void_p
        ggml.ggml_backend_reg_by_name.restype = ctypes.c_void_p
        self.blas: int | None = ggml.ggml_backend_dev_by_name(b"BLAS")

    def drop_blas(self) -> None:
        """Unload BLAS, as a language model that is made while it is there always uses it."""
        if self.blas:
            self._ggml.ggml_backend_unload(
                ctypes.c_void_p(self._ggml.ggml_backend_reg_by_name(b"BLAS"))
            )
        if self._ggml.ggml_backend_dev_by_name(b"BLAS"):
            raise LogitbankError(
                "llama.cpp cannot be kept from BLAS, and so cannot be timed fairly."
            )
        self.blas = None


class Tower:
    def __init__(self, library: Library, file: Path, model: Any, flash: bool, tokens: int) -> None:
        self._mtmd, options = library.mtmd, library.mtmd.mtmd_context_params_default()
        options.use_gpu, options.device = bool(library.blas), library.blas
        options.n_threads, options.flash_attn_type = torch.get_num_threads(), int(flash)
        # With a limit, it takes the image as one tile, and does not enlarge it to sixteen.
        options.image_max_tokens, options.print_timings = tokens, False
        self._context = self._mtmd.mtmd_init_from_file(bytes(file), model, options)
        if not self._context:
            raise LogitbankError(f"llama.cpp cannot read {file} as a vision tower.")

    def encode(self, pixels: np.ndarray) -> Any:
        """A pointer to the embeddings, from height × width × 3 bytes."""
        mtmd, marker = self._mtmd, self._mtmd.mtmd_default_marker()
        content = pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        bitmap = mtmd.mtmd_bitmap_init(pixels.shape[1], pixels.shape[0], content)
        chunks, text = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_text(marker, len(marker))
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        _require(mtmd.mtmd_tokenize(self._context, chunks, ctypes.byref(text), bitmaps, 1))
        each = (mtmd.mtmd_input_chunks_get(chunks, n) for n in itertools.count())
        kind = mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE
        image = next(chunk for chunk in each if mtmd.mtmd_input_chunk_get_type(chunk) == kind)
        _require(mtmd.mtmd_encode_chunk(self._context, image))
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        return mtmd.mtmd_get_output_embd(self._context)


class Language:
    def __init__(self, library: Library, file: Path, flash: bool) -> None:
        self._llama = llama = library.llama
        self.model = llama.llama_model_load_from_file(
            bytes(file), llama.llama_model_default_params()
        )
        if not self.model:
            raise LogitbankError(f"llama.cpp cannot read {file} as a language model.")
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = CONTEXT
        options.n_seq_max, options.kv_unified = SEQUENCES + 1, True
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = int(flash)
        self._context = llama.llama_init_from_model(self.model, options)
        self._memory = llama.llama_get_memory(self._context)
        self._width = llama.llama_model_n_embd(self.model)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self._words = llama.llama_batch_init(CONTEXT, 0, SEQUENCES)
        self._image = llama.llama_batch_init(CONTEXT, self._width, 1)
        self._before: Tokens = ()
        self._length = 0

    def see(self, before: Tokens, embeddings: Any, count: int) -> None:
        """Read the tokens before an image, unless they are those of the last, and the image."""
        kept = len(before) if before == self._before else 0
        self._llama.llama_memory_seq_rm(self._memory, -1, kept, -1)
        if not kept:
            for n, token in enumerate(before):
                self._words.token[n] = token
            self._decode(self._words, range(len(before)), len(before) * [[0]], set())
        self._before, self._length = before, len(before) + count
        ctypes.memmove(self._image.embd, embeddings, 4 * count * self._width)
        self._decode(self._image, range(len(before), self._length), count * [[0]], set())

    def losses(self, pairs: Sequence[tuple[Tokens, Tokens]]) -> list[float]:
        """The loss of each answer after its prompt, which follows the image."""
        trie, paths = Trie(), []
        for prompt, answer in pairs:
            nodes = [trie.add(prompt)]
            for token in answer[:-1]:
                nodes.append(trie.add([token], nodes[-1]))
            paths.append(nodes)
        sequences: list[list[int]] = [[] for _ in trie.tokens]
        for sequence, node in enumerate(set(range(len(trie))) - set(trie.parents), 1):
            self._llama.llama_memory_seq_cp(self._memory, 0, sequence, -1, -1)
            while node != ROOT:
                sequences[node].append(sequence)
                node = trie.parents[node]
        for n, token in enumerate(trie.tokens):
            self._words.token[n] = token
        scored = {node: n for n, node in enumerate(sorted({*itertools.chain(*paths)}))}
        self._decode(
            self._words, [self._length + n for n in trie.positions], sequences, set(scored)
        )
        shape = len(scored), self._vocabulary
        logits = np.ctypeslib.as_array(self._llama.llama_get_logits(self._context), shape)
        totals = torch.cat(
            [some.logsumexp(1) for some in torch.from_numpy(logits).split(8)]
        ).numpy()
        self._llama.llama_memory_seq_keep(self._memory, 0)
        rows = ([scored[node] for node in nodes] for nodes in paths)
        return [
            float((totals[places] - logits[places, answer]).sum())
            for places, (_, answer) in zip(rows, pairs, strict=True)
        ]

    def _decode(
        self, batch: Any, positions: Sequence[int], sequences: list[list[int]], scored: set[int]
    ) -> None:
        batch.n_tokens = len(positions)
        for n, (position, members) in enumerate(zip(positions, sequences, strict=True)):
            batch.pos[n], batch.n_seq_id[n], batch.logits[n] = position, len(members), n in scored
            ctypes.memmove(batch.seq_id[n], np.array(members, np.int32).tobytes(), 4 * len(members))
        _require(self._llama.llama_decode(self._context, batch))


@dataclass(frozen=True)
class LlamaScorer:
    decoder: Decoder  # which gives only the tokens and the resized pixels
    tower: Tower
    language: Language

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        found = dict[Row, Values]()
        for frame in by_frame(rows):
            embeddings = self.tower.encode(pixels_of(self.decoder, frame[0]))
            losses = frame_losses(self.decoder, self.language, frame, answers, embeddings)
            found.update(zip(frame, losses, strict=True))
        return np.array([found[row] for row in rows], np.float32)


def frame_losses(
    decoder: Decoder, language: Language, frame: Sequence[Row], answers: Sequence[str], seen: Any
) -> Values:
    """The V of one frame's rows. `seen` points to the tower's output for it."""
    tokenization, stand_in = decoder.vlm.tokenization, ImageEmbeddings(torch.empty(0))
    images = {frame[0].image_key: stand_in}
    prompts: list[Any] = [decoder.prompt(asking(row, tokenization.prompt), images) for row in frame]
    place = prompts[0].index(stand_in)
    language.see(prompts[0][:place], seen, decoder.vlm.processor.image_seq_len)
    tokens = [tokenization.answer_tokens(answer) for answer in answers]
    pairs = [(prompt[place + 1 :], answer) for prompt in prompts for answer in tokens]
    size = math.ceil(len(pairs) / math.ceil(len(pairs) / SEQUENCES))
    losses = [loss for some in pieces(pairs, size) for loss in language.losses(some)]
    return np.reshape(losses, (len(frame), -1))


def pixels_of(decoder: Decoder, row: Row) -> np.ndarray:
    resize = decoder.vlm.processor.image_processor
    resized = resize([[load_image(row)]], do_rescale=False, do_normalize=False)["pixel_values"]
    return np.ascontiguousarray(np.asarray(resized)[0, 0].transpose(1, 2, 0), np.uint8)


def _require(status: int) -> None:
    if status:
        raise LogitbankError(f"llama.cpp failed with the status {status}.")


@dataclass(frozen=True)
class _Tried(Generic[Part]):
    """One set-up of the tower or of the language model, and its time for one frame."""

    part: Part
    name: str
    bits: int
    seconds: float


def llama_cpp(work: Workload) -> Iterator[Figure]:
    spec = VlmSpec.find(work.decoder)
    if spec.files.config.get("model_type") not in ("idefics3", "smolvlm"):
        raise LogitbankError(f"The driver of llama.cpp is for SmolVLM, and not for {spec.name}.")
    if best_device().type != "cpu":
        raise LogitbankError('llama.cpp is timed on the CPU. Set CUDA_VISIBLE_DEVICES="".')
    work.ggufs()
    library, precisions = Library(), filter(is_quick, ("float32", "mixed"))
    ours = {name: DecoderScorer(replace(spec, precision=name).loaded()) for name in precisions}
    rows, answers, decoder = _rows(work), work.answers, ours["float32"].decoder
    exact = ours["float32"].score(rows, answers)
    towers, languages = _set_ups(library, work, decoder, rows[:4])
    for precision, bits, among in RACES:
        allowed = [[tried for tried in of if tried.bits >= bits] for of in (towers, languages)]
        if precision not in ours or not all(allowed):
            continue
        tower, language = (min(some, key=attrgetter("seconds")) for some in allowed)
        peer = partial(LlamaScorer(decoder, tower.part, language.part).score, rows, answers)
        full = partial(ours[precision].score, rows, answers)
        our_error, error = (np.abs(score() - exact) for score in (full, peer))
        if bits == 32 and not error.max() <= TOLERANCE:
            raise LogitbankError(f"llama.cpp is off by {error.max()} nats. Is it {spec.name}?")
        search = searching(ours[precision], rows, answers)
        theirs, *times = interleaved(work.rounds, peer, full, search)
        for kind, spent in zip(("The full pass", f"`--top {TOP}`"), times, strict=True):
            title = f"{kind} in {precision} against llama.cpp's quickest {among}"
            note = (
                f"{median(spent) / len(rows):.3g} s a row against {median(theirs) / len(rows):.3g} "
                f"({tower.name}; {language.name}); V off by {_in_words(our_error)} against "
                f"{_in_words(error)}"
            )
            yield Figure(title, ratios(theirs, spent), "×", note)


def _bits_of(file: Path) -> int:
    if not (found := TYPE.findall(file.stem)):
        raise LogitbankError(f"Put the type of {file} into its name, such as f32, bf16 or q8_0.")
    return int(found[-1])


def _rows(work: Workload) -> list[Row]:
    """Four questions about each of four frames: the task's, or else drawn ones."""
    if not work.task:
        return work.rows(4, 4)
    frames = [frame[:4] for frame in by_frame(read_task(work.task).split("train")) if frame[3:]]
    if not frames:
        raise LogitbankError(f"No training frame of {work.task} has four questions.")
    return [row for frame in frames[:4] for row in frame]


def _in_words(errors: Values) -> str:
    return f"a median of {np.median(errors):.3f} and up to {errors.max():.2g}"


def _set_ups(
    library: Library, work: Workload, decoder: Decoder, frame: Sequence[Row]
) -> tuple[list[_Tried[Any]], list[_Tried[Any]]]:
    """Each set-up of llama.cpp's tower, and of its language model. The two are timed apart."""
    (models, projectors), tokens = work.ggufs(), decoder.vlm.processor.image_seq_len
    towers, languages = list[_Tried[Tower]](), list[_Tried[Language]]()

    def tried(part: Part, file: Path, kernels: str, run: Callable[[], object]) -> _Tried[Part]:
        spent = min(seconds(run) for _ in range(TRIES))
        return _Tried(part, f"{file.stem} on {kernels}", _bits_of(file), spent)

    # BLAS goes first, as it cannot be taken up again.
    for kernels in ("BLAS", "its own kernels") if library.blas else ("its own kernels",):
        for flash in (True, False):
            name = f"{kernels} {'with' if flash else 'without'} flash attention"
            made = {file: Language(library, file, flash) for file in models}
            first = made[models[0]]
            for file in projectors:
                tower = Tower(library, file, first.model, flash, tokens)
                encode = partial(tower.encode, pixels_of(decoder, frame[0]))
                towers.append(tried(tower, file, name, encode))
            embeddings = encode()
            for file, language in made.items():
                read = partial(frame_losses, decoder, language, frame, work.answers, embeddings)
                languages.append(tried(language, file, name, read))
        library.drop_blas()
    return towers, languages
