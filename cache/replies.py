"""Language models' replies in the bank, so that each is asked for only once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logitbank.cache.errors import DamageError, ReadOnlyError
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import KEY
from logitbank.cache.software import Software, software
from logitbank.cache.values import Reply

FORMAT_VERSION = 2
# Its `replies` by entry, those that were `cut_off`, the `origins` that asked, and the `software`.
Record = dict[str, Any]


@dataclass(frozen=True)
class Address:
    """Where a reply is kept. Those about one frame can share a record, which is one file."""

    record: str
    entry: str = ""
    origins: frozenset[str] = frozenset()


class Replies:
    """A folder of records, each of which holds one or more replies."""

    def __init__(self, folder: Path, writable: bool = True) -> None:
        self._folder, self._writable = folder, writable
        self._used: dict[str, Record] = {}

    def find(self, addresses: Sequence[Address]) -> list[Reply | None]:
        records = {key: self._read(key) for key in {address.record for address in addresses}}
        return [_reply_in(records[address.record], address.entry) for address in addresses]

    def once(
        self,
        addresses: Sequence[Address],
        generate: Callable[[list[int]], Iterable[Reply]],
        is_usable: Callable[[Reply], bool] = lambda _: True,
    ) -> list[Reply]:
        """Each address's reply. `generate` is given the positions of those that are missing.

        A reply that is not usable is returned but not kept, so the next run asks for it again.
        """
        found = enumerate(self.find(addresses))
        replies = {n: reply for n, reply in found if reply and is_usable(reply)}
        if missing := [n for n in range(len(addresses)) if n not in replies]:
            if not self._writable:
                raise ReadOnlyError(self._folder)
            replies.update(zip(missing, generate(missing), strict=True))
        by_record: dict[str, list[tuple[Address, Reply]]] = {}
        for n, reply in replies.items():
            if is_usable(reply):
                by_record.setdefault(addresses[n].record, []).append((addresses[n], reply))
        for key, kept in by_record.items():
            self._used[key] = self._keep(key, kept, software())
        return [replies[n] for n in range(len(addresses))]

    def adopt(self, file: Path) -> None:
        """Bank the new replies in a file that `exported_to` wrote, as after a `dvc pull`."""
        with suppress(DamageError):
            for key, record in read_sealed(file, FORMAT_VERSION)["records"].items():
                if KEY.fullmatch(key) and self._writable:
                    theirs, ours = _upgraded(record), self._read(key)
                    new = theirs["replies"].keys() - ours["replies"].keys()
                    origins = frozenset(theirs["origins"])
                    replies = [(Address(key, e, origins), _reply_at(theirs, e)) for e in new]
                    self._keep(key, replies, theirs["software"])

    @contextmanager
    def exported_to(self, file: Path) -> Iterator[None]:
        """Bank the file's replies, and after the block rewrite it with those that were used."""
        self.adopt(file)
        self._used = {}
        yield
        write_sealed(file, {"records": dict(sorted(self._used.items()))}, FORMAT_VERSION)

    def _read(self, key: str) -> Record:
        """The record of this key, which has no replies if it is absent or damaged."""
        with suppress(DamageError):
            return _upgraded(read_sealed(self._folder / f"{key}.json", FORMAT_VERSION))
        return _upgraded({"replies": {}, "origins": []})

    def _keep(
        self, key: str, replies: Sequence[tuple[Address, Reply]], made_with: Software | None
    ) -> Record:
        before = self._read(key)
        texts = before["replies"] | {address.entry: reply.text for address, reply in replies}
        cut_off = set(before["cut_off"]) - {address.entry for address, _ in replies}
        cut_off.update(address.entry for address, reply in replies if not reply.ended)
        origins = set(before["origins"]).union(*(address.origins for address, _ in replies))
        record = {
            "replies": dict(sorted(texts.items())),
            "cut_off": sorted(cut_off),
            "origins": sorted(origins),
            "software": before["software"] if texts == before["replies"] else made_with,
        }
        if record != before and self._writable:
            # The folder may hold a million records. `gc` and `retire` remove what a kill leaves.
            write_sealed(self._folder / f"{key}.json", record, FORMAT_VERSION, sweeps=False)
        return record


def _reply_in(record: Record, entry: str) -> Reply | None:
    return _reply_at(record, entry) if entry in record["replies"] else None


def _reply_at(record: Record, entry: str) -> Reply:
    return Reply(record["replies"][entry], entry not in record["cut_off"])


def _upgraded(record: Record) -> Record:
    """The record in today's format. Version 1 kept a client's one reply as `text` and `ended`."""
    if "text" in record:
        record = record | {"replies": {"": record["text"]}}
        record["cut_off"] = [] if record["ended"] else [""]
    return {
        "replies": record["replies"],
        "cut_off": record.get("cut_off", []),
        "origins": sorted(record["origins"]),
        "software": record.get("software"),
    }
