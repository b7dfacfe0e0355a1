"""humming-kernels' layers, over the same elements and scales as ours."""

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from benchmarks.operands import Operand

LAYERS_COMPILED_AT_ONCE = 4  # Each has a compiler for every M, so this fills 16 cores.


def why_absent() -> str | None:
    try:
        import humming.layer  # noqa: F401
    except ImportError as error:
        return str(error)
    return None


def _repack(weight: Operand, fp8: bool) -> Any:
    """With `fp8`, each call casts its input to e4m3, with a scale for each row."""
    from humming.layer import HummingLayer

    format, (n, k) = weight.format, weight.values.shape
    config = {
        "dtype": "float4e2m1" if format.is_fp4 else "float8e4m3",
        "scale_dtype": "float8e8m0" if format.scale_dtype == torch.float8_e8m0fnu else "float8e4m3",
        "group_size": format.block,
    }
    inputs = {"dtype": "float8e4m3"} if fp8 else None
    with weight.values.device:
        layer = HummingLayer(
            shape_n=n, shape_k=k, weight_config=config, input_config=inputs, torch_dtype=torch.bfloat16
        )
    layer.weight.view(torch.uint8).copy_(weight.element_bytes)
    layer.weight_scale.view(torch.uint8).copy_(weight.plain_scale_bytes)
    layer.transform()
    return layer


class Tuned:
    """A layer with its heuristic's kernels for these M alone. Unasked, it compiles for every M."""

    def __init__(self, weight: Operand, ms: Sequence[int], fp8: bool = False) -> None:
        from humming.tune import get_heuristics_config

        self._layer = layer = _repack(weight, fp8)
        choices = [[m - 1, m, get_heuristics_config(layer.humming_config, shape_m=m)] for m in ms]
        self._tuning = json.dumps(choices)

    def compile(self) -> None:
        """For all its M side by side. The first call does this if nothing else has."""
        from humming.kernel.humming import HummingKernel

        config, device = self._layer.humming_config.to_str(), self._layer.weight.device
        HummingKernel.prepare_kernels(config, tuning_config=self._tuning, device=device)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._layer(x, tuning_config=self._tuning)


def compile_ahead(layers: Iterable[Tuned]) -> None:
    """Several layers at once. One that fails here raises in its first call."""
    with ThreadPoolExecutor(LAYERS_COMPILED_AT_ONCE) as pool:
        for layer in layers:
            pool.submit(layer.compile)
