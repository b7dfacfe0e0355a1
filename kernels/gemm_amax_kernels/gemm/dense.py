"""C = A·Bᵀ and its amax, for K-major operands of 16 bits, or of e4m3 with a scale for each row.

    loader (one thread)  ──full──▶  ring of A and B tiles  ──▶  2 math warpgroups, 64 rows each
                         ◀─empty──                              wgmma, then amax, round, TMA store

The loader waits until the math warps of every CTA it writes to have left a stage. The math warps wait
until all of a stage's bytes have landed. While they store one tile, the loader fills the ring for the next.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, GridConstant, Int32, Int64

from gemm_amax_kernels.arch import barriers, tma, wgmma
from gemm_amax_kernels.arch.memory import LINE_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Affine, Schedule, Sizes, Strides
from gemm_amax_kernels.config.dense import GemmConfig
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.epilogue import amax, staging
from gemm_amax_kernels.epilogue import dense as epilogue
from gemm_amax_kernels.epilogue.dense import Factors
from gemm_amax_kernels.mainloop.dense import multiply
from gemm_amax_kernels.mainloop.dense.multiply import operand_ring
from gemm_amax_kernels.scheduler import static as scheduler

# The loader's warpgroup gives its registers to the two that hold accumulators.
LOADER_REGISTERS, MATH_REGISTERS = 40, 232


def describe(
    config: GemmConfig,
    a: Int64,
    b: Int64,
    sizes: Sizes,
    a_strides: Strides,
    b_strides: Strides,
    schedule: Schedule,
) -> tuple[TensorMap, TensorMap]:
    """CTAs that need the same tile each fetch a slice of it, for all of them."""
    a_slice, b_slice = config.tile_m // schedule.cluster_n, config.tile_n // schedule.cluster_m
    return (
        tma.describe(a, (k_bytes(config, sizes), sizes.m, sizes.l), a_strides, a_slice),
        tma.describe(b, (k_bytes(config, sizes), sizes.n, sizes.l), b_strides, b_slice),
    )


def launch_options(config: GemmConfig, schedule: Schedule) -> dict[str, Any]:
    block = (32 * config.math_warps + 128, 1, 1)
    options = {"block": block, "smem": config.shared_bytes, "min_blocks_per_mp": 1, "use_pdl": True}
    return scheduler.launch_shape(schedule) | options


@cute.jit
def launch(
    config: Constexpr[GemmConfig],
    a: cute.Pointer,
    b: cute.Pointer,
    b_row_scales: cute.Pointer,
    c: cute.Pointer,
    amax_word: cute.Pointer,
    terms: Affine,
    sizes: Sizes,
    a_strides: Strides,
    b_strides: Strides,
    c_strides: Strides,
    schedule: Schedule,
    stream: CUstream,
) -> None:
    a_map, b_map = describe(config, a.toint(), b.toint(), sizes, a_strides, b_strides, schedule)
    c_map = epilogue.boxes(config).describe(c.toint(), sizes, c_strides)
    factors = Factors(terms, b_row_scales.toint())
    kernel(config, a_map, b_map, c_map, amax_word.toint(), factors, sizes, schedule).launch(
        **launch_options(config, schedule), stream=stream
    )


@cute.kernel
def kernel(
    config: Constexpr[GemmConfig],
    a_map: GridConstant[TensorMap],
    b_map: GridConstant[TensorMap],
    c_map: GridConstant[TensorMap],
    amax_word: Int64,
    factors: Factors,
    sizes: Sizes,
    schedule: Schedule,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    set_up(config, a_map, b_map, schedule)

    if warp < config.math_warps:
        cute.arch.setmaxregister_increase(MATH_REGISTERS)
        compute_tiles(config, c_map, amax_word, factors, sizes, schedule, warp)
    else:
        cute.arch.setmaxregister_decrease(LOADER_REGISTERS)
        if warp == config.math_warps:
            with cute.arch.elect_one():
                load_tiles(config, a_map, b_map, sizes, schedule)
    # A CTA's barriers must exist for as long as its neighbours may arrive on them.
    barriers.sync_cluster()


@cute.jit
def set_up(config: Constexpr[GemmConfig], a_map: TensorMap, b_map: TensorMap, schedule: Schedule) -> None:
    """It overlaps the end of the kernel that prepares the operands, and then waits for that."""
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(a_map, b_map)
        operand_ring(config).init(1, config.math_warps * schedule.cluster_m * schedule.cluster_n)
        cute.arch.mbarrier_init_fence()
    barriers.sync_cluster()
    cute.arch.griddepcontrol_wait()


def k_bytes(config: GemmConfig, sizes: Sizes) -> Int32:
    return sizes.k * (config.operand.bits // 8)


def count_steps(config: GemmConfig, sizes: Sizes) -> Int32:
    return ceil_div(k_bytes(config, sizes), LINE_BYTES)


@cute.jit
def load_tiles(
    config: Constexpr[GemmConfig], a_map: TensorMap, b_map: TensorMap, sizes: Sizes, schedule: Schedule
) -> None:
    seat = scheduler.find_seat(schedule)
    a_slice = seat.n * config.tile_m // schedule.cluster_n
    b_slice = seat.m * config.tile_n // schedule.cluster_m
    turn = Int32(0)
    for patch in range(scheduler.first_patch(), schedule.patches, schedule.clusters):
        tile = scheduler.find_tile(schedule, seat, patch, config.tile_m, config.tile_n)
        for k_byte in cutlass.range(0, count_steps(config, sizes) * LINE_BYTES, LINE_BYTES, unroll=1):
            ring = operand_ring(config)
            a_smem, b_smem = multiply.stage(config, turn)
            a_at = (k_byte, tile.row + a_slice, tile.batch)
            b_at = (k_byte, tile.column + b_slice, tile.batch)
            ring.wait_empty(turn)
            barriers.arrive_expecting(ring.full(turn), config.stage_bytes)
            tma.load(a_map, a_at, a_smem + a_slice * LINE_BYTES, ring.full(turn), seat.row)
            tma.load(b_map, b_at, b_smem + b_slice * LINE_BYTES, ring.full(turn), seat.column)
            turn += 1


@cute.jit
def compute_tiles(
    config: Constexpr[GemmConfig],
    c_map: TensorMap,
    amax_word: Int64,
    factors: Factors,
    sizes: Sizes,
    schedule: Schedule,
    warp: Int32,
) -> None:
    seat = scheduler.find_seat(schedule)
    steps, ctas = count_steps(config, sizes), schedule.cluster_m * schedule.cluster_n
    acc = wgmma.accumulators(config.tile_n)
    largest = Float32(0)
    turn = Int32(0)
    for patch in range(scheduler.first_patch(), schedule.patches, schedule.clusters):
        tile = scheduler.find_tile(schedule, seat, patch, config.tile_m, config.tile_n)
        fetched = epilogue.fetch_factors(config, factors, sizes, tile, warp)
        if cutlass.const_expr(config.operand.bits == 8):
            multiply.promote(config, acc, turn, steps, warp, ctas)
            epilogue.apply_factors(config, acc, fetched)
        else:
            multiply.accumulate(config, acc, turn, steps, warp, ctas)
            if factors.terms.active:
                epilogue.apply_factors(config, acc, fetched)
        largest = epilogue.store_tile(config, acc, c_map, sizes, tile, warp, largest)
        turn += steps
    amax.publish_prepared(largest, amax_word)
    staging.drain()
