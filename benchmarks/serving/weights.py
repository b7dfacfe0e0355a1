"""Random weights in a model's shapes. Only the config is written, and a seed gives the rest."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.shapes import Model
from gemm_amax import quantize

# By family: the blocks and the vocabulary of the models in `NAMES`.
NAMES = ("Llama-3-8B", "Qwen3-30B-A3B", "gpt-oss-20b")
DEPTHS = {"llama": (32, 128256), "qwen3_moe": (48, 151936), "gpt_oss": (24, 201088)}
ARCHITECTURES = {"llama": "Llama", "qwen3_moe": "Qwen3Moe", "gpt_oss": "GptOss"}
SCHEMES = {
    "mxfp4": {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
    "nvfp4": {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
}
_AMAX = 8  # standard deviations. Joined projections must share NVFP4's global scale for vLLM's kernels.

Tensors = Iterator[tuple[str, Tensor]]


def write_config(model: Model, format: str, share: float, folder: Path) -> None:
    """With a `share` of the model's blocks and vocabulary. gpt-oss has MXFP4 experts, and the rest dense."""
    from transformers import AutoConfig

    blocks, vocabulary = DEPTHS[model.family]
    sizes: dict[str, Any] = {"num_hidden_layers": max(round(blocks * share), 2), "head_dim": model.head_dim}
    sizes |= {"vocab_size": 128 * max(round(vocabulary * share / 128), 1), "max_position_embeddings": 2**17}
    sizes |= {"hidden_size": model.hidden, "intermediate_size": model.inner}
    sizes |= {"num_attention_heads": model.heads, "num_key_value_heads": model.kv_heads}
    if model.experts:
        sizes |= {"num_local_experts": model.experts, "num_experts_per_tok": model.top}
        sizes |= {"num_experts": model.experts, "moe_intermediate_size": model.inner, "norm_topk_prob": True}
    config = AutoConfig.for_model(model.family, dtype="bfloat16", tie_word_embeddings=False, **sizes)
    config.architectures = [f"{ARCHITECTURES[model.family]}ForCausalLM"]
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4, **SCHEMES[format]}}
    config.quantization_config = (
        {"quant_method": "mxfp4"}
        if model.family == "gpt_oss"
        else {"quant_method": "compressed-tensors", "format": f"{format}-pack-quantized"}
        | {"config_groups": {"all": group}, "ignore": ["lm_head", r"re:.*\.gate$"]}
    )
    config.save_pretrained(folder)


class Weights:
    """All blocks together add no more to the stream than it holds at first, so tokens' routes differ."""

    def __init__(self, model: Model, format: str, config: Any, device: torch.device) -> None:
        self._model, self._format, self._config, self._device = model, format, config, device
        self._generator = torch.Generator(device).manual_seed(0)

    def __iter__(self) -> Tensors:
        hidden, vocabulary = self._model.hidden, self._config.vocab_size
        yield "model.embed_tokens.weight", self._normal(vocabulary, hidden)
        for index in range(self._config.num_hidden_layers):
            yield from ((f"model.layers.{index}.{name}", tensor) for name, tensor in self._block())
        yield "model.norm.weight", torch.ones(hidden)
        yield "lm_head.weight", self._normal(vocabulary, hidden) / hidden**0.5

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device, dtype=torch.bfloat16)

    def _size(self, name: str, k: int) -> float:
        return (
            k * (2 * self._config.num_hidden_layers if name.endswith(("o_proj", "down_proj")) else 1)
        ) ** -0.5

    def _block(self) -> Tensors:
        model, hidden = self._model, self._model.hidden
        q, kv = model.heads * model.head_dim, model.kv_heads * model.head_dim
        yield from ((f"{name}_layernorm.weight", torch.ones(hidden)) for name in ("input", "post_attention"))
        for name, n, k in (("q", q, hidden), ("k", kv, hidden), ("v", kv, hidden), ("o", hidden, q)):
            yield from self._linear([f"self_attn.{name}_proj"], n, k)
        if model.family == "gpt_oss":
            yield "self_attn.sinks", torch.zeros(model.heads)
            yield from self._linear(["mlp.router"], model.experts, hidden)
            yield from self._fused("mlp.experts.gate_up_proj", 2 * model.inner, hidden)
            yield from self._fused("mlp.experts.down_proj", hidden, model.inner)
            return
        if model.experts:
            yield from ((f"self_attn.{name}_norm.weight", torch.ones(model.head_dim)) for name in "qk")
            yield "mlp.gate.weight", self._normal(model.experts, hidden) / hidden**0.5
        parents = [f"mlp.experts.{index}" for index in range(model.experts)] or ["mlp"]
        for name, n, k in (
            ("gate", model.inner, hidden),
            ("up", model.inner, hidden),
            ("down", hidden, model.inner),
        ):
            yield from self._linear([f"{parent}.{name}_proj" for parent in parents], n, k)

    def _linear(self, names: list[str], n: int, k: int) -> Tensors:
        size = self._size(names[0], k)
        dense = self._normal(len(names), n, k) * size
        if self._model.family == "gpt_oss":
            parts = {"weight": dense, "bias": self._normal(1, n) * size}
        else:
            weight = quantize(dense, self._format, amax=_AMAX * size)
            parts = {
                "weight_packed": weight.data.view(torch.uint8),
                "weight_scale": weight.scales.view(torch.uint8),
            }
            if weight.global_scale is not None:
                parts |= {
                    "weight_scale": weight.scales,
                    "weight_global_scale": 1 / weight.global_scale.expand(len(names), 1),
                }
        for key, stacked in parts.items():
            yield from ((f"{name}.{key}", part) for name, part in zip(names, stacked, strict=True))

    def _fused(self, name: str, n: int, k: int) -> Tensors:
        experts, size = self._model.experts, self._size(name, k)
        weight = quantize(self._normal(experts, n, k) * size, "mxfp4")
        yield f"{name}_blocks", weight.data.view(torch.uint8).unflatten(-1, (-1, 16))
        yield f"{name}_scales", weight.scales.view(torch.uint8)
        yield f"{name}_bias", self._normal(experts, n) * size
