"""The activation between the products of a layer that is trained, and its backward pass.

    forward     results[row] = weight · f(values[row])
    backward    values_grad[row] = weight · results[row] · f'(values[row])
                weights_grad[choice] = results[row] · f(values[row]), summed along the row

In the backward pass `results` holds their gradient. A warp has one choice and its row, so the sum needs no
shared memory, and has a fixed order. Rows that are no one's stay as they are.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.arguments import Activation
from gemm_amax_kernels.config.formats import Number, ceil_div
from gemm_amax_kernels.epilogue import activation as functions
from gemm_amax_kernels.passes.launching import early
from gemm_amax_kernels.routing.config import THREADS, ActivateConfig, Activated
from gemm_amax_kernels.scheduler import choices

LANES = 32
WARPS = THREADS // LANES
AT_ONCE = 2  # chunks of values whose loads a thread has in flight together


@cute.jit
def launch(
    config: Constexpr[ActivateConfig], rows: Activated, activation: Activation, stream: CUstream
) -> None:
    kernel(config, rows, activation).launch(**early(ceil_div(rows.choices, WARPS), THREADS), stream=stream)


@cute.kernel
def kernel(config: Constexpr[ActivateConfig], rows: Activated, activation: Activation) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    choice = cute.arch.block_idx()[0] * WARPS + cute.arch.thread_idx()[0] // LANES
    if choice < rows.choices:
        (position,) = memory.load("global.cg", rows.positions + Int64(choice) * 4, 4)
        is_here, total = position < Uint32(rows.choices), Float32(0)
        weight = choices.weight_of(rows.weights, rows.weight_type, Int64(choice), is_here)
        if is_here:
            start = Int64(position) * Int64(rows.chunks)
            for first in cutlass.range(cute.arch.lane_idx(), rows.chunks, AT_ONCE * LANES, unroll=1):
                chunks = find_chunks(start, first, rows.chunks)
                if activation.is_gated != 0:
                    total += visit(config, rows, chunks, weight, activation, True)
                else:
                    total += visit(config, rows, chunks, weight, activation, False)
        if cutlass.const_expr(config.is_backward):
            store_sum(total, rows.weights_grad + Int64(choice) * 4)


def find_chunks(start: Int64, first: Int32, count: Int32) -> list[tuple[Int64, Boolean]]:
    """Each one's place among those of all rows, and whether the row reaches that far."""
    return [(start + Int64(first + nth * LANES), first + nth * LANES < count) for nth in range(AT_ONCE)]


def visit(
    config: ActivateConfig,
    rows: Activated,
    chunks: list[tuple[Int64, Boolean]],
    weight: Float32,
    activation: Activation,
    is_gated: bool,
) -> Float32:
    """It returns these chunks' part of the weight's gradient. One past the row loads zeros, and adds 0."""
    count = 8 * CHUNK_BYTES // config.values.bits
    values = load(rows.values, chunks, config.values, count)
    if not config.is_backward:
        results = (functions.gate if is_gated else functions.function)(values, activation)
        store(rows.results, chunks, config.results, [weight * result for result in results])
        return Float32(0)
    grads = load(rows.results, chunks, config.results, count >> is_gated)
    backward = functions.gate_backward if is_gated else functions.function_backward
    results, values_grads = backward(values, [weight * grad for grad in grads], activation)
    store(rows.values_grad, chunks, config.values, values_grads)
    return sum((grad * result for grad, result in zip(grads, results, strict=True)), Float32(0))


def load(base: Int64, chunks: list[tuple[Int64, Boolean]], number: Number, count: int) -> list[Float32]:
    """`count` numbers for each chunk."""
    size = count * number.bits // 8
    loaded = [memory.load("global.cg", base + place * size, size, when=exists) for place, exists in chunks]
    return [value for words in loaded for value in convert.widen(words, number)]


def store(base: Int64, chunks: list[tuple[Int64, Boolean]], number: Number, values: list[Float32]) -> None:
    count = len(values) // len(chunks)
    size = count * number.bits // 8
    for nth, (place, exists) in enumerate(chunks):
        words = convert.narrow(values[nth * count :][:count], number)
        memory.store("global", base + place * size, words, size, when=exists)


def store_sum(total: Float32, address: Int64) -> None:
    for distance in (16, 8, 4, 2, 1):
        total += cute.arch.shuffle_sync_bfly(total, distance)
    memory.store("global", address, [total.bitcast(Uint32)], 4, when=cute.arch.lane_idx() == 0)
