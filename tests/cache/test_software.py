"""What is kept names the releases that made it."""

from importlib.metadata import version
from pathlib import Path

from projects import rerun

from logitbank.cache.features import Features
from logitbank.cache.files import remove
from logitbank.cache.store import Store
from logitbank.pipeline.students.checkpoint import Checkpoint

STUDENT = Path("work/step-1/models/ft/seed-0")


def test_what_is_written_names_its_software_also_through_a_new_bank(project, capsys, monkeypatch):
    releases = {name: version(name) for name in ("logitbank", "torch", "transformers")}
    assert Checkpoint(STUDENT).about["software"] == releases
    remove(Path(".logitbank"))
    monkeypatch.setattr("logitbank.cache.partition.software", lambda: {"torch": "a later one"})
    assert rerun(capsys) == (0, [0, 0, 0])
    assert Store("work/step-2/train/vlm/scores.zarr").software == [releases]
    assert Features("work/step-2/train/features/features.h5").software == [releases]
