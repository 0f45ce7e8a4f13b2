"""The files of a pretrained model, and their digests. Found without importing torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from logitbank.cache.digests import DigestMemo, FileDigests
from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime import hub
from logitbank.pipeline.runtime.model_folder import (
    ADAPTER_CONFIG,
    CONFIG,
    FULL_WEIGHTS,
    ONLY_SAFETENSORS,
    OPEN_CLIP,
    OPEN_CLIP_CONFIG,
    WEIGHTS,
    files_read,
    is_usual_setting,
    other_settings,
    read_settings,
    require_inside,
    settings_of,
    settings_patterns,
)

VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", ".model")


@dataclass(frozen=True)
class Location:
    """A model's own folder, or the one that a hub model's settings have been downloaded to."""

    name: str
    revision: str | None
    folder: Path

    @classmethod
    def find(cls, name: str) -> Self:
        if (local := Path(name).expanduser()).is_dir():
            return cls(str(local.resolve()), None, local.resolve())
        name, _, pinned = name.partition("@")
        folder = hub.download(name, pinned or None, settings_patterns())
        return cls(name, folder.name, folder)

    def has_only_adapter(self) -> bool:
        """Whether it has an adapter and no full weights. It may still have the base's config."""
        if not (self.folder / ADAPTER_CONFIG).is_file():
            return False
        if not (self.folder / CONFIG).is_file():
            return True
        if "transformers_weights" in read_settings(self.folder / CONFIG):
            return False
        if any((self.folder / file).exists() for file in FULL_WEIGHTS):
            return False
        return not (self.revision and hub.publishes(self.name, self.revision, WEIGHTS))


@dataclass(frozen=True)
class ModelFiles:
    """A model by hub name or folder. A hub model's weights are fetched only to run it."""

    name: str
    revision: str | None
    config: dict[str, Any]
    digests: dict[str, str]
    memo: DigestMemo | None = None
    other_settings: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # These may come from a checkpoint that someone else wrote.
        for file in [*self.digests, *filter(None, [self.revision])]:
            require_inside(file, self.name)

    @classmethod
    def find(cls, name: str, memo: DigestMemo | None = None) -> Self:
        return cls.at(Location.find(name), memo)

    @classmethod
    def at(cls, location: Location, memo: DigestMemo | None = None) -> Self:
        name, revision, folder = location.name, location.revision, location.folder
        config, digests = cls.config_at(location), {}
        with memo.digests(folder) if memo else FileDigests(None) as known:
            for file in cls.listing(folder):
                if (folder / file).exists():
                    digests[file] = known.of(folder / file)
                elif revision:
                    digests[file] = hub.published_digest(name, revision, file)
                else:
                    raise LogitbankError(f"{name} has no {file}. {ONLY_SAFETENSORS}")
        return cls(name, revision, config, digests, memo, other_settings(folder))

    @staticmethod
    def config_at(location: Location) -> dict[str, Any]:
        name, file = location.name, location.folder / CONFIG
        config = settings_of(location.folder)
        if config.get("model_type") == OPEN_CLIP and "vision_cfg" not in config.get(
            "model_cfg", {}
        ):
            raise LogitbankError(f"{name} describes no image tower in its {OPEN_CLIP_CONFIG}.")
        if not config.get("model_type"):
            lacks = f"model_type in its {CONFIG}" if file.is_file() else CONFIG
            raise LogitbankError(f"{name} has no {lacks}, so it is not a transformers model.")
        return config

    @staticmethod
    def listing(folder: Path) -> list[str]:
        return files_read(folder)

    @property
    def pinned_name(self) -> str:
        return "@".join(filter(None, [self.name, self.revision]))

    @property
    def has_vocabulary(self) -> bool:
        return any(name.endswith(VOCABULARIES) for name in self.digests)

    def matches(self, recorded: Mapping[str, str]) -> bool:
        """Whether it is the model of these digests. Version 0.1.0 left the rarer files out."""
        unlisted = self.digests.keys() - recorded.keys()
        return recorded.items() <= self.digests.items() and not any(map(is_usual_setting, unlisted))

    def fetch(self, weights: bool = True) -> Path:
        """A folder on this machine, from which only the files that were fingerprinted are read."""
        folder = Path(self.name)
        wanted = {
            f: d for f, d in self.digests.items() if weights or not f.endswith(".safetensors")
        }
        if self.revision:
            folder = hub.download(self.name, self.revision, list(wanted))
        with self.memo.digests(folder) if self.memo else FileDigests(None) as known:
            changed = [
                file
                for file, expected in wanted.items()
                if not (folder / file).is_file() or known.of(folder / file) != expected
            ]
        changed += [file for file in self.listing(folder) if file not in self.digests]
        if changed := [
            file for file in changed if not (self.revision and hub.is_never_loaded(file))
        ]:
            raise LogitbankError(
                f"{folder / changed[0]} is not the file that this run started with. Run again; "
                "on a cluster, give every worker the same model."
            )
        return folder


def short_name(model: str) -> str:
    """The model's name without its revision or its path, which would tell of the machine."""
    folder = Path(model).expanduser()
    return (
        folder.resolve().name
        if folder.is_dir() or folder.is_absolute()
        else model.partition("@")[0]
    )
