"""The fast scorers. Once a prompt has run, its answers branch from it in a trie."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from logitbank.cache.errors import LogitbankError
from logitbank.cache.shortlist import Known
from logitbank.cache.values import Mask, Positions, Values
from logitbank.pipeline.data.conversations import asking
from logitbank.pipeline.data.rows import Row, grouped
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.runtime.kernels import output_layer
from logitbank.pipeline.teachers.base import Teacher, TowerOutput
from logitbank.pipeline.vlm.answer_spans import AnswerSpans, Vocabulary
from logitbank.pipeline.vlm.best_answers import AnswerTree, Search, search_together
from logitbank.pipeline.vlm.blip import BlipDecoder, read_questions
from logitbank.pipeline.vlm.decoder import Decoder
from logitbank.pipeline.vlm.encoder_decoder import RowsDecoder
from logitbank.pipeline.vlm.images import ImageEncoder, Images
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.t5 import T5Decoder, encode, t5_vocabulary
from logitbank.pipeline.vlm.trie import Prompt, Tokens, split_trie, tree_size, within_budget
from logitbank.pipeline.vlm.trie_pass import Decoding

# A search remembers the nodes of up to this many passes. It runs an older one again if it must.
PASSES_KEPT = 3
# The row and column of some cells, and their V, for which a GPU has not yet been waited.
Part = tuple[Positions, Tensor]
# A teacher's calls all have the same answers.
_tree_of, _groups_of = lru_cache(1)(AnswerTree), lru_cache(1)(split_trie)


@dataclass(frozen=True)
class Prompted:
    """Some rows whose prompts the model has read."""

    decoding: Decoding
    ends: Mapping[int, int]  # for each row's place in the call, the node that its answers follow


class TowerTeacher(Teacher):
    """A teacher that runs its vision tower apart. A subclass gives `score_with_tower`."""

    encoder: ImageEncoder

    def expect(self, rows: Sequence[Row]) -> None:
        self.encoder.expect(rows)

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        return self.score_with_tower(rows, answers)[0]


class TrieScorer(TowerTeacher):
    """Scores all of a row's answers in one trie, of at most `node_budget` nodes a pass."""

    can_search = True

    def __init__(
        self,
        vlm: LoadedVlm,
        node_budget: int | None = None,
        embeddings: Mapping[str, Values] | None = None,
    ) -> None:
        self.vlm, self.node_budget = vlm, node_budget or vlm.tokens_at_once()
        self.encoder = ImageEncoder(vlm, embeddings)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(output_layer(self.vlm.model), precision=self.vlm.precision)

    @abstractmethod
    def prompted(self, rows: Sequence[Row], images: Images) -> Iterator[Prompted]:
        """Read the rows' prompts, and yield them as many at a time as there is room for."""

    @torch.inference_mode()
    def score_with_tower(
        self, rows: Sequence[Row], answers: Sequence[str]
    ) -> tuple[Values, TowerOutput]:
        tokens, wanted = self._tokens(answers), np.ones((len(rows), len(answers)), bool)
        images, parts = self.encoder.of(rows), list[Part]()
        for some in self.prompted(rows, images):
            parts += self._whole(some, tokens, wanted)
        return _placed(parts, wanted.shape), self.encoder.new_among(images)

    @torch.inference_mode()
    def score_lacking(
        self, rows: Sequence[Row], answers: Sequence[str], known: Known
    ) -> tuple[Values, Values, TowerOutput]:
        tokens, whole = self._tokens(answers), known.lacking & ~known.searched[:, None]
        searches = {
            row: Search(_tree_of(tokens), known.lacking[row], known.best[row])
            for row in np.flatnonzero(known.searched & known.lacking.any(1)).tolist()
        }
        images, parts = self.encoder.of(rows), list[Part]()
        for some in self.prompted(rows, images):
            parts += self._whole(some, tokens, whole)
            prompted = {row: searches[row] for row in some.ends if row in searches}
            search_together(prompted, _Rounds(some, self.vocabulary, self.node_budget).losses)
        losses, floors = _placed(parts, whole.shape), np.full(len(rows), np.inf, np.float32)
        for row, search in searches.items():
            losses[row], floors[row] = search.losses, search.floor
        return losses, floors, self.encoder.new_among(images)

    def _tokens(self, answers: Sequence[str]) -> tuple[Tokens, ...]:
        return tuple(tuple(self.vlm.tokenization.answer_tokens(answer)) for answer in answers)

    def _whole(self, some: Prompted, answers: tuple[Tokens, ...], wanted: Mask) -> list[Part]:
        """The V of every wanted cell of these rows, with no search."""
        tries = [
            (row, columns.tolist(), min(nodes, sum(len(answers[n]) for n in columns)))
            for row in some.ends
            for group, nodes in (_groups_of(answers, self.node_budget) if wanted[row].any() else ())
            if len(columns := np.array(group)[wanted[row, group]])
        ]
        scored = []
        for part in within_budget(len(tries), lambda n: tries[n][2], self.node_budget):
            if cells := [(row, n) for row, columns, _ in tries[part] for n in columns]:
                spans = AnswerSpans(trie := some.decoding.trie.copy())
                for row, n in cells:
                    spans.add(some.ends[row], answers[n])
                losses = spans.losses(some.decoding.peek(trie), self.vocabulary)
                scored.append((np.array(cells), losses))
        return scored


