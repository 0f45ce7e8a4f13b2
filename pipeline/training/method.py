"""The method seam."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from inspect import isfunction
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.settings import (
    FREE_TEXT,
    POOLING,
    DistillSettings,
    MethodOptions,
    TrainSettings,
)
from logitbank.pipeline.versions import VERSIONS, training_code
from logitbank.pipeline.weights import Evidence, Weights

if TYPE_CHECKING:
    from torch import Tensor

    from logitbank.cache.values import Values
    from logitbank.pipeline.data.rows import Row
    from logitbank.pipeline.students.base import Student
    from logitbank.pipeline.students.checkpoint import Checkpoint
    from logitbank.pipeline.training.dataset import Batch, StepDataset

TransferSource = Literal["teachers", "student", None]


class Method:
    """As it stands this is plain training. A method overrides what it does otherwise."""

    name: ClassVar[str] = "plain"
    # What it keeps from old tasks, beyond the student itself. A column of the report.
    keeps: ClassVar[str] = "not stated"
    # Its section under `options` in params.yaml.
    Options: ClassVar[type[MethodOptions]] = MethodOptions
    # Its options' defaults with the pooling student, where a search found others to be better.
    with_pooling: ClassVar[Mapping[str, Any]] = {}
    uses_vlm: ClassVar[bool] = False
    # Whether it can do with a VLM whose scores tell nothing, as a control can.
    takes_flat_vlm: ClassVar[bool] = False
    # Who gives it logits on the transfer rows, if it learns from those.
    transfer_source: ClassVar[TransferSource] = None
    # Whether it needs rows of old tasks, in its state or by reading them again.
    exemplar_free: ClassVar[bool] = True
    reads_old_rows: ClassVar[bool] = False
    # Whether its epochs at step 1 are those of plain training, so that they need run only once.
    # Each class that overrides a hook which takes `self`, a mixin too, has to say so.
    starts_plainly: ClassVar[bool] = True
    # The method whose options are its defaults, so that an ablation differs in one thing only.
    varies: ClassVar[str | None] = None
    # Its subclasses that lack only its frozen teachers. They run with its options, and the report
    # compares it with them.
    controls: ClassVar[Sequence[str]] = ()
    # For a method of the user's own, a digest of its file and of those that it imports.
    source: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        classes = [vars(kind) for kind in cls.__mro__[:-1] if kind is not Method]
        if "starts_plainly" not in vars(cls):
            hooked = [members for members in classes if HOOKS & members.keys()]
            if not all(members.get("starts_plainly") for members in hooked):
                cls.starts_plainly = False
        # What a class says of its `finish` does not hold for one that replaces it.
        nearest = next((c for c in classes if {"finish", "validation_scores"} & c.keys()), None)
        if nearest and "validation_scores" not in nearest:
            cls.validation_scores = Method.scores_of_finished_copy  # type: ignore[method-assign]

    @classmethod
    def answers_plainly(cls) -> bool:
        """Whether it answers with the network as an epoch leaves it."""
        return cls.validation_scores is Method.validation_scores

    @classmethod
    def code(cls) -> object:
        """What stands for the code in a run's key: our version numbers, and the user's source."""
        ours = [
            vars(kind)["name"]
            for kind in cls.__mro__
            if kind.__module__.startswith("logitbank.") and vars(kind).get("name") in VERSIONS
        ]
        versions = training_code(cls.name, "training", "inference", *ours)
        if not cls.source:
            return versions
        # These decide whether it shares step 1 and how its epochs are scored.
        hooks = sorted(name for name in HOOKS if getattr(cls, name) is not getattr(Method, name))
        return [versions, cls.source, *hooks]

    @classmethod
    def defaults_for(cls, student_kind: str) -> dict[str, Any]:
        """The options that differ from those of `Options` with this kind of student."""
        return dict(cls.with_pooling) if student_kind in (POOLING.kind, FREE_TEXT.kind) else {}

    @classmethod
    def past_steps(cls, step: int) -> Sequence[int]:
        """The steps whose students teach at this one."""
        return ()

    @classmethod
    def weights(cls, evidence: Evidence, settings: DistillSettings, options: Any) -> Weights:
        """The weights of equation 2, from step 2 on."""
        return Weights()

    @classmethod
    def distillation(cls, settings: DistillSettings) -> DistillSettings:
        """The project's settings, as this method applies them."""
        return settings

    @classmethod
    def training(cls, settings: TrainSettings, options: Any) -> TrainSettings:
        """The task's settings, as this method applies them."""
        return settings

    @classmethod
    def passes(cls, settings: TrainSettings, options: Any) -> int:
        """For `plan`: about how many plain epochs its training is worth."""
        batches = {None: 1, "teachers": 2, "student": 3}[cls.transfer_source]
        return batches * cls.training(settings, options).epochs

    @classmethod
    def vlm_logits(cls, logits: Values) -> Values:
        return logits

    @classmethod
    def rehearsal(cls, rows: Sequence[Row], parent: Checkpoint, options: Any) -> list[Row]:
        """Rows of its own on this task's images. The last student's logits on them are cached."""
        return []

    def __init__(self, dataset: StepDataset, state: dict[str, Tensor]) -> None:
        self.dataset, self.options = dataset, dataset.run.options
        # Comes from the step before, is saved with the progress, and goes on to the next step.
        self.state = state

    def start(self, student: Student) -> None:
        """Before the first epoch: the place to add a layer that trains with the student."""

    def loss(self, student: Student, batch: Batch) -> Tensor:
        """The place to add rows of the method's own, or a penalty."""
        return self.dataset.loss(student(batch.patches, batch.questions), batch)

    def finish(self, student: Student) -> None:
        """After the last epoch: the place to update `state`, or to fit a head directly."""

    def validation_scores(self, student: Student) -> list[Values]:
        """Rows × answers for each task's validation rows, as if this epoch were the last.

        A class that overrides `finish` gets `scores_of_finished_copy` here, unless it also gives
        a quicker way to the same best answers.
        """
        from logitbank.pipeline.students.factory import logits_of

        return [logits_of(student, rows, features) for rows, features in self.dataset.validation]

    def scores_of_finished_copy(self, student: Student) -> list[Values]:
        """The scores of the student that `finish` would make now. Neither is changed."""
        from logitbank.pipeline.runtime.tensors import detached_copy

        try:
            method, student = detached_copy((self, student), shared=self.dataset)
        except TypeError as error:
            raise LogitbankError(
                f"To score each epoch, the method {self.name} is copied and finished, but it "
                f"cannot be copied: {error}. Give it a `validation_scores`, or set `train.curves` "
                "to false and `train.keep` to last."
            ) from None
        method.finish(student)
        return Method.validation_scores(self, student)

    def notes(self) -> dict[str, int]:
        """Counts for the checkpoint to record, and the report to state."""
        return {}

    def held_images(self) -> list[str]:
        """The keys of the images whose rows are in `state`, so that `retire` can find them."""
        return []

    def held_questions(self) -> list[str]:
        """Those that it will ask at later steps. The checkpoint keeps their text features."""
        return []


# Those that take `self`, and so take part in training. The class methods only describe a run.
HOOKS = frozenset(name for name, member in vars(Method).items() if isfunction(member))


def pack(value: object) -> Tensor:
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def unpack(tensor: Tensor) -> Any:
    return json.loads(bytes(tensor.tolist()))
