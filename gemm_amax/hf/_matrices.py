"""Experts that are stored as Linear layers, such as `experts.3.gate_proj`, where transformers has no rule.

Quantizers cut up any model's experts so, though its dense files are fused. Each matrix is (N, K), and gate
and up are apart, however the model has them turned and joined.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightRenaming, dot_natural_key

from gemm_amax._checkpoint.conventions import have_inputs_first
from gemm_amax.hf import _mapping
from gemm_amax.hf._mapping import Bundle
from gemm_amax.nn import _dense
from gemm_amax.nn._dense import Mount

_EXPERT_NUMBER = re.compile(r"\.\d+\.(?=\w+\.(weight|bias)$)")
# Llama 4's, which are not on the experts interface.
_INPUTS_FIRST = (
    Mount("gate_up", "gate_up_proj", "gate_up_proj_bias", is_transposed=True, has_halves=True),
    Mount("down", "down_proj", "down_proj_bias", is_transposed=True),
)


@dataclass(eq=False, kw_only=True)
class Matrices(Bundle):
    """Of one projection of every expert, or of gate and up: their weights, or else their biases."""

    mount: Mount
    projections: list[str]

    @property
    def patterns(self) -> list[str]:
        return self.projections

    def convert(self, model: Any, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        stacks = [torch.stack([read(key) for key in self.keys_of(each)]) for each in self.patterns]
        joined = torch.cat(stacks, 1) if self.mount.has_halves else torch.stack(stacks, 2).flatten(1, 2)
        is_turned = self.mount.is_transposed and joined.dim() == 3
        return {self.target: joined.mT.contiguous() if is_turned else joined}


def has_transposed_experts(module: Any) -> bool:
    """Outside the experts interface, only the shapes tell."""
    return have_inputs_first(lambda name: tuple(getattr(getattr(module, name, None), "shape", ())))


def bundle(model: Any, keys: Iterable[str], rules: list[Any]) -> list[Matrices]:
    """Of those `keys` that are such matrices, or their biases."""
    by_first_expert = defaultdict(list)
    for key in sorted(filter(_EXPERT_NUMBER.search, keys), key=dot_natural_key):
        by_first_expert[_EXPERT_NUMBER.sub(".0.", key)].append(key)
    empty = list(_empty_bundles(model))
    places = {pattern.replace("*", "0"): (each, pattern) for each in empty for pattern in each.patterns}
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    for renamed in _mapping.bundle(by_first_expert, renamings, model.base_model_prefix, places):
        if renamed.target in places:
            matrices, pattern = places[renamed.target]
            matrices.members += [(key, pattern) for first in renamed.keys for key in by_first_expert[first]]
    return [each for each in empty if each.members]


def _empty_bundles(model: Any) -> Iterator[Matrices]:
    for name, module in model.named_modules():
        others = _INPUTS_FIRST if has_transposed_experts(module) else ()
        for mount in _dense.mounts(module) if _dense.is_experts(module) else others:
            layers = ["gate_proj", "up_proj"] if mount.attribute == "gate_up_proj" else [mount.attribute]
            for kind, attribute in (("weight", mount.attribute), ("bias", mount.bias)):
                projections = [f"{name}.*.{layer}.{kind}" for layer in layers]
                yield Matrices(f"{name}.{attribute}", None, mount=mount, projections=projections)
