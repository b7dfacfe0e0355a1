"""A consumer warpgroup's pass along K: each k-tile's sums are added in float32, times their two rows' scales.

A thread has two rows of A, and a pair of neighbouring rows of B in every eight. While the `summaries` say
that rows of B share their scales, four products of scales serve a span's sums, and each sum takes one FMA.
From the first k-tile where they do not, a second loop takes over, in which each sum takes a multiplication
more. Both give the same bits.

The MMAs and TMA take nearly all of shared memory's bandwidth, so each load of scales here costs time.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32

from gemm_amax_kernels.arch import barriers, convert, memory, ptx, wgmma
from gemm_amax_kernels.arch.barriers import BARRIER_BYTES
from gemm_amax_kernels.arch.memory import CHUNK_BYTES, LINE_BYTES
from gemm_amax_kernels.config.formats import ATOM_ROWS, F32
from gemm_amax_kernels.config.scaled import ScaledConfig
from gemm_amax_kernels.mainloop.dense import totals
from gemm_amax_kernels.mainloop.dense.multiply import operand_pipeline
from gemm_amax_kernels.mainloop.scaled import summaries
from gemm_amax_kernels.mainloop.scaled.summaries import ATOM_LINES
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_VALUE_REGISTERS = 208  # What the sums leave of them takes scales, which are read while the MMAs run.
_MOST_K_TILES = 2**24  # K has 31 bits.
_DESCRIBED_CHUNKS = 2**14  # An MMA's descriptor has no bits for the CTA's rank, which an address has.


class _Places(NamedTuple):
    """All go through a shuffle, or the compiler would work them out again in each k-tile."""

    base: Int32  # of shared memory. The other addresses are those of the first stage.
    tokens: Int32  # the warpgroup's, in chunks from the stage's start
    token_scales: list[Int32]  # of the thread's upper and lower row
    weight_scales: Int32  # the first atom of B
    first_row: Int32  # the tile's, in that atom
    empty: Int32  # the barrier of the CTA that this lane tells, or 0


class _Turn(NamedTuple):
    """A pipeline's state, in the forms that the loop needs. So little lies between FMAs and MMAs."""

    left: Int32  # k-tiles, with this one
    stage: Int32
    phase: Uint32
    chunks: Int32  # the stage's address

    @classmethod
    def at(cls, config: ScaledConfig, places: _Places, left: Int32, stage: Int32, phase: Uint32) -> "_Turn":
        first = (places.base >> 4) & (_DESCRIBED_CHUNKS - 1)
        return cls(left, stage, phase, first + stage * (config.stage_bytes // CHUNK_BYTES))

    def next(self, config: ScaledConfig, places: _Places) -> "_Turn":
        """The last is followed by its own stage, so that there is always a full one to look at."""
        stage = self.stage + Int32(self.left > 1)
        wraps = stage == config.stages
        return _Turn.at(
            config, places, self.left - 1, ptx.select(wraps, Int32(0), stage), self.phase ^ Uint32(wraps)
        )


def _find_places(config: ScaledConfig, tile: WorkTile, warp: Int32, ctas: Int32) -> _Places:
    lane, (of_a, of_b) = cute.arch.lane_idx(), summaries.stage_scales(config, 0)
    row = (tile.m & (ATOM_ROWS - 1)) + warp * config.warp_rows + wgmma.first_of_thread()[0]
    scales = [summaries.scale_of(of_a, each) for each in (row, row + 8)]
    empty = barriers.in_cta(operand_pipeline(config).empty(0), lane & (ctas - 1))
    return _Places(
        cute.arch.make_warp_uniform(memory.shared_base()),
        cute.arch.make_warp_uniform((warp >> 2) * (wgmma.ROWS * LINE_BYTES // CHUNK_BYTES)),
        [cute.arch.shuffle_sync(each, lane) for each in scales],
        cute.arch.make_warp_uniform(of_b),
        cute.arch.make_warp_uniform(tile.n) & (ATOM_ROWS - config.span),
        cute.arch.shuffle_sync(ptx.select(lane < ctas, empty, Int32(0)), lane),
    )


@cute.jit
def promote(
    config: Constexpr[ScaledConfig],
    acc: cute.Tensor,
    first_state: Int32,
    tile: WorkTile,
    warp: Int32,
    ctas: Int32,
) -> None:
    """A warpgroup with no rows lets the stages pass, and leaves the tensor cores to the other."""
    pipeline = operand_pipeline(config)
    first, k_tiles = cute.arch.make_warp_uniform(first_state), cute.arch.make_warp_uniform(tile.k_tiles)
    totals.clear(acc, never=k_tiles < 0)
    has_rows = tile.m_end - tile.m > (warp >> 2) * wgmma.ROWS
    if cute.arch.make_warp_uniform(Int32(has_rows & (k_tiles > 0))) == 0:
        for state in cutlass.range(first, first + k_tiles, unroll=1):
            b_scales = summaries.stage_scales(config, pipeline.stage(state))[1]
            barriers.wait(summaries.written_barrier(config, b_scales), pipeline.phase(state))
            barriers.arrive(summaries.read_barrier(config, b_scales))
            pipeline.release_in_cluster(state, ctas)
    else:
        places = _find_places(config, tile, warp, ctas)
        turn = _Turn.at(config, places, k_tiles, pipeline.stage(first), pipeline.phase(first))
        are_shared, scales = _look_at(config, places, turn)
        products = [Float32(0)] * (4 * config.tile_n // config.span)
        while are_shared:
            turn, products, are_shared, scales = _shared_k_tile(config, acc, places, turn, scales)
        totals.keep(products, never=k_tiles > _MOST_K_TILES)
        while turn.left > 0:
            turn = _any_k_tile(config, acc, places, turn)


def _shared_k_tile(
    config: ScaledConfig, acc: cute.Tensor, places: _Places, turn: _Turn, scales: list[Float32]
) -> tuple[_Turn, list[Float32], Boolean, list[Float32]]:
    """Returns the next turn, this one's products of scales, and what `_look_at` says of the next."""
    partial, following = wgmma.accumulators(config.mma_width), turn.next(config, places)
    tokens, weights = scales[:2], scales[2:]
    pairs = zip(weights[::2], weights[1::2], strict=True)
    products = [convert.multiply(token, weight) for pair in pairs for token in tokens for weight in pair]
    for part in range(0, config.tile_n, config.mma_width):
        is_last = part + config.mma_width == config.tile_n
        _start(config, partial, places, turn, part)
        if part == 0:
            _leave_scales(config, places, turn)
        if is_last:
            seen = _look_at(config, places, following)
        wgmma.wait(0)
        if is_last:
            _release(config, places, turn)
        for index in range(part // 2, (part + config.mma_width) // 2):
            _add(acc, partial, index, products[2 * index // config.span * 4 + index % 4])
    return following, products, *seen


def _any_k_tile(config: ScaledConfig, acc: cute.Tensor, places: _Places, turn: _Turn) -> _Turn:
    """Each line of an atom that the thread reads serves two sums in every 32 columns."""
    partial, following = wgmma.accumulators(config.mma_width), turn.next(config, places)
    tokens, size = _token_scales(config, places, turn), 4 * config.span // ATOM_LINES
    spare_bytes = 4 * (_VALUE_REGISTERS - cute.size(acc) - cute.size(partial))
    for part in range(0, config.tile_n, config.mma_width):
        lines = {
            (span, line): summaries.scale_of(_weight_scales(config, places, turn), places.first_row + span)
            + (wgmma.first_of_thread()[1] + line) * CHUNK_BYTES
            for span in range(part, part + config.mma_width, config.span)
            for line in range(ATOM_LINES)
            if line % 8 < 2
        }
        _start(config, partial, places, turn, part)
        early = {key: _read(lines[key], size) for key in list(lines)[: spare_bytes // size]}
        if part + config.mma_width == config.tile_n:
            _await(config, places, following)
        wgmma.wait(0)
        for (span, line), address in lines.items():
            weights = early.get((span, line)) or _read(address, size)
            for index in range(config.span // 2):
                lower, column = wgmma.offset(index)
                if column % ATOM_LINES == line:
                    factor = convert.multiply(tokens[lower // 8], weights[column // ATOM_LINES])
                    _add(acc, partial, span // 2 + index, factor)
    _leave_scales(config, places, turn)
    _release(config, places, turn)
    return following


def _start(config: ScaledConfig, partial: cute.Tensor, places: _Places, turn: _Turn, row: int) -> None:
    """The MMAs for the tile's rows of B from this one on."""
    chunks = turn.chunks + places.tokens, turn.chunks + (config.a_bytes + row * LINE_BYTES) // CHUNK_BYTES
    wgmma.multiply_shared(config.operand, partial, Int32(0), Int32(0), False, chunks)


def _add(acc: cute.Tensor, partial: cute.Tensor, index: int, factor: Float32) -> None:
    """It stays before the MMAs that reuse `partial`."""
    own = partial[index % cute.size(partial)]
    (acc[index],) = ptx.fetch([Float32], "fma.rn.f32 $0, $1, $2, $3;", own, factor, acc[index])


def _await(config: ScaledConfig, places: _Places, turn: _Turn) -> None:
    barriers.wait(summaries.written_barrier(config, _weight_scales(config, places, turn)), turn.phase)


def _leave_scales(config: ScaledConfig, places: _Places, turn: _Turn) -> None:
    barriers.arrive(summaries.read_barrier(config, _weight_scales(config, places, turn)))
    cute.arch.sync_warp()


def _release(config: ScaledConfig, places: _Places, turn: _Turn) -> None:
    barrier = places.empty + turn.stage * BARRIER_BYTES
    ptx.emit("mbarrier.arrive.shared::cluster.b64 _, [$0];", barrier, when=places.empty != 0)


def _read(address: Int32, size: int) -> list[Float32]:
    return convert.widen(memory.load("shared", address, size), F32)


def _token_scales(config: ScaledConfig, places: _Places, turn: _Turn) -> list[Float32]:
    return [_read(place + turn.stage * config.scale_pitch, 4)[0] for place in places.token_scales]


def _weight_scales(config: ScaledConfig, places: _Places, turn: _Turn) -> Int32:
    return places.weight_scales + turn.stage * config.scale_pitch


def _look_at(config: ScaledConfig, places: _Places, turn: _Turn) -> tuple[Boolean, list[Float32]]:
    """Whether there is such a k-tile, with shared scales. With that come the tokens' two, and the summary."""
    _await(config, places, turn)
    weights = summaries.read(config, _weight_scales(config, places, turn))
    is_a_number = weights[0] == weights[0]
    are_shared = cute.arch.vote_all_sync(is_a_number & (turn.left > 0))
    return are_shared, [*_token_scales(config, places, turn), *weights]
