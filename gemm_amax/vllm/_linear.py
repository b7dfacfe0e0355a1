"""Our methods for vLLM's linear layers and heads."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.parameter import PerTensorScaleParameter

from gemm_amax._api.linear import Linear
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax.nn._checks import quantize_weight
from gemm_amax.vllm._schemes import Scheme
from gemm_amax.vllm._settings import Settings
from gemm_amax.vllm._weights import StoredWeight, Weight, is_new


class _Product:
    _weight: Weight

    def __init__(self, format: str, settings: Settings) -> None:
        super().__init__()
        self.format, self.settings = format, settings.for_weights(format)

    def _keep(self, layer: Any, weight: BlockScaledTensor) -> None:
        self._weight.keep(layer, weight)
        self._call = Linear()
        # One product loads the kernels for every M. vLLM's warm-up misses layers, such as MLA's kv_b_proj.
        row = torch.zeros(1, self._weight.k, dtype=layer.params_dtype, device=weight.device)
        for bias in {None, getattr(layer, "bias", None)}:
            self.apply(layer, row, bias)

    def apply(self, layer: torch.nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._call.run(
            x, self._weight.on(layer), bias, self.settings.activations, self.settings.precision
        )


class GemmAmaxLinear(_Product, LinearMethodBase):
    """For a weight that is quantized in the checkpoint."""

    _weight: StoredWeight

    def __init__(self, scheme: Scheme, settings: Settings) -> None:
        super().__init__(scheme.format, settings)
        self._scheme = scheme

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: Any,
    ) -> None:
        self._widths, rows = output_partition_sizes, sum(output_partition_sizes)
        self._weight = weight = StoredWeight(self._scheme, input_size_per_partition, "", layer.prefix)
        layer.input_size_per_partition = input_size_per_partition  # which vLLM expects a method to set
        weight.split_from(input_size)
        most_rows = getattr(layer, "org_vocab_size", output_size)  # a head is padded
        weight.create(layer, (rows,), most_rows, weight_loader, output_dim=0, input_dim=1)
        if self._scheme.by_row:
            weight.create_global_scale(layer, (rows, 1), weight_loader, output_dim=0)
        elif (
            self._scheme.whole
        ):  # Only the second loader gives the one scale of a fused tensor to all its parts.
            loader = getattr(layer, "weight_loader_v2", weight_loader)
            weight.create_global_scale(layer, (len(self._widths),), loader, PerTensorScaleParameter)

    def process_weights_after_loading(self, layer: Any) -> None:
        parts = self._weight.read(layer)
        if parts.whole is not None and not self._scheme.by_row and len(self._widths) > 1:
            by_row = [scale.expand(width, 1) for scale, width in zip(parts.whole, self._widths, strict=True)]
            parts = parts._replace(whole=torch.cat(by_row))
        self._keep(layer, self._weight.assemble(parts))


class GemmAmaxOnlineLinear(_Product, OnlineLinearBase):
    """For a dense weight. vLLM holds it on the device only while it is quantized."""

    def create_weights(
        self, layer: Any, input_size_per_partition: int, *others: Any, **keywords: Any
    ) -> None:
        self._weight = Weight(self.format, input_size_per_partition, "")
        super().create_weights(layer, input_size_per_partition, *others, **keywords)

    def process_weights_after_loading(self, layer: Any) -> None:
        if is_new(layer):
            self._keep(layer, quantize_weight(f"{layer.prefix}.weight", layer.weight.data, self.format))
            layer.weight.__class__ = (
                torch.nn.Parameter
            )  # a subclass would take the slow way through each call
