"""`sort` and `scatter` in one launch, for so few choices that each warp can hold them all.

A choice's key is its expert, followed by its own number. Its position is the count of smaller keys, and a
group ends at the count of those before the next expert's. So no warp needs anything from another.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import memory, ptx
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.routing import sort
from gemm_amax_kernels.routing.config import FEW_CHOICES, THREADS, Choices, RoutingConfig, Rows
from gemm_amax_kernels.routing.rows import AT_ONCE, find_chunk, launch_options

_WARPS = THREADS // 32
_LAST_KEY = 2**31 - 1  # of an absent choice


@cute.jit
def launch(
    config: Constexpr[RoutingConfig],
    x: cute.Pointer,
    index: cute.Pointer,
    sorted_rows: cute.Pointer,
    ends: cute.Pointer,
    positions: cute.Pointer,
    choices: Choices,
    rows: Rows,
    stream: CUstream,
) -> None:
    """There is a warp for each expert, and a thread for each chunk of each token."""
    addresses = (x.toint(), index.toint(), sorted_rows.toint(), ends.toint(), positions.toint())
    kernel(*addresses, choices, rows).launch(
        **launch_options(rows, least_ctas=ceil_div(choices.experts, _WARPS)), stream=stream
    )


@cute.kernel
def kernel(
    x: Int64, index: Int64, sorted_rows: Int64, ends: Int64, positions: Int64, choices: Choices, rows: Rows
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    token, chunk = find_chunk(rows)
    has_chunk = (token < rows.tokens) & (chunk < rows.chunks)
    cute.arch.griddepcontrol_wait()
    words = memory.load("global", _address(x, rows, token, chunk), CHUNK_BYTES, when=has_chunk)
    keys = read_keys(index, choices)
    store_end(ends, keys, choices)
    for first in cutlass.range(0, ptx.select(token < rows.tokens, rows.k, Int32(0)), AT_ONCE, unroll=1):
        for later in cutlass.range_constexpr(AT_ONCE):
            choice, exists = token * rows.k + first + later, first + later < rows.k
            position = position_of(keys, choice)
            address = _address(sorted_rows, rows, position, chunk)
            memory.store("global", address, words, CHUNK_BYTES, when=exists & has_chunk & (position >= 0))
            memory.store(
                "global", positions + Int64(choice) * 4, [Uint32(position)], 4, exists & (chunk == 0)
            )


def _address(matrix: Int64, rows: Rows, row: Int32, chunk: Int32) -> Int64:
    return matrix + (Int64(row) * Int64(rows.chunks) + Int64(chunk)) * CHUNK_BYTES


def read_keys(index: Int64, choices: Choices) -> list[Int32]:
    return [
        ptx.select(expert == sort.ABSENT, Int32(_LAST_KEY), expert * FEW_CHOICES + choice)
        for expert, choice in zip(sort.read(index, choices, Int32(0)), sort.of_lane(Int32(0)), strict=True)
    ]


def count_below(keys: list[Int32], bound: Int32) -> Int32:
    return sort.total(sum(Int32(key < bound) for key in keys))


def store_end(ends: Int64, keys: list[Int32], choices: Choices) -> None:
    expert = cute.arch.block_idx()[0] * _WARPS + (cute.arch.thread_idx()[0] >> 5)
    end = count_below(keys, (expert + 1) * FEW_CHOICES)
    is_wanted = (expert < choices.experts) & (cute.arch.lane_idx() == 0)
    memory.store("global", ends + Int64(expert) * 4, [Uint32(end)], 4, when=is_wanted)


def position_of(keys: list[Int32], choice: Int32) -> Int32:
    held = keys[0]
    for nth, key in enumerate(keys[1:], 1):
        held = ptx.select(choice >> 5 == nth, key, held)
    own = cute.arch.shuffle_sync(held, choice & 31)
    return ptx.select(own == _LAST_KEY, Int32(sort.ABSENT), count_below(keys, own))
