"""A fitted teacher: small heads on a frozen model's states, trained on one task's training rows.

A new row gets the mean of the heads that saw all of those. A training row is scored by a further
head, which was trained without that row's fold, so the teacher's accuracy there is out of fold.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.keys import digest
from logitbank.cache.values import Values
from logitbank.pipeline.data.boxes import boxes_of
from logitbank.pipeline.data.rows import Row, by_frame, grouped, in_fixed_order, pieces
from logitbank.pipeline.runtime.model_files import short_name
from logitbank.pipeline.settings import POOLING, FittedSettings, TrainSettings
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.swapped_words import swapped_words
from logitbank.pipeline.teachers.base import CallSize, Fitting, Teacher, TeacherRequest, TeacherSpec
from logitbank.pipeline.teachers.encoder_kinds import PLAINLY_NORMALISED, is_image_encoder
from logitbank.pipeline.teachers.encoders import EncoderSpec
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.teachers.vlm_states import (
    ImageStatesSpec,
    PromptStateSpec,
    TowerStatesSpec,
)
from logitbank.pipeline.versions import VERSIONS, raised
from logitbank.pipeline.vlm.adapters.adapter import Adapter

FITTED = "fitted"
NO_FOLD = -1
# Spelled out, as it is part of the teacher's key.
HEAD_TRAINING = TrainSettings(rate=2e-3, epochs=24, batch_size=32, curves=False)
# The usual epochs of a small task are too few for a fitted head to learn what it can.
FEWEST_UPDATES = 300
# The chance of an answer that no fitted head knows, so that its logit is finite.
LEAST_CHANCE = 1e-6


@dataclass(frozen=True)
class FittedSpec(TeacherSpec):
    """Fitted heads on a frozen model.

    It gets its `rows` from `fitted_on`, and can score once its `fitting` is finished.
    """

    model: str  # the frozen model's name
    images: TeacherSpec
    prompts: TeacherSpec | None
    settings: FittedSettings
    rows: Sequence[Row] = ()
    heads: Sequence[Checkpoint] = ()
    states: Path = Path()  # a features file, of the rows to be scored
    call_size = CallSize(rows=2048, gpu_rows=8192, answers=2**31)
    reads_images = False

    @classmethod
    def requested(cls, request: TeacherRequest) -> Self | None:
        """Fitted heads on an image encoder, which can teach in no other way."""
        return cls._of_encoder(request, FittedSettings())

    @classmethod
    def expected_description(cls, request: TeacherRequest) -> dict[str, Any]:
        return fitted_description(short_name(request.model), FittedSettings())

    @classmethod
    def of(cls, request: TeacherRequest, settings: FittedSettings) -> Self:
        """Fitted heads on the requested image encoder or VLM."""
        if spec := cls._of_encoder(request, settings):
            return spec
        model = VlmSpec.requested(request)
        if settings.size:
            raise LogitbankError(f"{model.name} resizes images itself. Set `fitted.size` to null.")
        if settings.tuned_blocks:
            raise LogitbankError(f"{model.name} is a VLM. Set `fitted.tuned_blocks` to 0.")
        if settings.states == "tower":
            return cls(model.name, TowerStatesSpec(model, settings.grid), None, settings)
        images = ImageStatesSpec(model, settings.grid)
        return cls(model.name, images, PromptStateSpec(model), settings)

    @classmethod
    def _of_encoder(cls, request: TeacherRequest, settings: FittedSettings) -> Self | None:
        if not (request.files and is_image_encoder(request.files)):
            return None
        encoder = EncoderSpec.of(request.files, settings.grid, settings.size)
        encoder = encoder.with_tuned(settings.tuned_blocks).at(request.precision)
        return cls(encoder.name, encoder, None, settings)

    @classmethod
    def on_own_encoder(cls, encoder: TeacherSpec, settings: FittedSettings, precision: str) -> Self:
        if precision != "float32":
            raise LogitbankError(f"The encoder {encoder.name} runs in float32, not in {precision}.")
        if settings.tuned_blocks:
            raise LogitbankError(
                f"{encoder.name} is your own code. Set `fitted.tuned_blocks` to 0."
            )
        return cls(encoder.name, encoder, None, settings)

    def at_old_size(self) -> Self:
        """The teacher as releases before 0.3.0 had it, which gave every ViT 224 pixels."""
        images = self.images
        if (
            isinstance(images, EncoderSpec)
            and images.files.config["model_type"] in PLAINLY_NORMALISED
        ):
            images = images.as_used_by({"files": images.files.digests}, self.settings.size)
        return replace(self, images=images)

    def fitted_on(self, rows: Sequence[Row]) -> Self:
        """The teacher that is fitted on these training rows."""
        if (adapter := self.tuned_adapter) and adapter.tuned_on(rows):
            raise LogitbankError(
                f"{self.model} was tuned on these training rows, so no fold of them is new to it. "
                "Let it teach as it is, or fit heads on the model that it was tuned from."
            )
        if len(by_frame(rows)) < 2:
            raise LogitbankError(f"{self.name} needs the training rows of at least two images.")
        if self.settings.goes_by_frame and self.settings.box_weight:
            # This refuses an unusable box before any image is encoded.
            boxes_of(rows)
        return replace(self, rows=in_fixed_order(rows))

    @property
    def name(self) -> str:
        return _fitted_name(self.model)

    @cached_property
    def answers(self) -> list[str]:
        return sorted({row.answer for row in self.rows})

    @cached_property
    def folds(self) -> dict[str, int]:
        """Each training row's fold, by its key."""
        return folds_of(self.rows, self.settings.folds)

    @property
    def tuned_adapter(self) -> Adapter | None:
        """The VLM's adapter, unless only the tower's states are read, which it leaves alone."""
        return self.prompts.tuned_adapter if self.prompts else None

    @property
    def epochs(self) -> int:
        batches = math.ceil(len(self.rows) / HEAD_TRAINING.batch_size)
        return self.settings.epochs or max(HEAD_TRAINING.epochs, FEWEST_UPDATES // max(1, batches))

    @cached_property
    def word_order(self) -> bool:
        """Whether its fitted heads read the order of words.

        They do only if some training questions swap words, as it is asked no other task's. A
        teacher that needs no order keeps the fingerprint of earlier releases, and so its cells.
        """
        return bool(swapped_words(self.rows))

    @property
    def left_out(self) -> list[int]:
        """For each fitted head, the fold that it is trained without."""
        return [NO_FOLD] * self.settings.heads + sorted(set(self.folds.values()))

    @cached_property
    def recipe(self) -> dict[str, Any]:
        return {
            "kind": FITTED,
            "states": [spec.fingerprint for spec in (self.images, self.prompts) if spec],
            "rows": digest([[row.key, row.answer, self.folds[row.key]] for row in self.rows]),
            "answers": self.answers,
            "settings": self.settings.recipe,
            "heads": [POOLING.model_dump(), head_training(self.epochs).recipe],
            "fitting_version": VERSIONS["fitted-head"],
            **raised("training", "inference"),
            **(raised("pooling") if self.word_order else {}),
            **(self._by_frame_recipe if self.settings.goes_by_frame else {}),
        }

    @property
    def _by_frame_recipe(self) -> dict[str, Any]:
        return {"boxes": digest([row.box for row in self.rows]), **raised("by-frame", "boxes")}

    @property
    def fitting(self) -> Fitting:
        return Fitting(
            images=self.images,
            prompts=self.prompts,
            patches=self.settings.grid**2,
            rows=self.rows,
            rows_by_head=[
                [row for row in self.rows if self.folds[row.key] != fold] for fold in self.left_out
            ],
            epochs=self.epochs,
            word_order=self.word_order,
            by_frame=self.settings.goes_by_frame,
            box_weight=self.settings.box_weight if self.settings.goes_by_frame else 0.0,
            finished=self._with_heads,
        )

    def _with_heads(self, heads: Sequence[Path], states: Path) -> Self:
        return replace(self, heads=list(map(Checkpoint, heads)), states=states)

    def saved_in(self, folder: Path) -> Self:
        return replace(self, images=self.images.saved_in(folder))

    def check(self, rows: Sequence[Row], answers: Sequence[str]) -> None:
        self.images.check(rows, answers)

    def load(self) -> "FittedTeacher":
        return FittedTeacher(self)


def head_training(epochs: int) -> TrainSettings:
    return HEAD_TRAINING.model_copy(update={"epochs": epochs})


def fitted_description(model: str, settings: FittedSettings) -> dict[str, Any]:
    """What the store of heads on the model of this name records, whatever its rows."""
    return {"name": _fitted_name(model), "settings": settings.recipe}


def _fitted_name(model: str) -> str:
    return f"{model}, fitted"


def folds_of(rows: Sequence[Row], count: int) -> dict[str, int]:
    """Each row's fold, by its key. Groups stay whole, and folds are as equal as that allows."""
    frames = sorted(by_frame(rows), key=lambda frame: frame[0].image_key)
    groups = [*grouped(frames, lambda frame: frame[0].group or frame[0].image_key).values()]
    if len(groups) == 1:
        # One video is cut into stretches, as a frame's neighbours are the most like it.
        frames.sort(key=lambda frame: (len(frame[0].image), frame[0].image))
        groups = list(pieces(frames, -(-len(frames) // count)))
    sizes, folds = [0] * count, dict[str, int]()
    for group in sorted(groups, key=lambda group: -sum(map(len, group))):
        fold = sizes.index(min(sizes))
        sizes[fold] += sum(map(len, group))
        folds |= {row.key: fold for frame in group for row in frame}
    return folds


class FittedTeacher(Teacher):
    def __init__(self, spec: FittedSpec) -> None:
        from logitbank.pipeline.students.factory import load_student

        self._spec, self._states = spec, Features(spec.states)
        self._heads = list(map(load_student, spec.heads))

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        """Log-probabilities. A fitted head gives no chance to an answer that it never saw."""
        from scipy.special import softmax

        from logitbank.pipeline.students.factory import logits_of

        folds = np.array([self._spec.folds.get(row.key, NO_FOLD) for row in rows])
        chances, left_out = np.zeros((len(rows), len(answers)), np.float32), self._spec.left_out
        for head, fold in zip(self._heads, left_out, strict=True):
            (places,) = (folds == fold).nonzero()
            if len(places):
                by_head = softmax(logits_of(head, [rows[n] for n in places], self._states), axis=1)
                known = [n for n, answer in enumerate(answers) if answer in head.answers]
                columns = [head.answers.index(answers[n]) for n in known]
                chances[np.ix_(places, known)] += by_head[:, columns] / left_out.count(fold)
        return np.log(np.maximum(chances, LEAST_CHANCE))
