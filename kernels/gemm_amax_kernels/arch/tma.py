"""The tensor memory accelerator: describing a batch of matrices, and copying boxes of it.

TMA fills what lies outside a matrix with zeros on a load and drops it on a store, which is all that
ragged sizes need.
"""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float4E2M1FNx2, Int32, Int64, Uint8, Uint16, Uint64
from cutlass.experimental.cuda.tensor_map import (
    TensorMap,
    TensorMapDataFormat,
    TensorMapL2Promotion,
    TensorMapSwizzle,
    create_tensor_map_tiled,
)

from gemm_amax_kernels.arch import ptx
from gemm_amax_kernels.arch.memory import CHUNK_BYTES, LINE_BYTES
from gemm_amax_kernels.config.arguments import Sizes, Strides
from gemm_amax_kernels.config.formats import ATOM_BYTES, ATOM_ROWS, Blocking, ceil_div

# A box has at most 256 elements to a side, so long runs of bytes need the widest element.
RUN_UNIT = 8
_SWIZZLES = {32: TensorMapSwizzle.s32b, 64: TensorMapSwizzle.s64b, 128: TensorMapSwizzle.s128b}
_LOAD = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"


def describe(
    address: Int64,
    extents: tuple,
    strides: Strides,
    box_lines: Any,
    box_bytes: int = LINE_BYTES,
    streamed: bool = False,
) -> TensorMap:
    """A map whose boxes are `box_lines` swizzled lines. Extents and coordinates are (byte, line, batch).

    A `streamed` matrix is read once, along its lines, and L2 fetches ahead for it.
    """
    return create_tensor_map_tiled(
        address,
        Uint8,
        global_dims=[Int64(extent) for extent in extents],
        global_strides=[strides.line // CHUNK_BYTES, strides.batch // CHUNK_BYTES],
        box_dims=[box_bytes, box_lines, 1],
        swizzle=_SWIZZLES[box_bytes],
        l2_promotion=TensorMapL2Promotion.l2_256b if streamed else TensorMapL2Promotion.l2_128b,
    )


def describe_padded_fp4(address: Int64, extents: tuple, strides: Strides, box_lines: Any) -> TensorMap:
    """On Blackwell. Along a line, extents and coordinates count elements, and are multiples of 128."""
    return create_tensor_map_tiled(
        address,
        Float4E2M1FNx2,
        tma_format=TensorMapDataFormat.B4X16_P64,
        global_dims=[Int64(extent) for extent in extents],
        global_strides=[strides.line // CHUNK_BYTES, strides.batch // CHUNK_BYTES],
        box_dims=[LINE_BYTES, box_lines, 1],
        swizzle=TensorMapSwizzle.s128b,
        l2_promotion=TensorMapL2Promotion.l2_128b,
    )


def describe_scales(
    address: Int64, blocking: Blocking, rows: Int32, sizes: Sizes, box_bytes: Any, box_lines: int = 1
) -> TensorMap:
    """The atoms of 128 rows follow each other along K, and make one long line. A box is a run of it.

    Coordinates are (`RUN_UNIT` bytes, line, batch).
    """
    line = Int64(ceil_div(sizes.k, blocking.atom_k)) * ATOM_BYTES
    lines = Int64(ceil_div(rows, ATOM_ROWS))
    return create_tensor_map_tiled(
        address,
        Uint64,
        global_dims=[line // RUN_UNIT, lines, Int64(sizes.l)],
        global_strides=[line // CHUNK_BYTES, line * lines // CHUNK_BYTES],
        box_dims=[box_bytes // RUN_UNIT, box_lines, 1],
        l2_promotion=TensorMapL2Promotion.l2_128b,
    )


class Either(NamedTuple):
    """One of two maps, chosen at run time."""

    is_first: Boolean
    first: TensorMap
    second: TensorMap

    def get_ptr(self) -> Int64:
        return ptx.select(self.is_first, *(Int64(each.get_ptr().toint()) for each in self[1:]))


def evict_first() -> Int64:
    """The policy that keeps what is read once from pushing other data out of L2."""
    return ptx.compute(Int64, "createpolicy.fractional.L2::evict_first.b64 $0;")


def evict_normal() -> Int64:
    """The policy of a copy that has none."""
    return ptx.compute(Int64, "createpolicy.fractional.L2::evict_normal.b64 $0;")


def prefetch(*maps: TensorMap | None) -> None:
    for tensor_map in (each for each in maps if each is not None):
        ptx.emit("prefetch.tensormap [$0];", tensor_map.get_ptr())


def load(
    source: TensorMap | Either,
    at: tuple,
    smem: Int32,
    barrier: Int32,
    ctas: Int32 | None = None,
    cta_group: int = 1,
    policy: Int64 | None = None,
) -> None:
    """Copy a box into this CTA, or every CTA of the bit mask `ctas`. Each one's `barrier` counts the bytes.

    With a `cta_group` of 2, the barrier may be that of the other CTA in each pair. A copy with a
    `policy` for L2 is never multicast.
    """
    operands = (".cta_group::2" if cta_group == 2 else "") + " [$0], [$1, {$2, $3, $4}], [$5]"
    inputs = (smem, source.get_ptr(), *map(Int32, at), barrier)
    if policy is not None:
        return ptx.emit(f"{_LOAD}.L2::cache_hint{operands}, $6;", *inputs, policy)
    alone = None if ctas is None else (ctas & (ctas - 1)) == 0
    ptx.emit(f"{_LOAD}{operands};", *inputs, when=alone)
    if alone is not None:
        ptx.emit(f"{_LOAD}.multicast::cluster{operands}, $6;", *inputs, Uint16(ctas), when=~alone)


def load_locally(source: TensorMap, at: tuple, smem: Int32, barrier: Int32, when: Any = None) -> None:
    """`load`, naming this CTA's memory. For the cluster's, ptxas calls a routine with a stack on SM120."""
    text = _LOAD.replace("shared::cluster", "shared::cta") + " [$0], [$1, {$2, $3, $4}], [$5];"
    ptx.emit(text, smem, source.get_ptr(), *map(Int32, at), barrier, when=when)


def multicast(source: TensorMap, at: tuple, smem: Int32, barrier: Int32, ctas: int) -> None:
    """`load` for several CTAs that are known at compile time."""
    text = f"{_LOAD}.multicast::cluster [$0], [$1, {{$2, $3, $4}}], [$5], $6;"
    ptx.emit(text, smem, source.get_ptr(), *map(Int32, at), barrier, Uint16(ctas))


def store(target: TensorMap, at: tuple, smem: Int32, when: Any) -> None:
    """Copy a box out of shared memory, as a bulk group of its own."""
    ptx.emit(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [$0, {$1, $2, $3}], [$4];",
        target.get_ptr(),
        *map(Int32, at),
        smem,
        when=when,
    )
    cute.arch.cp_async_bulk_commit_group()
