"""Where a project keeps its files."""

from collections.abc import Sequence
from pathlib import Path

from logitbank.pipeline.defaults import OWN_ENCODERS

PARAMS = Path("params.yaml")
GRAPH = Path("dvc.yaml")
LOCK = Path("dvc.lock")
WORK = Path("work")
INPUTS = WORK / "inputs"
OWN_METHODS = Path("methods")
OWN_TEACHERS = Path("teachers")
FROZEN = Path("frozen.json")
STOPPED = Path("stopped.json")
RETIREMENTS = Path("retirements.json")
# Out of Git, as it is about this machine, and out of work/, which may be deleted.
PROVENANCE = Path(".provenance")
RETIRING = PROVENANCE / "retiring.json"
RESULTS = Path("results")
# DVC does not watch these two, which `search` and `cross-validate` write.
SEARCH_LOG = RESULTS / "search.csv"
FOLDS = RESULTS / "folds"
DEMO = Path("data/demo")
# In each output that is derived from images. It lets `retire` find old versions in DVC's cache.
IMAGE_LIST = "images.json"


def own_files(name: str, folders: Sequence[Path] = (OWN_TEACHERS, OWN_ENCODERS)) -> list[Path]:
    """The files that a name may mean. One in these folders needs neither folder nor ending."""
    return [folder / f"{name.removesuffix('.py')}.py" for folder in folders]
