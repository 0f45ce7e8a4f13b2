"""From what a user names as a teacher to its spec."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from logitbank.cache.digests import DigestMemo
from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.pipeline import defaults
from logitbank.pipeline.data.rows import answer_name
from logitbank.pipeline.runtime.model_files import short_name
from logitbank.pipeline.runtime.model_folder import OPEN_CLIP
from logitbank.pipeline.scoring.tables import StoreSpec
from logitbank.pipeline.settings import FittedSettings
from logitbank.pipeline.teachers.base import TeacherRequest, TeacherSpec
from logitbank.pipeline.teachers.contrastive import ContrastiveSpec
from logitbank.pipeline.teachers.fitted import FITTED, FittedSpec, fitted_description
from logitbank.pipeline.teachers.open_clip import OpenClipSpec
from logitbank.pipeline.teachers.own import Function, OwnSpec, is_own_file
from logitbank.pipeline.teachers.own_encoder import OwnEncoderSpec
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.adapters.peft_adapter import PeftAdapter

# By the `kind` in their recipes, and in the order in which they are tried on a model's name. A VLM
# comes last, as it takes any name. A new kind of teacher is one file in teachers/ and a line here.
MODEL_KINDS: dict[str, type[TeacherSpec]] = {
    "contrastive": ContrastiveSpec,
    OPEN_CLIP: OpenClipSpec,
    FITTED: FittedSpec,
    "vlm": VlmSpec,
}


def find_teacher(
    teacher: str | Path | Store | Function,
    prompt: str | None = None,
    precision: str = "float32",
    memo: DigestMemo | None = None,
    pinned: Callable[[str], str] = str,
    fitted: FittedSettings | None = None,
    image_tokens: int | None = None,
) -> TeacherSpec:
    """The spec of a hub model, a model's or adapter's folder, a Python file or object, or a store.

    With `fitted`, it is fitted heads on the model's states, which `fitted_on` gives their rows.
    """
    if isinstance(teacher, Store):
        teacher = teacher.path
    name = str(teacher) if isinstance(teacher, str | Path) else None
    if name is None or is_own_file(name):
        if fitted := _fitted_for(name, fitted):
            encoder = OwnEncoderSpec.of(teacher, fitted.grid, memo, fitted.size)
            return FittedSpec.on_own_encoder(encoder, fitted, precision)
        if isinstance(teacher, str | Path):
            return OwnSpec.from_file(Path(teacher).expanduser(), memo)
        return OwnSpec.from_object(teacher)
    if is_store(name):
        if fitted:
            raise LogitbankError(f"Heads are fitted on an encoder or a VLM, and {name} is neither.")
        return StoreSpec.at(Path(name).expanduser())
    request = TeacherRequest(name, prompt, precision, memo, pinned, image_tokens)
    if fitted:
        return FittedSpec.of(request, fitted)
    return next(spec for kind in MODEL_KINDS.values() if (spec := kind.requested(request)))


def expected_description(
    request: TeacherRequest, fitted: FittedSettings | None, kind: str
) -> dict[str, Any]:
    """What a store of this `kind` must record of its teacher, if it answers the request.

    No model is read and none of the user's code runs, so it serves where those are gone.
    """
    if is_own_file(request.model):
        name, fitted = Path(request.model).stem, _fitted_for(request.model, fitted)
        return fitted_description(name, fitted) if fitted else {"name": name}
    if is_store(request.model):
        return {}
    if fitted:
        return fitted_description(short_name(request.model), fitted)
    return MODEL_KINDS.get(kind, VlmSpec).expected_description(request)


def peft_base(model: str, memo: DigestMemo | None = None) -> str | None:
    """The base that this model names, if it is a peft adapter. A project pins that too."""
    if model == defaults.IMPORTED or is_own_file(model) or is_store(model):
        return None
    if (location := TeacherRequest(model).location) and location.has_only_adapter():
        return PeftAdapter.at(location, memo).base_name
    return None


def _fitted_for(file: str | None, given: FittedSettings | None) -> FittedSettings | None:
    """The heads for the user's own code. A file in encoders/ has them without being asked."""
    is_encoder = (
        file and Path(file).expanduser().resolve().parent.name == defaults.OWN_ENCODERS.name
    )
    return given or (FittedSettings() if is_encoder else None)


def is_store(name: str) -> bool:
    return name.endswith(".zarr") or Store.is_at(Path(name).expanduser())


def spelled_for(known: Sequence[str] | None, spelled: Mapping[str, str]) -> dict[str, str]:
    """Each answer and its label. A teacher that has `known` answers spells them its own way."""
    if known is None:
        return dict(spelled)
    labels = {answer_name(label): label for label in known if answer_name(label) in spelled}
    # Of `yes` and `yes.`, the plain one.
    return labels | {label: label for label in known if label in labels}