def _placed(parts: Sequence[Part], shape: tuple[int, ...]) -> Values:
    values = np.full(shape, np.inf, np.float32)
    for cells, losses in parts:
        values[tuple(cells.T)] = losses.cpu().numpy()
    return values


class _Rounds:
    """Runs the model for each round of a search, and gives the losses that it asks for."""

    def __init__(self, prompted: Prompted, vocabulary: Vocabulary, budget: int) -> None:
        self._prompted, self._vocabulary, self._budget = prompted, vocabulary, budget
        self._decoding = prompted.decoding.fork()

    def losses(self, asked: Sequence[tuple[int, Tokens, Tokens]]) -> list[float]:
        start, found, edges = self._prompted.decoding, list[Tensor](), list[tuple[int, int]]()
        before = len(self._decoding.trie)
        for number, (row, tokens, following) in enumerate(asked, 1):
            if not edges and before - len(start.trie) >= PASSES_KEPT * self._budget:
                self._decoding, before = start.fork(), len(start.trie)
            node = self._decoding.trie.add(tokens, self._prompted.ends[row])
            edges += [(node, token) for token in following]
            if len(self._decoding.trie) - before >= self._budget or number == len(asked):
                found.append(self._vocabulary.after_nodes(self._decoding.advance(), edges))
                before, edges = len(self._decoding.trie), []
        return torch.cat(found).tolist()


class DecoderScorer(TrieScorer):
    """For decoder-only models. A frame is one tree: its image, then questions, then answers."""

    def __init__(
        self,
        vlm: LoadedVlm,
        node_budget: int | None = None,
        embeddings: Mapping[str, Values] | None = None,
    ) -> None:
        super().__init__(vlm, node_budget, embeddings)
        self.decoder = Decoder(vlm)

    def prompted(self, rows: Sequence[Row], images: Images) -> Iterator[Prompted]:
        return self.having_read(rows, self.prompts(rows, images))

    def prompts(self, rows: Sequence[Row], images: Images) -> list[Prompt]:
        template = self.vlm.tokenization.prompt
        return [self.decoder.prompt(asking(row, template), images) for row in rows]

    def having_read(self, rows: Sequence[Row], prompts: Sequence[Prompt]) -> Iterator[Prompted]:
        frames = list(grouped(range(len(rows)), lambda n: rows[n].image_key).values())
        sizes = [tree_size(prompts[n] for n in frame) for frame in frames]
        for part in within_budget(len(frames), sizes.__getitem__, self.node_budget):
            decoding = Decoding(self.decoder)
            ends = {n: decoding.trie.add(prompts[n]) for frame in frames[part] for n in frame}
            decoding.advance()
            yield Prompted(decoding, ends)


