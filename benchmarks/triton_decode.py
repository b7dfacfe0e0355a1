"""The first pass of the composed baseline: a block-scaled operand to bfloat16, bound by memory alone."""

import torch
import triton
import triton.language as tl

from benchmarks.operands import Operand

# A thread works on groups of 8 elements: they share a scale, and make one 16-byte store.
GROUP = tl.constexpr(8)
GROUPS_PER_PROGRAM = tl.constexpr(512)


@triton.jit
def _load_scales(
    scales: tl.tensor, row: tl.tensor, block: tl.tensor, atoms_per_row: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    atom = row // 128 * atoms_per_row + block // 4
    scale = tl.load(scales + atom * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4, mask)
    if scale.dtype == tl.uint8:  # E8M0 is a float32's exponent field. Its extremes, 0 and 255, do not occur.
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scale.to(tl.float32)


@triton.jit
def _unpack_e2m1(packed: tl.tensor) -> tl.tensor:
    # A code's three magnitude bits, set across the end of a float32's exponent, read as 2^-126 of its value.
    at_top = tl.interleave(packed.to(tl.int32) << 28, packed.to(tl.int32) << 24)
    bits = (at_top >> 6).to(tl.uint32, bitcast=True) & 0x81C00000
    return bits.to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def _decode_rows(
    elements: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    groups_per_row: tl.tensor,
    atoms_per_row: tl.tensor,
    BLOCK: tl.constexpr,
    FP4: tl.constexpr,
) -> None:
    row = tl.program_id(1)
    group = tl.program_id(0) * GROUPS_PER_PROGRAM + tl.arange(0, GROUPS_PER_PROGRAM)[:, None]
    lane = tl.arange(0, GROUP)[None, :]
    mask = group < groups_per_row
    flat_group = row * groups_per_row + group

    scale = _load_scales(scales, row, group // (BLOCK // GROUP), atoms_per_row, mask)
    if FP4:
        byte = tl.arange(0, GROUP // 2)[None, :]
        values = _unpack_e2m1(tl.load(elements + flat_group * (GROUP // 2) + byte, mask))
    else:
        values = tl.load(elements + flat_group * GROUP + lane, mask).to(tl.float32)
    tl.store(out + flat_group * GROUP + lane, (values * scale).to(tl.bfloat16), mask)


def decode(operand: Operand) -> torch.Tensor:
    """Computes `operand.values` from the stored bytes."""
    format = operand.format
    rows, k = operand.values.shape
    groups_per_row = k // GROUP.value
    out = torch.empty_like(operand.values)
    _decode_rows[triton.cdiv(groups_per_row, GROUPS_PER_PROGRAM.value), rows](
        operand.element_bytes if format.is_fp4 else operand.elements,
        operand.scale_bytes if format.scale_dtype == torch.float8_e8m0fnu else operand.flat_scales,
        out,
        groups_per_row,
        operand.scale_bytes.shape[2],
        BLOCK=format.block,
        FP4=format.is_fp4,
    )
    return out
