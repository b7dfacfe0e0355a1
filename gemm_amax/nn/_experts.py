"""A mixture of experts that holds only its quantized weights."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from api_base import checks, gate
from gemm_amax._api import batching, expert_layer, ops
from gemm_amax._api.activation import Activation, Gated, activate, as_numbers, columns_after
from gemm_amax._api.arguments import WIDE_DTYPES, check_device, check_tensor
from gemm_amax._api.gemm import grouped_gemm
from gemm_amax._api.quantize import quantize
from gemm_amax._api.routing import result_dtype
from gemm_amax._api.tensor import BlockScaledTensor
from gemm_amax._core.plan import remember
from gemm_amax.nn._checks import check_options, in_autocast_dtype
from gemm_amax.nn._frozen import FrozenWeights, StoredPart
from gemm_amax.nn._routing import combine, needs_gradient, scatter
from gemm_amax.nn._weight import BlockScaledWeight, parts
from gemm_amax_kernels.config.formats import FORMATS, K_GRANULE

_SWIGLU = Gated()


def _operand_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == torch.float32 else dtype


class _WithGradient(torch.autograd.Function):
    """The gradient of dense experts with the dequantized weights. It passes straight through x's rounding."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, offs: Tensor, layer: Any, stem: str, dtype: torch.dtype
    ) -> Tensor:
        weight = layer._local(stem)
        ctx.save_for_backward(offs, *parts.of(weight))
        ctx.kind, ctx.dtype = (weight.format, tuple(weight.shape)), dtype
        return layer._multiply(x, bias, offs, stem, dtype, out_dtype=torch.float32)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        offs, elements, scales, whole = ctx.saved_tensors
        (format, (experts, n, k)), x_grad, bias_grad = ctx.kind, None, None
        if ctx.needs_input_grad[0]:
            x_grad = ops.grouped_gradient(grad.to(ctx.dtype), elements, offs, scales, whole, format)[:, :k]
        if ctx.needs_input_grad[1]:
            rows = batching.expert_of_each_row(offs, len(grad))
            bias_grad = grad.new_zeros(experts + 1, n).index_put((rows,), grad, accumulate=True)[:experts]
        return x_grad, bias_grad, None, None, None, None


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
    _kept: tuple[Any, expert_layer.Chain | None] = (None, None)  # what the latest call was like, and its plan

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

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """(T, H), (T, k) and (T, k) give (T, H). An index outside [0, E) adds nothing."""
        call = (hidden_states, top_k_index, top_k_weights)
        if not gate.is_watched() and self._is_all_kernels() and (y := self._by_chain(call)) is not None:
            return y
        self._check_call(*call)
        x = in_autocast_dtype("hidden_states", hidden_states)
        rows, offs, positions = scatter(x, top_k_index, self.num_experts)
        inner = self._inner(rows, offs, x.dtype)
        outer = self._product(inner, self.down_bias, offs, "down", x.dtype, result_dtype(x.dtype))
        return combine(self._after_down(outer, offs, x.dtype), positions, top_k_weights, x.dtype)

    def _is_all_kernels(self) -> bool:
        """Whether nothing but the first product's epilogue lies between the steps."""
        return self.activation is not None and self.activations is None

    def _by_chain(self, call: tuple[Tensor, Tensor, Tensor]) -> Tensor | None:
        """None if it needs more than a `Chain` does. A call like the last needs no checks but the gate's."""
        gate_up, down = self._local("gate_up"), self._local("down")
        passed = gate.inspect((*call, *parts.of(gate_up), self.gate_up_bias, *parts.of(down), self.down_bias))
        if not passed or needs_gradient(*passed[0]) or torch.is_autocast_enabled("cuda"):
            return None
        formats = (gate_up.format, down.format)
        likeness = (passed[1], formats, self.activation, self.precision)
        kept, chain = self._kept  # read once, since another thread may replace it
        if kept != likeness:
            self._check_call(*call)
            if call[0].dtype == torch.float32:
                return None
            functions, fast = (as_numbers(self.activation), as_numbers(None)), self.precision == "fast"
            chain = remember(expert_layer.plan, passed[1], formats, functions, fast)
            vars(self)["_kept"] = likeness, chain
        return chain.run(passed) if chain else None

    def _inner(self, rows: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor | BlockScaledTensor:
        """A gradient needs the values before the activation. Otherwise the product applies it, and rounds.

        It also quantizes, unless that takes a whole row's amax or a last block is short.
        """
        bias, format = self.gate_up_bias, FORMATS.get(self.activations or "")
        if self.activation is None or needs_gradient(rows, bias, self.down_bias):
            return self._activate(self._product(rows, bias, offs, "gate_up", dtype, torch.float32), dtype)
        output: dict[str, Any] = {"out_dtype": torch.float32 if format else _operand_dtype(dtype)}
        if format and not format.has_global_scale and self.intermediate_size % K_GRANULE == 0:
            output = {"out_format": format.name}
        return self._multiply(rows, bias, offs, "gate_up", dtype, activation=self.activation, **output)

    def _activate(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return activate(values, self.activation)

    def _after_down(self, values: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor:
        return values

    def _product(
        self, x: Any, bias: Tensor | None, offs: Tensor, stem: str, dtype: torch.dtype, out_dtype: torch.dtype
    ) -> Tensor:
        if isinstance(x, Tensor) and needs_gradient(x, bias):
            return _WithGradient.apply(x, bias, offs, self, stem, dtype).to(out_dtype)
        return self._multiply(x, bias, offs, stem, dtype, out_dtype=out_dtype)

    def _multiply(
        self, x: Any, bias: Tensor | None, offs: Tensor, stem: str, dtype: torch.dtype, **output: Any
    ) -> Any:
        """`dtype` is that of the layer's input."""
        if isinstance(x, Tensor):
            x = (
                quantize(x, self.activations, per_row=True)
                if self.activations
                else x.to(_operand_dtype(dtype))
            )
        return grouped_gemm(x, self._weight(stem), offs, bias=bias, precision=self.precision, **output)[0]

    def _check_call(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> None:
        device = self._local("down").device
        for name, tensor, dtypes in (
            ("hidden_states", hidden_states, WIDE_DTYPES),
            ("top_k_index", top_k_index, (torch.int32, torch.int64)),
            ("top_k_weights", top_k_weights, WIDE_DTYPES),
        ):
            check_tensor(name, tensor, dtypes)
            check_device(name, tensor, device)
        if hidden_states.dim() != 2 or hidden_states.shape[1] != self.hidden_size:
            got = tuple(hidden_states.shape)
            raise ValueError(f"hidden_states: expected shape (T, {self.hidden_size}), got {got}")
        if top_k_index.dim() != 2 or top_k_index.shape[0] != hidden_states.shape[0]:
            got = tuple(top_k_index.shape)
            raise ValueError(f"top_k_index: expected shape ({len(hidden_states)}, k), got {got}")
        if top_k_weights.shape != top_k_index.shape:
            expected, got = tuple(top_k_index.shape), tuple(top_k_weights.shape)
            raise ValueError(f"top_k_weights: expected the shape of top_k_index, {expected}, got {got}")
        for stem in self._BIASES:
            check_options(self._local(stem).format, self.activations, self.precision)
            if (bias := getattr(self, self._BIASES[stem])) is not None:
                self._check_bias(self._BIASES[stem], stem, bias)

    def extra_repr(self) -> str:
        formats = "/".join(dict.fromkeys(self._local(stem).format for stem in self._BIASES))
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, activation={self.activation!r}, "
            f"format={formats}, activations={self.activations}"
        )


# Pickles name the class by its public path.
BlockScaledExperts.__module__ = "gemm_amax.nn"
