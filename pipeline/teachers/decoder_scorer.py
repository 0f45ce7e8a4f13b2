"""The fast scorer for decoder-only VLMs, such as SmolVLM, LLaVA and Qwen-VL."""

from collections.abc import Iterator, Mapping, Sequence

from logitbank.cache.values import Values
from logitbank.pipeline.data.conversations import asking
from logitbank.pipeline.data.rows import Row, grouped
from logitbank.pipeline.teachers.trie_scorer import Prompted, TrieScorer
from logitbank.pipeline.vlm.decoder import Decoder
from logitbank.pipeline.vlm.decoding import Decoding
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.trie import Prompt, tree_size, within_budget


class DecoderScorer(TrieScorer):
    """A frame is one tree: the image is its trunk, and questions and then answers branch off."""

    def __init__(
        self,
        vlm: LoadedVlm,
        node_budget: int | None = None,
        embeddings: Mapping[str, Values] | None = None,
    ) -> None:
        super().__init__(vlm, node_budget, embeddings)
        self.decoder = Decoder(vlm)
        self.vocabulary = self.decoder.vocabulary

    def prompted(self, rows: Sequence[Row]) -> Iterator[Prompted]:
        return self.having_read(rows, self.prompts(rows))

    def prompts(self, rows: Sequence[Row]) -> list[Prompt]:
        images, template = self.encoder.of(rows), self.vlm.tokenization.prompt
        return [self.decoder.prompt(asking(row, template), images) for row in rows]

    def having_read(self, rows: Sequence[Row], prompts: Sequence[Prompt]) -> Iterator[Prompted]:
        frames = list(grouped(range(len(rows)), lambda n: rows[n].image_key).values())
        sizes = [tree_size(prompts[n] for n in frame) for frame in frames]
        for part in within_budget(len(frames), sizes.__getitem__, self.node_budget):
            decoding = Decoding(self.decoder)
            ends = {n: decoding.trie.add(prompts[n]) for frame in frames[part] for n in frame}
            decoding.advance()
            yield Prompted(decoding, ends)
