"""The layer."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from api_base import torch_compat
from gemm_amax._api import parallel
from gemm_amax._api.arguments import WIDE_DTYPES, check_device, check_tensor
from gemm_amax.float8 import _fsdp, _parallel
from gemm_amax.float8._config import MX_BLOCK, Cast, Float8LinearConfig, check_type, products
from gemm_amax.float8._products import LinearFunction


class Float8Linear(nn.Linear):
    """An `nn.Linear` whose products are in 8 bits. Its parameters and their gradients keep their dtype."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        config: Float8LinearConfig | None = None,
    ) -> None:
        config = Float8LinearConfig() if config is None else config
        check_type("config", config, Float8LinearConfig)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.config = config
        self._adopt(self.weight)

    @classmethod
    def from_float(cls, mod: nn.Linear, config: Float8LinearConfig | None = None) -> "Float8Linear":
        """A layer that shares `mod`'s parameters, and its tensor parallelism if it has any."""
        check_type("mod", mod, nn.Linear)
        if (
            any(mod.children())
            or not isinstance(mod.weight, nn.Parameter)
            or nn.parameter.is_lazy(mod.weight)
        ):
            raise ValueError("expected a Linear with an initialized weight parameter and no child modules")
        layer = cls(mod.in_features, mod.out_features, bias=False, device="meta", config=config)
        layer._adopt(mod.weight)
        layer.bias = mod.bias
        if torch_compat.is_parallelized(mod):
            _parallel.checked_sharding(layer.weight, layer.config)
            torch_compat.carry_parallelism(mod, layer)
        return layer.train(mod.training)

    def _adopt(self, weight: Tensor) -> None:
        if self.config.enable_fsdp_float8_all_gather and not _fsdp.is_wrapped(weight):
            if type(weight) is not nn.Parameter:
                raise ValueError(
                    "enable_fsdp_float8_all_gather: expected a plain weight (convert before fully_shard), "
                    f"got a {type(weight).__name__}"
                )
            weight = nn.Parameter(_fsdp.wrap(weight), weight.requires_grad)
        elif not self.config.enable_fsdp_float8_all_gather and isinstance(weight, _fsdp.ShardedWeight):
            weight = nn.Parameter(weight.plain, weight.requires_grad)
        self.weight = weight

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if torch_compat.is_dtensor(weight):
            return self._sharded_forward(input, weight)
        check_tensor("input", input, WIDE_DTYPES)
        check_device("input", input, weight.device)
        if input.shape[-1] != self.in_features:
            raise ValueError(f"input: expected {self.in_features} features, got shape {tuple(input.shape)}")
        return self._local_forward(weight, input, self.bias)

    def _sharded_forward(self, input: Tensor, weight: Any) -> Tensor:
        sharding = _parallel.checked_sharding(weight, self.config)
        parallel.check_input(input, sharding.mesh, self.in_features)
        local = functools.partial(self._local_forward, weight.to_local())
        return parallel.linear(local, input, self.bias, sharding, self.out_features)

    def _local_forward(self, weight: Tensor, input: Tensor, bias: Tensor | None) -> Tensor:
        if not input.is_meta and torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))

        bias = None if bias is None else bias.to(input.dtype)
        data, scale = None, None
        if isinstance(weight, _fsdp.GatheredWeight):
            data, scale = weight.elements, weight.scale
        return LinearFunction.apply(input, weight, bias, data, scale, self.config)

    def extra_repr(self) -> str:
        casts = (f"{each.name}={_describe(each.a)} × {_describe(each.b)}" for each in products(self.config))
        return ", ".join((super().extra_repr(), *casts))

    # Checkpoints hold ordinary tensors, whether or not the weight is gathered in 8 bits.
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and _fsdp.is_wrapped(self.weight):
            destination[prefix + "weight"] = _fsdp.map_local(_fsdp.unwrap, destination[prefix + "weight"])

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        *rest: Any,
        **named: Any,
    ) -> None:
        key, replaces = prefix + "weight", local_metadata.get("assign_to_params_buffers")
        if replaces and isinstance(state_dict.get(key), Tensor) and _fsdp.is_wrapped(self.weight):
            state_dict = {**state_dict, key: _fsdp.map_local(_fsdp.wrap, state_dict[key])}
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest, **named)


def _describe(cast: Cast) -> str:
    kind = cast.kind if cast.block == MX_BLOCK else "{}×{}".format(*cast.block)
    return "uncast" if cast.kind == "disabled" else f"{kind} {str(cast.dtype).rpartition('_')[2]}"
