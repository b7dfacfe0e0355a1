"""A linear layer that holds only its quantized weight."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from api_base import checks, gate
from api_base.tensors import ALIGNMENT
from gemm_amax._api import ops, product, saved
from gemm_amax._api.arguments import WIDE_DTYPES, as_global_scale, check_device, check_format, check_tensor
from gemm_amax._api.gemm import PARTNERS
from gemm_amax._api.quantize import quantize
from gemm_amax._api.tensor import BlockScaledTensor
from gemm_amax._core.plan import remember
from gemm_amax.nn import _stored
from gemm_amax_kernels.common.formats import FORMATS


def check_formats(format: str, activations: str | None) -> None:
    check_format(format)
    if activations is not None:
        checks.one_of(f"activations, for {format} weights", activations, (None, *PARTNERS[format]))


class _WithGradient(torch.autograd.Function):
    """The gradient of a dense layer with the dequantized weight. It passes straight through x's rounding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: "BlockScaledLinear") -> Tensor:
        ctx.save_for_backward(layer._elements, layer._scales, layer._global_scale_bits)
        ctx.format, ctx.k = layer.format, layer.in_features
        # Autograd forbids changing a view made here in place, as an activation function may.
        return layer._multiply(x, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            elements, scales, bits = ctx.saved_tensors
            x_grad = grad @ _as_weight(elements, scales, bits, ctx.format, ctx.k, grad.dtype).dequantize(
                grad.dtype
            )
        if ctx.needs_input_grad[1]:
            bias_grad = grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
        return x_grad, bias_grad, None


def _as_weight(
    elements: Tensor, scales: Tensor, bits: Tensor | None, format: str, k: int, dtype: torch.dtype
) -> BlockScaledTensor:
    whole = None if bits is None else bits.view(torch.float32)
    return BlockScaledTensor(elements, scales, whole, format, k, dtype)


def _as_buffers(weight: BlockScaledTensor) -> dict[str, Tensor | None]:
    """All are integers, which whatever casts a model's floating-point tensors passes over."""
    elements, whole = weight._elements, as_global_scale(weight.global_scale, weight.shape, weight.device)
    if not gate.is_watched() and gate.inspect([elements]) and elements.data_ptr() % ALIGNMENT:
        elements = elements.clone()  # once, where `gemm` would on every call
    if whole is None and FORMATS[weight.format].has_global_scale:
        whole = elements.new_ones((), dtype=torch.float32)
    bits = None if whole is None else whole.contiguous().view(torch.int32)
    return {"_elements": elements, "_scales": weight._blocked_scales, "_global_scale_bits": bits}


class BlockScaledLinear(torch.nn.Module):
    """`x @ weight.T + bias`, for a frozen (out_features, in_features) weight whose memory the layer shares.

    With `activations=None`, 16-bit inputs are multiplied as they are, and float32 is rounded to bfloat16.
    With a format, inputs are quantized to it on each call, each token by itself. The output has the input's
    dtype, or autocast's. `precision` is that of `gemm`. Gradients reach the input and the bias.
    """

    _elements: Tensor
    _scales: Tensor
    _global_scale_bits: Tensor | None
    bias: torch.nn.Parameter | None
    _weight_dtype = saved.UNKNOWN_DTYPE  # a layer that an earlier release pickled has none of its own
    _kept: tuple[Any, Any, Any] = (None, None, None)  # the latest call's signature and options, and its plan

    def __init__(
        self,
        weight: BlockScaledTensor,
        bias: Tensor | None = None,
        *,
        activations: str | None = None,
        precision: str = "exact",
    ) -> None:
        super().__init__()
        expected = "a BlockScaledTensor (`from_linear` takes an nn.Linear)"
        checks.require(isinstance(weight, BlockScaledTensor), "weight", expected, type(weight).__name__)
        checks.require(len(weight.shape) == 2, "weight", "2 dimensions", f"shape {tuple(weight.shape)}")
        check_formats(weight.format, activations)
        checks.one_of("precision", precision, ("exact", "fast"))
        self.out_features, self.in_features = weight.shape
        self._weight_dtype = weight.dtype
        self.format, self.activations, self.precision = weight.format, activations, precision
        if bias is not None:
            self._check_bias("bias", bias)
            checks.require(
                bias.device == weight.device, "bias", f"the weight's device, {weight.device}", bias.device
            )
            if not isinstance(bias, torch.nn.Parameter):
                bias = torch.nn.Parameter(bias.detach(), bias.requires_grad)
        self.register_parameter("bias", bias)
        for name, buffer in _as_buffers(weight).items():
            self.register_buffer(name, buffer, persistent=False)

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, format: str, *, activations: str | None = None, precision: str = "exact"
    ) -> "BlockScaledLinear":
        """Quantize the weight where it is, and share the bias. The meta device gives a skeleton to load."""
        checks.require(isinstance(linear, torch.nn.Linear), "linear", "an nn.Linear", type(linear).__name__)
        check_tensor("linear.weight", linear.weight, WIDE_DTYPES)
        with torch.inference_mode(False):  # or the layer would be unfit for gradients and for loading
            weight = quantize(linear.weight, format)
            layer = cls(weight, linear.bias, activations=activations, precision=precision)
        return layer.train(linear.training)

    @property
    def weight(self) -> BlockScaledTensor:
        """It shares the layer's memory."""
        buffers = (self._elements, self._scales, self._global_scale_bits)
        return _as_weight(*buffers, self.format, self.in_features, self._weight_dtype)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            self._check_call(input, None)
        device_type, bias = "cuda" if input.is_cuda else input.device.type, self.bias
        if device_type != "meta" and torch.is_autocast_enabled(device_type):
            checks.one_of("input", input.dtype, WIDE_DTYPES, "dtype ")
            input = input.to(torch.get_autocast_dtype(device_type))
        if torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad)):
            self._check_call(input, bias)
            return _WithGradient.apply(input, bias, self)
        return self._multiply(input, bias)

    def _multiply(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """A call like the one before it needs no checks but the gate's, and has its plan."""
        buffers = self._buffers  # a module's attributes are slow to read
        tensors = (input, buffers["_elements"], buffers["_scales"], buffers["_global_scale_bits"], bias)
        options = (self.format, self.activations, self.precision == "fast")
        if gate.is_watched() or not (passed := gate.inspect(tensors)):
            self._check_call(input, bias)
            return ops.linear(*tensors, *options)
        signature, kept_options, multiplier = self._kept
        if signature != passed[1] or options != kept_options:
            if options != kept_options or not product.differ_only_in_rows(signature, passed[1]):
                self._check_call(input, bias)
            multiplier = remember(product.layer_multiplier, passed[1], *options)
            vars(self)["_kept"] = passed[1], options, multiplier
        return multiplier.run_layer(passed)

    def _check_call(self, input: Tensor, bias: Tensor | None) -> None:
        check_tensor("input", input, WIDE_DTYPES)
        if input.shape[-1] != self.in_features:
            raise ValueError(f"input: expected shape (..., {self.in_features}), got {tuple(input.shape)}")
        check_formats(self.format, self.activations)
        checks.one_of("precision", self.precision, ("exact", "fast"))
        check_device("input", input, self._elements.device)
        if bias is not None:
            self._check_bias("bias", bias)
            check_device("bias", bias, input.device)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_kept"}

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format}, activations={self.activations}"
        )

    def _check_bias(self, name: str, bias: Tensor) -> None:
        check_tensor(name, bias, WIDE_DTYPES)
        shape = (self.out_features,)
        checks.require(bias.shape == shape, name, f"shape {shape}", tuple(bias.shape))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "BlockScaledLinear":
        def sparing_integers(tensor: Tensor) -> Tensor:  # `Module.type` casts those too
            result = fn(tensor)
            return (
                result
                if tensor.is_floating_point() or result.dtype == tensor.dtype
                else tensor.to(result.device)
            )

        super()._apply(sparing_integers, recurse)
        # Only trying `fn` tells what it would make of a dense weight.
        dtype = fn(self._elements.new_empty(0, dtype=self._weight_dtype)).dtype
        if dtype in WIDE_DTYPES:
            self._weight_dtype = dtype
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: part for key, part in _stored.write(self.weight).items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Everything is checked before anything is written."""
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            self._check_state(state_dict, prefix, assign)
            names = _stored.names(state_dict, prefix, self._global_scale_bits is not None)
            missing = [name for name in names if name not in state_dict]
            weight = None if missing else _stored.read(state_dict, prefix)
        except ValueError as error:
            error_msgs.append(str(error))
            return
        missing_keys += missing
        if weight is not None:
            self._take(weight, assign)
        others = {name: value for name, value in state_dict.items() if name not in names}
        if missing and missing != names and self.bias is not None and prefix + "bias" in others:
            others[prefix + "bias"] = self.bias  # the old weight stays, so its bias does
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _check_state(self, state: Mapping[str, Any], prefix: str, assign: bool) -> None:
        if prefix + "weight" in state:
            raise ValueError(
                f"{prefix}weight: expected a BlockScaledLinear's tensors. Load a dense weight before "
                "`quantize_model`, and another library's quantized one with `load_quantized`"
            )
        if prefix + _stored.HEADER in state:
            format, shape, *_ = _stored.read_header(state, prefix)
            own = (self.out_features, self.in_features)
            expected, got = f"{self.format} of shape {own}", f"{format} of shape {shape}"
            checks.require((format, shape) == (self.format, own), prefix + _stored.HEADER, expected, got)
            if self._elements.is_meta and not assign:
                raise ValueError(f"{prefix}{_stored.ELEMENTS}: a layer on the meta device needs assign=True")
        if self.bias is not None and prefix + "bias" in state:
            self._check_bias(prefix + "bias", state[prefix + "bias"])

    def _take(self, weight: BlockScaledTensor, assign: bool) -> None:
        for name, buffer in _as_buffers(weight).items():
            own = getattr(self, name)
            if assign or buffer is None:
                setattr(self, name, buffer)
            elif own is not None and own.shape == buffer.shape:
                own.copy_(buffer)  # in place, so that captured graphs see it
            else:  # a global scale of another shape
                with torch.inference_mode(False):  # as in `from_linear`
                    setattr(self, name, buffer.to(self._elements.device, copy=True))


# Pickles name the class by its public path.
BlockScaledLinear.__module__ = "gemm_amax.nn"
