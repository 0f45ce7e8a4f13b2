"""The files of a pretrained model, and their digests. Found without importing torch."""

import fnmatch
import json
import logging
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from logitbank.cache.bank import Bank
from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import LogitbankError

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
# What transformers reads. A folder's other files, such as a run's results, change no score.
SETTINGS = (
    *("config.json", "*_config.json", "*.index.json", "chat_template.json", "*.jinja"),
    *("tokenizer.json", "tekken.json", "special_tokens_map.json", "added_tokens.json"),
    *("*.model", "*.tiktoken", "vocab.json", "vocab.txt", "merges.txt"),
)
SUBFOLDERS = ("qformer_tokenizer", "additional_chat_templates")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles:
    """A model by hub name or folder. A hub model's weights are fetched only to run it."""

    name: str
    revision: str | None
    config: dict[str, Any]
    digests: dict[str, str]

    @classmethod
    def find(cls, name: str, bank: Bank | None = None) -> Self:
        local = Path(name).expanduser()
        if local.is_dir():
            folder, revision, name = local.resolve(), None, str(local.resolve())
        else:
            name, _, pinned = name.partition("@")
            nested = [f"{place}/{pattern}" for place in SUBFOLDERS for pattern in SETTINGS]
            folder = _download(name, pinned or None, [*SETTINGS, *nested])
            revision = folder.name
        if not (folder / "config.json").is_file():
            raise LogitbankError(f"{name} has no config.json, so it is not a transformers model.")
        with bank.digests(folder) if bank else FileDigests(None) as known:
            digests = {
                file: known.of(folder / file)
                if (folder / file).exists()
                else _published_digest(name, revision, file)
                for file in _settings_files(folder) + _weights_files(folder)
            }
        return cls(name, revision, _read_json(folder / "config.json"), digests)

    @property
    def pinned_name(self) -> str:
        return "@".join(filter(None, [self.name, self.revision]))

    def fetch(self, bank: Bank | None = None, weights: bool = True) -> Path:
        """A folder on this machine with exactly the files that were fingerprinted."""
        folder = Path(self.name)
        wanted = {
            f: d for f, d in self.digests.items() if weights or not f.endswith(".safetensors")
        }
        if self.revision:
            folder = _download(self.name, self.revision, list(wanted))
        with bank.digests(folder) if bank else FileDigests(None) as known:
            for file, expected in wanted.items():
                if known.of(folder / file) != expected:
                    raise LogitbankError(
                        f"{folder / file} is not the file that this run started with. Run again; "
                        "on a cluster, give every worker the same model."
                    )
        return folder


def short_name(model: str) -> str:
    """A folder's whole path would tell a store's readers about the machine that made it."""
    folder = Path(model).expanduser()
    return (
        folder.resolve().name
        if folder.is_dir() or folder.is_absolute()
        else model.partition("@")[0]
    )


def _settings_files(folder: Path) -> list[str]:
    return sorted(
        path.relative_to(folder).as_posix()
        for place in (".", *SUBFOLDERS)
        for path in (folder / place).glob("[!.]*")
        if path.is_file() and any(fnmatch.fnmatch(path.name, pattern) for pattern in SETTINGS)
    )


def _weights_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS).exists() or not (folder / WEIGHTS_INDEX).exists():
        return [WEIGHTS]
    return sorted(set(_read_json(folder / WEIGHTS_INDEX)["weight_map"].values()))


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise LogitbankError(f"{path} is not JSON ({error}). Get the model again.") from None


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HTTPError
    from huggingface_hub.utils import disable_progress_bars

    download = partial(snapshot_download, name, revision=revision, allow_patterns=patterns)
    # Only weights take long enough to want a bar.
    with nullcontext() if any(".safetensors" in p for p in patterns) else disable_progress_bars():
        try:
            return Path(download())
        except (OSError, ValueError, HTTPError) as error:
            cause = str(error).strip().splitlines()[0]
        try:
            folder = Path(download(local_files_only=True))
        except (OSError, ValueError):
            raise LogitbankError(
                f"The model {name!r} is not a folder, and the Hugging Face hub did not give it "
                f"({cause}). Check its name, the network and your access."
            ) from None
    log.warning("Using the copy of %s downloaded earlier, as the hub failed: %s", name, cause)
    return folder


def _published_digest(name: str, revision: str | None, file: str) -> str:
    """The hub's ETag for a large file is its SHA-256, so a laptop need not download it."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HTTPError

    remedy = "Weights must be safetensors: pickled ones are never loaded."
    if revision is None:
        raise LogitbankError(f"{name} has no {file}. {remedy}")
    try:
        return str(get_hf_file_metadata(hf_hub_url(name, file, revision=revision)).etag)
    except (OSError, HTTPError):
        raise LogitbankError(
            f"The hub did not give {file} of {name}. Check the network. {remedy}"
        ) from None
