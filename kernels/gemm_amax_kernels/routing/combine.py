"""Sum each token's rows under its routing weights, in float32 and in the order of its choices.

After a product, only the rows can still be on their way. So positions and weights are read while it ends.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64

from gemm_amax_kernels.arch import convert, memory
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.formats import WIDE, Number
from gemm_amax_kernels.epilogue import affine
from gemm_amax_kernels.routing.config import RoutingConfig, Rows
from gemm_amax_kernels.routing.rows import AT_ONCE, Copy, find_chunk, find_copies, launch_options
from gemm_amax_kernels.scheduler import choices


@cute.jit
def launch(
    config: Constexpr[RoutingConfig],
    sorted_rows: cute.Pointer,
    positions: cute.Pointer,
    weights: cute.Pointer,
    y: cute.Pointer,
    rows: Rows,
    weight_type: Int32,
    output: Int32,
    follows_a_product: Int32,
    stream: CUstream,
) -> None:
    """The types are indices into `formats.WIDE`."""
    addresses = (sorted_rows.toint(), positions.toint(), weights.toint(), y.toint())
    kernel(config.rows, *addresses, rows, weight_type, output, follows_a_product).launch(
        **launch_options(rows), stream=stream
    )


@cute.kernel
def kernel(
    number: Constexpr[Number],
    sorted_rows: Int64,
    positions: Int64,
    weights: Int64,
    y: Int64,
    rows: Rows,
    weight_type: Int32,
    output: Int32,
    follows_a_product: Int32,
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    if follows_a_product == 0:
        cute.arch.griddepcontrol_wait()
    token, chunk = find_chunk(rows)
    if chunk < rows.chunks:
        sums = [Float32(0)] * (8 * CHUNK_BYTES // number.bits)
        for first in cutlass.range(0, rows.k, AT_ONCE, unroll=1):
            sums = add(
                number,
                sums,
                find_copies(positions, sorted_rows, rows, token, chunk, first),
                weights,
                weight_type,
            )
        for index in cutlass.range_constexpr(len(WIDE)):
            if output == index:
                store(WIDE[index], y, Int64(token) * Int64(rows.chunks) + Int64(chunk), sums)


def add(
    number: Number, sums: list[Float32], copies: list[Copy], weights: Int64, weight_type: Int32
) -> list[Float32]:
    """An absent choice loads zeros for both, so its weight may be a NaN."""
    factors = [choices.weight_of(weights, weight_type, copy.choice, copy.is_here) for copy in copies]
    cute.arch.griddepcontrol_wait()
    loaded = [memory.load("global", copy.address, CHUNK_BYTES, when=copy.is_here) for copy in copies]
    for words, factor in zip(loaded, factors, strict=True):
        sums = [
            affine.apply(value, (factor, total))
            for value, total in zip(convert.widen(words, number), sums, strict=True)
        ]
    return sums


def store(output: Number, y: Int64, chunk: Int64, sums: list[Float32]) -> None:
    size, words = len(sums) * output.bits // 8, convert.narrow(sums, output)
    for byte in range(0, size, CHUNK_BYTES):
        memory.store("global", y + chunk * size + byte, words[byte // 4 :][:4], min(size, CHUNK_BYTES))
