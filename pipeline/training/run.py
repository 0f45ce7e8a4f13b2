"""A run: one method and seed at one step. Finished runs are kept in the bank, by content."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.features import Features
from logitbank.cache.files import share
from logitbank.cache.keys import digest, file_digest
from logitbank.cache.matrix import matrix_digest
from logitbank.cache.values import Values
from logitbank.pipeline.runtime.workers import Workers, side_by_side
from logitbank.pipeline.settings import POOLING_KINDS
from logitbank.pipeline.students.checkpoint import WEIGHTS, Checkpoint
from logitbank.pipeline.students.own import OwnStudent
from logitbank.pipeline.training.inputs import RunInputs
from logitbank.pipeline.training.method import Method
from logitbank.pipeline.training.once import TrainedOnce
from logitbank.pipeline.versions import VERSIONS, raised

# In rows of training. With fewer, a process takes longer to start than it saves.
WORTH_PROCESSES = 30_000
# The most validation logits, over all epochs, that one run holds for another.
WATCHED_VALUES = 2**26
log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Run(RunInputs, TrainedOnce[Checkpoint]):
    """A method with its inputs. `key` is a digest of all that decides the student."""

    method: type[Method]
    result = Checkpoint

    @cached_property
    def key(self) -> str:
        teachers = [
            [list(targets.answers), matrix_digest(targets.logits, weights.tobytes())]
            for weights, targets in self.teachers
        ]
        teachers += [
            [[row.key for row in rehearsal.rows], matrix_digest(rehearsal.targets.logits)]
            for rehearsal in self.rehearsals.values()
        ]
        teachers += [[old.restyling.key] for old in self.rehearsals.values() if old.restyling]
        # These are in `training.rate` and in the loss already, at the steps where they count.
        options = self.options.model_dump(exclude={"rate_factor", "distill"})
        softening = [self.distill.temperature, self.distill.scale_by_temperature]
        softening += [True] if self.distill.all_answers else []
        text = [self.encoder["text"]["fingerprint"]] if "text" in self.encoder else []
        validation = [task.key for task in self.validation]
        pools = self.word_order and self.student.kind in POOLING_KINDS
        # Rows that the method has kept may have boxes where this step's have none.
        is_guided = self.has_boxes or (self.box_weight and not self.method.exemplar_free)
        boxes = [self.box_weight, [row.box for row in self.rows]] if is_guided else None
        return digest(
            {
                "code": self.method.code(),
                "run": [self.method.name, options, self.seed, self.step],
                "rows": [[row.key, row.answer] for row in self.rows],
                "encoder": [self.encoder["fingerprint"], list(self.feature_values), *text],
                "settings": [self.student.model_dump(), self.training.recipe],
                "parent": self.parent and [self.parent.recipe, self.parent.files],
                "loss": [self.alpha, teachers, softening if teachers else None],
                **(raised("row-gradients") if isinstance(self.student, OwnStudent) else {}),
                **(raised("pooling") if pools else {}),
                **({"validation": validation} if validation else {}),
                **({"by_frame": VERSIONS["by-frame"]} if self.by_frame else {}),
                **({"boxes": boxes, **raised("boxes")} if boxes else {}),
                **({"views": list(self.views)} if self.views else {}),
                **({"transfer": self.transfer.key} if self.transfer else {}),
            }
        )

    @property
    def shared_start(self) -> "Run | None":
        """The plain run whose weights this one takes, where it would train exactly alike."""
        return self._plain if not self.validation or self.method.answers_plainly() else None

    @property
    def watched_start(self) -> "Run | None":
        """The same for a run with its own validation curve, which it makes from that run's logits.

        Those are kept nowhere. So it trains that run itself, or its own epochs if it comes later.
        """
        if self.shared_start or not (self._plain and self.method.answers_from_logits()):
            return None
        rows = sum(len(task.rows) for task in self.validation)
        fits = rows * len(self.answers) * self.training.epochs <= WATCHED_VALUES
        return self._plain if fits and self.training.keep == "last" else None

    @property
    def _plain(self) -> "Run | None":
        if self.parent or self.method is Method or not self.method.starts_plainly:
            return None
        return replace(self, method=Method, options=Method.Options())

    @property
    def row_passes(self) -> int:
        """The rows times the epochs that it trains for, apart from any shared start."""
        return 0 if self.shared_start else len(self.rows) * self.training.epochs

    def finished(self, bank: Bank) -> Checkpoint:
        return Checkpoint(super().finished(bank).folder, self.student, self.parent)

    def train(self, out: Path, bank: Bank) -> dict[str, Any]:
        from logitbank.pipeline.runtime.device import device_name, on_the_cpu
        from logitbank.pipeline.training.trainer import train_student

        shared = self.shared_start
        start = shared.finished(bank) if shared else None
        logits: list[list[Values]] = []
        # That run's curve is not this one's, so a run that reports its epochs trains them itself.
        if (watched := self.watched_start) and not self.after_epoch:
            start = replace(watched, epoch_scores=logits).finished(bank)
            start = start if len(logits) == self.training.epochs else None
        first = shared or watched or self._without_transfer
        with on_the_cpu(self.is_small):
            inputs, device = self._with_transfer_labels(bank), device_name()
            unfinished = bank.unfinished(self.key)
            about = train_student(self.method, inputs, out, unfinished, start, logits)
        if start and file_digest(out / WEIGHTS) == start.files[WEIGHTS]:
            (out / WEIGHTS).unlink()
            share(start.file(WEIGHTS), out / WEIGHTS)
        return {
            "start": first.key if first else None,
            "method": self.method.name,
            "seed": self.seed,
            "step": self.step,
            "student": self.student.model_dump(),
            "features": self.encoder,
            "device": device,
            **about,
        }

    @property
    def _without_transfer(self) -> "Run | None":
        """The run whose student labels the transfer rows, if they have no teacher."""
        is_unlabelled = self.transfer and not self.transfer.teachers
        return replace(self, transfer=None, after_epoch=None) if is_unlabelled else None

    def _with_transfer_labels(self, bank: Bank) -> RunInputs:
        """These inputs, with the student's labels on transfer rows that have no teacher."""
        from logitbank.pipeline.training.trainer import student_targets

        if not (self.transfer and (untaught := self._without_transfer)):
            return self
        alone = untaught.finished(bank)
        answers = sorted({row.answer for row in self.rows})
        features = Features(self.transfer.features)
        labels = student_targets(alone, self.transfer.rows, features, answers)
        return replace(self, transfer=replace(self.transfer, teachers=[(1.0, labels)]))


