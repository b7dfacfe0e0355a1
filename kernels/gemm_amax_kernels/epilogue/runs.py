"""From a run of 32 finished values of one token, all in one thread, to C and its scales."""

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx
from gemm_amax_kernels.config.arguments import Finish, Sizes, Target
from gemm_amax_kernels.config.formats import MXFP8, NVFP4
from gemm_amax_kernels.epilogue import amax, output
from gemm_amax_kernels.epilogue.output import Spot
from gemm_amax_kernels.formats import scales

LENGTH = MXFP8.size


@cute.jit
def store(
    run: list[Float32],
    finish: Finish,
    whole: Float32,
    spot: Spot,
    sizes: Sizes,
    native_fp4: Constexpr[bool] = False,
) -> Float32:
    """Returns the largest magnitude that it stored."""
    tops = [amax.of(run[: NVFP4.size]), amax.of(run[NVFP4.size :])]
    if finish.target.scales != 0:
        run = _scaled(run, tops, whole, finish.target, spot, sizes.m, sizes.n >> finish.activation.is_gated)
    output.store([run], finish.target, [spot], native_fp4)
    return ptx.select(spot.is_inside, amax.of(tops), Float32(0))


@cute.jit
def _scaled(
    run: list[Float32],
    tops: list[Float32],
    whole: Float32,
    target: Target,
    spot: Spot,
    rows: Int32,
    columns: Int32,
) -> list[Float32]:
    """Store the scales of two blocks of NVFP4, or of one of an MX format, and divide the values by them."""
    low, high = Float32(1), Float32(1)
    if target.bound != 0:
        first, low = scales.two_level(tops[0], whole)
        second, high = scales.two_level(tops[1], whole)
        _store_scales(first | second << 8, NVFP4.size, target, spot, rows, columns)
    else:
        byte, low = scales.power_of_two(amax.of(tops), target.rule)
        high = low
        _store_scales(byte, MXFP8.size, target, spot, rows, columns)
    return [convert.multiply(value, (low, high)[index // NVFP4.size]) for index, value in enumerate(run)]


def _store_scales(codes: Uint32, block: int, target: Target, spot: Spot, rows: Int32, columns: Int32) -> None:
    bits = block.bit_length() - 1
    address = memory.scale_address(
        target.scales, rows, columns >> bits, spot.token, spot.column >> bits, Int32(0)
    )
    memory.store("global", address, [codes], LENGTH // block, when=spot.is_inside)
