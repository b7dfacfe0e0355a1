"""ModelOpt can save NVFP4's scales in the blocked order with the plain shape, and records that nowhere.

Two things show in the right order alone. A block has a large scale because one of its values is large, which
leaves its other elements small. And the rows and columns of a trained weight differ in size. Evidence is
positive for the blocked order, and is counted in the standard deviations that mere noise would give it. The
elements of a normally distributed 128×128 weight give about 17, so the first weight usually settles it.
"""

import itertools
import math
from collections.abc import Iterable

import torch

from gemm_amax._checkpoint.checkpoint import Part
from gemm_amax._core import formats, layouts
from gemm_amax_kernels.config.formats import ATOM_BLOCKS, ATOM_ROWS, FORMATS

_CERTAINTY = 10
# Of each weight, so that its elements take little time and memory. Blocking moves no scale out of its atom.
_SAMPLED_ROWS = 8 * ATOM_ROWS


def check_not_swizzled(weights: Iterable[tuple[Part, Part]]) -> None:
    """Of pairs of elements and scales. A checkpoint has one order throughout, so all are judged together."""
    # Swizzling would have padded the others.
    suspects = [
        (elements, scales)
        for elements, scales in weights
        if not (math.prod(scales.shape[:-1]) % ATOM_ROWS or scales.shape[-1] % ATOM_BLOCKS)
    ]
    evidence: list[tuple[float, str]] = []
    # Elements come first, as a diagonal matrix, for one, misleads the other test.
    for test, (elements, scales) in itertools.product((_from_elements, _from_rows_and_columns), suspects):
        evidence.append((test(elements, scales), scales.name))
        total = sum(each for each, _ in evidence) / math.sqrt(len(evidence))
        if total < -_CERTAINTY:
            return
        if total > _CERTAINTY:
            raise ValueError(
                f"{max(evidence)[1]}: expected scales in the plain layout, but their pattern is that of "
                "swizzled ones; export without enable_swizzle_layout"
            )


def _both_orders(codes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As they are, and as they would be meant if they were swizzled."""
    return codes.float(), layouts.unblock(codes.flatten(), 1, *codes.shape)[0].float()


def _unexplained(codes: torch.Tensor) -> float:
    """The sum of squares left when each row and each column has a level of its own."""
    codes = codes - codes.mean(0)
    return (codes - codes.mean(1, keepdim=True)).square().sum().item()


def _from_rows_and_columns(_: Part, scales: Part) -> float:
    codes = scales.read().flatten(0, -2)
    plain, swizzled = map(_unexplained, _both_orders(codes))
    variance = max(plain, swizzled) / codes.numel()
    return (plain - swizzled) / (2 * variance * math.sqrt(sum(codes.shape))) if variance else 0.0


def _from_elements(elements: Part, scales: Part) -> float:
    codes, packed = (part.read().flatten(0, -2)[:_SAMPLED_ROWS] for part in (scales, elements))
    values = formats.widen(packed, FORMATS["nvfp4"].element, torch.float32)
    sizes = values.abs().view(*codes.shape, -1).mean(-1)
    plain, swizzled = (_correlation(each, sizes) for each in _both_orders(codes))
    return (abs(swizzled) - abs(plain)) * math.sqrt(codes.numel())


def _correlation(first: torch.Tensor, second: torch.Tensor) -> float:
    """Within bands of an atom's rows: how those differ from each other is the same in either order."""
    bands = (each.reshape(len(each) // ATOM_ROWS, -1) for each in (first, second))
    first, second = ((each - each.mean(1, keepdim=True)).flatten() for each in bands)
    return torch.cosine_similarity(first, second, dim=0).item()
