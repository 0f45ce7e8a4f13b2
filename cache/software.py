"""The releases of the software that decides a result, as they are recorded beside it."""

from contextlib import suppress
from functools import cache

Software = dict[str, str]
PACKAGES = ("logitbank", "torch", "transformers")


@cache
def software() -> Software:
    """The installed releases, read from the packages' metadata so that none is imported."""
    from importlib.metadata import PackageNotFoundError, version

    found = {}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def in_words(releases: Software) -> str:
    return ", ".join(f"{package} {version}" for package, version in releases.items())
