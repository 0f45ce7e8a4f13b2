"""A frozen VLM's inner states, banked as an encoder's features are, for fitted heads to read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from logitbank.cache.errors import LogitbankError
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.teachers.base import CallSize, Teacher, TeacherSpec, Tower, Unmoved
from logitbank.pipeline.teachers.vlm import BARE_QUESTION, VlmSpec
from logitbank.pipeline.versions import VERSIONS
from logitbank.pipeline.vlm.adapters.adapter import Adapter

if TYPE_CHECKING:
    from logitbank.pipeline.teachers.state_readers import StateReader

# Asked in place of a row's question, so that an image's states depend on the image alone.
FIXED_TEXT = "Describe the image."


@dataclass(frozen=True)
class StatesSpec(TeacherSpec):
    """Some of a VLM's states. They are banked like the cells of a teacher with one answer."""

    vlm: VlmSpec
    kind: ClassVar[str]
    part: ClassVar[str]  # in words
    # The entries of the VLM's recipe that have no bearing on these states.
    unaffected_by: ClassVar[tuple[str, ...]] = ()
    quantity = "patches"
    call_size = CallSize(rows=8, gpu_rows=128)

    def __post_init__(self) -> None:
        if not self.vlm.is_fast:
            raise LogitbankError(
                f"The states of {self.vlm.name} cannot be read, as it has no fast scorer. Choose "
                "SmolVLM, Idefics3, LLaVA on Llama, Gemma 3, Qwen-VL, BLIP or InstructBLIP on "
                "Flan-T5."
            )

    @property
    def name(self) -> str:
        return f"{self.vlm.name} ({self.part})"

    @property
    def recipe(self) -> dict[str, Any]:
        shared = {k: v for k, v in self.vlm.recipe.items() if k not in self.unaffected_by}
        return shared | {"kind": self.kind, "states_version": VERSIONS["vlm-states"]}

    @property
    def description(self) -> dict[str, Any]:
        return {"name": self.name, "revision": self.vlm.files.revision, **self.recipe}

    @property
    def tolerance(self) -> float:
        return self.vlm.tolerance

    @property
    def fingerprints(self) -> list[str]:
        return [self.fingerprint, *self.vlm.fingerprints]

    @property
    def tuned_adapter(self) -> Adapter | None:
        return self.vlm.adapter

    @property
    def tower(self) -> Tower | None:
        return self.vlm.tower

    def with_embeddings(self, embeddings: Mapping[str, Values]) -> Self:
        return replace(self, vlm=self.vlm.with_embeddings(embeddings))

    def check(self, rows: Sequence[Row], answers: Sequence[str]) -> None:
        self.vlm.check(rows, [])

    def unmoved(self) -> Unmoved | None:
        """The VLM's unmoved rows, with any answer, as no answer has a bearing on a state."""
        cells = self._asked.unmoved()
        return cells and replace(cells, answer=lambda _: True)

    @property
    def _asked(self) -> VlmSpec:
        """The VLM with the prompt that these states are read under."""
        return (
            replace(self.vlm, prompt=BARE_QUESTION) if "prompt" in self.unaffected_by else self.vlm
        )

    def _reader(self) -> "StateReader":
        from logitbank.pipeline.teachers.state_readers import READERS

        scorer = self._asked.load()
        return READERS[type(scorer)](scorer)


@dataclass(frozen=True)
class PatchStatesSpec(StatesSpec):
    """An image's states, as patches × width: grid² of them, or a Q-Former's queries if fewer."""

    grid: int

    @property
    def recipe(self) -> dict[str, Any]:
        return super().recipe | {"grid": self.grid}


class TowerStatesSpec(PatchStatesSpec):
    """The image's embeddings, as the vision tower and connector give them to the language model."""

    kind, part = "vlm-tower-states", "tower"
    unaffected_by = ("prompt", "adapter")

    def load(self) -> Teacher:
        from logitbank.pipeline.teachers.state_readers import StateCells

        reader = self._reader()
        return StateCells(
            reader.scorer.encoder, reader.given_to_language_model, FIXED_TEXT, self.grid
        )


class ImageStatesSpec(PatchStatesSpec):
    """The language model's last hidden states at the image's positions."""

    kind, part = "vlm-image-states", "states at the image"
    unaffected_by = ("prompt",)

    def load(self) -> Teacher:
        from logitbank.pipeline.teachers.state_readers import StateCells

        reader = self._reader()
        return StateCells(reader.scorer.encoder, reader.at_image, FIXED_TEXT, self.grid)


class PromptStateSpec(StatesSpec):
    """One vector for each row: the state from which the answer's first token is drawn."""

    kind, part = "vlm-prompt-state", "state after the prompt"
    quantity = "question"
    call_size = CallSize(rows=32, gpu_rows=512)

    def load(self) -> Teacher:
        from logitbank.pipeline.teachers.state_readers import StateCells

        reader = self._reader()
        return StateCells(reader.scorer.encoder, reader.after_prompt)
