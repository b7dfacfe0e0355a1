"""vLLM's configs for the conventions that we serve. They parse as ever, and give a layer's scheme."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config, modelopt
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.compressed_tensors.transform.linear import (
    get_linear_transform_schemes,
)
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from gemm_amax.vllm import _saved, _schemes
from gemm_amax.vllm._entry import NAME
from gemm_amax.vllm._experts import GemmAmaxExperts
from gemm_amax.vllm._methods import Served
from gemm_amax.vllm._schemes import Scheme, UnservedError
from gemm_amax.vllm._settings import Settings

# By the bits of an element, the strategy, and the size of a group or a block.
_COMPRESSED = {
    (4, "tensor_group", 16): _schemes.PACKED_NVFP4,
    (4, "group", 32): _schemes.PACKED_MXFP4,
    (8, "group", 32): _schemes.MXFP8,
    (8, "block", (128, 128)): _schemes.FP8_BY_BLOCK,
    (8, "tensor", None): _schemes.FP8_BY_TENSOR,
    (8, "channel", None): _schemes.FP8_BY_ROW,
}
_MODELOPT = {
    "NVFP4": _schemes.NVFP4,
    "W4A16_NVFP4": _schemes.NVFP4,
    "MXFP8": _schemes.MXFP8,
    "FP8": _schemes.FP8_BY_TENSOR,
    "W8A16_FP8": _schemes.FP8_BY_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": _schemes.FP8_BY_ROW,
    "FP8_PB_WO": _schemes.FP8_BY_BLOCK,
}
_FUSED = {("gate_proj", "up_proj"): "gate_up_proj", ("w1", "w3"): "w13"}
_TOWERS = ("vision_tower", "vision_model", "vit_large_projector")  # which old exports forget to exclude


class CompressedTensors(Served, CompressedTensorsConfig):
    def scheme(self, layer: Any, prefix: str) -> Scheme | None:
        if (weights := (self.get_scheme_dict(layer, prefix) or {}).get("weights")) is None:
            return None
        mapping = self.packed_modules_mapping
        if any(get_linear_transform_schemes(layer, prefix, self.transform_config, mapping)):
            raise UnservedError("its activations are rotated")
        size = weights.group_size if "group" in weights.strategy else tuple(weights.block_structure or ())
        scheme = _COMPRESSED.get((weights.num_bits, weights.strategy, size or None))
        if not (scheme and weights.type == "float" and weights.symmetric):
            raise UnservedError(f"we lack its format, {weights.type}{weights.num_bits} by {weights.strategy}")
        return scheme

    def experts_method(self, layer: Any, prefix: str, settings: Settings) -> Any:
        """The config names the projections of each expert, or the fused ones."""
        self._add_fused_moe_to_target_scheme_map()
        first, last = layer.ckpt_gate_proj_name, layer.ckpt_down_proj_name
        names = [f"{prefix}.0.{name}" for name in (first, layer.ckpt_up_proj_name or first, last)]
        if not any(
            self.get_scheme_dict(layer, name) or should_ignore_layer(name, self.ignore) for name in names
        ):
            fused = _FUSED.get((first, layer.ckpt_up_proj_name), first)
            names = [f"{prefix}.{name}" for name in (fused, fused, last)]
        gate, up, down = (self.scheme(layer, name) for name in names)
        # vLLM refuses what is left: gate and up that differ, and experts that are only in part quantized.
        return gate and down and gate == up and GemmAmaxExperts(layer.moe_config, [gate, down], settings)


class _ModelOpt(Served, modelopt.ModelOptQuantConfigBase):
    def scheme(self, layer: Any, prefix: str) -> Scheme | None:
        if self.is_layer_excluded(prefix) or not (algorithm := self._field(prefix, "quant_algo")):
            return None
        model_type = get_current_vllm_config().model_config.hf_text_config.model_type
        has_own_loader = model_type == "llama4_text" or getattr(self, "moe_quant_algo", None)
        has_own_loader = has_own_loader or algorithm == "FP8_PB_WO"
        if isinstance(layer, RoutedExperts) and has_own_loader:
            raise UnservedError("they are stored in a way that only vLLM's loader for them knows")
        if encoding := self._field(prefix, "weight_scale_encoding"):
            raise UnservedError(f"its scales are encoded as {encoding}")
        if algorithm not in _MODELOPT:
            raise UnservedError(f"we lack its format, {algorithm}")
        return _MODELOPT[algorithm]

    def _field(self, prefix: str, name: str) -> Any:
        if name != "quant_algo":
            return getattr(self, name, None)
        return None if any(tower in prefix for tower in _TOWERS) else self.quant_method


class ModelOptFp8(_ModelOpt, modelopt.ModelOptFp8Config):
    pass


class ModelOptNvFp4(_ModelOpt, modelopt.ModelOptNvFp4Config):
    pass


class ModelOptMxFp8(_ModelOpt, modelopt.ModelOptMxFp8Config):
    pass


class ModelOptMixed(_ModelOpt, modelopt.ModelOptMixedPrecisionConfig):
    def _field(self, prefix: str, name: str) -> Any:
        return self._resolve_layer_field(prefix, name)


class GptOss(Served, GptOssMxfp4Config):
    def scheme(self, layer: Any, prefix: str) -> Scheme | None:
        return _schemes.MXFP4 if isinstance(layer, RoutedExperts) else None


class Fp8(Served, Fp8Config):
    def scheme(self, layer: Any, prefix: str) -> Scheme | None:
        mapping, mode = self.packed_modules_mapping, self.ignored_layers_match_mode
        if isinstance(layer, ParallelLMHead) or is_layer_skipped(
            prefix, self.ignored_layers, mapping, match_mode=mode
        ):
            return None
        if isinstance(layer, RoutedExperts) and self.store_dtype == "mxfp4":
            raise UnservedError("vLLM has loaders of its own for MXFP4 experts in an FP8 checkpoint")
        if not self.weight_block_size:
            return _schemes.FP8_BY_TENSOR
        if list(self.weight_block_size) != [128, 128]:
            raise UnservedError(f"we lack its format, FP8 in blocks of {self.weight_block_size}")
        return _schemes.FP8_BY_BLOCK._replace(blocks="weight_scale_inv")


# By the name under which vLLM would serve the checkpoint itself.
_CONFIGS: dict[str, Any] = {
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gpt_oss_mxfp4": GptOss,
    "modelopt": ModelOptFp8,
    "modelopt_fp4": ModelOptNvFp4,
    "modelopt_mixed": ModelOptMixed,
    "modelopt_mxfp8": ModelOptMxFp8,
    "mxfp8": ModelOptMxFp8,
}


def _method(section: dict[str, Any], hf_config: Any = None) -> str:
    """Some of vLLM's configs claim a checkpoint by its model or its algorithm, whatever its method."""
    configs = (get_quantization_config(name) for name in QUANTIZATION_METHODS)
    claims = (config.override_quantization_method(section, None, hf_config) for config in configs)
    return next(filter(None, claims), section["quant_method"])


def check_convention(section: dict[str, Any], hf_config: Any) -> None:
    if not _saved.is_ours(section) and (method := _method(section, hf_config)) not in _CONFIGS:
        raise ValueError(
            f"--quantization {NAME} serves compressed-tensors, ModelOpt, FP8 and gpt-oss checkpoints, and "
            f"this one is for vLLM's {method!r}. Serve it without that option."
        )


def read(section: dict[str, Any]) -> Any:
    return _saved.Saved() if _saved.is_ours(section) else _CONFIGS[_method(section)].from_config(section)
