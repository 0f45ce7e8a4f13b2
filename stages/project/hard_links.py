"""Undoing the hard links to DVC's cache that release 0.2.0 turned on.

A linked file is only marked read-only, which does not stop root, so an edit also changed the
version that DVC keeps. DVC is imported late here, as every stage imports this module.
"""

import logging
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import linked_files
from logitbank.cache.keys import file_md5

# The `cache.type` that it wrote into .dvc/config. Any other type is the user's choice, and stays.
EARLIER_CACHE_TYPE = "hardlink,copy"
log = logging.getLogger(__name__)


def require_no_links() -> None:
    """Refuse hard links. A stage cannot turn them off, as DVC has read its settings by then."""
    if _links_are_on():
        raise LogitbankError(
            "An earlier release made DVC link files to its cache, where an edit can overwrite an "
            "old version. Run `logitbank write-dvc`, which undoes that, and then `dvc repro` again."
        )


def undo_links() -> None:
    """Give each of DVC's files its own bytes, also in a clone that pulled the mended settings."""
    from dvc.config import Config

    from logitbank.stages.project.dvc import repository

    if not Path(".dvc").is_dir():
        return
    turned_on = _links_are_on()
    if not turned_on and "hardlink" in Config(".dvc")["cache"].get("type", ()):
        return
    with repository() as repo:
        cache = repo.cache.local
        linked = [out for out in repo.index.outs if linked_files([Path(out.fs_path)])]
        if turned_on or linked:
            _rename_overwritten(Path(cache.path))
            for out in linked:
                out.unprotect()
                out.set_exec()
            # What is still linked has a name that DVC does not know, as a moved file has.
            for file in map(str, linked_files([Path(cache.path)])):
                cache.unprotect(file)
                cache.protect(file)
            log.info("DVC's files are no longer hard links to its cache, so they take more room.")
    if turned_on:
        with Config(".dvc").edit() as config:
            del config["cache"]["type"]


def _links_are_on() -> bool:
    from dvc.config import Config

    return Config(".dvc").read("repo")["cache"].get("type") == EARLIER_CACHE_TYPE


def _rename_overwritten(cache: Path) -> None:
    """File each edited version under its true digest, so that DVC cannot take it for the old."""
    for file in sorted(cache.glob(f"??/{30 * '[0-9a-f]'}")):
        named, actual = file.parent.name + file.name, file_md5(file)
        if actual != named:
            log.warning(
                "Warning: an edit has overwritten the version with the MD5 %s in DVC's cache. "
                "Only a remote or a backup can bring it back.",
                named,
            )
            place = cache / actual[:2] / actual[2:]
            place.parent.mkdir(exist_ok=True)
            file.replace(place)
            # A rename onto another link to the same file does nothing.
            file.unlink(missing_ok=True)
