"""A tuned model on disk: its adapter, and what it was tuned on. Read without torch."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from logitbank.cache.artifact import TrainedModel
from logitbank.cache.digests import DigestMemo
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import publishing, read_json, write_json
from logitbank.cache.keys import row_key
from logitbank.pipeline.data.images.stills import twin_key
from logitbank.pipeline.data.rows import Row, in_split
from logitbank.pipeline.data.splits.likeness import repeats
from logitbank.pipeline.runtime.model_files import ModelFiles

WEIGHTS = "adapter_model.safetensors"
# Apart from the sealed description, so that it can be edited when the base model moves.
BASE = "base.json"


@dataclass(frozen=True)
class AdapterShape:
    """The kind and size of an adapter, and the layers that it goes into."""

    kind: str
    rank: int
    alpha: int
    dropout: float
    targets: Sequence[str]
    layers: int | None
    placement: str

    def layer_numbers(self, depth: int) -> list[int]:
        """Evenly spaced: the middle layer of each of `layers` equal stretches."""
        count = min(self.layers or depth, depth)
        return [(2 * n + 1) * depth // (2 * count) for n in range(count)]


class LvlmModel(TrainedModel):
    """An adapter or a grounding model. It lists the keys of all that it was trained on."""

    def tuned_on(self, rows: Iterable[Row], apart_from: Iterable[Row] = ()) -> list[Row]:
        """The rows whose image or question it met in training, other than through `apart_from`."""
        met = {*self.trained_images, *self.about.get("held_rows", ())}
        met -= {key for row in apart_from for key in _keys_of(row)}
        return [row for row in rows if not met.isdisjoint(_keys_of(row))]

    def require_unseen(self, rows: Sequence[Row], allowed: Sequence[Row], what: str) -> None:
        """Refuse rows that it was trained on, and test rows that look like its images.

        A published split may share images with its training rows, which are `allowed`.
        """
        excused = {row.image_key for row in allowed}
        seen = [
            Row(self.folder, key, key, "", signature=signature)
            for key, signature in self.about.get("signatures", {}).items()
            if key not in excused
        ]
        alike = [row for row, _ in repeats(in_split(rows, "test"), seen)]
        if met := self.tuned_on(rows, allowed) or alike:
            raise LogitbankError(
                f"{self.folder} was trained on {what}, such as {met[0].image}, "
                "and would leak them. Train it without them."
            )


class Adapter(LvlmModel):
    """The folder that `tune-lvlm` writes."""

    kind, weights, command, noun = "adapter", WEIGHTS, "tune-lvlm", "an adapter of ours"
    members = frozenset({"adapter.json", WEIGHTS, BASE, "adapter_config.json"})

    def __init__(self, folder: Path | str) -> None:
        super().__init__(folder)
        self.shape = AdapterShape(**self.about["shape"])
        self.tuned = self.shape.kind != "none"
        self.prompt: str = self.about["prompt"]

    @property
    def recipe(self) -> dict[str, Any]:
        return {"weights": self.files[WEIGHTS], **asdict(self.shape)}

    @property
    def base_name(self) -> str:
        named = read_json(self.folder / BASE) if (self.folder / BASE).is_file() else None
        if not isinstance(named, dict) or not isinstance(named.get("model"), str):
            raise self._lost(f"{self.folder} names no base model")
        return named["model"]

    def base(self, memo: DigestMemo | None) -> ModelFiles:
        name = self.base_name
        if Path(name).is_absolute() and not Path(name).is_dir():
            raise self._lost(f"The base model {name} is gone")
        files = ModelFiles.find(name, memo)
        if not files.matches(self.about["base"]):
            raise self._lost(f"{name} is not the base of {self.folder}")
        return files

    def publish(self, folder: Path, base_name: str) -> None:
        self.require_room(folder)
        with publishing(folder) as draft:
            self.copy_into(draft)
            write_json(draft / BASE, {"model": base_name})

    def _lost(self, cause: str) -> LogitbankError:
        where = f'in {self.folder / BASE}, as {{"model": "..."}}'
        return LogitbankError(f"{cause}. Name the model that it was tuned from {where}.")


def _keys_of(row: Row) -> list[str]:
    """Every key that a model may list the row or its image under."""
    twin = twin_key(row.image_key)
    return [row.key, row.image_key, row_key(twin, row.question), twin]
