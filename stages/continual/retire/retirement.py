"""Letting a task's data go, making sure that it has gone, and recording that it has."""

from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_versioned, remove, size_of, write_sealed, write_versioned
from logitbank.cache.software import software
from logitbank.stages.continual.retire import frozen_steps, rollback
from logitbank.stages.continual.retire.remains import FORMAT_VERSION, Remains
from logitbank.stages.project import dvc
from logitbank.stages.project.layout import RETIREMENTS, RETIRING
from logitbank.stages.project.provenance import Provenance

RECORD_VERSION = 1
STUDENTS_REMEMBER = (
    "The students are not anonymous. In an earlier measurement on other data, a kept student told "
    "its 100 training images from 100 others with an AUC of 0.94 to 0.998, `ft` included. A later "
    "one, in docs/benchmarks.md, is about as high for `lmt-recall` and lower for `ft`. Guard them "
    "as you would the images."
)


class Retirement(Remains):
    """The removal of a task's remains. Nothing changes before `carry_out`.

    That starts by writing down what is to go, so that another attempt can finish it.
    """

    def require_ready(self, buffers_go: bool = False) -> None:
        """Refuse a project that is not ready. With `buffers_go`, replay buffers do not count."""
        if self.begun.get("task", self.name) != self.name:
            raise unfinished_retirement(self.begun["task"])
        frozen_steps.require_freezable(self.step)
        self._require_idle()
        if not buffers_go and (outs := self.frozen_outputs()):
            raise LogitbankError(
                f"{outs[0]} keeps rows of {self.name}. Take the method that keeps them out of "
                "`methods` in params.yaml, and run `dvc repro` first."
            )

    def carry_out(self) -> None:
        trace = self.trace
        begun = {"task": self.name, "held_out": self.held_out, "git": self.git_paths}
        begun |= {"keys": sorted(trace.keys), "origins": sorted(trace.origins)}
        begun["removed"] = self.begun.get("removed") or self._counts()
        with Provenance.editing(Path()) as provenance:
            provenance.add_image_sets(self.name, rollback.prepared_image_sets(self.step))
        write_sealed(RETIRING, begun | {"cleaned": self.cleaned}, FORMAT_VERSION)
        frozen = frozen_steps.freeze(self.step, self.extent)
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
            self.cleaned += [bank.identity() for bank in writable]
            write_sealed(RETIRING, begun | {"cleaned": self.cleaned}, FORMAT_VERSION)
            if left := self.leftovers():
                again = "Then run `logitbank retire` again. Until it succeeds, nothing else runs."
                raise LogitbankError(
                    "\n  ".join([f"{self.name} is not yet retired:", *left, again])
                )
        frozen_steps.keep_second_copies(frozen_steps.frozen_with(self.step))
        self._record(begun["removed"])
        self._forget_what_has_gone()
        rollback.note_retirements(frozen)
        remove(RETIRING)

    def what_stays(self) -> list[str]:
        held_out = (
            "Its validation and test rows, with their images' names, features and signatures."
        )
        return [
            "The students of every step, and what their methods keep, such as Fisher values.",
            "The counts of its answers, and the scores and predicted answers without their rows.",
            *([] if self.held_out else [held_out]),
            "What was made from any image that another task or split also uses.",
            "Its own folder of images and tables, DVC remotes, other clones, and backups.",
        ]

    def _counts(self) -> dict[str, int]:
        files, cached = self.files(), self.cached_files()
        roots = [bank.root for bank in self.banks]
        in_banks = [path for path in files if any(map(path.is_relative_to, roots))]
        rows = self.prepared_rows()
        return {
            "rows_of_the_task": len(rows),
            "images_of_the_task": len({row.image_key for row in rows}),
            "files_and_folders_in_the_project": len(files) - len(in_banks),
            "files_and_folders_in_banks": len(in_banks),
            "rows_of_scores_and_features_in_banks": sum(
                self.trace.count_rows(bank) for bank in self.banks if bank.writable
            ),
            "files_in_the_dvc_cache": len(cached),
            "bytes_of_those_files": sum(map(size_of, [*files, *cached])),
        }

    def _record(self, removed: object) -> None:
        """Add to retirements.json, which is in Git and so has no paths: one may name a patient."""
        entry = {
            "task": self.name,
            "date": now(),
            "retired": self.extent,
            "frozen_steps": frozen_steps.last_frozen(self.step),
            "banks_searched": len(self.banks),
            "removed": removed,
            "stays": self.what_stays(),
            "files_named_for_you_to_delete": len(self.left_to_user),
            "places_left_on_your_word": len(self.left),
            "risk": STUDENTS_REMEMBER,
            "software": software(),
        }
        write_versioned(RETIREMENTS, {"retirements": [*records(), entry]}, RECORD_VERSION)

    def _forget_what_has_gone(self) -> None:
        with Provenance.editing(Path()) as provenance:
            for key in self.outputs.digests:
                note = provenance.outputs[key]
                note["paths"] = [path for path in note["paths"] if Path(path).exists()]
            for path in (path for path in self.left if not path.exists()):
                provenance.banks_by_hand.pop(str(path), None)
            for path in self.left:
                provenance.banks.pop(str(path), None)
            for bank in (bank for bank in self.banks if bank.root in self.left):
                provenance.add_bank(bank, Path.cwd())

    def _require_idle(self) -> None:
        running = [copy for copy, runs in dvc.experiment_copies().items() if runs]
        for bank in self.banks:
            if not self.trace.origins.isdisjoint(bank.running()):
                running.append(bank.root)
        if running:
            raise LogitbankError(
                f"A stage or experiment is at work in {running[0]}, and could write the task's "
                "data again. Wait for it, or stop it."
            )


def records() -> list[dict[str, Any]]:
    """The entries of retirements.json, oldest first."""
    return (
        read_versioned(RETIREMENTS, RECORD_VERSION)["retirements"] if RETIREMENTS.exists() else []
    )


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def unfinished_retirement(task: str) -> LogitbankError:
    return LogitbankError(
        f"The task {task!r} is not wholly retired, and nothing else runs until it is. "
        "Run `logitbank retire` for it again."
    )
