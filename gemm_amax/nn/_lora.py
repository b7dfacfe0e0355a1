"""peft's LoRA of a parameter, on our experts.

peft adds B·A to the parameter for each call, which a block-scaled weight cannot take. So its wrapper hands
the factors to the layer, which applies them to each expert's rows. There is a wrapper for each weight, one
around the other.
"""

from typing import Any

from peft.tuners import lora
from torch import Tensor

from gemm_amax._api.experts import Adapter
from gemm_amax.nn import _dense
from gemm_amax.nn._adapters import NO_MERGE
from gemm_amax.nn._model_experts import interleaved


class ParamWrapper(lora.ParamWrapper):
    """peft knows its wrappers by this name."""

    _stem: str
    _has_halves: bool  # B has all of the gate's rows before those of up, as the dense weight does

    def forward(self, *arguments: Any, _adapters: Any = None, **keywords: Any) -> Tensor:
        if keywords.pop("adapter_names", None):
            raise ValueError("adapter_names: adapters on experts cannot differ between the rows of a batch")
        names = () if self.disable_adapters else self.active_adapters
        own = tuple(self._factors(name) for name in names if name in self.lora_A)
        return self.base_layer(*arguments, _adapters={**(_adapters or {}), self._stem: own}, **keywords)

    def _factors(self, name: str) -> Adapter:
        """A is (E·r, K) with experts outermost, and B is (N, r·E) with experts innermost, in every model."""
        a = self.lora_A[name].weight.unflatten(0, (self.num_experts, -1))
        b = self.lora_B[name].weight.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)
        return Adapter(a, interleaved(b, -2) if self._has_halves else b, self.scaling[name])

    def get_param(self) -> Tensor:
        """For its device and dtype."""
        return getattr(self.get_base_layer(), self._stem)

    def merge(self, *_: Any, **__: Any) -> None:
        raise ValueError(f"{self.parameter_name}: {NO_MERGE}")


def fit(wrapper: Any, stem: str | None) -> None:
    """Ours around the weight that has this `stem`, and with None, peft's own."""
    if stem is not None:
        origin = wrapper.get_base_layer()._origin
        mounts = _dense.mounts(origin.module) if origin else ()
        wrapper.__class__, wrapper._stem = ParamWrapper, stem
        wrapper._has_halves = any(mount.has_halves for mount in mounts if mount.stem == stem)
    elif isinstance(wrapper, ParamWrapper):
        wrapper.__class__ = lora.ParamWrapper
        del wrapper._stem, wrapper._has_halves
