"""Which files of a model's folder its library reads, and a view of the folder with only those."""

import fnmatch
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from logitbank.cache.errors import LogitbankError

CONFIG, TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"
IMAGE_SETTINGS, PROCESSOR_SETTINGS = "preprocessor_config.json", "processor_config.json"
GENERATION_CONFIG = "generation_config.json"
# The two other libraries whose models are loaded. `settings_of` gives these as a `model_type`.
TIMM, OPEN_CLIP = "timm", "open_clip"
OPEN_CLIP_CONFIG, OPEN_CLIP_WEIGHTS = "open_clip_config.json", "open_clip_model.safetensors"
# The class that a config names for BLIP's answering model. Its captioning model has the same type.
BLIP_VQA = "BlipForQuestionAnswering"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
FULL_WEIGHTS = (WEIGHTS, WEIGHTS_INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
# With this config beside full weights, transformers applies the adapter on top of them.
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# A folder's other files, such as a run's results, change no score.
USUAL_SETTINGS = (
    *(CONFIG, "*_config.json", "*.index.json", "chat_template.json", "*.jinja"),
    *("tokenizer.json", "tekken.json", "special_tokens_map.json", "added_tokens.json"),
    *("*.model", "*.tiktoken", "vocab.json", "vocab.txt", "merges.txt"),
)
RARE_VOCABULARIES = (
    *("*.spm", "*.tokenizer", "bpe.codes", "dict.txt", "byte_maps.json", "emoji.json"),
    *("entity_vocab.json", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
    *("normalizer.json", "word_pronunciation.json", "word_shape.json"),
)
# Read in place of config.json and tokenizer.json, where those list a file for each release.
VERSIONED = {
    "config.*.json": (CONFIG, "configuration_files"),
    "tokenizer.*.json": (TOKENIZER_CONFIG, "fast_tokenizer_files"),
}
SUBFOLDERS = ("qformer_tokenizer", "additional_chat_templates")
SETTINGS = (*USUAL_SETTINGS, *RARE_VOCABULARIES)
ONLY_SAFETENSORS = "Weights must be safetensors: pickled ones are never loaded."


def settings_patterns() -> list[str]:
    """All that must be downloaded before `files_read` can list a hub model's files."""
    patterns = [*SETTINGS, *VERSIONED]
    return [*patterns, *(f"{place}/{pattern}" for place in SUBFOLDERS for pattern in patterns)]


def settings_of(folder: Path) -> dict[str, Any]:
    """The model's config. A model that is saved for transformers as well counts as theirs."""
    config = read_settings(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    kind = config.get("model_type")
    if not kind and (folder / OPEN_CLIP_CONFIG).is_file():
        return read_settings(folder / OPEN_CLIP_CONFIG) | {"model_type": OPEN_CLIP}
    is_timm = kind == "timm_wrapper" or (not kind and "architecture" in config)
    return config | {"model_type": TIMM} if is_timm else config


def files_read(folder: Path) -> list[str]:
    """The names of the files that its library reads. The weights may not be downloaded yet."""
    settings = _settings_files(folder)
    adapter = [ADAPTER_WEIGHTS] if ADAPTER_CONFIG in settings else []
    return list(dict.fromkeys([*settings, *_weights_in(folder), *adapter]))


def processor_files(folder: Path) -> list[str]:
    """The folder's tokenizer, image processor, chat templates and list of end tokens."""
    wanted = (TOKENIZER_CONFIG, IMAGE_SETTINGS, PROCESSOR_SETTINGS, GENERATION_CONFIG)
    return [
        name
        for name in _settings_files(folder)
        if name.endswith(wanted) or not name.endswith((CONFIG, ".index.json"))
    ]


def is_chat_template(name: str) -> bool:
    return name.startswith(("chat_template.", "additional_chat_templates/"))


def other_settings(folder: Path) -> dict[str, dict[str, Any]]:
    """By file, the settings beside config.json that a fingerprint depends on."""
    names = (IMAGE_SETTINGS, PROCESSOR_SETTINGS, TOKENIZER_CONFIG, ADAPTER_CONFIG)
    found = {name: read_settings(folder / name) for name in names if (folder / name).is_file()}
    # Gemma's takes a megabyte, and these are sent with every job.
    found.get(TOKENIZER_CONFIG, {}).pop("added_tokens_decoder", None)
    return found


def image_settings(settings: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """The image processor's part of `other_settings`, from either file that may have it."""
    nested = settings.get(PROCESSOR_SETTINGS, {}).get("image_processor")
    return nested or settings.get(IMAGE_SETTINGS, {})


def is_usual_setting(name: str) -> bool:
    return any(fnmatch.fnmatch(PurePosixPath(name).name, pattern) for pattern in USUAL_SETTINGS)


@contextmanager
def only_files_read(folder: Path, adapter: Path | None = None) -> Iterator[Path]:
    """A folder of links, so that no release of transformers can read a file that is not listed.

    The processor's files in the folder `adapter` take the place of the model's.
    """
    with tempfile.TemporaryDirectory() as view:
        for name, source in _sources(folder, adapter).items():
            Path(view, name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(source, dict):
                Path(view, name).write_text(json.dumps(source))
            elif source.is_file():
                Path(view, name).symlink_to(source.absolute())
        yield Path(view)


def _sources(folder: Path, adapter: Path | None) -> dict[str, Path | dict[str, Any]]:
    """By name, the file to link to or the settings to write."""
    sources: dict[str, Path | dict[str, Any]] = {name: folder / name for name in files_read(folder)}
    if not adapter or not (names := processor_files(adapter)):
        return sources
    # A template and an image processor can each be saved in several files, of which one is read.
    base, tuned = other_settings(folder), other_settings(adapter)
    if any(map(is_chat_template, names)):
        sources = {name: file for name, file in sources.items() if not is_chat_template(name)}
        base.get(PROCESSOR_SETTINGS, {}).pop("chat_template", None)
    sources |= {name: adapter / name for name in names}
    sources[IMAGE_SETTINGS] = image_settings(tuned) or image_settings(base)
    processor = base.get(PROCESSOR_SETTINGS, {}) | tuned.get(PROCESSOR_SETTINGS, {})
    sources[PROCESSOR_SETTINGS] = {k: v for k, v in processor.items() if k != "image_processor"}
    return sources


def require_inside(name: object, model: object) -> str:
    """A file's name that came with a model or a checkpoint, which must not leave its folder."""
    if not isinstance(name, str) or "\0" in name or {"", ".."} & set(name.split("/")):
        raise LogitbankError(
            f"{model} names the file {name!r}, which is not inside its folder. Get it again."
        )
    return name


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise LogitbankError(f"{path} is not JSON ({error}). Get the model again.") from None
    if not isinstance(settings, dict):
        raise LogitbankError(f"{path} is not a JSON object. Get the model again.")
    return settings


def _settings_files(folder: Path) -> list[str]:
    return sorted(
        path.relative_to(folder).as_posix()
        for place in (".", *SUBFOLDERS)
        for path in _settings_in(folder / place)
    )


def _settings_in(place: Path) -> list[Path]:
    patterns = list(SETTINGS)
    for pattern, (file, field) in VERSIONED.items():
        is_present = any(place.glob(pattern)) and (place / file).is_file()
        if is_present and field in read_settings(place / file):
            patterns.append(pattern)
    return [
        path
        for path in place.glob("[!.]*")
        if path.is_file() and any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns)
    ]


def _weights_in(folder: Path) -> list[str]:
    if (config := settings_of(folder)).get("model_type") == OPEN_CLIP:
        return [OPEN_CLIP_WEIGHTS]
    is_sharded = (folder / WEIGHTS_INDEX).exists() and not (folder / WEIGHTS).exists()
    named = config.get("transformers_weights")
    entry = require_inside(named or (WEIGHTS_INDEX if is_sharded else WEIGHTS), folder)
    index, shards = [], [entry]
    if entry.endswith(".index.json"):
        listed = (
            read_settings(folder / entry).get("weight_map") if (folder / entry).exists() else {}
        )
        if not listed or not isinstance(listed, dict):
            raise LogitbankError(f"{folder / entry} lists no weights. Get the model again.")
        index, shards = [entry], sorted({require_inside(s, folder) for s in listed.values()})
    if others := [shard for shard in shards if not shard.endswith(".safetensors")]:
        raise LogitbankError(f"{folder} has its weights in {others[0]}. {ONLY_SAFETENSORS}")
    return index + shards
