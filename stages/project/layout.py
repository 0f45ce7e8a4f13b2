"""A project, and where each step keeps its files."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from logitbank.cache.bank import Bank, project_home
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_json, remove, write_json
from logitbank.pipeline.checkpoint import Checkpoint
from logitbank.pipeline.data.prepared import Prepared
from logitbank.pipeline.data.rows import SPLITS, Row, in_fixed_order
from logitbank.pipeline.data.task import read_task, set_without_images
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.encoder import EncoderSpec
from logitbank.pipeline.methods import Method, with_own_methods
from logitbank.pipeline.settings import TrainSettings, unknown
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.workers import Workers
from logitbank.stages.project.params import Params, checked, load_yaml

PARAMS = Path("params.yaml")
WORK = Path("work")
INPUTS = WORK / "inputs"
OWN_METHODS = Path("methods")
BANKS = WORK / "banks.json"
RESULTS = Path("results")
DEMO = Path("data/demo")
# In each output that is derived from images. It lets `retire` find old versions in DVC's cache.
IMAGE_LIST = "images.json"


class Project:
    def __init__(self, params: Params, root: Path = Path()) -> None:
        self.params, self.root = params, root
        known = with_own_methods(root / OWN_METHODS)
        if typos := [name for name in (*params.methods, *params.options) if name not in known]:
            raise LogitbankError(f"Mend params.yaml: {unknown('method', typos[0], list(known))}")
        self.methods = [known[name] for name in params.methods]

        def given(name: str | None) -> dict[str, Any]:
            return params.options.get(name or "", {})

        self.options = {
            name: checked(method.Options, given(method.varies) | given(name), "options", name)
            for name, method in known.items()
        }
        self.uses_vlm = any(method.uses_vlm for method in self.methods)

    @classmethod
    def open(cls, root: Path = Path()) -> Self:
        if not (root / PARAMS).is_file():
            raise LogitbankError(
                f"There is no {PARAMS} here. Go to a project's folder, or run `logitbank init`."
            )
        return cls(checked(Params, load_yaml(root / PARAMS)), root)

    @property
    def steps(self) -> list["Step"]:
        return [Step(self, number) for number in self.params.steps]

    @property
    def runs(self) -> list[tuple[type[Method], int]]:
        return [(method, seed) for method in self.methods for seed in self.params.seeds]

    def step(self, number: int) -> "Step":
        """A step whose stages may run."""
        if number not in self.params.steps:
            raise LogitbankError(
                f"There is no step {number}: the last is {len(self.params.tasks)}."
            )
        if number in self.params.frozen_steps:
            raise LogitbankError(f"Step {number} is frozen: it would need a retired task's rows.")
        return Step(self, number)

    def locate(self, name: str) -> str:
        """A folder named in params.yaml. A DVC experiment's copy holds no untracked ones."""
        for base in (self.root, project_home()):
            if (found := base / Path(name).expanduser()).is_dir():
                return str(found)
        return name

    def bank(self, root: Path | None = None) -> Bank:
        """Noted on both sides: `gc` spares a bank's projects, and `retire` cleans each bank."""
        bank, home = Bank(root), project_home()
        bank.register(home)
        noted = read_json(home / BANKS) if (home / BANKS).exists() else []
        # The project's own bank is noted by its place in it, so that a copy cleans its own.
        inside = bank.root.is_relative_to(home.resolve())
        place = str(bank.root.relative_to(home.resolve()) if inside else bank.root)
        if place not in noted:
            write_json(home / BANKS, [*noted, place])
        return bank

    def teacher(self, bank: Bank) -> VlmSpec:
        teacher = self.params.teacher
        return VlmSpec.find(self.locate(teacher.model), teacher.prompt, teacher.precision, bank)

    def encoder(self, bank: Bank) -> EncoderSpec:
        features = self.params.features
        return EncoderSpec.find(self.locate(features.encoder), features.grid, bank)

    def workers(self, count: int | None = None, scheduler: str | None = None) -> Workers:
        if count or scheduler:
            return Workers(count or 1, scheduler)
        return Workers(self.params.compute.workers, self.params.compute.scheduler)


class Step:
    def __init__(self, project: Project, number: int) -> None:
        self.project, self.number = project, number
        self.task = project.params.tasks[number - 1]
        self.frozen = number in project.params.frozen_steps
        self.folder = project.root / WORK / f"step-{number}"
        self.prepared = Prepared(self.folder)
        self.vlm_store = self.folder / "train" / "vlm" / "scores.zarr"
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
        return {None: SPLITS, "training": SPLITS[1:], "all": ()}[self.task.retired]

    @property
    def held_out(self) -> list[str]:
        return [split for split in self.splits if split != "train"]

    @property
    def task_folder(self) -> Path:
        return Path(self.project.locate(self.task.path)).resolve()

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
        now, rows = (
            read_task(self.task_folder, bank).rows,
            {name: self.rows(name) for name in SPLITS},
        )
        for name, prepared in rows.items():
            if [(r.image, r.key) for r in prepared] != [
                (r.image, r.key) for r in now if r.split == name
            ]:
                raise LogitbankError(
                    f"{self.task.name} has changed. Run `logitbank prepare --step {self.number}`."
                )
        return rows

    @property
    def has_imported_teacher(self) -> bool:
        """Without images, the scores that came with a task are the only ones there can be."""
        return self.project.params.teacher.model == IMPORTED or bool(
            set_without_images(self.task_folder)
        )

    def finish_output(
        self, split: str, folder: Path, images: Iterable[str], members: Iterable[Path]
    ) -> None:
        """Clear out what earlier settings left in an output, and say what it was made from."""
        keep_only(folder, list(members))
        made_from = {"task": self.task.name, "split": split, "images": sorted(set(images))}
        write_json(folder / IMAGE_LIST, made_from)

    def weights(self, method: str, seed: int) -> dict[str, Any]:
        record = read_json(self.weights_file) if self.weights_file.exists() else {}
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
