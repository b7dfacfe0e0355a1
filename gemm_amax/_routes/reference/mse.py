"""Quantizing with a search: each block keeps, of a few scales, the one of least squared error.

Plain PyTorch for every device. Nothing here depends on a value that the host would have to read.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gemm_amax._core import formats, layouts
from gemm_amax._routes.reference import quantize as reference
from gemm_amax_kernels.config.formats import E2M1, E8M0, K_GRANULE, Format, Number, Rounding, ceil_div

# Where NVFP4 may put a block's largest magnitude. Of equal errors the first wins, so the usual 6 leads.
_TARGETS = (6.0, 3.5, 4.0, 4.5, 5.0, 5.5, 6.5, 7.0)
# The scale that puts amax at 6. At 3.5 it is 256 · 6 / 3.5 = 439, which E4M3 still reaches.
_TOP_SCALE = 256.0

# Elements at a time. A CPU is quickest within its cache, and a GPU needs enough work for each launch.
_CPU_CHUNK = 2**17
_DEVICE_CHUNK = 2**22

_EXPONENT_FIELD = 0x7F800000


def global_scale(amax: Tensor) -> Tensor:
    return reference.global_scale(amax, _TOP_SCALE)


def quantize_into(elements: Tensor, blocked: Tensor, values: Tensor, format: Format, whole: Tensor) -> None:
    """Fill the element bytes and the blocked scale bytes. Only a format with a global scale reads `whole`."""
    if not values.numel():
        return
    *leading, k = values.shape
    size, per_item = format.blocking.size, formats.per_item(format.element)
    codes = values.new_empty((*leading, ceil_div(k, size)), dtype=torch.uint8)
    limit = _CPU_CHUNK if values.device.type == "cpu" else _DEVICE_CHUNK
    for *rows, columns in _chunks((*leading, k + -k % K_GRANULE), limit):
        chunk = values[(*rows, columns)]
        blocks = reference.as_blocks(chunk, size)
        above = whole.expand(*leading, 1)[tuple(rows)] if format.has_global_scale else None
        chosen, factors = _search(blocks.abs(), format, above)
        codes[(*rows, _coarser(columns, size))] = chosen
        stored = reference.element_bytes(blocks, factors, chunk.shape[-1], format.element)
        elements[(*rows, _coarser(columns, per_item))] = stored
    blocked.copy_(layouts.block(codes.view(1, -1, codes.shape[-1])))


def _chunks(shape: tuple[int, ...], limit: int) -> Iterator[tuple[slice, ...]]:
    """Indices of parts with at most `limit` elements. A longer row is cut at multiples of `limit`.

    Leading dimensions are not merged into one, since that would copy all of a permuted tensor.
    """
    first, rest = shape[0], shape[1:]
    step = max(1, limit // math.prod(rest))
    for start in range(0, first, step):
        for inner in _chunks(rest, limit) if rest else [()]:
            yield (slice(start, start + step), *inner)


def _coarser(columns: slice, unit: int) -> slice:
    return slice(columns.start // unit, ceil_div(columns.stop, unit))


def _candidates(largest: Tensor, element: Number, whole: Tensor | None) -> list[tuple[Tensor, Tensor]]:
    """Scale bytes, each with the factors that the values are multiplied by."""
    if whole is not None:
        return [reference.two_level(largest, whole, target) for target in _TARGETS]
    # A larger power of two only has a coarser grid, and a still smaller one cuts the largest value by half.
    codes, factors = reference.power_of_two(largest, element, Rounding.UP)
    halved = codes.clamp(min=1) - 1
    return [(codes, factors), (halved, 1 / formats.widen(halved, E8M0, torch.float32))]


def _search(magnitudes: Tensor, format: Format, whole: Tensor | None) -> tuple[Tensor, Tensor]:
    """The best candidate for each block. With a NaN or an infinity no error is less, and the first stays."""
    (codes, factors), *others = _candidates(magnitudes.amax(-1), format.element, whole)
    unit = factors[..., None]  # in which errors are near 1, so that their squares are within float32's range

    def error(codes: Tensor, factors: Tensor) -> Tensor:
        restored = _round(magnitudes * factors[..., None], format.element)
        restored *= formats.widen(codes, format.blocking.scale, torch.float32)[..., None]
        if whole is not None:
            restored *= whole[..., None]
        return _sum_in_order(restored.sub_(magnitudes).mul_(unit).square_())

    least = error(codes, factors)
    for other_codes, other_factors in others:
        other = error(other_codes, other_factors)
        is_better = other < least
        least = other.where(is_better, least)
        codes, factors = other_codes.where(is_better, codes), other_factors.where(is_better, factors)
    return codes, factors


def _round(magnitudes: Tensor, element: Number) -> Tensor:
    """To the nearest values of `element`, in float32. The argument is overwritten."""
    if element != E2M1:
        return formats.narrow(magnitudes, element).float()
    # From 2^e up, e2m1 steps by 2^(e − 1), and so does float32 from 2^(e + 22) up. Adding that rounds to
    # nearest even: 2.6 + 2^23 is 3 + 2^23. Below 1, e2m1 steps as it does from 1.
    magnitudes.clamp_(max=E2M1.largest)
    offset = (magnitudes.view(torch.int32) & _EXPONENT_FIELD).view(torch.float32).clamp_(min=1).mul_(2**22)
    return magnitudes.add_(offset).sub_(offset)


def _sum_in_order(terms: Tensor) -> Tensor:
    """Over the last dimension, by halves. The order of `sum` differs by device, and would decide ties."""
    while terms.shape[-1] > 1:
        terms = torch.add(*terms.chunk(2, -1))
    return terms[..., 0]
