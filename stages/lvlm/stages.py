"""The stages of an `lvlm` project, in the order in which they run. Two more are in results.py."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import keep_only, read_json, write_bytes, write_json
from logitbank.cache.keys import digest
from logitbank.pipeline.data.boxes import boxes_of
from logitbank.pipeline.data.check import Findings, findings
from logitbank.pipeline.data.rows import by_frame, in_fixed_order
from logitbank.pipeline.data.task import Problem, list_problems, require_images, scan_task
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.lvlm.cached_generator import CachedGenerator
from logitbank.pipeline.lvlm.conversations.files import as_json
from logitbank.pipeline.lvlm.conversations.writer import write_about
from logitbank.pipeline.lvlm.grounding.checkpoint import GroundingCheckpoint
from logitbank.pipeline.lvlm.grounding.examples import Examples
from logitbank.pipeline.lvlm.grounding.run import Grounding, require_boxes
from logitbank.pipeline.lvlm.tuning.run import Tuning, require_tunable, tune_all, tuning_record
from logitbank.pipeline.scoring.estimate import Estimate, Planner
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.tower import BankedEmbeddings
from logitbank.pipeline.vlm.adapters.adapter import Adapter
from logitbank.stages.lvlm.project import (
    ADAPTERS,
    BANKED,
    CONVERSATIONS,
    GROUNDING,
    NO_REPLIES,
    REPLIES,
    LvlmProject,
    LvlmStage,
    as_outside,
)
from logitbank.stages.lvlm.results import EvaluateLvlm, LvlmReporting
from logitbank.stages.project.common_stages import DrawDemo, Survey, warn
from logitbank.stages.project.layout import INPUTS
from logitbank.stages.project.pins import as_last_used
from logitbank.stages.project.stage import BankingStage, Stage, Usage, models_in

BOXES_CHECKED = INPUTS / "boxes.json"
log = logging.getLogger(__name__)


def stages(project: LvlmProject) -> Iterator[Stage]:
    """A new stage is listed here."""
    if project.params.demo:
        yield DrawDemo()
    yield LvlmSurvey(project)
    yield WriteConversations(project)
    yield TuneLvlm(project)
    yield CacheReplies(project)
    yield TrainGrounding(project)
    yield EvaluateLvlm(project)
    yield LvlmReporting(project)


class LvlmSurvey(Survey):
    project: LvlmProject

    def hub_models(self) -> Iterable[str | None]:
        params = self.project.params
        encoders = [params.features.encoder, params.grounding.encoder]
        local = [client.model for client in (params.writer, params.judge) if not client.endpoint]
        return [params.vlm.model, *params.rivals, *encoders, *local]

    def findings(self) -> list[Findings]:
        """What `check` says of each task, where all but the first are only tested on."""
        folders = [self.project.locate(task.path) for task in self.project.params.tasks]
        main, *others = (scan_task(folder).labelled_only() for folder in folders)
        tasks = [main]
        for task in others:
            try:
                tasks.append(as_outside(task, main) if task.rows else task)
            except LogitbankError as error:
                problems = [*task.problems, Problem(None, str(error))]
                tasks.append(replace(task, rows=[], problems=problems))
        return findings(tasks)

    def require_sound_tasks(self) -> None:
        project, tasks = self.project, list(self.project.tasks.values())
        for task in tasks:
            require_images(task.folder, "A VLM needs them.")
        require_boxes(project.main.split("train"))
        reports = findings(tasks)
        pairs = zip(tasks, reports, strict=True)
        if refused := [list_problems(task, found.errors) for task, found in pairs if found.errors]:
            raise LogitbankError("\n".join(refused))
        for name, report in zip(project.tasks, reports, strict=True):
            warn(name, report)
        if not BOXES_CHECKED.exists() or read_json(BOXES_CHECKED) != project.content:
            # This opens the images, so it is done only after a change.
            boxes_of(project.used_rows)
            write_json(BOXES_CHECKED, project.content)


class WriteConversations(LvlmStage):
    """Writes conversations about each task. The replies stay in the bank, where `gc` frees none."""

    command, computes = "write-conversations", ("conversations",)
    params = ("writer",)
    writes = CONVERSATIONS

    def stamped(self) -> object:
        writer = self.project.client(self.project.params.writer)
        return writer.recipe if writer else None

    def run(self) -> None:
        project, settings = self.project, self.project.params.writer
        writer = project.client(settings, settings.send_images)
        files = [project.written_file(n + 1) for n in range(len(project.tasks))]
        with project.bank.replies.exported_to(CONVERSATIONS / BANKED):
            for file, (name, task) in zip(files, project.tasks.items(), strict=True):
                rows = [row for row in task.rows if row.split != "val"]
                conversations = (
                    write_about(rows, settings.kinds, writer, project.bank) if writer else []
                )
                write_bytes(file, as_json(conversations, "qwen-vl", task.folder))
                log.info("%s: %s", name, counted(len(conversations), "model-labelled conversation"))
        keep_only(CONVERSATIONS, [*files, CONVERSATIONS / BANKED])


class TuneLvlm(LvlmStage, BankingStage):
    """Tunes an adapter of each kind."""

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

        for tuning, adapter in self.project.foreseen_tunings():
            if (kind := tuning.kind) != "none":
                name, passes = f"{self.name}: {kind}", len(tuning.frames) * tuning.settings.epochs
                to_do, probe = 0 if adapter else passes, partial(seconds, tuning, passes)
                yield planner.estimate(name, "frame-epochs", passes, to_do, probe)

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


class CacheReplies(LvlmStage, BankingStage):
    """Banks each model's replies, so that the later stages load no VLM."""

    command, computes = "cache-replies", ("replying", "scoring")
    params = ("vlm", "rivals")
    reads, writes = (CONVERSATIONS, ADAPTERS), REPLIES

    def stamped(self) -> object:
        project, training = self.project, self.project.main.split("train")
        rivals = list(map(project.vlm, project.params.rivals))
        for adapter in filter(None, (rival.adapter for rival in rivals)):
            adapter.require_unseen(project.held_out_rows, training, "held-out rows")
        is_judged = bool(project.params.judge.model)
        return [is_judged, [rival.recipe for rival in rivals]]

    def run(self) -> None:
        project, workers = self.project, self.project.workers()
        generators = project.generators(workers)
        judged = project.judged_exchanges().values()
        histories = [exchange.turns for exchanges in judged for exchange in exchanges]
        with workers, project.bank.replies.exported_to(REPLIES / BANKED):
            for name, generator in generators.items():
                if name in project.params.adapters:
                    # For the grounding models to train on.
                    generator.short_replies(project.main.split("train"))
                generator.replies(histories)
                generator.answers(project.held_out_rows, project.main.answers())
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


class TrainGrounding(LvlmStage, BankingStage):
    """Trains a grounding model of each design, from each adapter's replies."""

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
        bare = Examples.of(in_fixed_order(rows), encoder, project.bank)
        for (model, design), folder in project.groundings().items():
            if model in generators or model == NO_REPLIES:
                examples = bare.with_replies_of(generators.get(model))
                run = Grounding(design, params.grounding, params.seed, examples, encoder, vit)
                yield model, folder, run
