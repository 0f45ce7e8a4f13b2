"""From a teacher's name to its spec, and to the passes that a step needs of it.

A new kind of teacher is one file in teachers/, and one line in `find_teacher`.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from logitbank.cache.bank import Bank
from logitbank.cache.digests import DigestMemo
from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.pipeline import defaults
from logitbank.pipeline.data.candidates import Candidates
from logitbank.pipeline.data.rows import Row, answer_name, answers_named, as_stored, in_split
from logitbank.pipeline.data.task import require_images, scan_task
from logitbank.pipeline.runtime.model_files import Location, ModelFiles
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.tables import StoreSpec
from logitbank.pipeline.settings import FittedSettings, ShortlistSettings
from logitbank.pipeline.teachers.base import FrozenTeacher
from logitbank.pipeline.teachers.contrastive import CONTRASTIVE, ContrastiveSpec
from logitbank.pipeline.teachers.encoders import ENCODERS, EncoderSpec
from logitbank.pipeline.teachers.fitted import FittedSpec
from logitbank.pipeline.teachers.own import Function, OwnSpec
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.adapters.adapter import Adapter
from logitbank.pipeline.vlm.adapters.peft_adapter import PeftAdapter


def find_teacher(
    teacher: str | Path | Store | Function,
    prompt: str = defaults.PROMPT,
    precision: str = "float32",
    memo: DigestMemo | None = None,
    pinned: Callable[[str], str] = str,
    fitted: FittedSettings | None = None,
    image_tokens: int | None = None,
) -> FrozenTeacher:
    """A hub name, a model's or an adapter's folder, a Python file, a store, or a Python object.

    With `fitted`, and for an image encoder, it is heads on the model's states: see `for_task`.
    """
    if isinstance(teacher, Store):
        teacher = teacher.path
    is_model = isinstance(teacher, str | Path) and not any(
        is_kind(str(teacher)) for is_kind in (is_own_file, is_store)
    )
    if fitted and not is_model:
        raise LogitbankError(f"Heads are fitted on an encoder or a VLM, and {teacher} is neither.")
    if not isinstance(teacher, str | Path):
        return OwnSpec.from_object(teacher)
    name, path = str(teacher), Path(teacher).expanduser()
    if is_own_file(name):
        if not path.is_file():
            raise LogitbankError(f"There is no teacher's file at {path}.")
        return OwnSpec.from_file(path, memo)
    if is_store(name):
        return StoreSpec.at(path)
    location = None if Adapter.is_at(name) else _location_of(name)
    if location and not location.has_only_adapter():
        files = ModelFiles.at(location, memo)
        kind = files.config.get("model_type")
        if kind in CONTRASTIVE and not fitted:
            return ContrastiveSpec.of(files, prompt, precision)
        if kind in ENCODERS:
            if precision != "float32":
                raise LogitbankError(f"The encoder {name} runs in float32, not in {precision}.")
            fitted = fitted or FittedSettings()
            return FittedSpec.of(EncoderSpec.of(files, fitted.grid, fitted.size), fitted)
    vlm = VlmSpec.find(name, prompt, precision, memo, pinned, location).capped(image_tokens)
    return FittedSpec.of(vlm, fitted) if fitted else vlm


def for_task(teacher: FrozenTeacher, train: Sequence[Row]) -> FrozenTeacher:
    """The teacher as it is for a task with these training rows, on which it may be fitted."""
    if train and (teacher.reads_images or isinstance(teacher, FittedSpec)):
        require_images(train[0].folder, f"{teacher.name} needs them.")
    if not isinstance(teacher, FittedSpec):
        return teacher
    if (adapter := adapter_of(teacher)) and adapter.tuned_on(train):
        raise LogitbankError(
            f"{teacher.model} was tuned on these training rows, so no fold of them is new to it. "
            "Let it teach as it is, or fit heads on the model that it was tuned from."
        )
    return teacher.on(train)


def peft_base(model: str, memo: DigestMemo | None = None) -> str | None:
    """The base that this model names, if it is a peft adapter. A project pins that too."""
    if model == defaults.IMPORTED or is_own_file(model) or is_store(model) or Adapter.is_at(model):
        return None
    location = _location_of(model)
    return PeftAdapter.at(location, memo).base_name if location.has_only_adapter() else None


def _location_of(name: str) -> Location:
    if Path(name).expanduser().is_file():
        raise LogitbankError(
            f"{name} is a file, and cannot teach as it is. For a table of logits, name the store "
            "that `logitbank import-scores` makes of it. For weights, name a transformers "
            "model's folder, or a Python file whose `load()` loads them."
        )
    return Location.find(name)


def is_own_file(name: str) -> bool:
    return name.endswith(".py") and not Path(name).is_dir()


def is_store(name: str) -> bool:
    return name.endswith(".zarr") or Store.is_at(Path(name).expanduser())


def adapter_of(teacher: FrozenTeacher) -> Adapter | None:
    """A model that we tuned knows what it was tuned on. No other teacher can say."""
    if isinstance(teacher, FittedSpec):
        return teacher.prompts.vlm.adapter if teacher.prompts else None
    return teacher.adapter if isinstance(teacher, VlmSpec) else None


def require_no_test_rows_met(teacher: FrozenTeacher, rows: Sequence[Row], bank: Bank) -> None:
    """Refuse a teacher that we tuned on test rows, of these rows or of the tasks they are from."""
    if not (adapter := adapter_of(teacher)):
        return
    folders = sorted({row.folder for row in rows})
    rows = [*rows, *(row for folder in folders for row in scan_task(folder, bank).rows)]
    what = f"test rows of {' or '.join(map(str, folders))}"
    adapter.require_unseen(in_split(rows, "test"), in_split(rows, "train"), what)


def spelled_for(known: Sequence[str] | None, spelled: Mapping[str, str]) -> dict[str, str]:
    """Each answer and its label. A teacher that has `known` answers spells them its own way."""
    if known is None:
        return dict(spelled)
    labels = {answer_name(label): label for label in known if answer_name(label) in spelled}
    # Of `yes` and `yes.`, the plain one.
    return labels | {label: label for label in known if label in labels}


def labels_for(teacher: FrozenTeacher, answers: Sequence[str]) -> list[str]:
    """The answers, or for a teacher that knows only some, its own spellings of those."""
    if teacher.answers is None:
        stored = Store(teacher.path).labels if isinstance(teacher, StoreSpec) else []
        return list(dict.fromkeys(as_stored(answers, stored)))
    wanted = set(map(answer_name, answers))
    labels = [label for label in teacher.answers if answer_name(label) in wanted]
    if len(labels) < min(2, len(wanted)):
        raise LogitbankError(
            f"{teacher.name} knows the answers {list(teacher.answers)[:8]}, and the task has "
            f"{list(answers)[:8]}. It needs two of those to teach anything."
        )
    return labels


def scoring_pass(
    teacher: FrozenTeacher,
    rows: Sequence[Row],
    labels: Sequence[str],
    wanted: ShortlistSettings,
    train: Sequence[Row],
    spellings: Mapping[str, str] | None = None,
) -> TeacherPass:
    """With the shortlist that is `wanted`, which draws a question's candidates from `train`."""
    # Logits come for all answers at once, so a shortlist would save nothing.
    if teacher.quantity != "loss":
        return TeacherPass(teacher, rows, labels)
    if isinstance(teacher, StoreSpec) and not wanted.shortlist:
        wanted = ShortlistSettings(**teacher.shortlist)
    by_question = wanted.candidates == "question"
    candidates = Candidates(train, answers_named(labels, spellings)) if by_question else None
    return TeacherPass(teacher, rows, labels, top=wanted.top, candidates=candidates)


def step_passes(
    teacher: FrozenTeacher,
    train: Sequence[Row],
    val: Sequence[Row],
    spelled: Mapping[str, str],
    wanted: ShortlistSettings,
) -> list[TeacherPass]:
    """The training rows, and then any others on which the teacher's accuracy must be taken."""
    answers = spelled.values() if teacher.answers is None else spelled.keys()
    labels = labels_for(teacher, list(dict.fromkeys(answers)))
    passes = [scoring_pass(teacher, train, labels, wanted, train, spelled)]
    adapter = adapter_of(teacher)
    if not (adapter and adapter.tuned_on(train)):
        return passes
    if not val:
        raise LogitbankError(
            f"{adapter.folder} was tuned on {train[0].folder.name}, so its accuracy must be taken "
            "on validation rows, and that task has none. Mark some as `val`, and tune it again."
        )
    return [*passes, passes[0].on(val)]
