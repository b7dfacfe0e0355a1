"""Quantizing a large activation, where memory is the limit."""

import itertools
from collections.abc import Iterator

import torch

from benchmarks import quantizers
from benchmarks.harness import Absent, Case, Contender, Suite
from benchmarks.operands import MXFP4, MXFP8, MXFP8_E5M2, NVFP4
from benchmarks.timing import device_time

ROWS, K = 16384, 8192
# Each of these costs several seconds of compiling.
WITH_TORCHAO = ((MXFP8, "row-major"), (MXFP4, "row-major"), (NVFP4, "row-major"), (MXFP8, "transposed"))


def cases(device: torch.device) -> Iterator[Case]:
    x = torch.randn(ROWS, K, dtype=torch.bfloat16, device=device)
    layouts = {"row-major": x, "transposed": x.T.contiguous().T}
    for layout, format in itertools.product(layouts, (MXFP8, MXFP8_E5M2, MXFP4, NVFP4)):
        view, expected = layouts[layout], quantizers.Expected(x, format)
        contenders: list[Contender | Absent] = [quantizers.ours(view, expected), quantizers.copy(expected)]
        if (format, layout) in WITH_TORCHAO:
            contenders.append(quantizers.torchao(view, expected))
        yield Case(f"{format.name}, {layout}, {expected.bytes_moved / 1e6:.0f} MB", contenders)


SUITE = Suite(
    name="quantize",
    title=f"GPU time to quantize {ROWS}×{K} bfloat16, beside a copy that moves as many bytes",
    cases=cases,
    timer=device_time,
    baselines=(quantizers.COPY, quantizers.TORCHAO),
)
