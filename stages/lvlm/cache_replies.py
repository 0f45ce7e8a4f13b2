"""The stage `cache-replies`: each model's replies, so that the later stages load no VLM."""

from collections.abc import Iterator
from functools import cache

from logitbank.cache.files import keep_only
from logitbank.pipeline.data.rows import by_frame
from logitbank.pipeline.scoring.estimate import Estimate, Planner
from logitbank.pipeline.scoring.tower import BankedEmbeddings
from logitbank.stages.lvlm.project import ADAPTERS, BANKED, CONVERSATIONS, REPLIES, LvlmStage
from logitbank.stages.project.pins import as_last_used
from logitbank.stages.project.stage import BankingStage, Usage


class CacheReplies(LvlmStage, BankingStage):
    command, computes = "cache-replies", ("replying", "scoring")
    params = ("vlm", "rivals")
    reads, writes = (CONVERSATIONS, ADAPTERS), REPLIES

    def stamped(self) -> object:
        project = self.project
        rivals = list(map(project.vlm, project.params.rivals))
        held_out = [row for row in project.used_rows if row.split != "train"]
        for adapter in filter(None, (rival.adapter for rival in rivals)):
            adapter.require_unseen(held_out, project.main.split("train"), "held-out rows")
        is_judged = bool(project.params.judge.model)
        return [is_judged, [rival.recipe for rival in rivals]]

    def run(self) -> None:
        project, workers = self.project, self.project.workers()
        generators = project.generators(workers)
        judged = project.judged_exchanges().values()
        histories = [exchange.turns for exchanges in judged for exchange in exchanges]
        held_out = [row for row in project.used_rows if row.split != "train"]
        with workers, project.bank.replies.exported_to(REPLIES / BANKED):
            for name, generator in generators.items():
                if name in project.params.adapters:
                    # For the grounding models to train on.
                    generator.short_replies(project.main.split("train"))
                generator.replies(histories)
                generator.answers(held_out, project.main.answers())
                generator.release()
        keep_only(REPLIES, [REPLIES / BANKED])

    def plan(self, planner: Planner) -> Iterator[Estimate]:
        """The work on each adapter's replies. Rivals, and replies for the judge, are left out."""
        project, base, bank = self.project, self.project.vlm(), self.project.bank
        frames = by_frame(project.used_rows)
        unasked = {kind: count for kind, _, count in project.unasked(project.used_rows)}
        embeddings, needed = BankedEmbeddings(base, bank), frames if any(unasked.values()) else []
        unseen = sum(frame[0].image_key not in embeddings for frame in needed)

        @cache
        def seconds_a_frame() -> dict[str, float]:
            from logitbank.pipeline.lvlm.timing_probes import seconds_to_encode_and_reply

            return seconds_to_encode_and_reply(base, frames[:2])

        def estimate(name: str, unit: str, count: int, part: str) -> Estimate:
            return planner.estimate(
                name, unit, len(frames), count, lambda: count * seconds_a_frame()[part]
            )

        yield estimate("vision tower", "images", unseen, "encoding")
        for kind, count in unasked.items():
            yield estimate(f"{self.name}: {kind}", "frames", count, "replying")

    def keep(self, usage: Usage) -> None:
        for name in self.project.params.rivals:
            usage.add_teacher(self.project.vlm(as_last_used(self.project.locate(name), usage.bank)))
