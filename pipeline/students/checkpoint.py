"""A trained student on disk."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypedDict

from safetensors import safe_open
from safetensors.numpy import load_file

from logitbank.cache.artifact import (
    ENCODER_FOLDER,
    FORMAT_VERSION,
    TEXT_ENCODER_FOLDER,
    TrainedModel,
)
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.files import publishing, read_sealed, require_replaceable, write_sealed
from logitbank.cache.keys import file_digest
from logitbank.cache.values import Values
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.portable.scope import Scope
from logitbank.pipeline.settings import STUDENT_KINDS, StudentSettings
from logitbank.pipeline.students.own import Architecture, OwnStudent, find_student

WEIGHTS = "model.safetensors"
METHOD_STATE = "carried.safetensors"
HELD_QUESTIONS = "questions.safetensors"
ANALYTIC_HEAD = "analytic.safetensors"
# It is fitted after training, so the bank's copy of a student has none.
SCOPE = "scope.json"
# A checkpoint either lists the paths of its experts' files, or holds those files in a folder.
EXPERT_PATHS, EXPERTS_FOLDER = "experts.json", "experts"
# What a user names to be run: a Python file, a folder of them, or an encoder as an `nn.Module`.
Code = Path | str | Callable[..., Any]
log = logging.getLogger(__name__)


class ExpertRecord(TypedDict):
    """An earlier step's network that a student answers with."""

    step: int
    weights: str  # the digest of its file


class MissingExpertError(DamageError):
    def __init__(self, folder: Path, step: int, file: Path | None) -> None:
        where = f", which should be {file}, but that is missing or has changed" if file else ""
        super().__init__(folder, f"lacks its expert of step {step}{where}")
        self.args = folder, step, file

    def __str__(self) -> str:
        return (
            f"{self.finding}. A student of `lmt-recall` answers with the networks of its earlier "
            "steps. Put their folders back, which in a project `dvc checkout` or `dvc pull` does. "
            "To move one student alone, run `logitbank copy-student` where it was trained."
        )


