"""From a checkpoint's tensors to a model's parameters, by the model's own rules in transformers.

Those rules rename, stack, join and split dense tensors. To learn what one does to a quantized weight, it is
given a stand-in with two columns, holding each row's number and that number's complement:

    gate_proj of expert 0     up_proj of expert 0                gate_up_proj[0]
        0  -1                     2  -3                              0  -1
        1  -2                     3  -4                  ->          1  -2
                                                                     2  -3
                                                                     3  -4

If the pairs come out whole, the rule has only moved rows, and the first column says which went where.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)


@dataclass(eq=False)
class Bundle:
    """Tensors that together give one parameter, or several."""

    target: str
    converter: Any
    members: list[tuple[str, str | None]] = field(default_factory=list)  # key, and the pattern that it met

    @property
    def keys(self) -> list[str]:
        return [key for key, _ in self.members]

    @property
    def patterns(self) -> list[str]:
        """Those of the rule that makes the parameter. Empty if a tensor is only renamed."""
        return [] if self.converter is None else self.converter.source_patterns

    def keys_of(self, pattern: str) -> list[str]:
        return [key for key, met in self.members if met == pattern]

    @property
    def targets(self) -> list[str]:
        first, *others = [""] if self.converter is None else self.converter.target_patterns
        return [self.target, *(self.target.replace(first, other) for other in others)]

    @property
    def only_turns(self) -> bool:
        """Whether it does no more than transpose a tensor that has come the other way round."""
        if self.converter is None:
            return not self.patterns
        return all(getattr(operation, "check_dims", False) for operation in self.converter.operations)

    def convert(self, model: Any, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.target: read(self.keys[0])}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.members:
            converter.add_tensor(self.target, key, pattern, lambda key=key: read(key))
        results = converter.convert(self.target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def bundle(
    keys: Iterable[str], rules: list[Any], prefix: str | None, known: Mapping[str, Any]
) -> list[Bundle]:
    """As transformers would. `known` has the model's keys, and `prefix` is that of its base model."""
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    bundles: dict[str, Bundle] = {}
    for key in sorted(keys, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, prefix, known)
        if target not in known and key in known:
            target, pattern = key, None
        bundles.setdefault(target, Bundle(target, by_pattern.get(pattern))).members.append((key, pattern))
    return list(bundles.values())


def stand_in(rows: Tensor) -> Tensor:
    return torch.stack([rows, ~rows], -1)


def rows_of(result: Tensor) -> Tensor | None:
    """None if more has happened to a `stand_in` than a change in the order of its rows."""
    is_whole = result.shape[-1:] == (2,) and result.dtype == torch.int64
    if not (is_whole and torch.equal(result[..., 1], ~result[..., 0]) and bool((result[..., 0] >= 0).all())):
        return None
    return result[..., 0]
