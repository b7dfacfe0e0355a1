"""From lines of float32 values in shared memory to C: activation or gate, amax, and a plain or scaled output.

A line is 128 values of one token. A warp finishes up to eight, and each lane has a run of four neighbouring
columns of C in each. Under a gate a run is made of eight values, so half of the lanes take the odd lines.
All runs take each run-time choice together, because with few warps on an SM, a branch costs more than a run.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx
from gemm_amax_kernels.config.arguments import Finish, Sizes, Target
from gemm_amax_kernels.config.formats import ATOM_BLOCKS, ATOM_BYTES, ATOM_ROWS, F32, MXFP8, NVFP4, Blocking
from gemm_amax_kernels.config.narrow import LANE_COLUMNS, SUMS_PITCH
from gemm_amax_kernels.epilogue import activation as activations
from gemm_amax_kernels.epilogue import amax, output
from gemm_amax_kernels.epilogue.output import Spot
from gemm_amax_kernels.formats import scales

Runs = list[list[Float32]]
_RUN_BYTES = 4 * LANE_COLUMNS


class Lines(NamedTuple):
    """Line 2i belongs to the token `first_token + i * per_pair`, and the next to `to_odd` tokens later."""

    address: Int32
    first_column: Int32
    first_token: Int32
    end_token: Int32
    per_pair: Int32
    to_odd: Int32

    def token(self, line: Int32) -> Int32:
        return self.first_token + (line >> 1) * self.per_pair + (line & 1) * self.to_odd


def _lane() -> Int32:
    """Through a shuffle, or what follows from it would be worked out early, in the MMAs' registers."""
    return cute.arch.shuffle_sync(cute.arch.lane_idx(), cute.arch.lane_idx())


@cute.jit
def store(
    count: Constexpr[int], lines: Lines, first: Int32, finish: Finish, whole: Float32, sizes: Sizes
) -> Float32:
    """A warp's `count` lines from `first` on. Returns the largest magnitude that the thread stored."""
    largest = Float32(0)
    if lines.token(first) < lines.end_token:
        if finish.activation.is_gated:
            largest = _store(count, True, lines, first, finish, whole, sizes)
        else:
            largest = _store(count, False, lines, first, finish, whole, sizes)
    return largest


def _store(
    count: int, gated: bool, lines: Lines, first: Int32, finish: Finish, whole: Float32, sizes: Sizes
) -> Float32:
    lane, spots, values = _lane(), [], []
    # Eight lanes read at a time. Under a gate, four of each of two lines then meet all the banks.
    odd, run = ((lane >> 2) & 1, (lane & 3) + 4 * (lane >> 3)) if gated else (0, lane)
    column = lines.first_column + (run * LANE_COLUMNS << gated)
    has_column = (column >= 0) & (column < sizes.n)
    for later in range(0, count, 1 << gated):
        is_paired = later + 1 < count
        line, is_wanted = (
            (first + later + odd, has_column) if is_paired else (first + later, has_column & (odd == 0))
        )
        for half in range(1 << gated):
            address = lines.address + line * SUMS_PITCH + ((run << gated) + half) * _RUN_BYTES
            values += convert.widen(memory.load("shared", address, _RUN_BYTES), F32)
        token = lines.token(line)
        spots.append(Spot(token, column >> gated, is_wanted & (token < lines.end_token)))
    values = (activations.gate if gated else activations.function)(values, finish.activation)
    runs = [values[start : start + LANE_COLUMNS] for start in range(0, len(values), LANE_COLUMNS)]
    tops = [amax.of(each) for each in runs]
    columns = sizes.n >> gated
    output.store(
        _scaled(8 if gated else 4, runs, tops, whole, finish.target, spots, columns), finish.target, spots
    )
    return amax.of(
        [ptx.select(spot.is_inside, top, Float32(0)) for spot, top in zip(spots, tops, strict=True)]
    )


@cute.jit
def _scaled(
    apart: Constexpr[int],
    runs: Runs,
    tops: list[Float32],
    whole: Float32,
    target: Target,
    spots: list[Spot],
    columns: Int32,
) -> Runs:
    """If C has scales. Four neighbouring lanes hold 16 values, and those `apart` the rest of an MX block."""
    if target.scales != 0:
        tops = [_across(_across(top, 1), 2) for top in tops]
        if target.bound != 0:
            runs = _divide(
                runs, [scales.two_level(top, whole) for top in tops], NVFP4, target, spots, columns
            )
        else:
            chosen = [scales.power_of_two(_across(top, apart), target.rule) for top in tops]
            runs = _divide(runs, chosen, MXFP8, target, spots, columns)
    return runs


def _across(top: Float32, distance: int) -> Float32:
    return convert.at_least(top, cute.arch.shuffle_sync_bfly(top, distance))


def _divide(
    runs: Runs, chosen: list[tuple], blocking: Blocking, target: Target, spots: list[Spot], columns: Int32
) -> Runs:
    """The first lane of each block also stores its scale."""
    bits = blocking.size.bit_length() - 1
    atoms = Uint32((columns >> bits) + ATOM_BLOCKS - 1) // ATOM_BLOCKS
    for spot, (byte, _) in zip(spots, chosen, strict=True):
        block = spot.column >> bits
        atom = Int64(Uint32(spot.token) // ATOM_ROWS) * Int64(atoms)
        address = target.scales + atom * ATOM_BYTES + Int64(Uint32(memory.scale_offset(spot.token, block)))
        memory.store("global", address, [byte], 1, when=spot.is_inside & (block << bits == spot.column))
    return [
        [convert.multiply(value, factor) for value in run]
        for run, (_, factor) in zip(runs, chosen, strict=True)
    ]
