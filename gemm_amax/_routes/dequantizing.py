"""Where no kernel takes the operands: decode them, B a slab at a time, call cuBLAS, and finish its sums."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from api_base.device import Device
from api_base.launches import Launches
from api_base.tensors import aligned
from gemm_amax._core import formats, layouts
from gemm_amax._core.plan import InPyTorch, Plan
from gemm_amax._core.problem import ANY, Buffers, DequantizeProblem, GemmProblem, Operand
from gemm_amax._core.route import LIBRARY, Untimed
from gemm_amax._routes import quantize, slots
from gemm_amax._routes.reference import product
from gemm_amax._routes.slots import AT
from gemm_amax_kernels.config.arguments import Sizes, Strides
from gemm_amax_kernels.config.finish import FinishConfig, Span, Window
from gemm_amax_kernels.config.formats import (
    ATOM_ROWS,
    BF16,
    F32,
    FORMATS,
    FP8_BLOCK,
    K_GRANULE,
    OUTPUTS,
    Format,
    Number,
    ceil_div,
)

SLAB_BYTES = 64 * 2**20  # of decoded rows of B
SUMS_BYTES = 64 * 2**20
_FORMATS: dict[tuple, Format] = {(format.element, format.blocking): format for format in FORMATS.values()}


def _decoded_type(operand: Operand) -> Number:
    """An element times a scale of one byte is exact in bfloat16."""
    return F32 if operand.blocking == FP8_BLOCK else BF16


def _decoding(operand: Operand, sizes: Any = ANY) -> DequantizeProblem:
    return DequantizeProblem(sizes, None, _FORMATS[operand.number, operand.blocking], _decoded_type(operand))


def _dequantizer(operand: Operand) -> Untimed:
    return quantize.dequantizers(_decoding(operand))[0]


class _Decoder:
    """From parts of an operand to (batches, rows, K) values. The epilogue applies its global scale."""

    def __init__(self, operand: Operand, strides: Strides, rows: int, sizes: Sizes, device: Device) -> None:
        self._layout, self._k = (operand, strides, rows, sizes), ceil_div(sizes.k, K_GRANULE) * K_GRANULE
        self._plan = functools.cache(
            lambda count: _dequantizer(operand).plan(_decoding(operand, (count, self._k)), None, device)
        )

    def __call__(
        self, stored: torch.Tensor, blocked: torch.Tensor, batches: slice, rows: slice
    ) -> torch.Tensor:
        """`rows` starts an atom, and is all of them if there are several `batches`."""
        operand, _, _, sizes = self._layout
        elements = product.elements(*self._layout, stored.view(torch.uint8) if operand.blocking else stored)
        if operand.blocking is None:
            return elements[batches, rows]
        elements = elements[batches, rows]
        l, m, stored_k = elements.shape
        if padding := self._k // formats.per_item(operand.number) - stored_k:
            elements = formats.pad(elements, (padding,))
        blocks = operand.blocking.scale_bytes(self._k)
        atoms = layouts.flat_bytes(blocked).view(sizes.l, -1, layouts.blocked_bytes(1, ATOM_ROWS, blocks))
        atoms = atoms[batches, rows.start // ATOM_ROWS : ceil_div(rows.stop, ATOM_ROWS)].flatten()
        values = elements.new_empty((l, m, self._k), dtype=formats.dtype_of(_decoded_type(operand)))
        self._plan(l * m).run(
            (aligned(elements), layouts.regroup(atoms, (l, m), (1, l * m), blocks), None, values)
        )
        return values[..., : sizes.k]


def _slabs(sizes: Sizes, decoded: Number) -> Iterator[tuple[slice, slice]]:
    """Whole matrices if they fit, and otherwise whole atoms of one."""
    (_, n, k, l), size = sizes, 2 if decoded == BF16 else 8  # with its two parts
    rows = max(ATOM_ROWS, SLAB_BYTES // (size * k) // ATOM_ROWS * ATOM_ROWS)
    matrices = max(1, rows // n)
    for batch in range(0, l, matrices):
        for row in range(0, n, rows):
            yield slice(batch, min(batch + matrices, l)), slice(row, min(row + rows, n))


def _windows(batches: slice, columns: slice, m: int) -> Iterator[Window]:
    """Of C, for one slab."""
    spans = [Span(each.start, each.stop - each.start) for each in (batches, columns)]
    rows = max(1, SUMS_BYTES // (4 * spans[0].size * spans[1].size))
    for row in range(0, m, rows):
        yield Window(spans[0], Span(row, min(rows, m - row)), spans[1])


def _finishing(problem: GemmProblem, window: Window, device: Device) -> Launches:
    """It takes the sums in A's place. The first of all clears a fresh amax."""
    epilogue, is_first = problem.epilogue, not any(span.first for span in window)
    buffers = (AT.a, AT.c, slots.amax(epilogue), slots.affine(epilogue))
    launch = (
        FinishConfig(),
        *buffers,
        problem.sizes,
        problem.strides.c,
        OUTPUTS.index(epilogue.output),
        window,
    )
    return Launches(device, [launch], cleared=slots.amax_to_clear(epilogue) if is_first else 0)


def _parts(values: torch.Tensor) -> list[torch.Tensor]:
    """In bfloat16. Two add up to a float16, and to the leading 16 bits of a float32."""
    high = values.bfloat16()
    if values.dtype == torch.bfloat16:
        return [high]
    return [high, values.float().sub_(high).nan_to_num_(0.0).bfloat16()]


def _sums(tokens: list[torch.Tensor], weights: list[torch.Tensor]) -> torch.Tensor:
    """Of their parts. The product of two low ones is too small to matter."""
    sums = torch.bmm(tokens[0], weights[0].mT, out_dtype=torch.float32)
    for a, b in [*((low, weights[0]) for low in tokens[1:]), *((tokens[0], low) for low in weights[1:])]:
        sums = torch.where(sums.isinf(), sums, sums + torch.bmm(a, b.mT, out_dtype=torch.float32))
    return sums


def _plan(problem: GemmProblem, device: Device) -> Plan:
    m, n, _, l = sizes = problem.sizes
    decode_a = _Decoder(problem.a, problem.strides.a, m, sizes, device)
    decode_b = _Decoder(problem.b, problem.strides.b, n, sizes, device)
    slabs = [
        (slab, [(window.rows, _finishing(problem, window, device)) for window in _windows(*slab, m)])
        for slab in _slabs(sizes, _decoded_type(problem.b))
    ]

    def multiply(tensors: Sequence[Any], factor: float) -> None:
        given = Buffers(*tensors)
        tokens = _parts(decode_a(given.a, given.sfa, slice(0, l), slice(0, m)))
        for (batches, columns), windows in slabs:
            weights = _parts(decode_b(given.b, given.sfb, batches, columns))
            for rows, finishing in windows:
                sums = _sums([part[batches].narrow(1, *rows) for part in tokens], weights).contiguous()
                finishing.run(given._replace(a=sums), factor)

    return InPyTorch(multiply)


def candidates(kind: GemmProblem) -> list[Untimed]:
    scaled = [each for each in (kind.a, kind.b) if each.blocking]
    is_known = kind.b.blocking and all((each.number, each.blocking) in _FORMATS for each in scaled)
    if not (is_known and kind.is_basic) or kind.a.rounded_to:
        return []
    decoders = [config for each in scaled for config in _dequantizer(each).kernels]
    return [Untimed("dequantizing", _plan, [*decoders, FinishConfig()], LIBRARY)]
