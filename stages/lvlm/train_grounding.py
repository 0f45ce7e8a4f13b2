"""The stage `train-grounding`: a grounding model of each design, from each adapter's replies."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from logitbank.cache.files import keep_only
from logitbank.cache.keys import digest
from logitbank.pipeline.lvlm.cached_generator import CachedGenerator
from logitbank.pipeline.lvlm.grounding.checkpoint import GroundingCheckpoint
from logitbank.pipeline.lvlm.grounding.examples import Examples
from logitbank.pipeline.lvlm.grounding.run import Grounding, training_order
from logitbank.pipeline.scoring.estimate import Estimate, Planner
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.stages.lvlm.project import ADAPTERS, GROUNDING, NO_REPLIES, REPLIES, LvlmStage
from logitbank.stages.project.stage import BankingStage, Usage, models_in


class TrainGrounding(LvlmStage, BankingStage):
    command, computes = "train-grounding", ("grounding",)
    params = ("seed", "features", "grounding")
    reads, writes = (ADAPTERS, REPLIES), GROUNDING

    def stamped(self) -> object:
        vit = self.project.vit()
        return [self.project.encoder().recipe, vit.digests if vit else None]

    def run(self) -> None:
        project, generators = self.project, self.project.generators()
        for folder in GROUNDING.glob("[!.]*"):
            GroundingCheckpoint.adopt(folder, project.bank)
        for model, folder, grounding in self._groundings(generators):
            adapter = None if model == NO_REPLIES else generators[model].spec.adapter
            grounding.finished(project.bank).publish(folder, grounding.encoder, adapter)
        keep_only(GROUNDING, project.groundings().values())

    def plan(self, planner: Planner) -> Iterator[Estimate]:
        project, params, bank = self.project, self.project.params, self.project.bank
        training = project.main.split("train")
        wanted = TeacherPass.of_images(project.encoder(), project.used_rows)
        features = planner.teacher_pass(f"{self.name}: features", wanted)
        yield features
        ready = {kind: model for kind, model, count in project.unasked(training) if not count}
        total = to_train = len(project.groundings())
        if not features.to_do:
            for _, folder, grounding in self._groundings(ready):
                if grounding.kept(folder, bank.run(grounding.key)):
                    to_train -= 1

        def seconds() -> float:
            from logitbank.pipeline.lvlm.timing_probes import seconds_to_ground

            return to_train * seconds_to_ground(params.grounding, params.features.grid, training)

        yield planner.estimate(self.name, "models", total, to_train, seconds)

    def keep(self, usage: Usage) -> None:
        """Keep the published models, and any banked one of these settings and images."""
        usage.teachers.add(digest(self.project.encoder().recipe))
        published = models_in(GroundingCheckpoint, (self.project.root / GROUNDING).glob("[!.]*"))
        usage.whole.update(model.run for model in published)
        settings = self.project.params.grounding.model_dump(exclude={"encoder"})
        for model in usage.banked(GroundingCheckpoint):
            if model.about["settings"] == settings and usage.has_met(model):
                usage.whole.add(model.run)

    def _groundings(
        self, generators: Mapping[str, CachedGenerator]
    ) -> Iterator[tuple[str, Path, Grounding]]:
        """Whose replies each reads, its folder and its run, for the models in `generators`."""
        project, params = self.project, self.project.params
        encoder, vit, rows = project.encoder(), project.vit(), project.main.split("train")
        bare = Examples.of(training_order(rows), encoder, project.bank)
        for (model, design), folder in project.groundings().items():
            if model in generators or model == NO_REPLIES:
                examples = bare.with_replies_of(generators.get(model))
                run = Grounding(design, params.grounding, params.seed, examples, encoder, vit)
                yield model, folder, run
