"""Where a project keeps its files."""

from pathlib import Path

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


def own_teacher_file(name: str) -> Path:
    """A file in teachers/ may be named without its folder and its ending."""
    return OWN_TEACHERS / f"{name.removesuffix('.py')}.py"
