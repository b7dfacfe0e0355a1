"""The dense modules that a layer can replace: where each keeps its weights, and how it has them turned."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from gemm_amax._tensor.joining import interleave, stack
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax.float8 import Float8Linear
from gemm_amax.nn._checks import quantize_weight
from gemm_amax.nn._frozen import FrozenWeights
from gemm_amax.nn._linear import BlockScaledLinear
from gemm_amax.nn._model_experts import INTERFACE, ModelExperts, halved, interleaved
from gemm_amax.nn._origin import Origin
from gemm_amax_kernels.config.formats import FP8_BLOCK


class Mount(NamedTuple):
    """Where a dense module keeps one weight, and how."""

    stem: str  # its name in our layer
    attribute: str
    bias: str
    is_transposed: bool = False  # it is (..., K, N)
    has_halves: bool = False  # all of the gate's rows come before those of up

    def arrange(self, dense: Tensor) -> Tensor:
        """To (..., N, K), with gate and up interleaved."""
        rows = dense.mT if self.is_transposed else dense
        return interleaved(rows, -2) if self.has_halves else rows

    def disarrange(self, ours: Tensor) -> Tensor:
        rows = halved(ours, -2) if self.has_halves else ours
        return rows.mT if self.is_transposed else rows

    def quantize(
        self, name: str, dense: Tensor, format: str, rounding: str, amax: float | None = None
    ) -> BlockScaledTensor:
        """One expert at a time, which bounds the copies and gives each its own global scale."""
        if dense.dim() > 2 and not dense.is_meta:
            return stack([self.quantize(name, expert, format, rounding) for expert in dense.detach()])
        rows = self.arrange(dense)
        if self.has_halves and format == FP8_BLOCK.name:  # files keep the gate's squares apart from up's
            return interleave(*(quantize_weight(name, rows[..., half::2, :], format) for half in (0, 1)))
        return quantize_weight(name, rows, format, rounding, amax)


def is_experts(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in INTERFACE) and "down_proj" in module._parameters


def mounts(module: Any) -> tuple[Mount, ...]:
    """None unless we know what its `forward` does with them, which a subclass may have changed."""
    if type(module) in (nn.Linear, Float8Linear):
        return (Mount("weight", "weight", "bias"),)
    if type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None):
        return (Mount("weight", "weight", "bias", is_transposed=True),)
    if not is_experts(module):
        return ()
    first, has_halves = ("gate_up_proj", module.is_concatenated) if module.has_gate else ("up_proj", False)
    return (
        Mount("gate_up", first, f"{first}_bias", module.is_transposed, has_halves),
        Mount("down", "down_proj", "down_proj_bias", module.is_transposed),
    )


def in_features(module: Any) -> int | None:
    """Of a linear layer, dense or ours."""
    if isinstance(module, nn.Linear):
        return module.in_features
    return None if is_experts(module) or not mounts(module) else module.weight.shape[0]


def unknown_tensors(module: nn.Module) -> list[str]:
    """Its own parameters and buffers that no layer of ours has a place for."""
    known = {name for mount in mounts(module) for name in (mount.attribute, mount.bias)}
    held = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return [name for name, _ in held if name not in known]


def build(
    origin: Origin,
    weights: Mapping[str, BlockScaledTensor],
    biases: Mapping[str, Tensor | None],
    **options: Any,
) -> FrozenWeights:
    """From arranged weights and the dense module's biases, both by stem."""
    dense = origin.module
    if is_experts(dense):
        for mount in mounts(dense):
            bias = biases[mount.stem]
            if bias is not None and mount.has_halves:
                bias = nn.Parameter(interleaved(bias.detach(), -1), bias.requires_grad)
            options[f"{mount.stem}_bias"] = bias
        return ModelExperts(origin, weights["gate_up"], weights["down"], **options).train(dense.training)
    layer = BlockScaledLinear(weights["weight"], biases["weight"], **options)
    if type(dense) is not nn.Linear:
        layer._origin = origin
    return layer.train(dense.training)
