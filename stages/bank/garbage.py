"""Finding what in a bank no project uses."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from logitbank.cache.bank import Bank, project_home
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.files import abandoned_in, remove, size_of
from logitbank.cache.partition import Partition
from logitbank.cache.shard import Shard
from logitbank.cache.store import TOKEN_COUNTS
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import scan_task
from logitbank.pipeline.scoring.fill import PROBE_KEY
from logitbank.stages.kinds import read_project
from logitbank.stages.project.layout import PARAMS
from logitbank.stages.project.stage import BankingStage, Usage

# An interrupted run has published nothing, so only its age tells whether it will be resumed.
RECENT_RUN_SECONDS = 7 * 24 * 3600


class Garbage:
    """The shards, students and leftovers that none of these projects needs."""

    def __init__(self, bank: Bank, projects: list[Path], leased: set[str]) -> None:
        """`leased` has the teachers and runs that running stages are using."""
        self._bank, self._usages = bank, [_usage(root, bank) for root in projects]
        whole = leased.union(*(usage.whole for usage in self._usages))
        self._partitions = [p for p in bank.partitions() if p.folder.name not in whole]
        self._shards = {shard.path: shard for p in self._partitions for shard in self._unused(p)}
        self.runs = [run for run in bank.kept("runs") if run.name not in whole]
        long_ago = time.time() - RECENT_RUN_SECONDS
        unfinished = [run for run in bank.kept("unfinished") if run.name not in leased]
        self.leftovers = [
            *(run for run in unfinished if run.stat().st_mtime < long_ago),
            *abandoned_in(bank.root),
        ]

    def sizes(self) -> dict[str, tuple[int, int]]:
        """The count and the bytes of each kind."""
        kinds = {"shards": [*self._shards], "students": self.runs, "leftovers": self.leftovers}
        return {kind: (len(paths), sum(map(size_of, paths))) for kind, paths in kinds.items()}

    def teacher_time(self) -> tuple[float, int]:
        """The seconds that the shards took to score, and the cells whose time is not known."""
        shards = [shard for shard in self._shards.values() if shard.origin]
        untimed = [shard for shard in shards if shard.seconds is None]
        cells = sum(shard.cell_count for shard in untimed)
        return sum(shard.seconds or 0 for shard in shards), cells

    def free(self) -> None:
        for partition in self._partitions:
            partition.discard(lambda shard: np.full(len(shard.keys), shard.path in self._shards))
            if partition.has_many_shards():
                partition.compact()
        for path in [*self.runs, *self.leftovers]:
            remove(path)

    def _unused(self, partition: Partition) -> list[Shard]:
        wanted = [usage.rows for usage in self._usages if partition.folder.name in usage.teachers]
        if wanted:
            wanted.append({TOKEN_COUNTS, PROBE_KEY})
        return [
            shard
            for shard in partition.shards()
            if all(rows.isdisjoint(shard.keys.astype(str).tolist()) for rows in wanted)
        ]


def projects_on(bank: Bank) -> list[Path]:
    try:
        projects = bank.register.projects(strictly=True)
    except DamageError as problem:
        raise LogitbankError(
            f"{problem.finding}, so one of the bank's projects is unknown, and nothing is freed. "
            "Run `logitbank survey` in each of them, or delete that file."
        ) from None
    if not projects:
        raise LogitbankError(
            f"No project has run on {bank.root}, so nothing tells what is in use. "
            "Run `dvc repro` in a project, or delete the folder to free all of it."
        )
    return sorted(projects)


def _usage(root: Path, bank: Bank) -> Usage:
    """What a project needs of the bank, by its params.yaml and tasks. Its code is not run."""
    try:
        usage = Usage(bank)
        if (root / PARAMS).exists():
            for stage in read_project(root, bank).stages:
                if isinstance(stage, BankingStage):
                    stage.keep(usage)
        elif (used := bank.register.used(root)) is not None:
            # It may have moved, or be on a disk that is unplugged.
            usage.whole = used
        else:
            raise LogitbankError(
                "It is not there. If it has moved, run `logitbank gc` in it first."
            )
    except (LogitbankError, OSError) as error:
        raise LogitbankError(
            f"Nothing is freed, as what the project {root} needs cannot be told. {error}\n"
            f"If nothing at that path needs the bank, add `--forget {root}`."
        ) from None
    if usage.lacks_rows:
        usage.whole |= usage.teachers
    return usage


def rows_of_others(bank: Bank) -> Iterator[Row]:
    """The rows of the bank's other projects, as far as their tasks can be read."""
    for root in set(bank.register.projects()) - {project_home().resolve()}:
        with suppress(LogitbankError, OSError):
            project = read_project(root, bank)
            for task in project.params.tasks:
                yield from scan_task(project.locate(task.path)).with_unlabelled
