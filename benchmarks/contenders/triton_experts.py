"""triton_kernels' layer of experts, over the same MXFP4 elements and scales as ours.

It follows the copy in vLLM 0.24's wheel. Later revisions have neither `routing` nor `matmul_ogs`.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from benchmarks.contenders.mixtures import ALPHA, LIMIT
from benchmarks.contenders.operands import Operand

NAME = "triton_kernels"
K_AXIS = 1  # Its weights are (E, K, N).
WARPS = 8  # of its kernel on Hopper, which the layout of the scales must know
SCALES_PER_TILE = 4  # It reads those of a whole tile of 128, even where K ends within that.


def _module(name: str) -> Any:
    return importlib.import_module(f"{NAME}.{name}")


class _Projection:
    """One weight, repacked, and the product with it."""

    def __init__(self, weight: Operand) -> None:
        tensor, layouts, ogs = _module("tensor"), _module("tensor_details.layout"), _module("matmul_ogs")

        def repack(stored: Tensor, dtype: Any, choice: tuple[Any, dict[str, Any]]) -> Any:
            layout, options = choice
            return tensor.convert_layout(tensor.wrap_torch_tensor(stored.mT, dtype), layout, **options)

        scales = weight.scale_bytes
        scales = functional.pad(scales, (0, -scales.shape[-1] % SCALES_PER_TILE))
        scales = repack(scales, None, layouts.make_default_matmul_mxfp4_w_scale_layout(K_AXIS, WARPS))
        elements = repack(
            weight.element_bytes, tensor.FP4, layouts.make_default_matmul_mxfp4_w_layout(K_AXIS)
        )
        self._multiply, self._elements = ogs.matmul_ogs, elements
        self._precision = ogs.PrecisionConfig(weight_scale=scales)

    def __call__(self, x: Tensor, **options: Any) -> Tensor:
        return self._multiply(x, self._elements, bias=None, precision_config=self._precision, **options)


class Layer:
    """From the router's logits to the combined output. The first product gathers and has the gate."""

    def __init__(self, weights: Sequence[Operand], top: int) -> None:
        ogs = _module("matmul_ogs")
        _module("matmul_ogs_details.opt_flags").update_opt_flags_constraints({"split_k": 1})
        swiglu = ogs.FnSpecs("swiglu", _module("swiglu").swiglu_fn, fn_arg_names=("alpha", "limit"))
        self._gate = ogs.FusedActivation(swiglu, fn_args=(ALPHA, LIMIT), reduction_n=2)
        self._route, self._top = _module("routing").routing, top
        self._gate_up, self._down = map(_Projection, weights)

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        routing, to_experts, to_tokens = self._route(logits, self._top)
        inner = self._gate_up(x, routing_data=routing, gather_indx=to_experts, fused_activation=self._gate)
        return self._down(inner, routing_data=routing, scatter_indx=to_tokens, gammas=routing.gate_scal)
