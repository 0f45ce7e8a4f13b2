"""The fast scorers. Once a prompt has run, its answers branch from it in a trie."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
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
from logitbank.pipeline.teachers.base import Teacher, TowerOutput
from logitbank.pipeline.vlm.answer_spans import AnswerSpans, Vocabulary
from logitbank.pipeline.vlm.decoder import Decoder
from logitbank.pipeline.vlm.images import ImageEncoder, Images
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.search import AnswerTree, Search, search_together
from logitbank.pipeline.vlm.t5 import Encoded, T5Decoder, t5_vocabulary
from logitbank.pipeline.vlm.trie import Prompt, Tokens, split_trie, tree_size, within_budget
from logitbank.pipeline.vlm.trie_pass import Decoding

# A search remembers the nodes of up to this many passes. It runs an older one again if it must.
PASSES_KEPT = 3
# The row and column of some cells, and their V, for which a GPU has not yet been waited.
Part = tuple[Positions, Tensor]
# A teacher's calls all have the same answers.
_tree_of, _groups_of = lru_cache(1)(AnswerTree), lru_cache(1)(split_trie)
# About as many tokens as the encoder reads for a row: the queries, and the prompt.
ROW_TOKENS = 64


@dataclass(frozen=True)
class Prompted:
    """Some rows whose prompts the model has read."""

    decoding: Decoding
    ends: Mapping[int, int]  # for each row's place in the call, the node that its answers follow


class TrieScorer(Teacher):
    """Scores all of a row's answers in one trie, of at most `node_budget` nodes a pass."""

    can_search = True
    vocabulary: Vocabulary

    def __init__(
        self,
        vlm: LoadedVlm,
        node_budget: int | None = None,
        embeddings: Mapping[str, Values] | None = None,
    ) -> None:
        self.vlm, self.node_budget = vlm, node_budget or vlm.tokens_at_once()
        self.encoder = ImageEncoder(vlm, embeddings)

    @abstractmethod
    def prompted(self, rows: Sequence[Row], images: Images) -> Iterator[Prompted]:
        """Read the rows' prompts, and yield them as many at a time as there is room for."""

    def expect(self, rows: Sequence[Row]) -> None:
        self.encoder.expect(rows)

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        return self.score_with_tower(rows, answers)[0]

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
        self.vocabulary = self.decoder.vocabulary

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


class InstructBlipScorer(TrieScorer):
    """For InstructBLIP. The tower runs once a frame, and the rest once a question."""

    def __init__(
        self,
        vlm: LoadedVlm,
        node_budget: int | None = None,
        embeddings: Mapping[str, Values] | None = None,
    ) -> None:
        super().__init__(vlm, node_budget, embeddings)
        self._t5 = vlm.model.language_model
        self.vocabulary = t5_vocabulary(self._t5)

    def prompted(self, rows: Sequence[Row], images: Images) -> Iterator[Prompted]:
        for places, embedded, lengths in self.embedded(rows, images):
            decoding = Decoding(T5Decoder(self._t5, Encoded(self._t5, embedded, lengths)))
            decoding.advance()
            yield Prompted(decoding, {place: root for root, place in enumerate(places)})

    def embedded(
        self, rows: Sequence[Row], images: Images
    ) -> Iterator[tuple[list[int], Tensor, list[int]]]:
        """For some rows at a time: their places, what T5's encoder reads, and its lengths."""
        passes = min(len(rows), -(-len(rows) * ROW_TOKENS // self.node_budget))
        for places in np.array_split(np.arange(len(rows)), passes):
            yield places.tolist(), *self._embed([rows[n] for n in places], images)

    def _embed(self, rows: Sequence[Row], images: Images) -> tuple[Tensor, list[int]]:
        """What T5's encoder reads, with the queries first and the padding last, and its lengths."""
        model, processor, device = self.vlm.model, self.vlm.processor, self.vlm.model.device
        prompts = [self.vlm.tokenization.prompt_text(row.question) for row in rows]
        # On the left, padding would shift the Q-Former's positions and part T5's from the image.
        options = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
        asked = processor.qformer_tokenizer(prompts, **options)
        text = processor.tokenizer(prompts, **options)
        if asked.input_ids.shape[1] > (most := model.config.qformer_config.max_position_embeddings):
            longest = max(prompts, key=len)
            raise LogitbankError(f"InstructBLIP reads {most} tokens. Shorten {longest[:80]!r}…")

        queries = model.query_tokens.shape[1]
        present = pad(asked.attention_mask, (queries, 0), value=1)[:, None, None].to(model.dtype)
        frames, frame_of_row = np.unique([row.image_key for row in rows], return_inverse=True)
        seen = torch.stack([images[key].embeddings[0, 0] for key in frames]).to(model.dtype)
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


@contextmanager
def _projected_once(qformer: Any, frames: Tensor, frame_of_row: Tensor) -> Iterator[None]:
    """Have the Q-Former make its keys and values once a frame, and share them among its rows."""
    with ExitStack() as hooks:
        for name, layer in qformer.named_modules():
            if name.endswith(("crossattention.attention.key", "crossattention.attention.value")):
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: frames))
                hooks.enter_context(layer.register_forward_hook(lambda *io: io[2][frame_of_row]))
        yield
