"""All that a project, its banks, DVC's cache and Git hold of a task. Nothing here changes any."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

from logitbank.cache.bank import Bank, is_bank
from logitbank.cache.errors import DamageError
from logitbank.cache.files import abandoned_in, read_sealed, read_versioned
from logitbank.pipeline.data.images.stills import IMAGE_SUFFIXES
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.tables.formats import unguarded
from logitbank.pipeline.data.task import origin
from logitbank.pipeline.report import results
from logitbank.stages.continual.retire import frozen_steps, traces
from logitbank.stages.continual.retire.outputs import UNKNOWN, Outputs, banks_in_project
from logitbank.stages.continual.retire.traces import Trace
from logitbank.stages.continual.step import FORMAT_VERSION as LIST_VERSION
from logitbank.stages.continual.step import RETIRED_SPLITS, Step, steps_of
from logitbank.stages.project import dvc, git
from logitbank.stages.project.layout import IMAGE_LIST, PROVENANCE, RESULTS, RETIRING, WORK
from logitbank.stages.project.provenance import Provenance

FORMAT_VERSION = 1  # of the note of an unfinished retirement
PREDICTIONS = RESULTS / "predictions.csv"


class Remains:
    """What is left of one task's retired splits, or of those that are about to be retired."""

    def __init__(
        self,
        step: Step,
        held_out: bool,
        left: Sequence[Path],
        rows_of_others: Callable[[Bank], Iterable[Row]],
        read_only: bool = False,
    ) -> None:
        """`left` has the banks, repositories and files that the user answers for."""
        self.step, self.name, self._rows_of_others = step, step.task.name, rows_of_others
        self.begun = read_sealed(RETIRING, FORMAT_VERSION) if RETIRING.exists() else {}
        self.held_out = held_out or step.task.retired == "all" or bool(self.begun.get("held_out"))
        self.extent = "all" if self.held_out else "training"
        self._splits = RETIRED_SPLITS[self.extent]
        self.folders = [step.folder / split for split in self._splits]
        # The identities of the banks that an earlier attempt has cleaned.
        self.cleaned: list[str | None] = self.begun.get("cleaned", [])
        bank = step.project.bank
        self._provenance, self.left = Provenance.of(Path()), {path.resolve() for path in left}
        self._places = self._provenance.places(self.name, step.task.path)
        self._is_retired = self._provenance.retired.get(self.name) == self.extent
        if self._is_retired:
            # A folder that a later task has been put in holds that task's data.
            for other in step.project.params.tasks[step.number :]:
                self._places.difference_update(self._provenance.folders.get(other.name, ()))
        by_hand = self._provenance.banks_by_hand.items()
        self._banks_by_hand = [Path(path) for path, tasks in by_hand if self._places & {*tasks}]
        self._project_banks = {bank.root, *(Path(p).resolve() for p in self._provenance.banks)}
        others = (path.resolve() for path in (*self._banks_by_hand, *banks_in_project()))
        self.banks = [
            bank if root == bank.root else Bank(root, read_only)
            for root in sorted(self._project_banks.union(others))
            if is_bank(root)
        ]
        self._cache = dvc.DvcCache()

    @cached_property
    def trace(self) -> Trace:
        origins = {origin(Path(f), split) for f in self._places for split in (*self._splits, "all")}
        # Release 0.2.0 kept its verdicts on a task's images in a memo of this name.
        origins.update(origin(Path(folder, "sequences"), "all") for folder in self._places)
        origins.update(self.begun.get("origins", ()))
        keys = {*self.begun.get("keys", ()), *(k for row in self._rows for k in row.bank_keys)}
        keys.update(traces.known_keys(self.step, self._splits, self._cache))
        if self.step.task.retired:
            ours = [bank for bank in self.banks if bank.root in self._project_banks]
            keys.update(traces.buffered_images(self.step, self._cache, ours))
        live = {key for rows in self._rows_left for row in rows for key in row.bank_keys}
        # Another project may have had other images in a folder where this task once was.
        for row in (row for bank in self.banks for row in self._rows_of_others(bank)):
            if row.image_key not in keys:
                live.update(row.bank_keys)
        start = Trace(frozenset(origins), frozenset(keys), frozenset(live))
        return start.followed_through(self.banks)

    @cached_property
    def outputs(self) -> Outputs:
        return Outputs(
            self.step.project,
            self._provenance,
            self.trace,
            self.banks,
            self._rows_left,
            self._places,
            self._is_retired,
        )

    def files(self, doubtful: bool = True) -> list[Path]:
        """What `retire` removes from the banks and the project, but for DVC's cache.

        With `doubtful`, files that DVC can make again are listed without being searched.
        """
        steps = steps_of(self.step.project)
        stale = sorted(set(WORK.glob("step-*")) - {step.folder for step in steps})
        later = steps[frozen_steps.last_frozen(self.step) :]
        found = [path for bank in self.banks for path in self.trace.files_in(bank)]
        found += [f for f in (*dvc.experiment_copies(), *stale) if doubtful or self._has(f)]
        found += [path for folder in (WORK, RESULTS, PROVENANCE) for path in abandoned_in(folder)]
        if self.held_out and (doubtful or self.name in _tasks_in(PREDICTIONS)):
            found.append(PREDICTIONS)
        found += [f for step in later for f in sorted(step.folder.glob("*/")) if self._has(f)]
        found += [path for path in self.outputs.removable() if not self._is_left(path)]
        return [path for path in dict.fromkeys([*found, *self.folders]) if path.exists()]

    def cached_files(self) -> list[Path]:
        cache, going = self._cache, []
        folders = [folder.resolve() for folder in self.folders]
        for output in cache.outputs:
            at = output.current_at
            stays = at and not any(map(at.is_relative_to, folders))
            is_named = cache.is_of(output, self.name, self._splits)
            if (is_named and not stays) or not self.trace.keys.isdisjoint(output.images):
                going.append(output)
        copies = cache.copies_of(self.outputs.removable_from_dvc())
        if self.held_out:
            header = ",".join(results.PREDICTIONS[:4]).encode()
            tables = cache.single_files(header)
            copies += [table for table in tables if self.name in _tasks_in(table)]
        return [*copies, *cache.strays(self.trace.is_in), *cache.files_of(going)]

    def frozen_outputs(self) -> list[Path]:
        """The outputs that hold some of the task, and would stay because their step is frozen."""
        outs = (out for stage in frozen_steps.frozen_with(self.step) for out in stage.outs())
        staying = (out for out in outs if not any(map(out.is_relative_to, self.folders)))
        return [out for out in staying if out.exists() and self.trace.is_in(out)]

    @cached_property
    def left_to_user(self) -> dict[Path, str]:
        """What `retire` names and does not remove, each with what it is."""
        found = dict(self._outputs_left)
        for path in (path for path in self._banks_by_hand if not is_bank(path)):
            if path.is_absolute():
                found[path] = "was a bank with its data, and may have been moved or unplugged"
        ours = [*map(Path, self._places), *(path.resolve() for path in self.outputs.noted())]
        for path in self._cache.added_by_user():
            if any(path.is_relative_to(place) or place.is_relative_to(path) for place in ours):
                found[path] = "has a copy in DVC's cache, until `dvc remove` and `dvc gc`"
        return {path: what for path, what in found.items() if path.resolve() not in self.left}

    def leftovers(self) -> list[str]:
        """A sentence on each thing that `retire` should have removed, as it now is on disk."""
        paths = [*self.files(doubtful=False), *self.cached_files(), *self.frozen_outputs()]
        for bank in self.banks:
            if self.trace.count_rows(bank) or self.trace.records_in(bank):
                paths.append(bank.root)
        found = (path for path in paths if not self._is_left(path))
        sentences = [f"{path} holds some of its data, and was not cleaned." for path in found]
        return [*sentences, *self.out_of_reach()]

    def out_of_reach(self) -> Iterator[str]:
        """What holds the task's data, or may, and is not ours to clean."""
        for path, identities in self._provenance.banks.items():
            if Path(path).is_absolute() and Path(path) not in self.left:
                found = next((b for b in self.banks if b.root == Path(path).resolve()), None)
                if not found or set(identities) - {found.identity(), *self.cleaned}:
                    yield (
                        f"The bank that the project used at {path} is not there. Plug it in, or "
                        f"if it has been destroyed, add `--leave {path}`."
                    )
        if Path(".git").resolve() not in self.left and (kept := self._in_git()):
            yield (
                f"Git has {len(kept):,} of the task's files, such as {kept[0]}. Take them out of "
                "its index and its history, as with `git filter-repo`, or add `--leave .git`."
            )

    @cached_property
    def git_paths(self) -> list[str]:
        """Where Git would have the task's tables, images and outputs, if it has them."""
        images = {row.image for row in self._rows}
        found = git.files_of_task(self._provenance.homes, self._places, images)
        outputs = [*self.outputs.noted(), *([PREDICTIONS] if self.held_out else [])]
        outputs += [path for path, what in self._outputs_left.items() if what != UNKNOWN]
        return sorted({*found, *map(Path.as_posix, outputs), *self.begun.get("git", ())})

    def _in_git(self) -> list[str]:
        """The task's files that Git has ever had. Images that no row names go by their folder."""
        homes, listed = self._provenance.homes, set(self.git_paths)
        tables = git.files_of_task(homes, self._places, ())
        folders = {PurePosixPath(table).parent for table in tables} - {PurePosixPath()}
        images_left = {row.image for row in self._rows_left[self.step.number - 1]}
        staying = git.files_of_task(homes, self._places, images_left) - listed

        def is_of_task(path: PurePosixPath) -> bool:
            if not listed.isdisjoint(map(str, (path, *path.parents))):
                return True
            return path.suffix.lower() in IMAGE_SUFFIXES and not folders.isdisjoint(path.parents)

        return sorted(p for p in git.paths_ever_added() - staying if is_of_task(PurePosixPath(p)))

    def prepared_rows(self) -> list[Row]:
        """The rows that go, of those that are in work/."""
        prepared = [s for s in self._splits if self.step.prepared.rows_file(s).exists()]
        return self.step.rows_with_unlabelled(prepared)

    @cached_property
    def _outputs_left(self) -> dict[Path, str]:
        return self.outputs.left_to_user(self.files())

    @cached_property
    def _rows(self) -> list[Row]:
        """The rows that go, as far as they are still known."""
        rows = self.prepared_rows()
        if self.step.task.retired:
            rows += traces.rows_in_folder(self.step, self._splits, self._provenance)
        return rows

    @cached_property
    def _rows_left(self) -> list[list[Row]]:
        return list(traces.rows_left(self.step, self._splits))

    def _has(self, folder: Path) -> bool:
        """Whether a folder has a stage's output that was made from the task's retired rows."""
        for file in folder.rglob(IMAGE_LIST):
            with suppress(DamageError):
                note = read_versioned(file, LIST_VERSION)
                if note.get("task") == self.name and note.get("split") in self._splits:
                    return True
        return self.trace.is_in(folder)

    def _is_left(self, path: Path) -> bool:
        return any(map(path.resolve().is_relative_to, self.left))


def _tasks_in(table: Path) -> set[str]:
    if not table.is_file():
        return set()
    with table.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return {unguarded(line.get("task") or "") for line in csv.DictReader(file)}
