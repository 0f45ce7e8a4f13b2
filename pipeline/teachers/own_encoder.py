"""An image encoder of the user's own: a Python file, or an `nn.Module` from the API.

The module is a network as backbones.py has them. A checkpoint describes it, and never holds it.
"""

import copy
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

from logitbank.cache.digests import DigestMemo, FileDigests
from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.pipeline.data.images.stills import drawn_image
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.runtime.own_code import blaming
from logitbank.pipeline.runtime.processors import noise
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.teachers.encoder_kinds import Side, as_side, as_size
from logitbank.pipeline.teachers.encoders import TOLERANCES, Encoder, EncoderSpec, encoding_entries
from logitbank.pipeline.teachers.own import Function, OwnCodeSpec, is_own_file, loaded_file

OWN_ENCODER = "own-encoder"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OwnEncoderSpec(OwnCodeSpec):
    """The user's encoder. All that it holds keys its features, as it keys a teacher's scores."""

    # A checkpoint goes by these and the source, as `state` can change with a library's release.
    weights: str
    grid: int
    size: Side
    view: int = 0
    quantity, call_size, tolerance = "patches", EncoderSpec.call_size, TOLERANCES["float32"]

    @classmethod
    def of(
        cls, given: str | Path | Function, grid: int, memo: DigestMemo | None, size: Side | None
    ) -> Self:
        """The encoder that this module is, or that this file's `load()` returns."""
        from logitbank.pipeline.runtime import object_state

        source, folder, project = None, Path(), None
        if isinstance(given, str | Path):
            file = Path(given).expanduser()
            name, folder = file.stem, file.resolve().parent
            make, made, source, project = loaded_file(file, "encoder")
        else:
            name = type(given).__name__
            # A copy, as the user may go on training the module.
            with blaming(f"Copying the encoder {name}"):
                made = copy.deepcopy(given)
            make = lambda: made  # noqa: E731
        if (size := size or getattr(made, "image_size", None)) is None:
            raise LogitbankError(
                f"The encoder {name} does not say what size of image it takes. Give it an "
                "attribute `image_size`, or set `size`."
            )
        with blaming(f"Reading `image_size` of the encoder {name}"):
            spec = cls(name, make, source, "", "", grid, as_side(as_size(size)), made=made)
        encoder, images, states = spec.load(), [drawn_image(), noise((32, 32))], []
        with memo.digests(folder) if memo and source else FileDigests(None) as digests:
            reader, results = object_state.StateReader(digests, folder, project), []
            for some in (images, images[:1]):
                results.append(encoder.encode(some)[0])
                states.append(reader.of(made))
        together, alone = results
        if not (together - alone).abs().mean() <= 0.01 * together.abs().mean():
            raise LogitbankError(
                f"The encoder {name} gives an image features that are not finite, or that change "
                "from call to call or beside other images, so they cannot be cached."
            )
        # With no source to go by, its printed layers stand in, without any address in memory.
        layers = None if source else re.sub("0x[0-9a-f]+", "", repr(made))
        weights = reader.of([*encoder.network.state_dict().values()]), layers
        state = digest(object_state.without_volatile(*states))
        return replace(spec, state=state, weights=digest([weights, encoder.resizer.statistics]))

    @classmethod
    def saved_with(
        cls, description: dict[str, Any], code: Sequence[Path | Function], memo: DigestMemo | None
    ) -> Self:
        """The described encoder, from among the `code` that the user has named.

        With none named it cannot be loaded, but its banked features still serve.
        """
        name, grid, size = (description[key] for key in ("name", "grid", "size"))
        source, state, weights = (description[key] for key in ("source", "state", "weights"))
        problems = []
        for given in code:
            if isinstance(given, Path) and given.is_dir():
                given = given / f"{name}.py"
                if not given.exists():
                    continue
            try:
                spec = cls.of(given, grid, memo, size)
                # A file may also make the module that the student was trained with from Python.
                if spec.source and spec.made is not None and not source:
                    spec = cls.of(spec.made, grid, memo, size)
            except LogitbankError as error:  # it may be the file of the user's student
                problems.append(str(error))
                continue
            if (spec.source, spec.weights) == (source, weights):
                return spec.as_used_by(description)
            problems.append(
                f"The student was trained with another version of the encoder {name}, of its "
                "weights, or of a file that it imports. Git may have that version."
            )
        if problems:
            _refuse(name, *problems)
        return cls(name, partial(_refuse, name), source, state, weights, grid, size)

    def as_used_by(self, description: dict[str, Any], size: int | None = None) -> Self:
        """This encoder, with a warning if it may differ from the one that a student had."""
        if description.get("weights") == self.weights and description["state"] != self.state:
            log.warning(
                "Warning: the encoder %s has the weights that the student was trained with, but "
                "its settings or a library have changed. Make sure that it computes the same.",
                self.name,
            )
        return self

    @property
    def recipe(self) -> dict[str, Any]:
        own = {"source": self.source, "state": self.state, "weights": self.weights}
        return {"kind": OWN_ENCODER, **own, **encoding_entries(self.grid, self.size, self.view)}

    @property
    def description(self) -> dict[str, Any]:
        return {"name": self.name, "revision": None, **self.recipe}

    def load(self) -> Encoder:
        import torch

        from logitbank.pipeline.runtime.device import best_device

        with blaming(f"The encoder {self.name}"):
            network = self.make() if self.made is None else self.made
            if not isinstance(network, torch.nn.Module):
                raise LogitbankError(
                    f"The encoder {self.name} is a {type(network).__name__}. Give an `nn.Module`."
                )
            network.eval().to(best_device())
            return Encoder(self.name, network, as_size(self.size), self.grid, self.view)


AnyEncoderSpec = EncoderSpec | OwnEncoderSpec


def find_encoder(
    model: str | Path | Function,
    grid: int,
    memo: DigestMemo | None = None,
    size: int | None = None,
    tuned_blocks: int = 0,
    precision: str = "float32",
) -> AnyEncoderSpec:
    """The image encoder with this hub name, in this folder or Python file, or that this is."""
    if isinstance(model, str | Path) and not is_own_file(str(model)):
        return EncoderSpec.find(str(model), grid, memo, size).with_tuned(tuned_blocks).at(precision)
    if precision != "float32":
        raise LogitbankError(
            "An encoder of your own runs as you wrote it, so set `precision` to float32. Its "
            "`forward` can use `torch.autocast`."
        )
    if tuned_blocks:
        raise LogitbankError(
            "An encoder of your own has no blocks that logitbank can tune, so set `tuned_blocks` "
            "to 0. Move the layers that you want trained into a student of your own."
        )
    return OwnEncoderSpec.of(model, grid, memo, size)


def encoder_of(student: Checkpoint, memo: DigestMemo | None = None) -> AnyEncoderSpec | None:
    """The student's image encoder, or None if its features were imported."""
    description = student.about["features"]["encoder"]
    if description["kind"] == OWN_ENCODER:
        return OwnEncoderSpec.saved_with(description, student.code, memo)
    is_imported = description["kind"] == IMPORTED
    return None if is_imported else EncoderSpec.saved_with(student.folder, description, memo)


def _refuse(name: str, *problems: str) -> NoReturn:
    remedy = (
        f"The encoder {name} is not one of logitbank's, and a checkpoint holds no code. If you "
        "trust the file that defines it, name that file with `--code`. In Python, give the file "
        "or the module as `code=`."
    )
    raise LogitbankError("\n".join([remedy, *problems]))
