"""Stores: a teacher's scores for a task, as a Zarr v3 group that checks itself."""

import json
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.artifact import Artifact
from logitbank.cache.bank import Bank
from logitbank.cache.errors import DamageError, LogitbankError, require_format
from logitbank.cache.files import (
    checked_names,
    checksums,
    damaged_files,
    publishing,
    read_json,
    require_checksum,
)
from logitbank.cache.keys import checked_key, digest, key_array
from logitbank.cache.partition import Partition
from logitbank.cache.selection import Cells, Selection
from logitbank.cache.shortlist import Shortlist, SparseCells
from logitbank.cache.software import Software
from logitbank.cache.values import Mask, Positions, Values, inverse, row_blocks

if TYPE_CHECKING:
    # Imported late: it takes longer than all else in a run that finds its store up to date.
    import zarr

FORMAT = "logitbank.store"
# A store is of version 1 unless it has a shortlist, whose infinities 0.1.0 would train on.
FORMAT_VERSION = 2
ROOT = "zarr.json"
CHUNK_CELLS = 2**20
# In a VLM's partition, the key of the row that has the number of tokens in each answer.
TOKEN_COUNTS = digest("token counts")
ATTRIBUTES = {"format_version", "fingerprint", "quantity", "files", "checksum"}


class Store(Artifact):
    """A published store. Each file is checked against its checksum before it is read."""

    noun, members = "a store", frozenset({ROOT, "row", "label", "logits", "loss", "floor"})

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        if not self.path.is_dir():
            raise LogitbankError(f"There is no store at {path}. Run the stage that writes it.")
        root = read_json(self.path / ROOT)
        attributes = root.get("attributes") if isinstance(root, dict) else None
        if not isinstance(attributes, dict) or attributes.get("format") != FORMAT:
            raise DamageError(self.path / ROOT, "does not describe a logitbank store")
        require_format(self.path, attributes.get("format_version"), FORMAT_VERSION)
        self.checksum: str = attributes.pop("checksum", "")
        if self.checksum != digest(root):
            raise DamageError(self.path / ROOT)
        self._files = checked_names(attributes["files"], self.path / ROOT)
        self.teacher: dict[str, Any] = attributes["teacher"]
        self.fingerprint = checked_key(attributes["fingerprint"], self.path / ROOT)
        self.software: list[Software] = attributes.get("software", [])
        # What the teacher gave: `loss` for a VLM, whose logits follow from it, else `logits`.
        self.quantity: str = attributes["quantity"]
        self.accuracy: float = attributes["accuracy"]
        self.tokens: dict[str, int] = attributes["tokens"]
        # `top` and `candidates`, if only some answers were scored. The others have an infinite V.
        self.shortlist: dict[str, Any] = attributes.get("shortlist", {})

    def __repr__(self) -> str:
        size = f"{len(self.keys):,} rows × {len(self.labels):,} answers"
        return f"<Store {self.path}: {size}, by {self.teacher['name']}>"

    @cached_property
    def keys(self) -> list[str]:
        return self._whole("row").tolist()

    @cached_property
    def labels(self) -> list[str]:
        return self._whole("label").tolist()

    @classmethod
    def is_at(cls, path: Path) -> bool:
        try:
            attributes = read_json(path / ROOT)["attributes"]
        except (DamageError, KeyError, TypeError, NotADirectoryError):
            return any(any(path.glob(file)) for file in (ROOT, f"*/{ROOT}", "*/c.0*"))
        # Damage may have altered one name. Another program's Zarr group lacks more.
        if len(ATTRIBUTES - set(attributes)) > 1:
            return False
        require_format(path, attributes.get("format_version"), FORMAT_VERSION)
        return True

    def problems(self) -> Iterator[DamageError]:
        return damaged_files(self.path, self._files)

    def add_to(self, bank: Bank, origin: str, only: Collection[str] | None = None) -> None:
        places = np.flatnonzero([only is None or key in only for key in self.keys])
        if not (keys := [self.keys[n] for n in places]):
            return
        partition = bank.partition(self.fingerprint)
        keep_token_counts(self.tokens, partition)
        if not self.shortlist:
            partition.adopt(keys, self.labels, self.whole_chunks(), origin, self.software)
            return
        cells = cache(lambda: self.sparse()[places])

        def candidates(rows: Positions) -> Mask:
            some = cells()[rows]
            is_scored = np.isfinite(some.spread(len(self.labels), np.inf))
            return is_scored | np.isfinite(some.floors)[:, None]

        def chunks() -> Iterator[tuple[list[str], SparseCells]]:
            yield keys, cells()

        has_candidates = "candidates" in self.shortlist
        wanted = Shortlist(self.shortlist.get("top"), candidates if has_candidates else None)
        partition.adopt(keys, self.labels, chunks(), origin, self.software, wanted)

    def cell_count(self) -> int:
        return self.sparse().size if self.shortlist else len(self.keys) * len(self.labels)

    def sparse(self) -> SparseCells:
        """The scored cells of a store that has a shortlist."""
        floors, height, parts = self._whole("floor"), self._array(self.quantity).chunks[0], []
        for number, start in enumerate(range(0, len(floors), height)):
            values = self._chunk(self.quantity, number)
            parts.append(SparseCells.of(values, np.isfinite(values), floors[start:][:height]))
        return SparseCells.joined(parts)

    def read(
        self, keys: Sequence[str], labels: Sequence[str] | None = None, array: str = "logits"
    ) -> Values:
        """`logits` or `loss` for these rows and labels, wherever they stand in the store."""
        labels = self.labels if labels is None else labels
        values = np.empty((len(keys), len(labels)), np.float32)
        for places, found in self.read_by_chunk(self.positions(keys), labels, array):
            values[places] = found
        return values

    def positions(self, keys: Sequence[str]) -> NDArray[np.intp]:
        stored, wanted = key_array(self.keys), key_array(keys)
        order = stored.argsort(kind="stable")
        rows = order[np.searchsorted(stored, wanted, sorter=order).clip(max=len(order) - 1)]
        if absent := int((stored[rows] != wanted).sum()):
            raise LogitbankError(
                f"{self.path} was made for other rows: it lacks {absent} of these {len(keys)}. "
                "Cache the teacher again for this task; only the missing rows are scored."
            )
        return rows

    def read_by_chunk(
        self, rows: NDArray[np.intp], labels: Sequence[str], array: str
    ) -> Iterator[tuple[NDArray[np.intp], Values]]:
        """For each chunk in turn: the places in `rows` of those that it has, and their values."""
        columns, height = self.columns(labels), self._array(array).chunks[0]
        order = np.argsort(rows // height, kind="stable")
        numbers, starts = np.unique(rows[order] // height, return_index=True)
        for number, places in zip(numbers, np.split(order, starts[1:]), strict=False):
            yield places, self._chunk(array, number)[rows[places] % height].take(columns, axis=1)

    def whole_chunks(self) -> Iterator[tuple[list[str], Values]]:
        """Row keys and the teacher's values, for each chunk that is undamaged."""
        height = self._array(self.quantity).chunks[0]
        for number, start in enumerate(range(0, len(self.keys), height)):
            try:
                values = self._chunk(self.quantity, number)
            except DamageError:
                continue
            yield self.keys[start : start + height], values

    def columns(self, labels: Sequence[str]) -> list[int]:
        column = {label: n for n, label in enumerate(self.labels)}
        if absent := [label for label in labels if label not in column]:
            raise LogitbankError(
                f"{self.path} was made for other answers: it lacks {absent[:5]}. "
                "Cache the teacher again with them; only the missing answers are scored."
            )
        return [column[label] for label in labels]

    def _require(self, name: str) -> None:
        require_checksum(self.path / name, self._files[name])

    def _array(self, name: str) -> "zarr.Array[Any]":
        import zarr

        if f"{name}/{ROOT}" not in self._files:
            raise LogitbankError(f"{self.path} has no `{name}`: only a VLM's store has a loss.")
        self._require(f"{name}/{ROOT}")
        return zarr.open_array(self.path / name, mode="r")

    def _whole(self, name: str) -> Any:
        for file in self._files:
            if file.startswith(f"{name}/"):
                self._require(file)
        return self._array(name)[:]

    def _chunk(self, name: str, number: int) -> Values:
        self._require(f"{name}/c.{number}.0")
        return np.asarray(self._array(name).blocks[int(number)])


def keep_token_counts(counts: Mapping[str, int], partition: Partition) -> None:
    if partition.select([TOKEN_COUNTS], list(counts)).misses():
        values = np.array([list(counts.values())], np.float32)
        partition.add([TOKEN_COUNTS], list(counts), values, origin="")


def write_store(path: Path, cells: Cells, about: Mapping[str, Any]) -> None:
    """Publish the cells a chunk at a time. The same cells always give the same bytes.

    `about` has the `teacher`, `fingerprint`, `quantity`, `accuracy` and `tokens` of a `Store`.
    """
    import zarr
    from zarr.codecs import Crc32cCodec, ZstdCodec

    quantity = about["quantity"]
    Store.require_room(path)
    rows, columns = len(cells.keys), len(cells.labels)
    blocks = row_blocks(rows, columns, CHUNK_CELLS)
    with publishing(path) as draft:
        group = zarr.create_group(draft)

        def create(name: str, dimensions: list[str], **layout: Any) -> "zarr.Array[Any]":
            return group.create_array(
                name,
                dimension_names=dimensions,
                # zstd alone lets most flipped bits through, and other readers skip our checksums.
                compressors=[ZstdCodec(level=1), Crc32cCodec()],
                chunk_key_encoding={"name": "default", "separator": "."},
                **layout,
            )

        for name, texts in (("row", cells.keys), ("label", cells.labels)):
            length = min(len(texts), 2**17)
            array = create(name, [name], shape=len(texts), chunks=(length,), dtype=str)
            for start in range(0, len(texts), length):
                array[start : start + length] = np.array(texts[start : start + length], object)

        # NaN, so that a lost chunk cannot pass for scores.
        layout = {"chunks": (blocks[0].stop, columns), "dtype": "float32", "fill_value": np.nan}
        arrays = {
            name: create(name, ["row", "label"], shape=(rows, columns), **layout)
            for name in sorted({quantity, "logits"})
        }
        floors = np.empty(rows, np.float32)
        for block in blocks:
            if isinstance(cells, Selection) and cells.shortlist:
                values, floors[block] = cells.known(np.r_[block]).shortlisted()
            else:
                values = cells.read(block.start, block.stop)
            for name, array in arrays.items():
                array[block] = values if name == quantity else inverse(values)
        more: dict[str, Any] = {"format_version": 1, "software": cells.software()}
        if cells.shortlist:
            create("floor", ["row"], shape=rows, **layout | {"chunks": (rows,)})[:] = floors
            more |= {"format_version": FORMAT_VERSION, "shortlist": cells.shortlist.settings}
        _seal(draft, {**about, **more})


def _seal(draft: Path, attributes: Mapping[str, Any]) -> None:
    import zarr

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        # xarray warns without consolidated metadata, and zarr warns with it.
        zarr.consolidate_metadata(draft)
    root = read_json(draft / ROOT)
    files = checksums(draft)
    del files[ROOT]
    root["attributes"] = {"format": FORMAT, **attributes, "files": files}
    root["attributes"]["checksum"] = digest(root)
    (draft / ROOT).write_text(json.dumps(root, indent=1, sort_keys=True))
