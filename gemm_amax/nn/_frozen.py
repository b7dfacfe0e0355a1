"""What the layers share: block-scaled weights as frozen parameters, and their way into a state and back."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from api_base import checks, gate
from api_base.torch_compat import is_dtensor
from gemm_amax._api.arguments import WIDE_DTYPES, check_tensor
from gemm_amax._checkpoint import stored
from gemm_amax._checkpoint.scales import check_scales
from gemm_amax._tensor.tensor import BlockScaledTensor, plain
from gemm_amax.nn import _adapters, _guard, _misfits, _state
from gemm_amax.nn._origin import Origin
from gemm_amax.nn._weight import BlockScaledWeight, parts, sharding
from gemm_amax.nn._weight.values import FROZEN

_PLANS = ("_call",)  # attributes that hold native code, and can be neither copied nor pickled


class StoredPart:
    """The attribute that has a state_dict key's name, where torch's tools look for it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Any, owner: type) -> Any:
        if layer is None:
            return self
        stem = next(stem for stem in layer._BIASES if self._name.startswith(stem))
        return stored.write_part(layer._weight(stem), self._name.removeprefix(stem))


class FrozenWeights(torch.nn.Module):
    _parameters: dict[str, Any]
    _BIASES: ClassVar[dict[str, str]]  # by the stem of their weight, which is that parameter's name
    _state_device: str | None = None  # where a state_dict's copies go, if not beside the weights
    _origin: Origin | None = None
    _is_hf_initialized = True  # or transformers would draw the weights anew

    def _hold(self, stem: str, weight: BlockScaledTensor) -> None:
        _adapters.watch()
        _guard.watch()
        weight = parts.for_a_layer(parts.mapped(weight, _state.unlinked))
        if (whole := weight.global_scale) is not None and not (whole.is_meta or gate.is_watched()):
            check_scales(f"{stem}.global_scale", whole)
        self._parameters[stem] = BlockScaledWeight(weight)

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
        shape = tuple(self._local(stem).shape[:-1])
        if bias.shape != shape:
            raise ValueError(f"{name}: expected shape {shape}, got {tuple(bias.shape)}")

    def _local(self, stem: str) -> BlockScaledWeight:
        """The parameter, or this rank's part of it. torch.compile can trace this."""
        weight: Any = self._parameters.get(stem)
        if type(weight) is BlockScaledWeight:
            return weight
        weight = weight.to_local() if is_dtensor(weight) else weight
        if not isinstance(weight, BlockScaledWeight):
            raise ValueError(
                f"{stem}: something has put a dense tensor in the place of this block-scaled weight, as "
                "DataParallel, FSDP1 and parametrizations do. DDP, fully_shard and adapters keep it"
            )
        return weight

    def _bias(self, name: str) -> Tensor | None:
        """A module's attributes are slow to read. Under FSDP or a parametrization, it is no parameter."""
        parameters = self._parameters
        return parameters[name] if name in parameters else getattr(self, name)

    def _weight(self, stem: str) -> BlockScaledTensor:
        return plain(self._local(stem))

    @property
    def _shard(self) -> str | None:
        return sharding.describe(self._parameters[next(iter(self._BIASES))])

    def register_parameter(self, name: str, param: Any) -> None:
        if name in self._BIASES:
            local = sharding.local(param)
            if not isinstance(local, BlockScaledWeight):
                raise ValueError(f"{name}: {FROZEN} (in an assignment of a {type(local).__name__})")
            param.requires_grad_(False)  # torch's plans before 2.9 wrap it in a parameter that trains
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """torch would swap each weight for `fn` of it, which a compiled model does not allow."""
        weights = {stem: _applied(fn, self._parameters[stem]) for stem in self._BIASES}
        self._parameters.update(dict.fromkeys(weights))
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters.update(weights)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _PLANS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not self._BIASES.keys() <= state["_parameters"].keys():
            raise RuntimeError(
                f"an earlier gemm-amax pickled this {type(self).__name__}. Open it with that release, and "
                "save its state_dict, which every later one reads"
            )
        _adapters.watch()
        _guard.watch()
        super().__setstate__(state)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        for stem in self._BIASES:
            destination |= _state.write(self, stem, prefix + stem)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for stem in self._BIASES:
            del destination[prefix + stem]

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
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            state = self._upgrade_state(_guard.drop(dict(state_dict), prefix), prefix)
            _misfits.check_layer(self, state, prefix)
            names = [name for stem in self._BIASES for name in self._check_state(state, prefix, stem, assign)]
            missing = [name for name in names if name not in state]
            writes = [] if missing else [self._prepare(state, prefix, stem, assign) for stem in self._BIASES]
        except ValueError as error:
            error_msgs.append(str(error))
            return
        missing_keys += missing
        for write in writes:
            write()
        others = {name: value for name, value in state.items() if name not in names}
        for name, bias in self.named_parameters(prefix[:-1], recurse=False):
            if missing and missing != names and name in others:
                others[name] = bias  # the old weight stays, so its bias does
        weights = {stem: self._parameters[stem] for stem in self._BIASES}
        self._parameters.update(dict.fromkeys(weights))  # or torch would miss a key for each
        try:
            reports = (missing_keys, unexpected_keys, error_msgs)
            super()._load_from_state_dict(others, prefix, local_metadata, strict, *reports)
        finally:
            self._parameters.update(weights)

    def _check_state(self, state: dict[str, Any], prefix: str, stem: str, assign: bool) -> list[str]:
        """Returns the names of the weight's tensors."""
        local, key, bias_key = self._local(stem), prefix + stem, prefix + self._BIASES[stem]
        bias, shard = self._parameters[self._BIASES[stem]], None
        if isinstance(sharding.local(state.get(key)), BlockScaledWeight):
            del state[key]  # `set_model_state_dict` adds the model's own parameters to what it is given
        if key + stored.HEADER in state:
            shard = _state.check_header(self._parameters[stem], state, key).shard
            if local.is_meta and not assign:
                raise ValueError(f"{key}{stored.ELEMENTS}: a layer on the meta device needs assign=True")
        if type(bias) is torch.nn.Parameter and bias_key in state:
            self._check_bias(bias_key, stem, state[bias_key])
        elif shard and bias_key in state and not is_dtensor(state[bias_key]):
            state[bias_key] = sharding.placed_like(state[bias_key], bias)
        return stored.names(state, key, local.global_scale is not None)

    def _prepare(self, state: Mapping[str, Any], prefix: str, stem: str, assign: bool) -> Callable[[], None]:
        """Checks the stored weight, and returns what takes it."""
        weight, own = self._parameters[stem], self._weight(stem)
        new = _state.read(weight, state, prefix + stem)
        shapes = {None if each.global_scale is None else each.global_scale.shape for each in (own, new)}
        if not assign and (len(shapes) == 1 or own.device.type == "cuda"):
            try:
                parts.fitted_global_scale(own.global_scale, new.global_scale)
            except ValueError as error:
                raise ValueError(
                    f"{prefix}{stem}{stored.GLOBAL_SCALE}: {error}, and a captured CUDA graph would not "
                    "see new memory. Load it on this device with assign=True, and capture any graph again"
                ) from None
            return functools.partial(parts.overwrite, own, new)
        with torch.inference_mode(False):  # or the layer would be unfit for gradients and for loading
            new = new if assign else parts.mapped(new, lambda part: part.to(own.device, copy=True))
        replacement = _parameter(dataclasses.replace(new, dtype=own.dtype), weight)
        return functools.partial(self._parameters.__setitem__, stem, replacement)


def _parameter(local: BlockScaledTensor, like: Any) -> Any:
    """A layer's parameter, sharded as `like` is."""
    return torch.nn.Parameter(sharding.placed_like(BlockScaledWeight(local), like), requires_grad=False)


def _applied(fn: Callable[[Tensor], Tensor], weight: Any) -> Any:
    """`fn` moves the parts and casts none. Only trying it tells which dtype it would give a dense weight."""
    local = sharding.local(weight)

    def moved(part: Tensor) -> Tensor:
        bits = part.view(torch.int32) if part.is_floating_point() else part
        result = fn(bits)
        if result.dtype != bits.dtype:  # `Module.type` casts integers too
            result = bits.to(result.device)
        return part if result is bits else result.view(part.dtype)

    with torch.inference_mode(False):
        new, dtype = parts.mapped(local, moved), fn(local._elements.new_empty(0, dtype=local.dtype)).dtype
    new.dtype = dtype if dtype in WIDE_DTYPES else local.dtype
    is_same = new._elements is local._elements and new.dtype == local.dtype
    return weight if is_same else _parameter(new, weight)
