"""The stage `tune-lvlm`: an adapter of each kind."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from logitbank.cache.files import keep_only
from logitbank.cache.keys import digest
from logitbank.pipeline.data.rows import by_frame
from logitbank.pipeline.lvlm.tuning.run import Tuning, require_tunable, tune_all, tuning_record
from logitbank.pipeline.scoring.estimate import Estimate, Planner
from logitbank.pipeline.vlm.adapters.adapter import Adapter
from logitbank.stages.lvlm.project import ADAPTERS, CONVERSATIONS, LvlmStage
from logitbank.stages.project.pins import as_last_used
from logitbank.stages.project.stage import BankingStage, Usage, models_in


class TuneLvlm(LvlmStage, BankingStage):
    command, computes = "tune-lvlm", ("tuning",)
    params = ("adapters", "seed", "vlm", "tuning")
    reads, writes = (CONVERSATIONS,), ADAPTERS

    def stamped(self) -> object:
        base = self.project.vlm()
        require_tunable(base)
        return [base.recipe, base.files.pinned_name]

    def run(self) -> None:
        project = self.project
        for folder in ADAPTERS.glob("[!.]*"):
            Adapter.adopt(folder, project.bank)
        tunings = {project.adapter_folder(tuning.kind): tuning for tuning in project.tunings()}
        with project.workers() as workers:
            adapters = tune_all(list(tunings.values()), project.bank, workers)
        for (folder, tuning), adapter in zip(tunings.items(), adapters, strict=True):
            adapter.publish(folder, tuning.base.files.pinned_name)
        keep_only(ADAPTERS, tunings)

    def plan(self, planner: Planner) -> Iterator[Estimate]:
        def seconds(tuning: Tuning, passes: int) -> float:
            from logitbank.pipeline.lvlm.timing_probes import seconds_to_tune

            return passes * seconds_to_tune(tuning, by_frame(tuning.rows)[:2])

        for kind, (tuning, adapter) in self.project.foreseen_tunings().items():
            if kind != "none":
                name, passes = f"{self.name}: {kind}", len(tuning.frames) * tuning.settings.epochs
                to_do, probe = 0 if adapter else passes, partial(seconds, tuning, passes)
                yield planner.estimate(name, "frames × epochs", passes, to_do, probe)

    def keep(self, usage: Usage) -> None:
        """Keep the published adapters, and any banked one of these settings and images."""
        project, params = self.project, self.project.params
        for task in params.tasks:
            usage.add_task(Path(project.locate(task.path)))
        base = project.vlm(as_last_used(project.locate(params.vlm.model), usage.bank))
        adapters = list(models_in(Adapter, (project.root / ADAPTERS).glob("[!.]*")))
        for adapter in usage.banked(Adapter):
            kind = adapter.shape.kind
            if kind in params.adapters and (not adapter.tuned or usage.has_met(adapter)):
                wanted = tuning_record(base, kind, params.tuning, params.seed)
                if digest(wanted) == digest({name: adapter.about.get(name) for name in wanted}):
                    adapters.append(adapter)
        usage.add_teacher(base)
        for adapter in adapters:
            usage.add_teacher(replace(base, adapter=adapter))
