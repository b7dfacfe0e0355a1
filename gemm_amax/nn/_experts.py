"""A mixture of experts that holds only its quantized weights."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from api_base import checks
from gemm_amax._api.activation import Activation, Gated, columns_after
from gemm_amax._api.arguments import check_device, check_options
from gemm_amax._api.experts import Adapter, Experts, Matrix, Settings
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax.nn._frozen import FrozenWeights, StoredPart
from gemm_amax.nn._weight import BlockScaledWeight

_SWIGLU = Gated()


class BlockScaledExperts(FrozenWeights):
    """The experts of one layer: for each token, the weighted sum of down(activation(gate_up(x))).

    `gate_up` is (E, 2I, H), with the rows of gate and up interleaved, or (E, I, H) if `activation` has no
    gate. `down` is (E, H, I). Both are frozen parameters, and the layer shares their memory. `activations`
    and `precision` are as in `BlockScaledLinear`. Gradients reach the input, the routing weights and biases.
    """

    _BIASES: ClassVar[dict[str, str]] = {"gate_up": "gate_up_bias", "down": "down_bias"}
    gate_up: BlockScaledWeight
    down: BlockScaledWeight
    gate_up_bias: torch.nn.Parameter | None
    down_bias: torch.nn.Parameter | None
    gate_up_format, down_format = StoredPart(), StoredPart()
    gate_up_elements, down_elements = StoredPart(), StoredPart()
    gate_up_block_scales, down_block_scales = StoredPart(), StoredPart()
    gate_up_tensor_scale, down_tensor_scale = StoredPart(), StoredPart()

    def __init__(
        self,
        gate_up: BlockScaledTensor,
        down: BlockScaledTensor,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: Activation = _SWIGLU,
        activations: str | None = None,
        precision: str = "exact",
    ) -> None:
        super().__init__()
        for stem, weight, bias in (("gate_up", gate_up, gate_up_bias), ("down", down, down_bias)):
            checks.require(isinstance(weight, BlockScaledTensor), stem, "a BlockScaledTensor", type(weight))
            checks.require(weight.ndim == 3, stem, "3 dimensions", f"shape {tuple(weight.shape)}")
            check_device(stem, weight, gate_up.device)
            check_options(weight.format, activations, precision)
            self._hold(stem, weight)
            self._hold_bias(stem, bias, weight.device)
        self.num_experts, n, self.hidden_size = gate_up.shape
        self.intermediate_size = columns_after(activation, n)
        shape = (self.num_experts, self.hidden_size, self.intermediate_size)
        expected = f"shape {shape}, to follow gate_up {tuple(gate_up.shape)} and {activation!r}"
        checks.require(down.shape == shape, "down", expected, tuple(down.shape))
        self.activation, self.activations, self.precision = activation, activations, precision
        self._call = Experts()

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        _adapters: Mapping[str, tuple[Adapter, ...]] | None = None,  # by stem, from peft's wrappers
    ) -> Tensor:
        """(T, H), (T, k) and (T, k) give (T, H). An index outside [0, E) adds nothing."""
        adapters = _adapters or {}
        gate_up = Matrix(self._local("gate_up"), self._bias("gate_up_bias"), adapters.get("gate_up", ()))
        down = Matrix(self._local("down"), self._bias("down_bias"), adapters.get("down", ()))
        return self._call.run(hidden_states, top_k_index, top_k_weights, gate_up, down, self._settings())

    def _settings(self) -> Settings:
        return Settings(self.activation, self.activations, self.precision)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_call": Experts()})

    def extra_repr(self) -> str:
        formats = "/".join(dict.fromkeys(self._local(stem).format for stem in self._BIASES))
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, activation={self.activation!r}, "
            f"format={formats}, activations={self.activations}"
        )


# Pickles name the class by its public path.
BlockScaledExperts.__module__ = "gemm_amax.nn"
