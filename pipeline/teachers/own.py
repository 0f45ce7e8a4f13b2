"""A teacher of the user's own: a Python file, or an `nn.Module` or function from the API.

It is called as `teacher(images, questions, answers)`, and gives rows × answers logits. One that
has an attribute `answers` is called without them, and gives a logit for each that it lists.
"""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL.Image import Image

from logitbank.cache.digests import DigestMemo, FileDigests
from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.cache.values import Values
from logitbank.pipeline.data.images.stills import drawn_image, load_image
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.runtime.own_code import blaming, load_own_file
from logitbank.pipeline.teachers.base import Teacher, TeacherSpec
from logitbank.pipeline.versions import VERSIONS

if TYPE_CHECKING:
    from torch import Tensor

Function = Callable[..., Any]


def is_own_file(name: str) -> bool:
    return name.endswith(".py") and not Path(name).is_dir()


def loaded_file(file: Path, role: str) -> tuple[Callable[[], Function], Function, str, Path]:
    """The file's `load`, what that returned, the digest of its source, and its project's folder."""
    if not file.is_file():
        raise LogitbankError(f"There is no {role}'s file at {file}.")
    folder = file.resolve().parent
    project = folder.parent if folder.name == f"{role}s" else folder
    with blaming(f"The {role} {file.stem}"):
        module, source = _seeded(partial(load_own_file, file, project))
        if not callable(load := getattr(module, "load", None)):
            raise LogitbankError(f"{file} needs a function `load()` that returns the {role}.")
        make = partial(_seeded, load)
        return make, make(), source, project


@dataclass(frozen=True)
class OwnCodeSpec(TeacherSpec):
    """The user's teacher or encoder, identified by its source and by all that it holds."""

    called: str  # after its file, function or class
    make: Callable[[], Function]  # on a worker
    source: str | None  # the digest of its file, and of those that it imports
    state: str  # the digest of its weights and all else that it holds
    # The one that was fingerprinted, in the process that did so.
    made: Function | None = field(default=None, compare=False, kw_only=True)

    @property
    def name(self) -> str:
        return self.called

    def __getstate__(self) -> dict[str, Any]:
        """Without the loaded teacher, which each worker makes once for itself."""
        return vars(replace(self, made=None))

    def saved_in(self, folder: Path) -> Self:
        """The teacher that is read from a pickle in this folder, unless it has a file to run."""
        import cloudpickle

        if self.source:
            return self
        with (folder / "teacher").open("wb") as file:
            cloudpickle.dump(self.made, file)
        return replace(self, make=partial(_unpickled, folder / "teacher"))


