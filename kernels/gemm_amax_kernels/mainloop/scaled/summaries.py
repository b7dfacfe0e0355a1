"""A spare warp looks at each stage's scales of B, so that the eight that multiply need not.

    producer ──full──▶ this warp ──written──▶ consumers ──empty──▶ producer
                                 ◀───read────

In a model's weight 128 rows share a scale, or every other row does if two weights are interleaved. A stage's
summary has two floats for each `span` of the tile: the scale of its even rows, and that of its odd ones. They
are all NaN if any row has another.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Uint32

from gemm_amax_kernels.arch import barriers, memory, ptx
from gemm_amax_kernels.arch.barriers import BARRIER_BYTES
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.formats import ATOM_BYTES, ATOM_ROWS
from gemm_amax_kernels.config.scaled import ScaledConfig
from gemm_amax_kernels.mainloop.dense.multiply import operand_pipeline
from gemm_amax_kernels.scheduler.grouped import notes

ATOM_LINES = ATOM_BYTES // CHUNK_BYTES  # Line i has the scales of rows i, i + 32, i + 64 and i + 96.
_NAN = 0x7FFFFFFF


def stage_scales(config: ScaledConfig, stage: Int32 | int) -> tuple[Int32, Int32]:
    """Where its atoms of A and of B are."""
    a = memory.shared_base() + config.scale_offset + stage * config.scale_pitch
    return a, a + config.a_atoms * ATOM_BYTES


def summary(config: ScaledConfig, b_scales: Int32) -> Int32:
    return b_scales + config.b_atoms * ATOM_BYTES


def written_barrier(config: ScaledConfig, b_scales: Int32) -> Int32:
    """The two barriers end the summary's room, and have the phases of the stage's own."""
    return summary(config, b_scales) + config.summary_bytes - 2 * BARRIER_BYTES


def read_barrier(config: ScaledConfig, b_scales: Int32) -> Int32:
    return written_barrier(config, b_scales) + BARRIER_BYTES


def init(config: ScaledConfig) -> None:
    """Every lane arrives, since racecheck does not let one stand for its warp."""
    for _, b_scales in (stage_scales(config, stage) for stage in range(config.stages)):
        barriers.init(written_barrier(config, b_scales), 32)
        barriers.init(read_barrier(config, b_scales), 32 * config.consumer_warps)


def scale_of(atoms: Int32, row: Int32) -> Int32:
    """Where it is, for a row that counts from the start of the first atom."""
    return atoms + (row >> 7) * ATOM_BYTES + memory.scale_offset(row, Int32(0))


@cute.jit
def write_all(config: Constexpr[ScaledConfig]) -> None:
    pipeline, first, index = operand_pipeline(config), Int32(0), Int32(0)
    while notes.has_tile(config, index):
        tile = notes.take(config, index)
        for state in cutlass.range(first, first + tile.k_tiles, unroll=1):
            b_scales = stage_scales(config, pipeline.stage(state))[1]
            barriers.wait(read_barrier(config, b_scales), pipeline.phase(state) ^ 1)
            pipeline.wait_full(state)
            _write(config, b_scales, tile.n & (ATOM_ROWS - config.span))
        first, index = first + tile.k_tiles, index + 1


def _write(config: ScaledConfig, b_scales: Int32, first_row: Int32) -> None:
    """Lane i has the summary's float i, and compares line i of each span."""
    lane, spans = cute.arch.lane_idx(), config.tile_n // config.span
    row = first_row + cutlass.min(lane >> 1, spans - 1) * config.span + (lane & 1)
    (own,), differences = memory.load("shared", scale_of(b_scales, row), 4), Uint32(0)
    starts = [scale_of(b_scales, first_row + span * config.span) for span in range(spans)]
    lines = [memory.load("shared", at + lane * CHUNK_BYTES, 4 * config.span // ATOM_LINES) for at in starts]
    for span, line in enumerate(lines):
        wanted = cute.arch.shuffle_sync(own, 2 * span + (lane & 1))
        for bits in line:
            differences |= bits ^ wanted
    own = ptx.select(cute.arch.vote_all_sync(differences == 0), own, Uint32(_NAN))
    memory.store("shared", summary(config, b_scales) + 4 * lane, [own], 4, when=lane < 2 * spans)
    barriers.arrive(written_barrier(config, b_scales))


def read(config: ScaledConfig, b_scales: Int32) -> list[Float32]:
    size, start = 8 * config.tile_n // config.span, summary(config, b_scales)
    loads = (
        memory.load("shared", start + at, min(size - at, CHUNK_BYTES)) for at in range(0, size, CHUNK_BYTES)
    )
    return [word.bitcast(Float32) for words in loads for word in words]
