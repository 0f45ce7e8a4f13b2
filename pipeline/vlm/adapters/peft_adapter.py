"""An adapter as peft saves it: what identifies it, and which base it names. Read without torch."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.model_files import Location, ModelFiles
from logitbank.pipeline.runtime.model_folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    processor_files,
    read_settings,
)

BASE = "base_model_name_or_path"
# They say where the adapter came from, and move no score.
PROVENANCE = {BASE, "revision", "peft_version", "inference_mode", "auto_mapping", "task_type"}
# peft holds these as sets, and so saves them in any order.
UNORDERED = {"target_modules", "exclude_modules", "modules_to_save", "feedforward_modules"}
PROMPT_LEARNING = {
    *("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING"),
    *("ADAPTION_PROMPT", "CPT", "CARTRIDGE"),
}
# With these, no change to the base's weights does what the adapter does.
BEYOND_WEIGHTS = ("alora_invocation_tokens", "layer_replication", "arrow_config")
# In the names of the layers that come after the vision tower and its connector.
PAST_THE_TOWER = re.compile(r"\.(language_model|text_model|qformer|lm_head|model\.layers)\.")


class PeftAdapter(ModelFiles):
    def __post_init__(self) -> None:
        super().__post_init__()
        kind = self.config.get("peft_type")
        if not isinstance(kind, str):
            raise LogitbankError(f"{self._where} has no peft_type. Save it again with peft.")
        if kind in PROMPT_LEARNING:
            raise LogitbankError(
                f"{self.name} is a prompt-learning adapter ({kind}): it adds tokens of its own, "
                "which the scorers would leave out. Use one that changes weights, such as LoRA."
            )
        if setting := next(filter(self.config.get, BEYOND_WEIGHTS), None):
            raise LogitbankError(
                f"{self._where} sets {setting}, so it cannot be merged into its base's weights. "
                "Use an adapter without it."
            )

    @staticmethod
    def config_at(location: Location) -> dict[str, Any]:
        return read_settings(location.folder / ADAPTER_CONFIG)

    @staticmethod
    def listing(folder: Path) -> list[str]:
        return [ADAPTER_CONFIG, ADAPTER_WEIGHTS, *processor_files(folder)]

    @property
    def processor_digests(self) -> dict[str, str]:
        """The digests of the tokenizer, image processor and chat template saved with it."""
        others = self.digests.keys() - {ADAPTER_CONFIG, ADAPTER_WEIGHTS}
        return {name: self.digests[name] for name in sorted(others)}

    @property
    def settings(self) -> dict[str, Any]:
        """All that peft is given, in one order."""
        saved = self.config.items()
        return {key: _in_order(key, value) for key, value in saved if key not in PROVENANCE}

    @property
    def recipe(self) -> dict[str, Any]:
        return {"weights": self.digests[ADAPTER_WEIGHTS], "settings": self.settings}

    @cached_property
    def may_change_tower(self) -> bool:
        """Whether it may change the vision tower, going by its weights, which are fetched."""
        with suppress(SafetensorError), safe_open(self.fetch() / ADAPTER_WEIGHTS, "numpy") as saved:
            names = saved.keys()
            return any("vis" in name or not PAST_THE_TOWER.search(name) for name in names)
        return True

    @property
    def base_name(self) -> str:
        """Its base model, as a folder, a hub name or `name@revision`."""
        name, revision = self.config.get(BASE), self.config.get("revision")
        if not name or not isinstance(name, str):
            raise self._lost(f"{self.name} names no base model.")
        if Path(name).expanduser().is_dir():
            return name
        if not self.revision and (beside := Path(self.name, name)).is_dir():
            return str(beside)
        return f"{name}@{revision}" if revision and "@" not in name else name

    def base(self, pinned: Callable[[str], str]) -> ModelFiles:
        name = pinned(self.base_name)
        if name.startswith(("/", ".", "~")) and not Path(name).expanduser().is_dir():
            raise self._lost(f"The base of {self.name} is {name}, and there is no such folder.")
        try:
            files = ModelFiles.find(name, self.memo)
        except LogitbankError as error:
            raise self._lost(f"The base of {self.name} cannot be used. {error}") from None
        if ADAPTER_CONFIG in files.digests:
            raise self._lost(f"{name}, the base of {self.name}, has an adapter of its own.")
        return files

    @property
    def _where(self) -> str:
        return f"{self.name}/{ADAPTER_CONFIG}"

    def _lost(self, cause: str) -> LogitbankError:
        return LogitbankError(f"{cause} To name another, set {BASE} in {self._where}.")


def _in_order(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return dict(sorted(value.items()))
    return sorted(value, key=str) if key in UNORDERED and isinstance(value, list) else value
