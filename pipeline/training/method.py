"""`Method`, the base class of every way of learning continually. Importing it loads no torch.

Its class methods describe a run: which teachers to cache, on which rows, and with what weights.
Its instance methods take part in training: the loss, and what is kept for the next step.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from inspect import isfunction
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

from logitbank.cache.errors import LogitbankError
from logitbank.cache.matrix import Matrix, changed, whole
from logitbank.pipeline.settings import (
    POOLING_KINDS,
    DistillSettings,
    MethodOptions,
    TrainSettings,
    layered,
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
    from logitbank.pipeline.training.losses import MultiTeacherLoss

TransferSource = Literal["teachers", "student", None]
Hook = TypeVar("Hook", bound=Callable[..., Any])


def row_wise(hook: Hook) -> Hook:
    """Mark a `vlm_logits` that treats each row by itself, and so can take a few rows at a time."""
    vars(hook)["is_row_wise"] = True
    return hook


class Method:
    """Plain training on the true answers. A subclass overrides what it does differently."""

    name: ClassVar[str] = "plain"
    # What it keeps from old tasks, beyond the student itself. A column of the report.
    keeps: ClassVar[str] = "not stated"
    # Its section under `options` in params.yaml. Any `distill` there overrules the project's.
    Options: ClassVar[type[MethodOptions]] = MethodOptions
    # Its options' defaults with the pooling student, where a search found others to be better.
    with_pooling: ClassVar[Mapping[str, Any]] = {}
    # The options that `search` tries for it, beside those of params.yaml. Each sets the same ones.
    candidates: ClassVar[Sequence[Mapping[str, Any]]] = tuple(
        {"rate_factor": factor} for factor in (1.0, 0.3, 0.1, 0.03)
    )
    # Whether frozen teachers teach it on the training rows, from step 2 on.
    uses_vlm: ClassVar[bool] = False
    # Whether it can do with a VLM whose scores tell nothing, as a control can.
    takes_flat_vlm: ClassVar[bool] = False
    # Who labels the transfer rows for it, or None if it does not learn from them.
    transfer_source: ClassVar[TransferSource] = None
    # Whether its `rehearsal` is also given the unlabelled frames, and has its rows' images restyled
    # to the prototypes in each past student's state.
    restyles: ClassVar[bool] = False
    # False if it needs rows of old tasks, in its state or by reading them again.
    exemplar_free: ClassVar[bool] = True
    # Whether each step trains on the rows of all tasks so far.
    reads_old_rows: ClassVar[bool] = False
    # Whether its epochs at step 1 are those of plain training, so that they need run only once.
    # Each class that overrides a hook which takes `self`, a mixin too, has to say so.
    starts_plainly: ClassVar[bool] = True
    # The method whose options are its defaults, so that an ablation differs in one thing only.
    varies: ClassVar[str | None] = None
    # Its subclasses that lack only its frozen teachers. They take its options, and the report
    # calls each a control as long as it is given no others.
    controls: ClassVar[Sequence[str]] = ()
    # For a method of the user's own, a digest of its file and of those that it imports.
    source: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        """Withdraw the two shortcuts that a subclass's new hooks may have made wrong."""
        classes = [vars(kind) for kind in cls.__mro__[:-1] if kind is not Method]
        if "starts_plainly" not in vars(cls):
            hooked = [members for members in classes if HOOKS & members.keys()]
            if not all(members.get("starts_plainly") for members in hooked):
                cls.starts_plainly = False
        # A `validation_scores` that was written for one `finish` does not hold for another.
        nearest = next((c for c in classes if {"finish", "validation_scores"} & c.keys()), None)
        if nearest and "validation_scores" not in nearest:
            cls.validation_scores = Method.scores_of_finished_copy  # type: ignore[method-assign]

    @classmethod
    def answers_plainly(cls) -> bool:
        """Whether `finish` leaves the student's answers as the last epoch made them."""
        return cls.validation_scores is Method.validation_scores

    @classmethod
    def answers_from_logits(cls) -> bool:
        """Whether `scores_from_logits` gives its `validation_scores`."""
        return False

    @classmethod
    def code(cls) -> object:
        """The code's part of a run's key: logitbank's version numbers, and the user's source."""
        versioned = [
            members["name"]
            for members in map(vars, cls.__mro__)
            if members.get("name") in VERSIONS and not members.get("source")
        ]
        versions = training_code(cls.name, "training", "inference", *versioned)
        if not cls.source:
            return versions
        # These decide whether it shares step 1 and how its epochs are scored.
        hooks = sorted(name for name in HOOKS if getattr(cls, name) is not getattr(Method, name))
        return [versions, cls.source, *hooks]

    @classmethod
    def defaults_for(cls, student_kind: str) -> dict[str, Any]:
        """Its own `distill`, and the options that differ from `Options` with this student."""
        distill = cls.Options.model_fields["distill"].get_default(call_default_factory=True)
        if not isinstance(distill, Mapping):
            raise LogitbankError(
                f"The method {cls.name} has an option `distill`, which is the name for a method's "
                "own values of that section. Rename the option."
            )
        with_student = cls.with_pooling if student_kind in POOLING_KINDS else {}
        return layered({"distill": distill}, with_student)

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
        """The settings, from the project and the method's options, as it applies them."""
        return settings

    @classmethod
    def training(cls, settings: TrainSettings, options: Any) -> TrainSettings:
        """The task's settings, as this method applies them."""
        return settings

    @classmethod
    def passes(cls, settings: TrainSettings, options: Any) -> int:
        """About how many plain epochs its training costs, for `plan`."""
        batches = {None: 1, "teachers": 2, "student": 3}[cls.transfer_source]
        return batches * cls.training(settings, options).epochs

    @classmethod
    @row_wise
    def vlm_logits(cls, logits: Values) -> Values:
        """A frozen teacher's logits on the training rows, as this method distils them."""
        return logits

    @classmethod
    def vlm_matrix(cls, logits: Matrix) -> Matrix:
        """`vlm_logits` of a matrix that may be on disk. Only a `row_wise` hook leaves it there."""
        if getattr(cls.vlm_logits, "is_row_wise", False):
            return changed(logits, lambda _, block: cls.vlm_logits(block))
        return cls.vlm_logits(whole(logits))

    @classmethod
    def rehearsal_steps(cls, step: int) -> Sequence[int]:
        """The steps whose students are passed to `rehearsal`. By default, only the last one."""
        return range(1, step)[-1:]

    @classmethod
    def rehearsal(cls, rows: Sequence[Row], student: Checkpoint, options: Any) -> list[Row]:
        """The rows to cache this past student's logits on. They use the images of `rows`.

        `dataset.rehearsal_batches` serves them in training.
        """
        return []

    def __init__(self, dataset: StepDataset, state: dict[str, Tensor]) -> None:
        self.dataset, self.options = dataset, dataset.run.options
        # Comes from the step before, is saved with the progress, and goes on to the next step.
        self.state = state

    def start(self, student: Student) -> None:
        """Before the first epoch: the place to add a layer that trains with the student."""

    def loss(self, student: Student, batch: Batch) -> Tensor:
        """The batch's loss. A subclass adds its terms to this, such as a penalty or a rehearsal."""
        return self.loss_of_logits(self.dataset.logits(student, batch)[0], batch)

    def loss_of_logits(self, logits: Tensor, batch: Batch) -> Tensor:
        """Equation 2. Each teacher is matched over the answers that it knows, and no others."""
        from torch.nn.functional import cross_entropy

        run, term = self.dataset.run, self.dataset.term
        if not run.teachers:
            return term("true answers", run.alpha * cross_entropy(logits, batch.labels))
        total = self._multi_teacher_loss(logits, batch.positions)
        # The terms are summed before training, so the teachers' share is found by subtraction.
        supervised = term("true answers", run.alpha * cross_entropy(logits.detach(), batch.labels))
        term("teachers", total.detach() - supervised)
        return total

    @cached_property
    def _multi_teacher_loss(self) -> MultiTeacherLoss:
        from logitbank.pipeline.training.losses import MultiTeacherLoss

        dataset, run = self.dataset, self.dataset.run
        return MultiTeacherLoss(
            dataset.labels, dataset.answer_count, run.alpha, dataset.teachers(), run.distill
        )

    def finish(self, student: Student) -> None:
        """After the last epoch: the place to update `state`, or to set a `FittedHead`."""

    def validation_scores(self, student: Student) -> list[Values]:
        """Rows × answers for each task's validation rows, as if this epoch were the last.

        A class that overrides `finish` gets `scores_of_finished_copy` here, unless it also gives
        a quicker way to the same best answers.
        """
        from logitbank.pipeline.students.factory import logits_of

        return [logits_of(student, rows, features) for rows, features in self.dataset.validation]

    def scores_from_logits(self, student: Student, logits: list[Values]) -> list[Values]:
        """`validation_scores` of an epoch at which the student's network gave these logits."""
        return logits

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
        """The questions that it asks at later steps. The checkpoint keeps their text features."""
        return []


# The names of the instance methods. Overriding one may change how a student trains.
HOOKS = frozenset(name for name, member in vars(Method).items() if isfunction(member))


def pack(value: object) -> Tensor:
    """A JSON value as a tensor of bytes, as a method's state can hold only tensors."""
    import torch

    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def unpack(tensor: Tensor) -> Any:
    """The value that `pack` was given."""
    return json.loads(bytes(tensor.tolist()))
