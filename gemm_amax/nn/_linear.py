"""A linear layer that holds only its quantized weight."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from api_base import checks, gate, torch_compat
from gemm_amax._api import ops, parallel, product
from gemm_amax._api.arguments import WIDE_DTYPES, check_device, check_tensor
from gemm_amax._api.tensor import BlockScaledTensor
from gemm_amax._checkpoint import compressed, stored
from gemm_amax._core.plan import remember
from gemm_amax.nn._checks import check_options, in_autocast_dtype, quantize_weight
from gemm_amax.nn._frozen import FrozenWeights, StoredPart
from gemm_amax.nn._weight import BlockScaledWeight, parts
from gemm_amax_kernels.config.formats import FORMATS

_ELSEWHERE = object()  # for a bias that is no parameter now, as under FSDP or a parametrization
_NAMES = ("input", "weight_elements", "weight_block_scales", "weight_tensor_scale", "bias")


def _splits_k(weight: Any) -> bool:
    return len(weight.placements) == 1 and weight.placements[0].is_shard(1)


class _WithGradient(torch.autograd.Function):
    """The gradient of a dense layer with the dequantized weight. It passes straight through x's rounding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: "BlockScaledLinear") -> Tensor:
        # Autograd forbids changing a view made here in place, as an activation function may.
        output = layer._multiply(x, bias).detach()
        weight = layer._local("weight")
        ctx.save_for_backward(*parts.of(weight))
        ctx.kind = weight.format, weight._k
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = grad @ BlockScaledTensor(*ctx.saved_tensors, *ctx.kind).dequantize(grad.dtype)
        if ctx.needs_input_grad[1]:
            bias_grad = grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
        return x_grad, bias_grad, None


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
    _kept: tuple[Any, Any, Any] = (None, None, None)  # the latest call's signature and options, and its plan
    # Once a call has come twice, what `forward` needs to know it again. In a model, where the CPU's caches
    # are cold, each call into torch that this spares is worth a microsecond.
    _repeat: tuple[gate.Lookalikes, Any, bool, product.Multiplier] | None = None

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
        self.activations, self.precision = activations, precision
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
        parameters = self._parameters  # A module's attributes are slow to read.
        weight = parameters.get("weight")
        if type(weight) is BlockScaledWeight and not torch.compiler.is_dynamo_compiling() and self._repeat:
            lookalikes, options, has_gradient, multiplier = self._repeat
            bias = parameters.get("bias", _ELSEWHERE)
            tensors = (input, weight._elements, weight._blocked_scales, weight.global_scale, bias)
            if (
                options == (weight.format, self.activations, self.precision)
                and not (has_gradient and torch.is_grad_enabled())
                and (addresses := lookalikes.addresses(tensors))
            ):
                return multiplier.run_layer(tensors, addresses)
        if not torch_compat.is_dtensor(weight):
            return self._forward(input, self.bias)
        sharding = parallel.sharding_of(weight)
        parallel.check_input(input, sharding.mesh, self.in_features)
        return parallel.linear(self._forward, input, self.bias, sharding, self.out_features)

    def _forward(self, input: Tensor, bias: Tensor | None) -> Tensor:
        if not isinstance(input, Tensor):
            self._check_call(input, None)
        input = in_autocast_dtype("input", input)
        if torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad)):
            self._check_call(input, bias)
            return _WithGradient.apply(input, bias, self)
        return self._multiply(input, bias)

    def _multiply(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """A call like the one before it needs no checks but the gate's, and has its plan."""
        weight = self._local("weight")
        tensors = (input, *parts.of(weight), bias)
        options = (weight.format, self.activations, self.precision == "fast")
        if gate.is_watched() or not (passed := gate.inspect(tensors)):
            self._check_call(input, bias)
            return ops.linear(*tensors, *options)
        signature, kept_options, multiplier = self._kept
        if signature != passed[1] or options != kept_options:
            if options == kept_options and product.differ_only_in_rows(signature, passed[1]):
                multiplier = multiplier.for_other_rows(passed[1][0])
            else:
                self._check_call(input, bias)
                passed = gate.admit(_NAMES, tensors)
                multiplier = None
            multiplier = multiplier or remember(product.layer_multiplier, passed[1], *options)
            vars(self).update(_kept=(passed[1], options, multiplier), _repeat=None)
        elif not (input.requires_grad or torch.is_autocast_enabled(input.device.type)):
            settings = (weight.format, self.activations, self.precision)
            has_gradient = bias is not None and bias.requires_grad
            vars(self)["_repeat"] = gate.Lookalikes(tensors, passed[2]), settings, has_gradient, multiplier
        return multiplier.run_layer(passed[0], passed[2])

    def _check_call(self, input: Tensor, bias: Tensor | None) -> None:
        check_tensor("input", input, WIDE_DTYPES)
        weight = self._local("weight")
        if input.shape[-1] != weight._k:
            raise ValueError(f"input: expected shape (..., {weight._k}), got {tuple(input.shape)}")
        check_options(weight.format, self.activations, self.precision)
        check_device("input", input, weight.device)
        if bias is not None:
            self._check_bias("bias", "weight", bias)
            check_device("bias", bias, input.device)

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
