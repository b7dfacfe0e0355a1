"""The issuer: one thread that turns full stages into MMAs, for its CTA or for its pair.

It never waits for the tensor core: `commit` signals a barrier when all that it has issued is done. The ISA
orders a copy of scales before the MMAs that follow. That the next stage's copy does not overtake those MMAs
is not in the ISA, but NVIDIA's own kernels rely on it as this one does.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32

from gemm_amax_kernels.arch import tcgen05
from gemm_amax_kernels.config.arguments import Schedule
from gemm_amax_kernels.config.formats import ATOM_BLOCKS, ATOM_BYTES
from gemm_amax_kernels.config.tcgen05 import ATOM_COLUMNS, MMAS_PER_STAGE, Tcgen05Config
from gemm_amax_kernels.mainloop.tcgen05 import shared
from gemm_amax_kernels.mainloop.tcgen05.shared import Stage
from gemm_amax_kernels.scheduler.work_tile import ClusterCoord, PersistentScheduler


def count_readers(config: Tcgen05Config, schedule: Schedule) -> Int32:
    """How many issuers read what one producer writes: those of its row and of its column."""
    return schedule.cluster_m // config.ctas_per_mma + schedule.cluster_n - 1


def find_producers(config: Tcgen05Config, cluster_coord: ClusterCoord) -> Int32:
    """The reverse: the bit mask of the CTAs that write what this issuer reads."""
    return cluster_coord.column | cluster_coord.row | (cluster_coord.row << (config.ctas_per_mma - 1))


@cute.jit
def multiply_tiles(
    config: Constexpr[Tcgen05Config], tmem: Int32, instruction: Int32, scheduler: PersistentScheduler
) -> None:
    cluster_coord = scheduler.cluster_coord()
    producers = find_producers(config, cluster_coord)
    epilogues = Int32((1 << config.ctas_per_mma) - 1) << cluster_coord.rank
    state, tile_state = Int32(0), Int32(0)
    first, end, stride = scheduler.cluster_tiles()
    for cluster_tile in cutlass.range(first, end, stride, unroll=1):
        first_k, end_k = scheduler.k_range(config, scheduler.tile(config, cluster_coord, cluster_tile))
        shared.accumulator_pipeline(config).wait_empty(tile_state)
        acc = tmem + (tile_state & 1) * config.tensor_memory.second_accumulator
        for k in cutlass.range(first_k, end_k, config.tile_k, unroll=1):
            shared.operand_pipeline(config).wait_full(state)
            tcgen05.fence_after_sync()
            stage = find_elements(config, state, end_k - k)
            copy_scales(config, tmem, stage)
            multiply_k_block(config, tmem, acc, instruction, stage, 0, accumulate=k > first_k)
            for k_block in cutlass.range_constexpr(1, MMAS_PER_STAGE):
                # Past K the scales are padding and may be NaN.
                if k + k_block * config.tile_k // MMAS_PER_STAGE < end_k:
                    multiply_k_block(config, tmem, acc, instruction, stage, k_block, accumulate=Boolean(True))
            tcgen05.commit(shared.operand_pipeline(config).empty(state), producers, config.ctas_per_mma)
            state += 1
        tcgen05.commit(shared.accumulator_pipeline(config).full(tile_state), epilogues, config.ctas_per_mma)
        tile_state += 1


def find_elements(config: Tcgen05Config, state: Int32, k_left: Int32) -> Stage:
    """The last box of a padded operand ends at K, so a short stage starts inside it."""
    stage = shared.stage(config, state)
    if not config.padded:
        return stage
    start = getattr(stage, config.padded) + cutlass.max(config.tile_k - k_left, 0)
    return stage._replace(**{config.padded: start})


def copy_scales(config: Tcgen05Config, tmem: Int32, stage: Stage) -> None:
    """The MMA reads its scales from tensor memory only."""
    plan, ctas = config.tensor_memory, config.ctas_per_mma
    for atom in range(plan.atoms):
        tcgen05.copy_scale_atom(tmem + plan.a_scales(atom), stage.a_scales, atom * ATOM_BYTES, ctas)
        for strip in range(config.b_strips):
            offset = strip * config.strip_bytes + atom * ATOM_BYTES
            target = tmem + plan.b_scales(atom) + strip * ATOM_COLUMNS
            tcgen05.copy_scale_atom(target, stage.b_scales, offset, ctas)


def multiply_k_block(
    config: Tcgen05Config,
    tmem: Int32,
    acc: Int32,
    instruction: Int32,
    stage: Stage,
    k_block: int,
    accumulate: Boolean,
) -> None:
    plan = config.tensor_memory
    a = tcgen05.operand_descriptor(stage.a, config.a_tile, k_block)
    b = tcgen05.operand_descriptor(stage.b, config.b_tile, k_block)
    atom, byte = divmod(k_block * config.tile_k // MMAS_PER_STAGE // config.blocking.size, ATOM_BLOCKS)
    scales = (tmem + plan.a_scales(atom), tmem + plan.b_scales(atom))
    tcgen05.mma(config, acc, (a, b), scales, tcgen05.with_scale_byte(instruction, byte), accumulate)
