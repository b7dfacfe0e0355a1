"""The config that vLLM knows as "gemm_amax". What it needs only once it is asked for, it imports then."""

from typing import Any

import torch
import vllm
from packaging.specifiers import SpecifierSet
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

NAME = "gemm_amax"
TESTED = SpecifierSet("==0.36.*")
HOPPER = 90

logger = init_logger(f"vllm.{NAME}")  # vLLM shows only the loggers under its own


def warn_if_untested() -> None:
    if not TESTED.contains(vllm.__version__, prereleases=True):
        logger.warning_once(
            "gemm-amax is tested with vllm%s, and this is %s. Compare its outputs with vLLM's own.",
            str(TESTED),
            vllm.__version__,
        )


class GemmAmaxConfig(QuantizationConfig):
    """An instance is for a dense checkpoint. For any other, `from_config` gives one of another class."""

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant != NAME:
            return None
        warn_if_untested()
        from gemm_amax.vllm import _configs

        _configs.check_convention(hf_quant_cfg, hf_config)
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        from gemm_amax.vllm import _configs

        return _configs.read(config)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        warn_if_untested()
        from gemm_amax.vllm import _methods

        return _methods.for_dense(self, layer, prefix)

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return HOPPER

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []
