"""The Hugging Face hub, and its cache on this machine."""

import logging
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.model_folder import (
    ADAPTER_CONFIG,
    CONFIG,
    ONLY_SAFETENSORS,
    OPEN_CLIP_CONFIG,
)

COMMIT_SECONDS = 10
# A downloaded copy has one of these.
CONFIGS = (CONFIG, ADAPTER_CONFIG, OPEN_CLIP_CONFIG)
# They are named like settings, but `from_pretrained` does not fetch them, and nothing reads them.
NEVER_LOADED = [
    *("*.bin.index*.json", "*.h5.index.json", "*.msgpack.index.json"),
    *("onnx/*", "openvino/*", "coreml/*", "data_config.json"),
]
log = logging.getLogger(__name__)


def current_commit(model: str) -> str | None:
    """The commit of `name` or `name@revision` on the hub, or else of the downloaded copy."""
    from huggingface_hub import model_info, try_to_load_from_cache
    from huggingface_hub.errors import HTTPError

    name, _, revision = model.partition("@")
    try:
        return model_info(name, revision=revision or None, timeout=COMMIT_SECONDS).sha
    except (OSError, HTTPError):
        for file in CONFIGS:
            found = try_to_load_from_cache(name, file, revision=revision or None)
            if isinstance(found, str):
                return Path(found).parent.name
        return None
    except ValueError:
        return None


def snapshots(name: str) -> list[Path]:
    """The folder of each commit of this model that has been downloaded."""
    from huggingface_hub import constants

    cached = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
    return sorted(cached.glob("snapshots/*"))


def download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import HTTPError
    from huggingface_hub.utils import tqdm

    class NoBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    # Only weights that are not here yet take long enough to want a bar.
    weights = [pattern for pattern in patterns if pattern.endswith(".safetensors")]
    is_quick = all(try_to_load_from_cache(name, file, revision=revision) for file in weights)
    bar = NoBar if is_quick else None
    fetch = partial(
        snapshot_download, name, revision=revision, allow_patterns=patterns, tqdm_class=bar
    )
    try:
        return Path(fetch())
    except (OSError, ValueError, HTTPError) as error:
        cause, remedy = _explained(error, name)
    try:
        folder = Path(fetch(local_files_only=True, ignore_patterns=NEVER_LOADED))
    except (OSError, ValueError) as error:
        if hasattr(error, "snapshot_path"):
            cause = f"{cause} The copy here lacks files: {str(error).strip().splitlines()[0]}"
    else:
        # The hub gives anyone a gated model's README, which leaves a folder but no copy.
        if any((folder / file).is_file() for file in CONFIGS):
            log.warning(
                "Using the copy of %s downloaded earlier, as the hub failed: %s", name, cause
            )
            return folder
    raise LogitbankError(
        f"The model {name!r} is not a folder, and the Hugging Face hub did not give it "
        f"({cause}). {remedy}"
    )


def _explained(error: BaseException, name: str) -> tuple[str, str]:
    """What the hub said, and what to do about it."""
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

    # The hub's library words some refusals as a fault of the network.
    while error.__cause__ and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    said = getattr(error, "server_message", None) or error
    cause = " ".join(str(said).split())[:400] or type(error).__name__
    token = "set HF_TOKEN to a token that may read it, or run `hf auth login`"
    if isinstance(error, GatedRepoError):
        return (
            cause,
            f"It is gated: accept its terms at https://huggingface.co/{name}. Then {token}.",
        )
    return cause, f"Check the network and its name. If it is private or gated, {token}."


def is_never_loaded(file: str) -> bool:
    return any(fnmatch(file, pattern) for pattern in NEVER_LOADED)


def publishes(name: str, revision: str, file: str) -> bool:
    """Whether the hub says that it has this file."""
    from huggingface_hub import file_exists
    from huggingface_hub.errors import HTTPError

    try:
        return file_exists(name, file, revision=revision)
    except (OSError, HTTPError):
        return False


def published_digest(name: str, revision: str, file: str) -> str:
    """The SHA-256 of a large file, from the hub's ETag, so that it need not be downloaded."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HTTPError, RemoteEntryNotFoundError

    try:
        return str(get_hf_file_metadata(hf_hub_url(name, file, revision=revision)).etag)
    except RemoteEntryNotFoundError:
        raise LogitbankError(
            f"{name} has no {file} on the hub. {ONLY_SAFETENSORS} If you trust it, write it to a "
            "folder and name that: with `save_pretrained` in transformers, its processor too, or "
            "with examples/to_safetensors.py for timm and open_clip."
        ) from None
    except (OSError, HTTPError) as error:
        cause, remedy = _explained(error, name)
        raise LogitbankError(f"The hub did not give {file} of {name} ({cause}). {remedy}") from None
