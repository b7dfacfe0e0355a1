"""The names under which a model's tensors reach its files. transformers runs its rules for keys backwards."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter

from gemm_amax.hf import _mapping


def _default_rules(model: Any) -> list[Any]:
    rules = get_model_conversion_mapping(model, add_legacy=False)
    return [rule for rule in rules if not isinstance(rule, PrefixChange)]


def matrices(model: Any, name: str, stand_in: Tensor) -> Mapping[str, Tensor]:
    """The Linear layers, if any, into which the model's checkpoints cut experts, and the rows of each."""
    rules = [rule.reverse_transform() for rule in _default_rules(model) if isinstance(rule, WeightConverter)]
    (bundle,) = _mapping.bundle([name], rules, None, {})
    try:
        results = bundle.convert(model, lambda _: stand_in)
    except (RuntimeError, ValueError, KeyError, AttributeError):  # it needs other layers, or the dense weight
        return {}
    layers = {}
    for key, result in results.items():
        if not key.endswith(".weight") or (rows := _mapping.rows_of(result)) is None or rows.dim() != 1:
            return {}
        layers[key.removesuffix(".weight")] = rows
    return layers


def keep_rules_for(model: Any, weights: Collection[list[str]]) -> None:
    """Drop those that would join a weight's tensors as if they were dense, or give them different prefixes.

    What they applied to is then saved under the model's own names, which transformers reads too.
    """

    def is_harmless(rule: Any, keys: list[str]) -> bool:
        renamed = [rule.rename_source_key(key) for key in keys]
        if isinstance(rule, WeightConverter):
            return not any(pattern for _, pattern in renamed)
        layer = renamed[0][0].rpartition(".")[0]
        return [name for name, _ in renamed] == [f"{layer}.{key.rpartition('.')[2]}" for key in keys]

    rules = getattr(model, "_weight_conversions", None)
    rules = _default_rules(model) if rules is None else rules
    backwards = [(rule, rule.reverse_transform()) for rule in rules]
    kept = [rule for rule, back in backwards if all(is_harmless(back, keys) for keys in weights)]
    model._weight_conversions = kept
    if _renamings(kept) and not _are_found_again(model, rules, weights):
        model._weight_conversions = [rule for rule in kept if isinstance(rule, WeightConverter)]


def _renamings(rules: list[Any]) -> list[Any]:
    return [rule for rule in rules if not isinstance(rule, WeightConverter)]


def _are_found_again(model: Any, rules: list[Any], weights: Collection[list[str]]) -> bool:
    """A reader also applies rules that our keys never met, and those may spoil a name that has changed."""
    names = Names(model)
    for layer, _, part in (keys[-1].rpartition(".") for keys in weights):
        own, saved = f"{layer}.weight", f"{names(layer, part)[-1]}.weight"
        (bundle,) = _mapping.bundle([saved], _renamings(rules), None, {own: None})
        if bundle.target != own:
            return False
    return True


class Names:
    """From a module's name to that and, if it differs, its name in the files."""

    def __init__(self, model: Any) -> None:
        self._rules = [rule.reverse_transform() for rule in reversed(_renamings(model._weight_conversions))]

    def __call__(self, name: str, part: str = "weight") -> list[str]:
        (bundle,) = _mapping.bundle([f"{name}.{part}"], self._rules, None, {})
        return list(dict.fromkeys([name, bundle.target.rpartition(".")[0]]))
