"""Consumer groups take the k-tiles in turn, from tile to tile. The first finishes each tile."""

import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from gemm_amax_kernels.arch import memory
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.narrow import CONSUMER_GROUP_WARPS, NarrowConfig

_CONSUMER_GROUPS_BARRIER = 2  # the epilogue has 1


def of_warp(config: NarrowConfig, warp: Int32) -> Int32:
    return warp >> 3 if config.consumer_groups > 1 else Int32(0)


def states(
    config: NarrowConfig, consumer_group: Int32, first_state: Int32, k_tiles: Int32
) -> tuple[Int32, Int32]:
    """The consumer group's first in a tile, and the tile's end."""
    return first_state + (
        (consumer_group - first_state) & (config.consumer_groups - 1)
    ), first_state + k_tiles


def join(config: NarrowConfig, acc: cute.Tensor, consumer_group: Int32, lines: Int32) -> None:
    """The first gets the second's sums, through the place where its own then go. A chunk is of 8 lines."""
    if config.consumer_groups == 1:
        return
    threads, chunks = 32 * CONSUMER_GROUP_WARPS, range(cute.size(acc) // 4)
    start = (
        memory.shared_base() + config.sums_offset + (cute.arch.thread_idx()[0] & (threads - 1)) * CHUNK_BYTES
    )
    cute.arch.barrier(barrier_id=_CONSUMER_GROUPS_BARRIER, number_of_threads=2 * threads)
    for chunk in chunks:
        words = [acc[4 * chunk + later].bitcast(Uint32) for later in range(4)]
        when = (consumer_group == 1) & (8 * chunk < lines)
        memory.store("shared", start + chunk * threads * CHUNK_BYTES, words, CHUNK_BYTES, when)
    cute.arch.barrier(barrier_id=_CONSUMER_GROUPS_BARRIER, number_of_threads=2 * threads)
    for chunk in chunks:
        when = (consumer_group == 0) & (8 * chunk < lines)
        words = memory.load("shared", start + chunk * threads * CHUNK_BYTES, CHUNK_BYTES, when)
        for index, word in enumerate(words, 4 * chunk):
            acc[index] += word.bitcast(Float32)