@dataclass(frozen=True)
class OwnSpec(OwnCodeSpec):
    fixed_answers: Sequence[str] | None
    tolerance = 0.05
    needs_check = True

    @classmethod
    def from_file(cls, file: Path, memo: DigestMemo | None = None) -> Self:
        """The teacher that the file's `load()` returns."""
        make, teacher, source, project = loaded_file(file, "teacher")
        folder = file.resolve().parent
        with memo.digests(folder) if memo else FileDigests(None) as digests:
            state = _state_of(OwnTeacher(file.stem, teacher), digests, folder, project)
        return cls(file.stem, make, source, state, _answers_of(teacher), made=teacher)

    @classmethod
    def from_object(cls, teacher: Function) -> Self:
        name = getattr(teacher, "__name__", type(teacher).__name__)
        state = _state_of(OwnTeacher(name, teacher), FileDigests(None), Path())
        return cls(name, lambda: teacher, None, state, _answers_of(teacher), made=teacher)

    @property
    def answers(self) -> Sequence[str] | None:
        return self.fixed_answers

    @property
    def recipe(self) -> dict[str, Any]:
        return {
            "kind": "own",
            "source": self.source,
            "state": self.state,
            "answers": self.answers,
            "own_teacher_version": VERSIONS["own-teacher"],
        }

    def check(self, rows: Sequence[Row], answers: Sequence[str]) -> None:
        # Spread out, as neighbouring rows show one image.
        teacher, sample = self.load(), rows[:: max(1, len(rows) // 4)][:4]
        first, second = (teacher.score(sample, answers) for _ in range(2))
        if not np.isfinite(first).all():
            n, column = np.argwhere(~np.isfinite(first))[0]
            raise LogitbankError(
                f"The teacher {self.name} gave a score that is not finite for {sample[n].image}, "
                f"{sample[n].question!r}, {answers[column]!r}. Check its weights, and give an "
                "answer that is ruled out a finite logit, such as -100."
            )
        if not np.allclose(first, second, rtol=1e-3, atol=1e-3):
            raise LogitbankError(
                f"The teacher {self.name} gives other scores each time that it is asked, so they "
                "cannot be cached. Call `.eval()` on the models that it uses."
            )
        # Cells of different calls end up side by side, so a call's other cells must not matter.
        half = (len(answers) + 1) // 2
        if self._differ(first[-2:], teacher.score(sample[-2:], answers)):
            raise LogitbankError(
                f"The teacher {self.name} gives a row other scores beside other rows, so they "
                "cannot be cached. Call `.eval()` on the models that it uses, and mask any padding."
            )
        if self._differ(first[:, ::-1][:, :half], teacher.score(sample, answers[::-1][:half])):
            raise LogitbankError(
                f"The teacher {self.name} gives an answer another score beside other answers, so "
                "they cannot be cached. Return logits, with no softmax. If its outputs have a "
                "fixed order, list them in an attribute `answers`."
            )

    def _differ(self, first: Values, second: Values) -> bool:
        """Whether the scores differ by more than half precision explains."""
        allowed = self.tolerance * np.abs(first).mean() + 1e-3
        return bool(np.abs(first - second).mean() > allowed)

    def load(self) -> "OwnTeacher":
        with blaming(f"The teacher {self.name}"):
            return OwnTeacher(self.name, self.make() if self.made is None else self.made)


class OwnTeacher(Teacher):
    """Calls the user's teacher, and checks the shape of what it gives."""

    def __init__(self, name: str, function: Function) -> None:
        from logitbank.pipeline.runtime.object_state import running_statistics

        if not callable(function):
            raise LogitbankError(
                f"The teacher {name} is a {type(function).__name__}, which cannot be called. "
                "Give an `nn.Module` or a function."
            )
        self._name, self.function, self._answers = name, function, _answers_of(function)
        self._statistics = running_statistics(function)

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        images = {frame[0].image_key: load_image(frame[0]) for frame in by_frame(rows)}
        # Copies, as the teacher may resize an image in place.
        shown = [images[row.image_key].copy() for row in rows]
        return self.call(shown, [row.question for row in rows], answers)

    def call(self, images: list[Image], questions: list[str], answers: Sequence[str]) -> Values:
        import torch

        fixed = self._answers
        arguments = (images, questions) if fixed else (images, questions, list(answers))
        with blaming(f"The teacher {self._name}"), _evaluating(self.function, self._statistics):
            given = self.function(*arguments)
            logits = torch.as_tensor(given).detach().float().cpu().numpy()
        if logits.shape != (wanted := (len(images), len(fixed or answers))):
            raise LogitbankError(
                f"The teacher {self._name} gave an array of shape {logits.shape}. It must give "
                f"one logit for each row and answer, which here is {wanted}. If its outputs are "
                "fixed, list them in an attribute `answers`."
            )
        return logits[:, [fixed.index(answer) for answer in answers]] if fixed else logits


def _seeded(function: Function) -> Any:
    """The function's result under fixed seeds, so that drawn weights are the same everywhere."""
    import torch

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    return function()


def _unpickled(path: Path) -> Function:
    with path.open("rb") as file:
        return pickle.load(file)


def _answers_of(teacher: object) -> list[str] | None:
    """The answers that name its outputs, if it lists any. A layer or method is no such list."""
    answers = getattr(teacher, "answers", None)
    if answers is None or callable(answers):
        return None
    # The order of a dictionary's keys need not be that of the outputs.
    if isinstance(answers, Mapping | Set | str) or not isinstance(answers, Iterable):
        raise LogitbankError(
            f"The teacher's `answers` is a {type(answers).__name__}. Make it a list that names "
            "the teacher's outputs in order."
        )
    return list(map(str, answers))


def _state_of(
    teacher: OwnTeacher, digests: FileDigests, folder: Path, project: Path | None = None
) -> str:
    """The digest of all that it holds, taken after a call, as it may load its weights late."""
    from logitbank.pipeline.runtime.object_state import StateReader, without_volatile

    reader, states = StateReader(digests, folder, project), []
    answers = _answers_of(teacher.function) or ["yes", "no"]
    for _ in range(2):
        # It need not know this question. If it cannot work at all, real rows will show that.
        with suppress(LogitbankError):
            teacher.call([drawn_image()], ["What is shown?"], answers)
        states.append(reader.of(teacher.function))
    return digest(without_volatile(*states))


@contextmanager
def _evaluating(function: Function, statistics: Sequence["Tensor"]) -> Iterator[None]:
    """Turn off dropout and gradients, and then restore the models' mode and `statistics`."""
    import torch

    with torch.no_grad(), ExitStack() as undo:
        for buffer in statistics:
            undo.callback(buffer.data.copy_, buffer.clone())
        if isinstance(function, torch.nn.Module):
            for module in function.modules():
                undo.callback(setattr, module, "training", module.training)
            function.eval()
        yield
