"""A peft adapter's names for its base's layers, turned into those that the layers have today.

transformers has renamed most VLMs' layers, some of them twice, and an adapter keeps the names of
its day, both in its weights and in the patterns of its config. A pattern is a regular expression,
which cannot be renamed. So it is matched against the layers' old names, and replaced by a list.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.model_files import ModelFiles
from logitbank.pipeline.runtime.model_folder import ADAPTER_CONFIG

PREFIX = "base_model.model."
# For each layer's name today, its name in one release of transformers.
Naming = dict[str, str]


def may_have_old_names(files: ModelFiles) -> bool:
    """Whether the adapter among these files has a setting that an old name would turn off unseen.

    Wrong targets or ranks do not fit the weights, and a layer's last name has not changed.
    """
    settings = files.other_settings.get(ADAPTER_CONFIG, {})
    patterns = _patterns(settings)
    patterns.pop("rank_pattern", None)
    named = [*(settings.get("modules_to_save") or ()), *(k for p in patterns.values() for k in p)]
    return not all(str(name).isidentifier() for name in named)


def require_patterns_match(settings: Mapping[str, Any], model: Any, folder: object) -> None:
    """Refuse an adapter beside full weights if a pattern matches none of today's names."""
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    for setting, pattern in _patterns(settings).items():
        if lost := [key for key in pattern if not any(_matches(key, name) for name in names)]:
            raise LogitbankError(
                f"{lost[0]!r} in the {setting} of {folder} matches no layer, and would be skipped. "
                "Move the adapter's files to a folder of their own, where old names are understood."
            )


class LayerNames:
    def __init__(self, model: Any, saved: Collection[str]) -> None:
        """`saved` has the keys of the adapter's weights, or nothing if those are not at hand."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        conversions = get_model_conversion_mapping(model, add_legacy=False)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        modules = dict(model.named_modules())
        self._layers = {name for name, layer in modules.items() if list(layer.parameters(False))}
        self._parameters = set(dict(model.named_parameters(remove_duplicate=False)))
        # A key that is one of the model's parameters is of a layer that was saved whole.
        keys = {self.key_today(key).removeprefix(PREFIX): key for key in saved}
        added = {new: old for new, old in keys.items() if new not in self._parameters}
        self._adapted = {
            layer: old.removeprefix(PREFIX).removesuffix(new.removeprefix(layer))
            for new, old in added.items()
            if (layer := self._layer_of(new)) and ".base_layer." not in new
        }
        # The naming that agrees with the weights is tried first, and otherwise the newest.
        self._namings = sorted(
            self._history([name for name in (*modules, *self._parameters) if name]),
            key=lambda naming: sum(naming[new] != old for new, old in self._adapted.items()),
        )

    def key_today(self, key: str) -> str:
        old = key.removeprefix(PREFIX)
        new = _renamed(old, self._renamings)
        return PREFIX + new if self._layer_of(new) and not self._layer_of(old) else key

    def update(self, config: Any, adapter: str) -> bool:
        """Put a peft config in today's names. Returns whether its layers' settings changed."""
        changed = self._update_saved_whole(config)
        self._update_targets(config)
        layers = set(self._adapted or self._layers)
        if getattr(config, "target_parameters", None):
            layers |= self._parameters
        for setting, pattern in _patterns(vars(config)).items():
            naming = self._naming_for(pattern, layers, f"the {setting} of {adapter}")
            today = _values(pattern, {layer: layer for layer in layers})
            if (meant := _values(pattern, {layer: naming[layer] for layer in layers})) != today:
                # Anchored, as one layer's name may be the end of another's.
                setattr(config, setting, {f"^{re.escape(n)}": value for n, value in meant.items()})
                changed = True
        return changed

    def _update_targets(self, config: Any) -> None:
        """Rename the targeted layers. If no naming fits they stay, and peft says what is wrong."""
        from peft.tuners.tuners_utils import check_target_module_exists

        def targets(naming: Naming) -> set[str]:
            return {n for n in self._layers if check_target_module_exists(config, naming[n])}

        def fits(naming: Naming) -> bool:
            found = targets(naming)
            return found == self._adapted.keys() if self._adapted else bool(found)

        if not getattr(config, "target_modules", None):
            return
        if not (naming := next(filter(fits, self._namings), None)):
            return
        layers = targets(naming)
        if all(naming[name] == name for name in self._layers):
            return
        if feedforward := getattr(config, "feedforward_modules", None):
            config.feedforward_modules = {n for n in layers if _is_among(feedforward, naming[n])}
        config.target_modules = layers
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None

    def _update_saved_whole(self, config: Any) -> bool:
        """Rename `modules_to_save`. Unknown names stay, as peft adds some that a VLM lacks."""
        given = list(getattr(config, "modules_to_save", None) or ())
        names: list[str] = []
        for entry in given:
            matched = (
                [layer for layer, name in naming.items() if _is_among([entry], name)]
                for naming in self._namings
            )
            layers = next(filter(None, matched), [])
            names += [entry] if all(_is_among([entry], name) for name in layers) else layers
        if names != given:
            config.modules_to_save = names
        return names != given

    def _naming_for(self, keys: Collection[str], layers: Collection[str], where: str) -> Naming:
        """The first naming under which each key of a pattern matches one of these layers."""

        def unmatched(naming: Naming) -> list[str]:
            return [key for key in keys if not any(_matches(key, naming[n]) for n in layers)]

        failures = []
        for naming in self._namings:
            if not (lost := unmatched(naming)):
                return naming
            failures.append(lost)
        raise LogitbankError(
            f"{min(failures, key=len)[0]!r} in {where} matches none of the layers that it adapts, "
            f"under their names of today or older ones. Correct or remove it in {ADAPTER_CONFIG}."
        )

    def _history(self, names: Iterable[str]) -> list[Naming]:
        """Today's naming, and then each that comes of undoing one more of the renamings."""
        namings = [{name: name for name in names}]
        for renaming in reversed(self._renamings):
            undo = [renaming.reverse_transform()]
            # A renaming is written for a weight's key, which goes on after the layer's name.
            older = {n: _renamed(f"{old}._", undo)[:-2] for n, old in namings[-1].items()}
            if older != namings[-1]:
                namings.append(older)
        return namings

    def _layer_of(self, key: str) -> str | None:
        parts = key.split(".")
        starts = (".".join(parts[:n]) for n in reversed(range(len(parts))))
        return next((start for start in starts if start in self._layers), None)


def _renamed(key: str, renamings: list[Any]) -> str:
    from transformers.core_model_loading import rename_source_key

    return rename_source_key(key, renamings, [])[0]


def _patterns(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """`alpha_pattern`, `rank_pattern` and their kin, which give some layers another number.

    AdaLoRA's `rank_pattern` is another thing, with a list for each of its weights.
    """
    return {
        name: value
        for name, value in settings.items()
        if name.endswith("_pattern") and isinstance(value, dict) and value
        if all(isinstance(number, int | float) for number in value.values())
    }


def _values(pattern: Mapping[str, Any], naming: Naming) -> dict[str, Any]:
    """Each layer that a key matches, with the value of the first key that does."""
    return {
        layer: value
        for key, value in reversed(list(pattern.items()))
        for layer, name in naming.items()
        if _matches(key, name)
    }


def _matches(key: str, name: str) -> bool:
    """peft's rule for the key of a pattern."""
    return bool(re.match(rf"(.*\.)?({key})$", name))


def _is_among(modules: str | Iterable[str], name: str) -> bool:
    """peft's rule for a list of modules, or one regular expression in its place."""
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, name))
    return any(f".{name}".endswith(f".{end}") for end in modules)
