"""What we ask of DVC itself, in the project of the current folder."""

import json
from collections.abc import Sequence
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.repo import Repo

from logitbank.cache.errors import LogitbankError
from logitbank.stages.project.layout import IMAGE_LIST
from logitbank.stages.project.step import Step


def out_of_date(stages: Sequence[str]) -> list[str]:
    try:
        with Repo() as repo:
            return list(repo.status(targets=list(stages)))
    except DvcException as error:
        raise LogitbankError(f"DVC cannot tell what is finished: {error}") from None


def derived_from(step: Step, splits: Sequence[str], keys: set[str]) -> list[Path]:
    """The cached files of every version of every output that was made from these splits.

    Files that a current output also has are left.
    """
    going = [step.folder / split for split in splits]
    with Repo() as repo:
        objects = Path(repo.cache.local.path)
        staying = {
            out.hash_info.value
            for out in repo.index.outs
            if not any(Path(out.fs_path).is_relative_to(folder.resolve()) for folder in going)
        }

    def is_derived(image_list: Path) -> bool:
        try:
            made_from = json.loads(image_list.read_bytes())
            named = made_from["task"] == step.task.name and made_from["split"] in splits
            # In a cache that projects share, a task's name may be another's too.
            return (named and objects.is_relative_to(Path.cwd())) or not keys.isdisjoint(
                made_from["images"]
            )
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            # Not one of our lists: the user's own outputs share this cache.
            return False

    def path_of(md5: str) -> Path:
        return objects / md5[:2] / md5[2:]

    doomed: set[Path] = set()
    needed = {path_of(md5) for md5 in staying if md5}
    listings = []
    for listing in objects.glob("*/*.dir"):
        files = {
            entry["relpath"]: path_of(entry["md5"]) for entry in json.loads(listing.read_bytes())
        }
        images = files.get(IMAGE_LIST)
        if listing not in needed and images and is_derived(images):
            doomed.update(files.values())
            listings += [images, listing]
        else:
            needed.update(files.values())
    # The lists go last, so that a second attempt finds what an interrupted one left.
    ordered = [*sorted(doomed.difference(listings)), *dict.fromkeys(listings)]
    return [path for path in ordered if path not in needed and path.exists()]