class Checkpoint(TrainedModel):
    """A student's folder: its description, its weights, and what its method hands on."""

    kind, weights, command, noun = "student", WEIGHTS, "train-student", "a student"
    members = frozenset(
        {"student.json", WEIGHTS, METHOD_STATE, HELD_QUESTIONS, ENCODER_FOLDER, TEXT_ENCODER_FOLDER}
        | {ANALYTIC_HEAD, EXPERT_PATHS, EXPERTS_FOLDER, SCOPE}
    )

    def __init__(
        self, folder: Path | str, like: Architecture | None = None, parent: Self | None = None
    ) -> None:
        """It runs none of the user's code, whose class comes from `like` if the settings match.

        The bank's copy has no experts, and finds them through its `parent`.
        """
        super().__init__(folder)
        self.experts: list[ExpertRecord] = self.about.get("experts", [])
        self._parent = parent
        self.code: list[Path | Callable[..., Any]] = []  # that the user has named for it
        student, text = self.about["student"], self.about["features"].get("text", {})
        self.settings: Architecture = (
            StudentSettings(**student)
            if student["kind"] in STUDENT_KINDS
            else OwnStudent(student["kind"], student["source"], student["settings"])
        )
        if like and like == self.settings:
            self.settings = like
        self.encoder_fingerprint: str = self.about["features"]["fingerprint"]
        self.text_encoder: dict[str, Any] | None = text.get("encoder")
        self.text_fingerprint: str | None = text.get("fingerprint")

    @classmethod
    def with_code(cls, folder: Path | str, code: Code | Sequence[Code] | None) -> Self:
        """The checkpoint, with the code of a user's student and encoder. The student's is run."""
        checkpoint = cls(folder)
        listed: Sequence[Any] = code if isinstance(code, list | tuple) else [code] if code else []
        checkpoint.code = [
            one if callable(one) else Path(one).expanduser().absolute() for one in listed
        ]
        stored, places = (
            checkpoint.settings,
            [one for one in checkpoint.code if isinstance(one, Path)],
        )
        if places and isinstance(stored, OwnStudent):
            student, source = find_student(stored.kind, *places)
            if source != stored.source:
                raise LogitbankError(
                    f"{folder} was trained with another version of the student {stored.kind}, or "
                    "of a file that it imports. Name the one that trained it, which Git may have."
                )
            checkpoint.settings = replace(stored, code=student)
        return checkpoint

    @property
    def recipe(self) -> dict[str, Any]:
        """All that decides this student's logits. Equal students have equal recipes."""
        analytic = self.files.get(ANALYTIC_HEAD)
        return {
            "weights": self.files[WEIGHTS],
            **({"analytic": [analytic, self.experts]} if analytic else {}),
            "student": self.about["student"],
            "answers": self.answers,
            "encoder": self.encoder_fingerprint,
            **({"text_encoder": self.text_fingerprint} if self.text_fingerprint else {}),
        }

    @cached_property
    def scope(self) -> Scope:
        """What it can be asked. A student from before release 0.3.0 has an empty one."""
        file = self.folder / SCOPE
        return Scope({"tasks": read_sealed(file, FORMAT_VERSION)["tasks"]} if file.exists() else {})

    def warn_without_scope(self) -> None:
        if not self.scope.is_whole:
            log.warning(
                "Warning: %s cannot abstain, as it has no record of what one of its tasks was "
                "like. Students from before release 0.3.0 get that record from `dvc repro` or "
                "`train_step`, unless the task has been retired.",
                self.folder,
            )

    def problems(self) -> Iterator[DamageError]:
        yield from super().problems()
        try:
            _ = self.scope
        except DamageError as problem:
            yield problem

    def expert_files(self) -> list[Path]:
        """The file of each of its experts, which is checked against its digest."""
        paths, files = self._expert_paths() if self.experts else {}, []
        for expert in self.experts:
            file = paths.get(expert["weights"])
            if not (file and file.is_file() and file_digest(file) == expert["weights"]):
                raise MissingExpertError(self.folder, expert["step"], file)
            files.append(file)
        return files

    def include_experts(
        self, draft: Path, put: Callable[[Path, Path], object] = shutil.copyfile
    ) -> None:
        """Put its experts into a copy, which can then be moved alone."""
        for expert, file in zip(self.experts, self.expert_files(), strict=True):
            (draft / EXPERTS_FOLDER).mkdir(exist_ok=True)
            put(file, _included(draft, expert))

    def refer_to_experts(self, folder: Path, earlier: Sequence[Path]) -> None:
        """Note in the copy at `folder` that its experts are in the `earlier` steps' checkpoints."""
        files = {e["weights"]: earlier[e["step"] - 1].resolve() / WEIGHTS for e in self.experts}
        if paths := {key: os.path.relpath(file, folder.resolve()) for key, file in files.items()}:
            write_sealed(folder / EXPERT_PATHS, {"paths": paths}, FORMAT_VERSION)

    def save_whole(self, out: Path) -> None:
        """Write a copy that holds its encoders and experts, and so needs no other checkpoint."""
        require_replaceable(out, "an empty folder")
        with publishing(out) as draft:
            self.copy_into(draft)
            self.include_experts(draft)
            include_scope(draft, self.scope)
            for encoder in (ENCODER_FOLDER, TEXT_ENCODER_FOLDER):
                if (self.folder / encoder).exists():
                    shutil.copytree(self.folder / encoder, draft / encoder)

    def _expert_paths(self) -> dict[str, Path]:
        """By digest, where its experts should be."""
        # Only the folder is resolved, as DVC may have made a file a link into its cache.
        start = self.folder.resolve()
        if parent := self._parent:
            last = {parent.files[WEIGHTS]: parent.folder.resolve() / WEIGHTS}
            return parent._expert_paths() | last
        if not (start / EXPERT_PATHS).exists():
            return {expert["weights"]: _included(start, expert) for expert in self.experts}
        paths = read_sealed(start / EXPERT_PATHS, FORMAT_VERSION)["paths"]
        return {key: Path(os.path.normpath(start / path)) for key, path in paths.items()}

    def held_questions(self) -> dict[str, Values]:
        """By key, the features of the questions that its method will ask again."""
        return load_file(self.file(HELD_QUESTIONS)) if HELD_QUESTIONS in self.files else {}

    def state_value(self, name: str) -> Any:
        """A value that the method packed into its state, read without torch."""
        with safe_open(self.file(METHOD_STATE), "numpy") as file:
            return json.loads(file.get_tensor(name).tobytes())

    def takes(self, encoder: dict[str, Any]) -> bool:
        """Whether this encoder has the weights and grid that the student was trained on.

        The version of our encoding may differ, as a frozen student cannot be trained again. So may
        the `state` of a user's encoder, which can change with the release of a library, and the
        `precision`, which only rounds the same features.
        """
        return _are_alike(self.about["features"]["encoder"], encoder)

    def takes_text(self, encoder: dict[str, Any] | None) -> bool:
        """Whether the student was trained with this text encoder, or with none if it is None."""
        return _are_alike(self.text_encoder or {}, encoder or {})

    def require_encoder(self, features: Features) -> None:
        if not self.takes(features.encoder):
            raise LogitbankError(
                f"{features.path} comes from another encoder than {self.folder} was trained on. "
                "Cache the features with the student's encoder, or train it again."
            )
        if not self.takes_text(features.text.get("encoder")):
            used = f"the text encoder {self.text_encoder['name']}" if self.text_encoder else "none"
            raise LogitbankError(
                f"{features.path} and {self.folder} differ in their text encoder: the student was "
                f"trained with {used}. Cache the features in that way, or train it again."
            )


def include_scope(folder: Path, scope: Scope) -> None:
    if scope.record:
        write_sealed(folder / SCOPE, dict(scope.record), FORMAT_VERSION)


def _included(folder: Path, expert: ExpertRecord) -> Path:
    return folder / EXPERTS_FOLDER / f"step-{expert['step']}.safetensors"


def _are_alike(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two descriptions are of the same encoder, under whatever name."""
    aside = {"name", "revision", "encoding_version", "state", "precision"}
    aside = set() if one.get("kind") == IMPORTED else aside
    return all(one.get(part) == other.get(part) for part in {*one, *other} - aside)
