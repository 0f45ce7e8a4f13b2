"""Letting a task's data go, and making sure that it has gone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from logitbank.cache.bank import Bank, is_bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import abandoned_in, read_sealed, remove, write_sealed
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import origin
from logitbank.stages.continual import freezing
from logitbank.stages.continual.step import RETIRED_SPLITS, Step, steps_of
from logitbank.stages.continual.task_keys import buffered_images, known_keys, live_keys
from logitbank.stages.continual.traces import Trace
from logitbank.stages.project import dvc_cache, git
from logitbank.stages.project.layout import PROVENANCE, RESULTS, RETIRING, WORK
from logitbank.stages.project.provenance import Provenance

FORMAT_VERSION = 1


class Retirement:
    """Of some splits of one task. Nothing changes before `carry_out`.

    That starts by writing down what is to go, so that another attempt can finish it.
    """

    def __init__(
        self,
        step: Step,
        held_out: bool,
        left: Sequence[Path],
        rows_of_others: Callable[[Bank], Iterable[Row]],
    ) -> None:
        """`left` has the banks and repositories that the user answers for."""
        self.step, self._rows_of_others, bank = step, rows_of_others, step.project.bank
        self._begun = read_sealed(RETIRING, FORMAT_VERSION) if RETIRING.exists() else {}
        if self._begun.get("task", step.task.name) != step.task.name:
            raise unfinished_retirement(self._begun["task"])
        self.held_out = held_out or step.task.retired == "all" or bool(self._begun.get("held_out"))
        self._extent = "all" if self.held_out else "training"
        self._splits = RETIRED_SPLITS[self._extent]
        # The identities of the banks that an earlier attempt has cleaned.
        self._cleaned: list[str | None] = self._begun.get("cleaned", [])
        self._provenance, self._left = Provenance.of(Path()), {path.resolve() for path in left}
        self.banks = [
            bank if Path(path).resolve() == bank.root else Bank(path)
            for path in self._provenance.banks
            if is_bank(Path(path))
        ]
        freezing.require_freezable(step)
        self._cache = dvc_cache.DvcCache()
        self._places = self._provenance.places(step.task.name, step.task.path)
        self._require_idle()
        going = [step.folder / split for split in self._splits]
        for out in (out for stage in freezing.frozen_with(step) for out in stage.outs()):
            if out.exists() and not any(map(out.is_relative_to, going)) and self.trace.is_in(out):
                raise LogitbankError(
                    f"{out} keeps rows of {step.task.name}. Take the method that keeps them out of "
                    "`methods` in params.yaml, and run `dvc repro` first."
                )

    @cached_property
    def trace(self) -> Trace:
        origins = {origin(Path(f), split) for f in self._places for split in (*self._splits, "all")}
        origins.update(self._begun.get("origins", ()))
        keys = {*self._begun.get("keys", ()), *known_keys(self.step, self._splits, self._cache)}
        if self.step.task.retired:
            keys.update(buffered_images(self.step, self._cache, self.banks))
        live = set(live_keys(self.step, self._splits))
        # Another project may have had other images in a folder where this task once was.
        for row in (row for bank in self.banks for row in self._rows_of_others(bank)):
            if row.image_key not in keys:
                live.update(row.bank_keys)
        start = Trace(frozenset(origins), frozenset(keys), frozenset(live))
        return start.followed_through(self.banks)

    def files(self) -> list[Path]:
        """In the banks and in the project, but for DVC's cache."""
        found = [path for bank in self.banks for path in self.trace.files_in(bank)]
        found += [*dvc_cache.experiment_copies(), *self._files_in_project()]
        return [path for path in dict.fromkeys(found) if path.exists()]

    def cached_files(self) -> list[Path]:
        cache, going = self._cache, []
        own_folders = [(self.step.folder / split).resolve() for split in self._splits]
        for output in cache.outputs:
            at = output.current_at
            stays = at and not any(map(at.is_relative_to, own_folders))
            is_named = cache.is_of(output, self.step.task.name, self._splits)
            if (is_named and not stays) or not self.trace.keys.isdisjoint(output.images):
                going.append(output)
        return [*cache.strays(self.trace.is_in), *cache.files_of(going)]

    def out_of_reach(self) -> Iterator[str]:
        """What holds the task's data, or may, and is not ours to clean."""
        for path, identities in self._provenance.banks.items():
            if Path(path).is_absolute() and Path(path) not in self._left:
                found = next((b for b in self.banks if b.root == Path(path).resolve()), None)
                if not found or set(identities) - {found.identity(), *self._cleaned}:
                    yield (
                        f"The bank that the project used at {path} is not there. Plug it in, or "
                        f"if it has been destroyed, add `--leave {path}`."
                    )
        if Path(".git").resolve() not in self._left and (kept := self._in_git()):
            yield (
                f"Git has {len(kept):,} of the task's files, such as {kept[0]}. Take them out of "
                "its index and its history, as with `git filter-repo`, or add `--leave .git`."
            )

    def carry_out(self) -> None:
        trace = self.trace
        begun = {"task": self.step.task.name, "held_out": self.held_out, "git": self._git_paths}
        begun |= {"keys": sorted(trace.keys), "origins": sorted(trace.origins)}
        write_sealed(RETIRING, begun | {"cleaned": self._cleaned}, FORMAT_VERSION)
        freezing.freeze(self.step, self._extent)
        writable = [bank for bank in self.banks if bank.writable]
        read_only = [bank.root for bank in self.banks if not bank.writable]
        with ExitStack() as held:
            for bank in writable:
                held.enter_context(bank.lease.freeing())
            self._require_idle()
            for partition in (partition for bank in writable for partition in bank.partitions()):
                partition.discard(trace.rows_of)
            for path in [*self.cached_files(), *self.files()]:
                if not any(map(path.is_relative_to, read_only)):
                    remove(path)
            for bank in writable:
                for record in trace.records_in(bank):
                    bank.origins.forget(record, trace.keys)
            self._cleaned += [bank.identity() for bank in writable]
            write_sealed(RETIRING, begun | {"cleaned": self._cleaned}, FORMAT_VERSION)
            self._require_nothing_left()
        freezing.keep_second_copies(freezing.frozen_with(self.step))
        with Provenance.editing(Path()) as provenance:
            provenance.retired[self.step.task.name] = self._extent
            for path in self._left:
                provenance.banks.pop(str(path), None)
            for bank in (bank for bank in self.banks if bank.root in self._left):
                provenance.add_bank(bank, Path.cwd())
        remove(RETIRING)

    def _require_nothing_left(self) -> None:
        """Everything is looked for again, as it now is on disk."""
        paths = [*self.files(), *self.cached_files()]
        for bank in self.banks:
            if self.trace.count_rows(bank) or self.trace.records_in(bank):
                paths.append(bank.root)
        left = [
            f"{path} holds some of its data, and was not cleaned."
            for path in paths
            if not any(map(path.resolve().is_relative_to, self._left))
        ]
        if left := [*left, *self.out_of_reach()]:
            name = self.step.task.name
            again = "Then run `logitbank retire` again. Until it succeeds, nothing else runs."
            raise LogitbankError("\n  ".join([f"{name} is not yet retired:", *left, again]))

    def _require_idle(self) -> None:
        running = [copy for copy, runs in dvc_cache.experiment_copies().items() if runs]
        for bank in self.banks:
            if not self.trace.origins.isdisjoint(bank.running()):
                running.append(bank.root)
        if running:
            raise LogitbankError(
                f"A stage or experiment is at work in {running[0]}, and could write the task's "
                "data again. Wait for it, or stop it."
            )

    def _files_in_project(self) -> Iterator[Path]:
        steps = steps_of(self.step.project)
        for folder in (WORK, RESULTS, PROVENANCE):
            yield from abandoned_in(folder)
        if self.held_out:
            yield RESULTS / "predictions.csv"
        # What steps left behind that params.yaml no longer has may be this task's.
        yield from sorted(set(WORK.glob("step-*")) - {step.folder for step in steps})
        for later in steps[freezing.last_frozen(self.step) :]:
            yield from filter(self.trace.is_in, sorted(later.folder.glob("*/")))
        yield from (self.step.folder / split for split in self._splits)

    @cached_property
    def _git_paths(self) -> list[str]:
        """Where Git would have the task's table and images, if it has them."""
        prepared = [s for s in self._splits if self.step.prepared.rows_file(s).exists()]
        images = {row.image for row in self.step.rows_with_unlabelled(prepared)}
        found = git.files_of_task(self._provenance.homes, self._places, images)
        return sorted({*found, *self._begun.get("git", ())})

    def _in_git(self) -> list[str]:
        return sorted(git.paths_ever_added().intersection(self._git_paths))


def unfinished_retirement(task: str) -> LogitbankError:
    return LogitbankError(
        f"The task {task!r} is not wholly retired, and nothing else runs until it is. "
        "Run `logitbank retire` for it again."
    )