def train_all(runs: Sequence[Run], bank: Bank, workers: Workers) -> None:
    """Train the runs that the bank lacks, longest first, so that the cores finish together."""
    jobs = _jobs(runs)
    long = [job[0].row_passes for job in jobs if job[0].row_passes]
    are_small = all(run.is_small for run in runs)
    cores = workers.cores_for(len(long), are_small) if sum(long) >= WORTH_PROCESSES else 1
    if cores > 1:
        log.info("Training on %d cores of the CPU", cores)
        side_by_side(partial(_finish, bank), jobs, cores)
    else:
        log.info("Training on %s", "the CPU" if are_small else workers.devices())
        list(workers.map(partial(_finish, bank), jobs))


def _jobs(runs: Sequence[Run]) -> list[list[Run]]:
    """A job for each run and each shared start, the longest first.

    Runs that share a watched start follow its watcher in one job, or they could train it first.
    """
    by_start = {start.key: [run] for run in runs if (start := run.watched_start)}
    watchers = {job[0].key for job in by_start.values()}
    starts, others = dict[str, list[Run]](), []
    for run in runs:
        start = run.shared_start
        if start and start.key in by_start:
            by_start[start.key].append(run)
        elif run.key not in watchers:
            starts |= {start.key: [start]} if start else {}
            others.append([run])
    return sorted([*by_start.values(), *starts.values(), *others], key=lambda j: -j[0].row_passes)


def _finish(bank: Bank, job: Sequence[Run]) -> None:
    for run in job:
        run.finished(bank)
