"""One step of a project: its task, and its files under work/."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar

from logitbank.cache.bank import project_home
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.files import keep_only, read_versioned, write_versioned
from logitbank.pipeline.data.prepared import Prepared
from logitbank.pipeline.data.rows import SPLITS, Row
from logitbank.pipeline.data.task import Task, list_problems, origin
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.training.transfer import transfer_rows
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.project.layout import IMAGE_LIST, WORK
from logitbank.stages.project.provenance import Provenance
from logitbank.stages.project.stage import Stage

# Of images.json, teacher.json, transfer.json, weights.json and evaluation.json.
FORMAT_VERSION = 1
RETIRED_SPLITS = {None: (), "training": SPLITS[:1], "all": SPLITS}


class Step:
    def __init__(self, project: ContinualProject, number: int, foreseen: bool = False) -> None:
        """A `foreseen` step goes by the tasks as they are now, as if `prepare` had just run."""
        self.project, self.number, self._foreseen = project, number, foreseen
        self.task = project.params.tasks[number - 1]
        self.frozen = number <= project.params.frozen_steps
        self.folder = project.work / f"step-{number}"
        self.prepared = Prepared(self.folder)
        self.vlm_store = self.folder / "train" / "vlm" / "scores.zarr"
        self.validation_store = self.vlm_store.with_name("validation.zarr")
        self.past_stores = self.folder / "train" / "past"
        self.transfer_features = self.folder / "train" / "transfer" / "features.h5"
        self.unlabelled_features = self.features("train").with_name("unlabelled.h5")
        self.transfer_file = self.folder / "transfer.json"
        self.teacher_file = self.folder / "teacher.json"
        self.weights_file = self.folder / "weights.json"
        self.models = self.folder / "models"
        self.evaluation_file = self.folder / "evaluation.json"

    @property
    def foreseen(self) -> "Step":
        """This step as it will be once `prepare` has run again."""
        return Step(self.project, self.number, foreseen=True)

    @property
    def earlier(self) -> list["Step"]:
        return [Step(self.project, n, self._foreseen) for n in range(1, self.number)]

    @property
    def so_far(self) -> list["Step"]:
        return [*self.earlier, self]

    @property
    def validated(self) -> list["Step"]:
        """The steps so far whose validation rows have not been retired."""
        return [step for step in self.so_far if "val" in step.splits]

    @property
    def splits(self) -> Sequence[str]:
        """The splits that have not been retired."""
        return [split for split in SPLITS if split not in RETIRED_SPLITS[self.task.retired]]

    @property
    def held_out(self) -> list[str]:
        return [split for split in self.splits if split != "train"]

    @property
    def retired_folders(self) -> list[Path]:
        return [self.folder / split for split in RETIRED_SPLITS[self.task.retired]]

    @property
    def has_transfer(self) -> bool:
        """False for a step that was frozen before every project had the stage `cache-transfer`."""
        output = (WORK / self.transfer_file.relative_to(self.project.work)).as_posix()
        return not self.frozen or output in self.project.frozen.get("outputs", {})

    @property
    def task_folder(self) -> Path:
        return self.project.folder_of(self.task)

    def rows_folder(self, split: str) -> Path:
        return self.prepared.rows_file(split).parent

    def features(self, split: str) -> Path:
        return self.folder / split / "features" / "features.h5"

    def model(self, method: str, seed: int) -> Path:
        return self.models / method / f"seed-{seed}"

    def checkpoint(self, method: str, seed: int) -> Checkpoint:
        """A run's checkpoint, with the project's student, so that a user's own can be loaded."""
        return Checkpoint(self.model(method, seed), self.project.student)

    def read_task(self) -> Task:
        task = self.project.scanned(self.task)
        if task.problems:
            raise LogitbankError(list_problems(task))
        return task

    def rows(self, split: str) -> list[Row]:
        if self._foreseen and not self.frozen:
            return [row for row in self.read_task().rows if row.split == split]
        return self.prepared.rows(split, self.task_folder)

    def unlabelled(self) -> list[Row]:
        """The unlabelled frames, which are prepared and retired with the training rows."""
        if self._foreseen and not self.frozen:
            return list(self.read_task().unlabelled)
        return self.prepared.unlabelled(self.task_folder)

    def possible_answers(self) -> list[str]:
        if self._foreseen and not self.frozen:
            return self.read_task().possible_answers
        return self.prepared.possible_answers()

    @cached_property
    def transfer_rows(self) -> list[Row]:
        rows = self.rows_with_unlabelled(self.splits) + self.project.withheld(self.task)
        return transfer_rows(rows, self.project.params.transfer_settings)

    def rows_with_unlabelled(self, splits: Sequence[str]) -> list[Row]:
        """The rows of these splits, and with `train` the unlabelled frames."""
        rows = [row for split in splits for row in self.rows(split)]
        return rows + self.unlabelled() if "train" in splits else rows

    def require_prepared(self) -> None:
        """Refuse a task that has changed since `prepare`, for a stage that opens its images."""
        identity = attrgetter("image", "key", "split")
        then, now = (step.rows_with_unlabelled(SPLITS) for step in (self, self.foreseen))
        if [*map(identity, then)] != [*map(identity, now)]:
            raise LogitbankError(
                f"{self.task.name} has changed. Run `logitbank prepare --step {self.number}`."
            )

    def answer_counts(self) -> Counter[str]:
        """How often each answer occurs in the training rows of this task and all before it."""
        counts = Counter[str]()
        for step in self.so_far:
            if self._foreseen and not step.frozen:
                counts.update(row.answer for row in step.rows("train"))
            else:
                counts.update(step.prepared.answer_counts())
        return counts

    def spelled_answers(self) -> dict[str, str]:
        """Each answer so far, and the text that the VLM scores for it."""
        spellings = self.project.params.teacher.spellings
        return {answer: spellings.get(answer, answer) for answer in sorted(self.answer_counts())}

    def finish_output(
        self, split: str, folder: Path, images: Iterable[str], members: Iterable[Path]
    ) -> None:
        """Clear out what earlier settings left in an output, and say what it was made from."""
        keep_only(folder, list(members))
        made_from = {"task": self.task.name, "split": split, "images": sorted(set(images))}
        write_versioned(folder / IMAGE_LIST, made_from, FORMAT_VERSION)

    def origin_of_output(self, folder: Path, split: str) -> str:
        """The origin of an output's rows: another task, if tasks were reordered or replaced."""
        with suppress(DamageError):
            name = read_versioned(folder / IMAGE_LIST, FORMAT_VERSION)["task"]
            for task in self.project.params.tasks:
                if task.name == name:
                    return origin(self.project.folder_of(task), split)
            if folders := Provenance.of(project_home()).folders.get(name):
                return origin(Path(folders[-1]), split)
        return origin(self.task_folder, split)

    def weights(self, method: str, seed: int) -> dict[str, Any]:
        """A run's entry in weights.json."""
        file = self.weights_file
        record = read_versioned(file, FORMAT_VERSION) if file.exists() else {}
        try:
            return record.get("synthetic", record)[method][f"seed-{seed}"]
        except KeyError:
            raise LogitbankError(
                f"{self.weights_file} has no weights for {method}, seed {seed}. "
                f"Run `logitbank weights --step {self.number}`."
            ) from None


class StepStage(Stage):
    """A stage that each step has. Methods and seeds are a loop inside it."""

    runs_methods: ClassVar[bool] = False  # so that their code is in its stamp

    def __init__(self, step: Step) -> None:
        self.step, self.project = step, step.project
        self.number, self.frozen = step.number, step.frozen

    @abstractmethod
    def writes(self) -> list[Path]:
        """Its outputs. Those that hold a split's data go in that split's folder, for `retire`."""

    def outs(self) -> list[Path]:
        retired = self.step.retired_folders
        return [out for out in self.writes() if not any(map(out.is_relative_to, retired))]

    def stamped(self) -> object:
        return self.project.code_of_methods if self.runs_methods else None


def steps_of(project: ContinualProject) -> list[Step]:
    return [Step(project, number) for number in range(1, len(project.params.tasks) + 1)]


def images_of(rows: Iterable[Row]) -> set[str]:
    return {row.image_key for row in rows}
