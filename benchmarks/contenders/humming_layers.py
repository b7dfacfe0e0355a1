"""humming-kernels' layers, over the same elements and scales as ours."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from benchmarks.contenders import oracle
from benchmarks.contenders.operands import Format, Operand

SOURCE = "humming"
GROUPED = "grouped_contiguous"  # Its name for rows that are sorted by expert and not padded.
# Its tiles must divide the weight, and gpt-oss's 2880 is no multiple of them.
EXPERT_PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}


def name(format: Format, fp8: bool) -> str:
    return f"humming{' in FP8' if fp8 else ''}, {format.name}"


def tolerance(fp8: bool) -> float:
    """Where it splits K, it adds the parts in bfloat16. Its cast of the input to e4m3 costs 2.7e-2."""
    return oracle.TOLERANCE + (4e-2 if fp8 else 5e-3)


def _repack(weight: Operand, fp8: bool) -> Any:
    """With `fp8`, each call casts its input to e4m3, with a scale for each row."""
    from humming.layer import HummingLayer

    format, (*experts, n, k) = weight.format, weight.values.shape
    stacked = {"num_experts": experts[0], **EXPERT_PADDING} if experts else {}
    config = {
        "dtype": "float4e2m1" if format.is_fp4 else "float8e4m3",
        "scale_dtype": "float8e8m0" if format.scale_dtype == torch.float8_e8m0fnu else "float8e4m3",
        "group_size": format.block,
    }
    inputs = {"dtype": "float8e4m3"} if fp8 else None
    with weight.values.device:
        layer = HummingLayer(
            shape_n=n,
            shape_k=k,
            weight_config=config,
            input_config=inputs,
            torch_dtype=torch.bfloat16,
            **stacked,
        )
    layer.weight.view(torch.uint8).copy_(weight.element_bytes)
    layer.weight_scale.view(torch.uint8).copy_(weight.scale_bytes)
    layer.transform()
    return layer


class Tuned:
    """A layer with its heuristic's kernels for these M alone. Unasked, it compiles for every M.

    For experts, M counts the rows of all groups.
    """

    def __init__(self, weight: Operand, ms: Sequence[int], fp8: bool) -> None:
        from humming.tune import get_heuristics_config

        self._layer = layer = _repack(weight, fp8)
        mode = {"gemm_type": GROUPED} if weight.values.ndim == 3 else {}
        choices = [[m - 1, m, get_heuristics_config(layer.humming_config, shape_m=m, **mode)] for m in ms]
        self._configs = {"tuning_config": json.dumps(choices)}
        if mode:
            self._configs["compute_config"] = json.dumps(mode)

    def compile(self) -> None:
        """For all its M side by side."""
        from humming.kernel.humming import HummingKernel

        config, device = self._layer.humming_config.to_str(), self._layer.weight.device
        HummingKernel.prepare_kernels(config, device=device, **self._configs)

    def __call__(self, x: Tensor) -> Tensor:
        return self._layer(x, **self._configs)

    def grouped(self, x: Tensor, bounds: Tensor) -> Tensor:
        """Expert e takes the rows `bounds[e]:bounds[e + 1]`."""
        return self._layer(x, expert_layout=bounds, **self._configs)


def compile_together(layers: Sequence[Tuned]) -> None:
    """Only to save time. One that fails here raises in its first call."""
    with ThreadPoolExecutor(len(layers)) as pool:
        for layer in layers:
            pool.submit(layer.compile)
