"""A linear layer that holds only its quantized weight."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from api_base import checks, torch_compat
from gemm_amax._api import parallel
from gemm_amax._api.arguments import WIDE_DTYPES, check_options, check_tensor
from gemm_amax._api.linear import Linear
from gemm_amax._checkpoint import compressed, stored
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax.nn._checks import quantize_weight
from gemm_amax.nn._frozen import FrozenWeights, StoredPart
from gemm_amax.nn._weight import BlockScaledWeight
from gemm_amax_kernels.config.formats import FORMATS


def _splits_k(weight: Any) -> bool:
    return len(weight.placements) == 1 and weight.placements[0].is_shard(1)


class BlockScaledLinear(FrozenWeights, torch.nn.Linear):
    """`x @ weight.T + bias`, for a frozen (out_features, in_features) weight whose memory the layer shares.

    With `activations=None`, 16-bit inputs are multiplied as they are, and float32 is rounded to bfloat16.
    With a format, inputs are quantized to it on each call, each token by itself. The output has the input's
    dtype, or autocast's. `precision` is that of `gemm`. Gradients reach the input and the bias.

    It is an `nn.Linear` because peft and torch's tensor parallelism take nothing else. Its `weight` is a
    frozen parameter, and a `BlockScaledTensor`.
    """

    _BIASES: ClassVar[dict[str, str]] = {"weight": "bias"}
    weight: BlockScaledWeight
    weight_format, weight_elements = StoredPart(), StoredPart()
    weight_block_scales, weight_tensor_scale = StoredPart(), StoredPart()

    def __init__(
        self,
        weight: BlockScaledTensor,
        bias: Tensor | None = None,
        *,
        activations: str | None = None,
        precision: str = "exact",
    ) -> None:
        torch.nn.Module.__init__(self)
        expected = "a BlockScaledTensor (`from_linear` takes an nn.Linear)"
        checks.require(isinstance(weight, BlockScaledTensor), "weight", expected, type(weight).__name__)
        checks.require(len(weight.shape) == 2, "weight", "2 dimensions", f"shape {tuple(weight.shape)}")
        check_options(weight.format, activations, precision)
        self.out_features, self.in_features = weight.shape
        self.activations, self.precision, self._call = activations, precision, Linear()
        self._hold("weight", weight)
        self._hold_bias("weight", bias, weight.device)

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, format: str, *, activations: str | None = None, precision: str = "exact"
    ) -> "BlockScaledLinear":
        """Quantize the weight where it is, and share the bias. The meta device gives a skeleton to load."""
        is_dense = isinstance(linear, torch.nn.Linear) and not isinstance(linear, BlockScaledLinear)
        checks.require(is_dense, "linear", "an nn.Linear with a dense weight", type(linear).__name__)
        check_tensor("linear.weight", linear.weight, WIDE_DTYPES)
        with torch.inference_mode(False):  # or the layer would be unfit for gradients and for loading
            weight = quantize_weight("linear.weight", linear.weight, format)
            layer = cls(weight, linear.bias, activations=activations, precision=precision)
        return layer.train(linear.training)

    @property
    def format(self) -> str:
        return self._local("weight").format

    def reset_parameters(self) -> None:
        """The weight is frozen."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self._parameters.get("weight"), self._bias("bias")
        if type(weight) is BlockScaledWeight:
            return self._call.run(input, weight, bias, self.activations, self.precision)
        if not torch_compat.is_dtensor(weight):
            return self._on_this_rank(input, bias)
        sharding = parallel.sharding_of(weight)
        parallel.check_input(input, sharding.mesh, self.in_features)
        return parallel.linear(self._on_this_rank, input, bias, sharding, self.out_features)

    def _on_this_rank(self, input: Tensor, bias: Tensor | None) -> Tensor:
        return self._call.run(input, self._local("weight"), bias, self.activations, self.precision)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_call": Linear()})

    def _upgrade_state(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        if (weight := compressed.pop_weight(state, prefix, self.format)) is not None:
            return state | stored.write(weight, prefix + "weight")
        return state

    def register_parameter(self, name: str, param: Any) -> None:
        if name == "weight" and torch_compat.is_dtensor(param) and _splits_k(param):
            sharding = parallel.Sharding(param.device_mesh, 1)
            sharding.check_blocks(self.in_features, FORMATS[self.format].blocking.size)
        super().register_parameter(name, param)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format}, activations={self.activations}"
        )


# Pickles name the class by its public path.
BlockScaledLinear.__module__ = "gemm_amax.nn"