class EncoderDecoderScorer(TrieScorer):
    """The tower runs once a frame, and the encoder once a question. Each row roots a tree."""

    # About as many tokens as the encoder reads for a row.
    row_tokens: int

    @abstractmethod
    def decoder_for(self, rows: Sequence[Row], images: Images) -> RowsDecoder:
        """The decoder, once the encoder has read these rows."""

    def prompted(self, rows: Sequence[Row], images: Images) -> Iterator[Prompted]:
        for places in self.batches(len(rows)):
            decoding = Decoding(self.decoder_for([rows[n] for n in places], images))
            decoding.advance()
            yield Prompted(decoding, {place: root for root, place in enumerate(places)})

    def batches(self, rows: int) -> list[list[int]]:
        """The places of the rows that the encoder reads in each pass."""
        passes = min(rows, -(-rows * self.row_tokens // self.node_budget))
        return [places.tolist() for places in np.array_split(np.arange(rows), passes)]

    def _frames(self, rows: Sequence[Row], images: Images) -> tuple[Tensor, Positions]:
        """The rows' distinct images, as images × patches × features, and each row's number."""
        keys, frame_of_row = np.unique([row.image_key for row in rows], return_inverse=True)
        frames = torch.stack([images[key].embeddings[0, 0] for key in keys])
        return frames.to(self.vlm.model.dtype), frame_of_row


class BlipScorer(EncoderDecoderScorer):
    """For BLIP's answering model, whose encoder reads the question and attends to the image."""

    row_tokens = 16

    def decoder_for(self, rows: Sequence[Row], images: Images) -> RowsDecoder:
        model, tokenization = self.vlm.model, self.vlm.tokenization
        prompts = [tokenization.prompt_text(row.question) for row in rows]
        questions = [tokenization.prompt_tokens(prompt) for prompt in prompts]
        _require_room("BLIP", model.config.text_config, prompts, map(len, questions))
        read = read_questions(model.text_encoder, questions, *self._frames(rows, images))
        return BlipDecoder(model, *read)

    def _tokens(self, answers: Sequence[str]) -> tuple[Tokens, ...]:
        tokens = super()._tokens(answers)
        _require_room("BLIP", self.vlm.model.config.text_config, answers, map(len, tokens))
        return tokens


class InstructBlipScorer(EncoderDecoderScorer):
    """For InstructBLIP, whose Q-Former condenses the image for T5's encoder."""

    row_tokens = 64  # the queries, and the prompt

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return t5_vocabulary(self.vlm.model.language_model, self.vlm.precision)

    def decoder_for(self, rows: Sequence[Row], images: Images) -> RowsDecoder:
        t5 = self.vlm.model.language_model
        return T5Decoder(t5, *encode(t5, *self._embed(rows, images)))

    def embedded(self, rows: Sequence[Row], images: Images) -> Iterator[tuple[Tensor, list[int]]]:
        """For some rows at a time: what T5's encoder reads, and its lengths."""
        for places in self.batches(len(rows)):
            yield self._embed([rows[n] for n in places], images)

    def _embed(self, rows: Sequence[Row], images: Images) -> tuple[Tensor, list[int]]:
        """What T5's encoder reads, with the queries first and the padding last, and its lengths."""
        model, processor, device = self.vlm.model, self.vlm.processor, self.vlm.model.device
        prompts = [self.vlm.tokenization.prompt_text(row.question) for row in rows]
        # On the left, padding would shift the Q-Former's positions and part T5's from the image.
        options = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
        asked = processor.qformer_tokenizer(prompts, **options)
        text = processor.tokenizer(prompts, **options)
        qformer = model.config.qformer_config
        _require_room("InstructBLIP", qformer, prompts, asked.attention_mask.sum(1).tolist())

        queries = model.query_tokens.shape[1]
        present = pad(asked.attention_mask, (queries, 0), value=1)[:, None, None].to(model.dtype)
        seen, frame_of_row = self._frames(rows, images)
        with _projected_once(model.qformer, seen, send(frame_of_row, device)):
            fused = model.qformer(
                input_ids=send(asked.input_ids, device),
                # Ready to be added: transformers would wait for the GPU to look into any other.
                attention_mask=send(present.log(), device),
                query_embeds=model.query_tokens.expand(len(rows), -1, -1),
                encoder_hidden_states=seen[:1].expand(len(rows), -1, -1),  # only for its shape
            ).last_hidden_state[:, :queries]
        words = model.language_model.get_input_embeddings()(send(text.input_ids, device))
        embedded = torch.cat([model.language_projection(fused).to(words.dtype), words], 1)
        return embedded, (queries + text.attention_mask.sum(1)).tolist()


# By `VlmSpec.scorer`.
FAST_SCORERS: dict[str, type[TrieScorer]] = {
    "decoder": DecoderScorer,
    "instructblip": InstructBlipScorer,
    "blip": BlipScorer,
}


def _require_room(name: str, config: Any, texts: Sequence[str], lengths: Iterable[int]) -> None:
    """Refuse a text that has more tokens than the model has positions."""
    for text, length in zip(texts, lengths, strict=True):
        if length > (most := config.max_position_embeddings):
            raise LogitbankError(f"{name} reads {most} tokens. Shorten {text[:80]!r}…")


@contextmanager
def _projected_once(qformer: Any, frames: Tensor, frame_of_row: Tensor) -> Iterator[None]:
    """Have the Q-Former make its keys and values once a frame, and share them among its rows."""
    with ExitStack() as hooks:
        for name, layer in qformer.named_modules():
            if name.endswith(("crossattention.attention.key", "crossattention.attention.value")):
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: frames))
                hooks.enter_context(layer.register_forward_hook(lambda *io: io[2][frame_of_row]))
        yield
