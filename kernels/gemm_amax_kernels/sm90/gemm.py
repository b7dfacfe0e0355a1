"""C = A·Bᵀ and its amax, for K-major bfloat16 operands.

    loader (one thread)  ──full──▶  ring of A and B tiles  ──▶  2 math warpgroups, 64 rows each
                         ◀─empty──                              wgmma, then amax, round, TMA store

The loader waits until the math warps of every CTA it writes to have left a stage. The math warps wait
until all of a stage's bytes have landed. While they store one tile, the loader fills the ring for the next.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, GridConstant, Int32, Int64
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from gemm_amax_kernels.common import amax, barriers, memory, scheduler, staging, tma
from gemm_amax_kernels.common.arguments import Schedule, Sizes, Strides
from gemm_amax_kernels.common.barriers import Ring
from gemm_amax_kernels.common.formats import ceil_div
from gemm_amax_kernels.common.memory import LINE_BYTES
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.sm90 import epilogue
from gemm_amax_kernels.sm90.config import BF16_BYTES, GemmConfig

WGMMA_M, WGMMA_K = 64, 16
# The loader's warpgroup gives its registers to the two that hold accumulators.
LOADER_REGISTERS, MATH_REGISTERS = 40, 232


@cute.jit
def launch(
    config: Constexpr[GemmConfig],
    a: cute.Pointer,
    b: cute.Pointer,
    c: cute.Pointer,
    amax_word: cute.Pointer,
    sizes: Sizes,
    a_strides: Strides,
    b_strides: Strides,
    c_strides: Strides,
    schedule: Schedule,
    stream: CUstream,
) -> None:
    # CTAs that need the same tile each fetch a slice of it, for all of them.
    a_slice, b_slice = config.tile_m // schedule.cluster_n, config.tile_n // schedule.cluster_m
    a_map = tma.describe(a.toint(), (sizes.k * BF16_BYTES, sizes.m, sizes.l), a_strides, a_slice)
    b_map = tma.describe(b.toint(), (sizes.k * BF16_BYTES, sizes.n, sizes.l), b_strides, b_slice)
    c_map = epilogue.boxes(config).describe(c.toint(), sizes, c_strides)
    kernel(config, a_map, b_map, c_map, amax_word.toint(), sizes, schedule).launch(
        **scheduler.launch_shape(schedule),
        block=(32 * config.math_warps + 128, 1, 1),
        smem=config.shared_bytes,
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def kernel(
    config: Constexpr[GemmConfig],
    a_map: GridConstant[TensorMap],
    b_map: GridConstant[TensorMap],
    c_map: GridConstant[TensorMap],
    amax_word: Int64,
    sizes: Sizes,
    schedule: Schedule,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(a_map, b_map)
        operand_ring(config).init(1, config.math_warps * schedule.cluster_m * schedule.cluster_n)
        cute.arch.mbarrier_init_fence()
    barriers.sync_cluster()
    # All of the above overlaps the end of the kernel that decodes the operands.
    cute.arch.griddepcontrol_wait()

    if warp < config.math_warps:
        cute.arch.setmaxregister_increase(MATH_REGISTERS)
        compute_tiles(config, c_map, amax_word, sizes, schedule, warp)
    else:
        cute.arch.setmaxregister_decrease(LOADER_REGISTERS)
        if warp == config.math_warps:
            with cute.arch.elect_one():
                load_tiles(config, a_map, b_map, sizes, schedule)
    # A CTA's barriers must exist for as long as its neighbours may arrive on them.
    barriers.sync_cluster()


def operand_ring(config: GemmConfig) -> Ring:
    return Ring(memory.shared_base() + config.barrier_offset, config.stages)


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
        for k_byte in cutlass.range(0, sizes.k * BF16_BYTES, LINE_BYTES, unroll=1):
            ring = operand_ring(config)
            a_smem = memory.shared_base() + ring.stage(turn) * config.stage_bytes
            b_smem = a_smem + config.a_bytes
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
    sizes: Sizes,
    schedule: Schedule,
    warp: Int32,
) -> None:
    seat = scheduler.find_seat(schedule)
    steps = ceil_div(sizes.k, config.tile_k)
    acc = cute.make_rmem_tensor(make_mma(config).partition_shape_C((WGMMA_M, config.tile_n)), Float32)
    largest = Float32(0)
    turn = Int32(0)
    for patch in range(scheduler.first_patch(), schedule.patches, schedule.clusters):
        tile = scheduler.find_tile(schedule, seat, patch, config.tile_m, config.tile_n)
        for step in cutlass.range(steps, unroll=1):
            operand_ring(config).wait_full(turn)
            multiply_stage(config, acc, turn, warp, accumulate=step > 0)
            # One stage stays in flight, so the tensor cores never idle. The one before it is done.
            warpgroup.wait_group(1)
            release_stage(config, schedule, turn - 1, when=step > 0)
            turn += 1
        warpgroup.wait_group(0)
        release_stage(config, schedule, turn - 1, when=True)
        largest = epilogue.store_tile(config, acc, c_map, sizes, tile, warp, largest)
    amax.publish(largest, amax_word)
    staging.drain()


def make_mma(config: GemmConfig) -> cute.TiledMma:
    shape, major = (WGMMA_M, config.tile_n, WGMMA_K), OperandMajorMode.K
    return cute.make_tiled_mma(
        warpgroup.MmaF16BF16Op(BFloat16, Float32, shape, warpgroup.OperandSource.SMEM, major, major)
    )


def operand_tile(address: Int32, rows: int, tile_k: int) -> cute.Tensor:
    """A tile as TMA left it: one swizzled line for each row."""
    pointer = cute.make_ptr(BFloat16, address, cutlass.AddressSpace.smem, assumed_align=memory.SWIZZLE_BYTES)
    pointer = cute.recast_ptr(pointer, cute.make_swizzle(3, 4, 3))
    return cute.make_tensor(pointer, cute.make_layout((rows, tile_k), stride=(tile_k, 1)))


def multiply_stage(
    config: GemmConfig, acc: cute.Tensor, turn: Int32, warp: Int32, accumulate: cutlass.Boolean
) -> None:
    stage = memory.shared_base() + operand_ring(config).stage(turn) * config.stage_bytes
    a_smem = operand_tile(stage + (warp >> 2) * WGMMA_M * LINE_BYTES, WGMMA_M, config.tile_k)
    b_smem = operand_tile(stage + config.a_bytes, config.tile_n, config.tile_k)
    mma = make_mma(config)
    a_descriptors = mma.make_fragment_A(mma.get_slice(0).partition_A(a_smem))
    b_descriptors = mma.make_fragment_B(mma.get_slice(0).partition_B(b_smem))
    warpgroup.fence()
    for k in range(config.tile_k // WGMMA_K):
        mma.set(warpgroup.Field.ACCUMULATE, accumulate if k == 0 else True)
        cute.gemm(mma, acc, a_descriptors[None, None, k], b_descriptors[None, None, k], acc)
    warpgroup.commit_group()


def release_stage(config: GemmConfig, schedule: Schedule, turn: Int32, when: cutlass.Boolean) -> None:
    """Lane i tells the loader of CTA i."""
    lane, ctas = cute.arch.lane_idx(), schedule.cluster_m * schedule.cluster_n
    barriers.arrive_in_cta(operand_ring(config).empty(turn), lane & (ctas - 1), when=(lane < ctas) & when)
