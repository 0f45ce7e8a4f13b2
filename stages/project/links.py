"""Outputs that are hard links to DVC's cache."""

import hashlib
import logging
from pathlib import Path

from logitbank.cache.digests import DigestMemo

log = logging.getLogger(__name__)


def link_outputs_to_cache(root: Path = Path()) -> None:
    """So that an output takes its room once. The user's own choice of `cache.type` stands."""
    from dvc.config import Config

    config = Config(str(root / ".dvc"))
    if (root / ".dvc").is_dir() and "type" not in config["cache"]:
        with config.edit() as own:
            own["cache"]["type"] = "hardlink,copy"


def drop_damaged_from_cache(files: list[Path], memo: DigestMemo) -> None:
    """Damage to a linked output is damage to DVC's copy, which DVC would keep, restore and push."""
    from dvc.config import Config

    cache = Path(Config(".dvc")["cache"].get("dir") or ".dvc/cache") / "files" / "md5"
    doubtful: dict[int, Path] = {}
    with memo.digests(cache) as digests:
        for file in files:
            md5 = digests.remembered(file, _md5, "md5")
            if not ((own := cache / md5[:2] / md5[2:]).exists() and own.samefile(file)):
                doubtful[file.stat().st_ino] = file
    for cached in cache.glob("*/*") if doubtful else ():
        if (damaged := doubtful.get(cached.stat().st_ino)) and cached.samefile(damaged):
            log.warning("Warning: %s was altered, so its copy in DVC's cache is dropped", damaged)
            cached.unlink()


def _md5(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
