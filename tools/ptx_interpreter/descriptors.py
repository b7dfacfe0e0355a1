"""The descriptors of tcgen05 and wgmma, by the tables in the PTX ISA's "Matrix Descriptors"."""

import functools
from typing import NamedTuple

import numpy as np

from tools.ptx_interpreter.faults import Kind, require
from tools.ptx_interpreter.memory import swizzle
from tools.ptx_interpreter.ordering import Cells

K_BYTES = 32  # of each row of A and B, in one dense MMA
_CHUNK = 16
_SPANS = {0: 16, 6: 32, 4: 64, 2: 128}  # by swizzle mode

# For each kind: element types by code, and the scale types that go with each block size.
_ELEMENTS = {"mxf8f6f4": {0: "e4m3", 1: "e5m2", 5: "e2m1"}, "mxf4": {1: "e2m1"}, "mxf4nvf4": {1: "e2m1"}}
_SCALES = {
    ("mxf8f6f4", 32): ("ue8m0",),
    ("mxf4", 32): ("ue8m0",),
    ("mxf4nvf4", 32): ("ue8m0",),
    ("mxf4nvf4", 16): ("ue8m0", "ue4m3"),
}
_RESERVED = 0b1001011 | 0b111 << 24


def _field(value: int, first: int, bits: int) -> int:
    return value >> first & ((1 << bits) - 1)


@functools.lru_cache(1024)
def matrix_bytes(
    descriptor: int,
    rows: int,
    width: int,
    mn_major: bool,
    is_padded: bool = False,
    from_any_line: bool = False,
) -> tuple[np.ndarray, Cells]:
    """The offsets in shared memory of a matrix of `rows` × `width` bytes, by the "Canonical Layouts".

    Of a padded one, only the first half of every 16 bytes is read.
    """
    name = f"the shared memory descriptor {descriptor:#018x}"
    start, leading, stride = (_field(descriptor, first, 14) << 4 for first in (0, 16, 32))
    mode = _field(descriptor, 61, 3)
    require(_field(descriptor, 46, 3) == 1, f"{name} must have 0b001 in bits 46-48")
    require(not descriptor & (0b11 << 14 | 0b11 << 30 | 0xFF << 53), f"{name} sets reserved bits")
    require(mode not in (3, 5, 7), f"{name} has no valid swizzle mode")
    require(mode in _SPANS, f"{name} has a swizzle of 32-byte atoms", Kind.UNKNOWN)
    require(not _field(descriptor, 49, 4), f"{name} has a base offset or an absolute address", Kind.UNKNOWN)

    span = _SPANS[mode]
    row, k = np.arange(rows)[:, None], np.arange(width)
    k = k[k & 8 == 0] if is_padded else k
    if span == _CHUNK and mn_major:
        offsets = row % _CHUNK + row // _CHUNK * stride + k % 8 * _CHUNK + k // 8 * leading
    elif span == _CHUNK:
        offsets = row % 8 * _CHUNK + row // 8 * stride + k % _CHUNK + k // _CHUNK * leading
    else:
        # With no base offset, the matrix starts in the first line of the pattern, and must stay in its lines.
        inside = start % (span if from_any_line else 8 * span) + (min(rows, span) if mn_major else width)
        require(inside <= span, f"{name} starts too far into its swizzle pattern", Kind.MISALIGNED)
        if mn_major:
            offsets = row % span + row // span * leading + k % 8 * span + k // 8 * stride
        else:
            offsets = row % 8 * span + row // 8 * stride + k
    offsets = swizzle(start + offsets, span)
    return offsets, Cells.of(offsets)


def wgmma_bytes(descriptor: int, rows: int) -> tuple[np.ndarray, Cells]:
    """Hopper's descriptor is the same but for its version, and has no swizzle of 32-byte atoms."""
    require(not descriptor & (0b111 << 46 | 1 << 61), f"the descriptor {descriptor:#018x} sets reserved bits")
    return matrix_bytes(descriptor | 1 << 46, rows, K_BYTES, False)


class Factor(NamedTuple):
    """What an instruction descriptor says of A or of B."""

    element: str
    negated: bool
    mn_major: bool
    scale_id: int  # the first byte of its scales in a word of tensor memory
    is_padded: bool


class Mma(NamedTuple):
    m: int
    n: int
    a: Factor
    b: Factor
    scale: str
    blocks: int  # scales in a row


def _factor(descriptor: int, kind: str, blocks: int, side: int, name: str) -> Factor:
    code, scale_id = _field(descriptor, 7 + 3 * side, 3), _field(descriptor, (29, 4)[side], 2)
    require(kind != "mxf8f6f4" or code not in (3, 4), f"{name} has 6-bit elements", Kind.UNKNOWN)
    is_padded = kind == "mxf8f6f4" and code == 5
    require(code in _ELEMENTS[kind], f"{name} has the element type {code}")
    require(scale_id % blocks == 0, f"{name} has the scale ID {scale_id} for {blocks} scales a row")
    negated, mn_major = (bool(_field(descriptor, first + side, 1)) for first in (13, 15))
    require(kind == "mxf8f6f4" or not mn_major, f"{name} transposes 4-bit elements")
    require(not is_padded or not mn_major, f"{name} transposes padded elements", Kind.UNKNOWN)
    return Factor(_ELEMENTS[kind][code], negated, mn_major, scale_id, is_padded)


@functools.lru_cache(256)
def block_scaled_mma(descriptor: int, kind: str, block: int, ctas: int) -> Mma:
    name = f"the instruction descriptor {descriptor:#010x} of kind::{kind}"
    require(not descriptor & _RESERVED, f"{name} sets reserved bits")
    require(not _field(descriptor, 2, 1), f"{name} is sparse, and the instruction is not")
    require(not _field(descriptor, 31, 1), f"{name} sets bit 31, which is reserved or asks for K = 96")
    scale = "ue8m0" if _field(descriptor, 23, 1) else "ue4m3"
    require(scale in _SCALES.get((kind, block), ()), f"{name} has {scale} scales for blocks of {block}")
    blocks = (32 if kind == "mxf8f6f4" else 64) // block
    a, b = (_factor(descriptor, kind, blocks, side, name) for side in (0, 1))
    m, n = _field(descriptor, 27, 2) << 7, _field(descriptor, 17, 6) << 3
    legal = m in (128, 128 * ctas) and 0 < n <= 256 and n % (8 * ctas * (1 + b.mn_major)) == 0
    require(legal, f"{name} has the shape {m} × {n} for cta_group::{ctas}")
    require(m == 128 * ctas, f"{name} gives each CTA 64 rows", Kind.UNKNOWN)
    return Mma(m, n, a, b, scale, blocks)
