"""What the layers share: frozen block-scaled weights, kept in buffers.

The buffers have the names of the state_dict's keys, but hold what the kernels read: padded elements, blocked
scales, and the global scale's bits. All are integers, which whatever casts a model's floats passes over.
Loaders such as accelerate's put the stored forms straight into them, and `_settle` converts those.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from api_base import checks, gate
from api_base.tensors import ALIGNMENT
from gemm_amax._api import saved
from gemm_amax._api.arguments import PRECISIONS, WIDE_DTYPES, as_global_scale, check_format, check_tensor
from gemm_amax._api.gemm import PARTNERS
from gemm_amax._api.quantize import quantize
from gemm_amax._api.tensor import BlockScaledTensor
from gemm_amax._checkpoint import stored
from gemm_amax._core import formats, layouts
from gemm_amax.nn._origin import Origin
from gemm_amax_kernels.common.formats import FORMATS, K_GRANULE

Held = tuple[Tensor, Tensor, Tensor | None]
_HELD = (stored.ELEMENTS, stored.SCALES, stored.GLOBAL_SCALE)
_PLANS = ("_kept", "_repeat")  # attributes that hold native code, and can be neither copied nor pickled


class Kind(NamedTuple):
    format: str
    shape: tuple[int, ...]


def check_options(format: str, activations: str | None, precision: str) -> None:
    check_format(format)
    if activations is not None:
        checks.one_of(f"activations, for {format} weights", activations, (None, *PARTNERS[format]))
    checks.one_of("precision", precision, PRECISIONS)


def largest(name: str, dense: Tensor) -> float:
    """max|dense|. One value that is not finite would turn its block into NaN, and all of an NVFP4 weight."""
    if dense.is_meta or not dense.numel():
        return 0.0
    least, most = dense.detach().aminmax()
    amax = torch.maximum(-least, most).item()
    checks.require(math.isfinite(amax), name, "finite values", amax)
    return amax


def quantize_weight(
    name: str, dense: Tensor, format: str, rounding: str = "rceil", amax: float | None = None
) -> BlockScaledTensor:
    """`amax` is that of the weights with which it shares its global scale."""
    return quantize(dense.detach(), format, rounding=rounding, amax=max(largest(name, dense), amax or 0))


def in_autocast_dtype(name: str, input: Tensor) -> Tensor:
    device_type = "cuda" if input.is_cuda else input.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return input
    checks.one_of(name, input.dtype, WIDE_DTYPES, "dtype ")
    return input.to(torch.get_autocast_dtype(device_type))


def as_weight(held: Held, kind: Kind, dtype: torch.dtype, cls: Any = BlockScaledTensor) -> BlockScaledTensor:
    elements, scales, bits = held
    whole = None if bits is None else bits.view(torch.float32)
    return cls(elements, scales, whole, kind.format, kind.shape[-1], dtype)


def _as_held(weight: BlockScaledTensor) -> Held:
    elements, whole = weight._elements, as_global_scale(weight.global_scale, weight.shape, weight.device)
    if not gate.is_watched() and gate.inspect([elements]) and elements.data_ptr() % ALIGNMENT:
        elements = elements.clone()  # once, where `gemm` would on every call
    if whole is None and FORMATS[weight.format].has_global_scale:
        whole = elements.new_ones((), dtype=torch.float32)
    if whole is not None and whole.dim():
        whole = whole.expand(*weight.shape[:-2], -1, 1)
    return elements, weight._blocked_scales, None if whole is None else whole.contiguous().view(torch.int32)


class StoredPart:
    """The attribute that has a state_dict key's name. It gives what that key would."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._suffix = next(suffix for suffix in stored.SUFFIXES if name.endswith(suffix))
        self._stem = name.removesuffix(self._suffix)

    def __get__(self, layer: Any, owner: type) -> Any:
        if layer is None:
            return self
        return stored.write_part(layer._weight(self._stem), self._suffix, layer._shard)


