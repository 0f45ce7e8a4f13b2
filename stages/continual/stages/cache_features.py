"""The stage `cache-features`: the frozen encoders' features of each split's rows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.keys import digest
from logitbank.pipeline.data.rows import SPLITS, Row
from logitbank.pipeline.data.task import require_images
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.scoring.estimate import Estimate, Planner
from logitbank.pipeline.scoring.features import imported_features
from logitbank.pipeline.teachers.own import is_own_file
from logitbank.stages.continual.retire.frozen_steps import frozen_student
from logitbank.stages.continual.step import Step, StepStage, images_of, steps_of
from logitbank.stages.project.layout import INPUTS
from logitbank.stages.project.stage import BankingStage, Usage

ENCODER_STAMP = INPUTS / "encoder.json"


class CacheFeatures(StepStage, BankingStage):
    command, computes = "cache-features", ("encoding", "views", "text-encoding")
    params = ("features",)

    def deps(self) -> list[Path]:
        return [ENCODER_STAMP, *map(self.step.rows_folder, SPLITS)]

    def writes(self) -> list[Path]:
        return [self.step.features(split).parent for split in SPLITS]

    def stamps(self) -> dict[Path, object]:
        """The stamps of all steps, which share them, if this is the first that is not frozen."""
        if self.step.number > self.project.params.frozen_steps + 1:
            return {}
        images, text = self._stamp_of_images(), self.project.text_encoder()
        self._require_frozen_text_encoder(text.recipe if text else None)
        return super().stamps() | {ENCODER_STAMP: [images, text.recipe] if text else images}

    def stamped(self) -> object:
        """Whether it encodes unlabelled frames, as that depends on the methods."""
        steps = (step.foreseen for step in steps_of(self.project) if not step.frozen)
        for step in (rehearsing := list(filter(_rehearsed_frames, steps))):
            require_unlabelled_features(step)
        return bool(rehearsing) or None

    def _stamp_of_images(self) -> object:
        tasks = [step.read_task() for step in steps_of(self.project) if not step.frozen]
        if self._is_imported:
            files = [imported_features(task.folder) for task in tasks]
            for task, features in zip(tasks, files, strict=True):
                features.positions([row.image_key for row in task.rows])
                self._require_frozen_encoder(features.encoder)
            if len({features.fingerprint for features in files}) > 1:
                raise LogitbankError(
                    "The tasks' features come from different encoders, and cannot be mixed."
                )
            return [features.checksum for features in files]
        for task in tasks:
            require_images(task.folder, f"Set `features.encoder` to {IMPORTED}, for every task.")
        recipe = self.project.encoder().recipe
        self._require_frozen_encoder(recipe)
        return recipe

    def run(self) -> None:
        step, project = self.step, self.project
        step.require_prepared()
        self._adopt()
        with project.workers() as workers:
            for split in SPLITS:
                rows, file, encoders = step.rows(split), step.features(split), project.encoders()
                if split != "train":
                    encoders = replace(encoders, views=0)
                files = encoders.write(rows, file, project.bank, workers) if rows else []
                if frames := _rehearsed_frames(step) if split == "train" else []:
                    out = step.unlabelled_features
                    files += encoders.images_only.write(frames, out, project.bank, workers)
                step.finish_output(split, file.parent, images_of([*rows, *frames]), files)

    def plan(self, planner: Planner) -> Iterator[Estimate]:
        self._adopt()
        encoders, task = self.project.encoders(), self.step.read_task()
        for wanted in encoders.passes(task.rows):
            name = self.name if wanted.unit == "images" else f"{self.name}: {wanted.unit}"
            yield planner.teacher_pass(name, wanted)
        for n, wanted in enumerate(encoders.view_passes(task.split("train")), 1):
            yield planner.teacher_pass(f"{self.name}: view {n}", wanted)
        if frames := _rehearsed_frames(self.step.foreseen):
            for wanted in encoders.images_only.passes(frames):
                yield planner.teacher_pass(f"{self.name}: unlabelled", wanted)

    def keep(self, usage: Usage) -> None:
        step = self.step
        if is_own_file(self.project.locate_encoder(self.project.params.features.encoder)):
            self._keep_own(usage)
        elif not self._is_imported:
            usage.teachers.add(digest(self.project.encoder().recipe))
            usage.teachers.update(
                digest(view.recipe) for view in self.project.encoders().view_specs
            )
        if text := self.project.text_encoder():
            usage.teachers.add(digest(text.recipe))
        if not step.frozen:
            usage.add_task(step.task_folder)
        elif step.features("test").exists():
            usage.teachers.add(Features(step.features("test")).fingerprint)
        with suppress(LogitbankError):
            usage.add_rows(row for split in step.splits for row in step.rows(split))

    def _keep_own(self, usage: Usage) -> None:
        """Keep the published features' encoder. With none published, it may be any ever used."""
        files = [*self.step.features("train").parent.glob("*.h5")]
        usage.teachers.update(Features(file).fingerprint for file in files)
        if not (files or self.step.frozen):
            usage.teachers |= usage.bank.register.used(self.project.root) or set()

    @property
    def _is_imported(self) -> bool:
        return self.project.params.features.encoder == IMPORTED

    def _adopt(self) -> None:
        for split in () if self._is_imported else SPLITS:
            folder = self.step.features(split).parent
            for file in folder.glob("*.h5"):
                Features.adopt(file, self.project.bank, self.step.origin_of_output(folder, split))

    def _require_frozen_encoder(self, encoder: dict[str, Any]) -> None:
        student = frozen_student(self.project)
        if student and not student.takes(encoder):
            used = student.about["features"]["encoder"]
            rest = f", and `features.grid` to {used['grid']}" if "grid" in used else ""
            if used.get("size") != encoder.get("size"):
                rest += f", and `features.size` to {used.get('size', 'null')}"
            if used.get("top") != encoder.get("top"):
                rest += f", and `features.tuned_blocks` to {used.get('top', {}).get('blocks', 0)}"
            if "source" in used:
                rest += ", and undo any change to its files and weights"
            raise LogitbankError(
                "The frozen steps had other features. "
                f"Set `features.encoder` to {_pinned_name(used)}{rest}."
            )

    def _require_frozen_text_encoder(self, encoder: dict[str, Any] | None) -> None:
        student = frozen_student(self.project)
        if student and not student.takes_text(encoder):
            name = _pinned_name(student.text_encoder) if student.text_encoder else "null"
            raise LogitbankError(
                f"The frozen steps had other features. Set `features.text_encoder` to {name}."
            )


def require_unlabelled_features(step: Step) -> None:
    """Refuse imported features that lack some of the step's unlabelled frames."""
    if step.project.params.features.encoder != IMPORTED:
        return
    features = imported_features(step.task_folder)
    if lacking := images_of(step.unlabelled()) - set(features.keys):
        raise LogitbankError(
            f"{features.path} lacks {counted(len(lacking), 'unlabelled frame')}. Remove those from "
            f"{step.task.name}, or set `features.encoder` to a model."
        )


def _rehearsed_frames(step: Step) -> list[Row]:
    """The step's unlabelled frames, if a method asks past students about them."""
    frames = step.unlabelled() if step.number > 1 else []
    return frames if frames and any(method.restyles for method in step.project.methods) else []


def _pinned_name(encoder: dict[str, Any]) -> str:
    return "@".join(filter(None, [encoder["name"], encoder["revision"]]))
