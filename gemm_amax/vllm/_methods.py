"""Which method a layer gets: ours if we can serve it, and otherwise vLLM's own, with a line that says why."""

import re
from collections.abc import Callable
from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from gemm_amax.vllm import _experts, _linear, _settings
from gemm_amax.vllm._entry import HOPPER, logger
from gemm_amax.vllm._schemes import Scheme, UnservedError
from gemm_amax.vllm._settings import ORIGIN, Settings

_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)$")


class Served:
    """Comes before a config of vLLM's among the bases, since vLLM's models ask for its class and its name."""

    def scheme(self, layer: Any, prefix: str) -> Scheme | None:
        """None for a dense layer. An `UnservedError` for one in a format that we lack."""
        raise NotImplementedError

    def experts_method(self, layer: Any, prefix: str, settings: Settings) -> Any:
        scheme = self.scheme(layer, prefix)
        return scheme and _experts.GemmAmaxExperts(layer.moe_config, [scheme, scheme], settings)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        def ours() -> Any:
            if isinstance(layer, RoutedExperts):
                return self.experts_method(layer, prefix, settings)
            scheme = self.scheme(layer, prefix) if isinstance(layer, LinearBase | ParallelLMHead) else None
            return scheme and _linear.GemmAmaxLinear(scheme, settings)

        settings = _checked_settings(self)
        if settings.format or settings.ignore:
            raise ValueError(
                f"{ORIGIN}: format and ignore are for a dense checkpoint, and this one is quantized"
            )
        return _if_served(layer, prefix, ours) or super().get_quant_method(layer, prefix)  # type: ignore[misc]

    @classmethod
    def get_min_capability(cls) -> int:
        return HOPPER


def for_dense(config: Any, layer: Any, prefix: str) -> Any:
    """Heads and routers stay dense, as they do under `quantize_model`."""
    settings = _checked_settings(config)
    if (format := settings.format) is None:
        raise ValueError(f"The checkpoint is dense. Choose a format for it, as with {ORIGIN}.format nvfp4")

    def ours() -> Any:
        if _ROUTER.search(prefix) or should_ignore_layer(
            prefix, settings.ignore, config.packed_modules_mapping
        ):
            return None
        if isinstance(layer, RoutedExperts):
            return _experts.GemmAmaxOnlineExperts(layer.moe_config, format, settings)
        return _linear.GemmAmaxOnlineLinear(format, settings) if isinstance(layer, LinearBase) else None

    method = _if_served(layer, prefix, ours)
    return method or (UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None)


def _checked_settings(config: Any) -> Settings:
    if config.online_quantization_config is not None:
        raise ValueError(f"--quantization-config chooses among vLLM's own methods. Our settings are {ORIGIN}")
    return _settings.current()


def _if_served(layer: Any, prefix: str, ours: Callable[[], Any]) -> Any:
    try:
        if (method := ours()) and isinstance(layer, RoutedExperts):
            _experts.check_served(layer)
    except UnservedError as reason:
        every = re.sub(r"\.\d+\.", ".*.", prefix)  # so that one line stands for all of a model's blocks
        logger.warning_once("gemm_amax leaves %s to vLLM's own method: %s.", every, str(reason))
        return None
    return method