class FrozenWeights(torch.nn.Module):
    _BIASES: ClassVar[dict[str, str]]  # by the stem of their weight
    _kinds: dict[str, Kind]
    _weight_dtype = saved.UNKNOWN_DTYPE
    _shard: str | None = None  # as in `stored.Header`
    _state_device: str | None = None  # where a state_dict's copies go, if not beside the weights
    _origin: Origin | None = None
    _is_hf_initialized = True  # or transformers would draw the weights anew

    def _hold(self, stem: str, weight: BlockScaledTensor) -> None:
        self._kinds = {**vars(self).get("_kinds", {}), stem: Kind(weight.format, tuple(weight.shape))}
        self._put(stem, _as_held(weight))

    def _put(self, stem: str, held: Held) -> None:
        self._buffers[stem + stored.HEADER] = None
        self._buffers.update({stem + suffix: part for suffix, part in zip(_HELD, held, strict=True)})

    def _hold_bias(self, stem: str, bias: Tensor | None, device: torch.device) -> None:
        name = self._BIASES[stem]
        if bias is not None:
            self._check_bias(name, stem, bias)
            checks.require(bias.device == device, name, f"the weight's device, {device}", bias.device)
            if not isinstance(bias, torch.nn.Parameter):
                bias = torch.nn.Parameter(bias.detach(), bias.requires_grad)
        self.register_parameter(name, bias)

    def _check_bias(self, name: str, stem: str, bias: Tensor) -> None:
        check_tensor(name, bias, WIDE_DTYPES)
        shape = self._kinds[stem].shape[:-1]
        if bias.shape != shape:
            raise ValueError(f"{name}: expected shape {shape}, got {tuple(bias.shape)}")

    def _as_kept(self, stem: str) -> list[Any]:
        return [self._buffers[stem + suffix] for suffix in _HELD]

    def _held(self, stem: str) -> Held:
        """As the kernels read them, whichever form each buffer has. torch.compile can trace this."""
        (elements, scales, whole), element = self._as_kept(stem), FORMATS[self._kinds[stem].format].element
        if padding := -elements.shape[-1] % (K_GRANULE // formats.per_item(element)):
            elements = formats.pad(elements, (padding,))
        if scales.dim() > 1:
            scales = layouts.block(scales.reshape(1, math.prod(scales.shape[:-1]), scales.shape[-1]))
        if whole is not None and whole.is_floating_point():
            checks.one_of(stem + stored.GLOBAL_SCALE, whole.dtype, (torch.float32,), "the uncast dtype ")
            whole = whole.view(torch.int32)
        return elements, scales, whole

    def _settle(self) -> None:
        for stem in self._kinds:
            header = self._buffers[stem + stored.HEADER]
            if header is not None and not header.is_meta:
                self._check_header({stem + stored.HEADER: header}, "", stem)
            with torch.inference_mode(False):  # or the layer would be unfit for gradients and for loading
                self._put(stem, self._held(stem))

    def _weight(self, stem: str, cls: Any = BlockScaledTensor) -> BlockScaledTensor:
        return as_weight(self._held(stem), self._kinds[stem], self._weight_dtype, cls)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def sparing_integers(tensor: Tensor) -> Tensor:  # `Module.type` casts those too
            result = fn(tensor)
            is_right = tensor.is_floating_point() or result.dtype == tensor.dtype
            return result if is_right else tensor.to(result.device)

        self._settle()
        super()._apply(sparing_integers, recurse)
        # Only trying `fn` tells what it would make of a dense weight.
        elements, *_ = self._held(next(iter(self._kinds)))
        if (dtype := fn(elements.new_empty(0, dtype=self._weight_dtype)).dtype) in WIDE_DTYPES:
            self._weight_dtype = dtype
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _PLANS}

    def _without_weights(self, method: Callable[..., None], *arguments: Any) -> None:
        """Call one of torch's own, which would take the buffers for their stored forms."""
        own = {stem + suffix for stem in self._kinds for suffix in stored.SUFFIXES}
        self._non_persistent_buffers_set |= own
        try:
            method(*arguments)
        finally:
            self._non_persistent_buffers_set -= own

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        self._settle()
        for stem in self._kinds:
            destination |= stored.write(self._weight(stem), prefix + stem, self._shard, self._state_device)
        self._without_weights(super()._save_to_state_dict, destination, prefix, keep_vars)

    def _upgrade_state(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        """With weights that are stored in another way put into ours."""
        return state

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
        reports = (missing_keys, unexpected_keys, error_msgs)
        if self._origin is not None and self._origin.is_dense_in(state_dict, prefix):
            for name in _PLANS:
                vars(self).pop(name, None)
            self._origin.restore(self, self._held(next(iter(self._kinds)))[0].device, self._weight_dtype)
            return self._load_from_state_dict(state_dict, prefix, local_metadata, strict, *reports)
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            state = self._upgrade_state(state_dict, prefix)
            names = [name for stem in self._kinds for name in self._check_state(state, prefix, stem, assign)]
            missing = [name for name in names if name not in state]
            weights = {} if missing else {stem: stored.read(state, prefix + stem) for stem in self._kinds}
        except ValueError as error:
            error_msgs.append(str(error))
            return
        missing_keys += missing
        for stem, weight in weights.items():
            self._take(stem, weight, assign)
        others = {name: value for name, value in state.items() if name not in names}
        for name, bias in self.named_parameters(prefix[:-1], recurse=False):
            if missing and missing != names and name in others:
                others[name] = bias  # the old weight stays, so its bias does
        self._without_weights(super()._load_from_state_dict, others, prefix, local_metadata, strict, *reports)

    def _check_state(self, state: Mapping[str, Any], prefix: str, stem: str, assign: bool) -> list[str]:
        """Returns the names of the weight's tensors."""
        (elements, _, bits), bias = self._held(stem), self._BIASES[stem]
        if prefix + stem + stored.HEADER in state:
            self._check_header(state, prefix, stem)
            if elements.is_meta and not assign:
                name = prefix + stem + stored.ELEMENTS
                raise ValueError(f"{name}: a layer on the meta device needs assign=True")
        if type(self._parameters[bias]) is torch.nn.Parameter and prefix + bias in state:
            self._check_bias(prefix + bias, stem, state[prefix + bias])
        return stored.names(state, prefix + stem, bits is not None)

    def _check_header(self, state: Mapping[str, Any], prefix: str, stem: str) -> None:
        def describe(format: str, shape: tuple[int, ...], shard: str | None) -> str:
            return f"{format} of shape {shape}" + (f", the shard of {shard}" if shard else "")

        header = stored.read_header(state, prefix + stem)
        expected, got = describe(*self._kinds[stem], self._shard), describe(*header[:2], header.shard)
        checks.require(got == expected, prefix + stem + stored.HEADER, expected, got)

    def _take(self, stem: str, weight: BlockScaledTensor, assign: bool) -> None:
        old, new = self._held(stem), _as_held(weight)

        def taken(own: Tensor | None, part: Tensor | None) -> Any:
            if assign or part is None:
                return part
            if own is not None and own.shape == part.shape:
                return own.copy_(part)  # in place, so that captured graphs see it
            with torch.inference_mode(False):  # a global scale of another shape
                return part.to(old[0].device, copy=True)

        self._put(stem, (taken(old[0], new[0]), taken(old[1], new[1]), taken(old[2], new[2])))
