"""One suite for every artifact: it checks itself, guards its path, and can join a bank."""

import shutil
from pathlib import Path

import pytest
from helpers import DAMAGE, REPOSITORY, contents, files_in, flip_bit

from logitbank.cache.artifact import TrainedModel
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.features import LABELS, Features
from logitbank.cache.store import Store
from logitbank.pipeline.lvlm.grounding.checkpoint import GroundingCheckpoint
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.vlm.adapters.adapter import BASE, Adapter

FIXTURES = REPOSITORY / "tests/fixtures/v1"
PLACES = {
    Store: "store.zarr",
    Features: "features.h5",
    Checkpoint: "student",
    Adapter: "grounding/adapter",
    GroundingCheckpoint: "grounding",
}


@pytest.fixture(params=PLACES)
def kind(request):
    return request.param


@pytest.fixture
def path(kind, tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "copy") / PLACES[kind]


def own_files(kind, path):
    """A grounding model's adapter is an artifact of its own, and an adapter's base is editable."""
    if issubclass(kind, TrainedModel):
        return [file for file in sorted(path.iterdir()) if file.is_file() and file.name != BASE]
    return files_in(path) or [path]


def is_banked(artifact, bank):
    if isinstance(artifact, TrainedModel):
        return bool(artifact.whole(bank.run(artifact.run)))
    labels = artifact.labels if isinstance(artifact, Store) else LABELS
    return not bank.partition(artifact.fingerprint).select(artifact.keys, labels).misses()


def test_it_knows_its_own_kind_from_the_others_and_from_nothing(kind):
    assert [other for other, place in PLACES.items() if kind.is_at(FIXTURES / place)] == [kind]
    assert not kind.is_at(Path("absent")) and kind.whole(Path("absent")) is None


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_to_any_of_its_files_is_named(kind, path, damage):
    for file in own_files(kind, path):
        assert kind.whole(path)
        whole = file.read_bytes()
        damage(file)
        with pytest.raises(DamageError, match=file.name):
            kind(path).verify()
        assert kind.whole(path) is None
        assert kind.is_at(path) or not file.exists()
        file.write_bytes(whole)


def test_a_bank_adopts_it_once(kind, path, bank):
    assert not is_banked(kind(path), bank)
    kind.adopt(path, bank, "origin")
    assert is_banked(kind(path), bank)
    before = contents(bank.root)
    kind.adopt(path, bank, "origin")
    assert contents(bank.root) == before


def test_a_bank_adopts_no_damaged_values(kind, path, bank):
    whole = kind(path)
    for file in own_files(kind, path):
        if file.suffix != ".json" and file.parent.name not in ("row", "label"):
            flip_bit(file)
    kind.adopt(path, bank, "origin")
    assert not is_banked(whole, bank) and not bank.kept("runs")


def test_it_may_take_a_free_path_or_replace_its_own_kind(kind, path):
    kind.require_room(Path("absent"))
    kind.require_room(path)


def test_it_may_replace_nothing_else(kind, path):
    Path("thesis.tex").write_text("mine")
    others = [Path("thesis.tex"), *(FIXTURES / PLACES[k] for k in PLACES if k is not kind)]
    if path.is_dir():
        others.append(Path(shutil.copy("thesis.tex", path)).parent)
    for other in others:
        with pytest.raises(LogitbankError, match=f"not {kind.noun}"):
            kind.require_room(other)
