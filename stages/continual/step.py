"""One step of a project: its task, and its files under work/."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logitbank.cache.bank import Bank
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.files import read_versioned, remove, write_versioned
from logitbank.pipeline.data.prepared import Prepared
from logitbank.pipeline.data.rows import SPLITS, Row, in_fixed_order
from logitbank.pipeline.data.task import origin, read_task, set_without_images
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.methods import Method
from logitbank.pipeline.settings import TrainSettings
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.stages.project.layout import IMAGE_LIST, WORK

if TYPE_CHECKING:
    from logitbank.stages.continual.project import Project

# Of images.json, teacher.json, weights.json and evaluation.json.
FORMAT_VERSION = 1
RETIRED_SPLITS = {None: (), "training": SPLITS[:1], "all": SPLITS}


class Step:
    def __init__(self, project: "Project", number: int) -> None:
        self.project, self.number = project, number
        self.task = project.params.tasks[number - 1]
        self.frozen = number in project.params.frozen_steps
        self.folder = project.root / WORK / f"step-{number}"
        self.prepared = Prepared(self.folder)
        self.vlm_store = self.folder / "train" / "vlm" / "scores.zarr"
        self.validation_store = self.vlm_store.with_name("validation.zarr")
        self.past_stores = self.folder / "train" / "past"
        self.teacher_file = self.folder / "teacher.json"
        self.weights_file = self.folder / "weights.json"
        self.models = self.folder / "models"
        self.evaluation_file = self.folder / "evaluation.json"

    @property
    def so_far(self) -> list["Step"]:
        return self.project.steps[: self.number]

    @property
    def splits(self) -> Sequence[str]:
        """Those that have not been retired."""
        return [split for split in SPLITS if split not in RETIRED_SPLITS[self.task.retired]]

    @property
    def held_out(self) -> list[str]:
        return [split for split in self.splits if split != "train"]

    @property
    def retired_folders(self) -> list[Path]:
        return [self.folder / split for split in RETIRED_SPLITS[self.task.retired]]

    @property
    def task_folder(self) -> Path:
        return Path(self.project.locate(self.task.path)).expanduser().resolve()

    @property
    def train_settings(self) -> TrainSettings:
        own = self.task.model_dump(include={"rate", "epochs"}, exclude_none=True)
        return self.project.params.train.model_copy(update=own)

    def features(self, split: str) -> Path:
        return self.folder / split / "features" / "features.h5"

    def past_store(self, method: str, seed: int, past_step: int) -> Path:
        return self.past_stores / method / f"seed-{seed}" / f"step-{past_step}.zarr"

    def rehearsal_store(self, method: str, seed: int) -> Path:
        return self.past_stores / method / f"seed-{seed}" / "rehearsal.zarr"

    def rehearsal(self, method: type[Method], seed: int) -> list[Row]:
        if self.number == 1:
            return []
        parent = Checkpoint(self.so_far[-2].model(method.name, seed))
        rows = in_fixed_order(self.rows("train"))
        return method.rehearsal(rows, parent, self.project.options[method.name])

    def model(self, method: str, seed: int) -> Path:
        return self.models / method / f"seed-{seed}"

    def rows(self, split: str) -> list[Row]:
        return self.prepared.rows(split, self.task_folder)

    def current_rows(self, bank: Bank) -> dict[str, list[Row]]:
        """Each split's prepared rows, which must still be the task's."""
        identity = attrgetter("split", "image", "key")
        task = read_task(self.task_folder, bank)
        rows = {split: self.rows(split) for split in SPLITS}
        for split, prepared in rows.items():
            listed = (row for row in task.rows if row.split == split)
            if [*map(identity, prepared)] != [*map(identity, listed)]:
                raise LogitbankError(
                    f"{self.task.name} has changed. Run `logitbank prepare --step {self.number}`."
                )
        return rows

    @property
    def teacher_name(self) -> str:
        return self.project.locate(self.task.teacher or self.project.params.teacher.model)

    def teacher(self, bank: Bank) -> VlmSpec:
        settings = self.project.params.teacher
        return VlmSpec.find(self.teacher_name, settings.prompt, settings.precision, bank)

    @property
    def has_imported_teacher(self) -> bool:
        """Without images, the scores that came with a task are the only ones there can be."""
        return self.teacher_name == IMPORTED or set_without_images(self.task_folder) is not None

    def finish_output(
        self, split: str, folder: Path, images: Iterable[str], members: Iterable[Path]
    ) -> None:
        """Clear out what earlier settings left in an output, and say what it was made from."""
        keep_only(folder, list(members))
        made_from = {"task": self.task.name, "split": split, "images": sorted(set(images))}
        write_versioned(folder / IMAGE_LIST, made_from, FORMAT_VERSION)

    def origin_of_output(self, folder: Path, split: str) -> str:
        """It may hold another task's rows, if the tasks have been reordered."""
        with suppress(DamageError):
            name = read_versioned(folder / IMAGE_LIST, FORMAT_VERSION)["task"]
            for step in self.project.steps:
                if step.task.name == name:
                    return origin(step.task_folder, split)
        return origin(self.task_folder, split)

    def weights(self, method: str, seed: int) -> dict[str, Any]:
        file = self.weights_file
        record = read_versioned(file, FORMAT_VERSION) if file.exists() else {}
        try:
            return record.get("synthetic", record)[method][f"seed-{seed}"]
        except KeyError:
            raise LogitbankError(
                f"{self.weights_file} has no weights for {method}, seed {seed}. "
                f"Run `logitbank weights --step {self.number}`."
            ) from None

    def answer_counts(self) -> Counter[str]:
        """Over the training rows of this task and all before it."""
        return sum((step.prepared.answer_counts() for step in self.so_far), Counter())

    def spelled_answers(self) -> dict[str, str]:
        """Each answer so far, and the text that the VLM scores for it."""
        spellings = self.project.params.teacher.spellings
        return {answer: spellings.get(answer, answer) for answer in sorted(self.answer_counts())}


def images_of(rows: Iterable[Row]) -> set[str]:
    return {row.image_key for row in rows}


def keep_only(folder: Path, members: list[Path]) -> None:
    for path in folder.glob("*"):
        if path in members:
            continue
        if any(member.is_relative_to(path) for member in members):
            keep_only(path, members)
        else:
            remove(path)
