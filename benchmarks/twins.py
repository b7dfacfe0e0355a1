"""A model of transformers' that multiplies by another's weights in plain torch, as its reference."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import linears, logits, mixtures
from benchmarks.operands import Format
from gemm_amax.nn import BlockScaledExperts


class Twin:
    """Of `model`, which is `dense` or a quantized copy of it, in Llama's or gpt-oss's architecture.

    If `model` rounds its `activations`, so does the run in bfloat16, which measures the noise to allow. The
    run in float32 does not: after a few layers, no two runs round the same values the same way.
    """

    def __init__(self, model: nn.Module, dense: nn.Module, activations: Format | None = None) -> None:
        self._twin: Any = logits.shallow_copy(dense)
        for name, module in self._twin.named_modules():
            if isinstance(module, nn.Linear):
                forward: Any = functools.partial(_linear, model.get_submodule(name), activations)
            elif name.endswith(".experts"):
                forward = functools.partial(_experts, model.get_submodule(name), activations)
            elif name.endswith(".router"):
                forward = functools.partial(_router, dense.get_submodule(name))
            else:
                continue
            vars(module)["forward"] = forward

    def reference(self, tokens: Tensor, logits_to_keep: int | Tensor) -> logits.Reference:
        """From one pass with no cache."""
        embedded = self._twin.get_input_embeddings()(tokens)
        forward = functools.partial(self._twin, use_cache=False, logits_to_keep=logits_to_keep)
        return logits.Reference(*(forward(inputs_embeds=x).logits for x in (embedded.float(), embedded)))


def _rounded(x: Tensor, activations: Format | None) -> Tensor:
    if x.dtype == torch.float32:
        return x
    return linears.rounded(x.flatten(0, -2), activations).to(x.dtype).view(x.shape)


def _linear(layer: nn.Module, activations: Format | None, x: Tensor) -> Tensor:
    return logits.by_dequantizing(layer, _rounded(x, activations))


def _router(router: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scores = logits.by_dequantizing(router, x)
    largest, index = scores.topk(router.top_k)
    return scores, largest.softmax(-1), index


def _experts(layer: Any, activations: Format | None, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    if isinstance(layer, BlockScaledExperts):
        matrices = [weight.dequantize(x.dtype).mT for weight in (layer.gate_up, layer.down)]
        biases: Any = layer.gate_up_bias, layer.down_bias
    else:
        matrices = [layer.gate_up_proj, layer.down_proj]
        biases = layer.gate_up_proj_bias, layer.down_proj_bias

    def expert(number: int, rows: Tensor) -> Tensor:
        gate_up, down, gate_up_bias, down_bias = (each[number].to(x.dtype) for each in (*matrices, *biases))
        inner = mixtures.gate(torch.addmm(gate_up_bias, rows, gate_up))
        return torch.addmm(down_bias, _rounded(inner, activations), down)

    return mixtures.mix(expert, _rounded(x, activations), index, weights)
