"""The method seam."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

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
    # Each class that brings a `loss` or an `__init__` of its own, a mixin too, has to say so.
    starts_plainly: ClassVar[bool] = True
    # The method whose options are its defaults, so that an ablation differs in one thing only.
    varies: ClassVar[str | None] = None
    # Its subclasses that lack only its frozen teachers. They run with its options, and the report
    # compares it with them.
    controls: ClassVar[Sequence[str]] = ()
    # For a method of the user's own, a digest of its file and of those that it imports.
    source: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        if "starts_plainly" in vars(cls):
            return
        for own in map(vars, cls.__mro__[:-1]):
            if ("loss" in own or "__init__" in own) and not own.get("starts_plainly"):
                cls.starts_plainly = False

    @classmethod
    def code(cls) -> object:
        """What stands for the code in a run's key: our version numbers, and the user's source."""
        ours = [
            vars(kind)["name"]
            for kind in cls.__mro__
            if kind.__module__.startswith("logitbank.") and vars(kind).get("name") in VERSIONS
        ]
        versions = training_code(cls.name, "training", "inference", *ours)
        return [versions, cls.source] if cls.source else versions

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

    def notes(self) -> dict[str, int]:
        """Counts for the checkpoint to record, and the report to state."""
        return {}

    def held_images(self) -> list[str]:
        """The keys of the images whose rows are in `state`, so that `retire` can find them."""
        return []

    def held_questions(self) -> list[str]:
        """Those that it will ask at later steps. The checkpoint keeps their text features."""
        return []
