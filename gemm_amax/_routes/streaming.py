"""The exact route for few rows of A: B is read as it is stored, and decoded in registers."""

import functools

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launches
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Operand, Problem, Tiling
from gemm_amax._core.route import NEVER, Route
from gemm_amax._routes import slots
from gemm_amax._routes.slots import AT
from gemm_amax._routes.sm90 import costs, rows
from gemm_amax_kernels.config.arguments import Bytes, Sizes, Strides
from gemm_amax_kernels.config.formats import (
    BF16,
    BLOCKINGS,
    E2M1,
    E4M3,
    E5M2,
    F16,
    MXFP4_16,
    MXFP8,
    OUTPUTS,
    ceil_div,
)
from gemm_amax_kernels.config.narrow import (
    PORTABLE_TILE_TOKENS,
    STEP_K,
    TILE_TOKENS,
    ScaledWeights,
    StreamConfig,
    Work,
)
from gemm_amax_kernels.config.passes import NO_TILES, TokensConfig

# Each tile of tokens decodes B again. Beyond this it should be quicker to decode it once, for cuBLAS.
MOST_PORTABLE_ROWS = 128
_IN_TWO_PARTS = Operand(F16)
_LARGEST_WORKSPACE = 2**35  # the tokens kernel has a thread for each 16 bytes, and counts them in 31 bits


@functools.cache
def _stream(b: Operand, tile_tokens: int, portable: bool) -> StreamConfig:
    assert b.blocking
    return StreamConfig(ScaledWeights(b.blocking, b.number), tile_tokens, portable=portable)


def weights(problem: Problem) -> ScaledWeights:
    return ScaledWeights(problem.blocking, problem.b.number)


def reordering(problem: Problem) -> TokensConfig:
    return TokensConfig(problem.a.blocking or problem.a.number, problem.blocking.bits)


def all_reorderings() -> list[TokensConfig]:
    stored = [*(TokensConfig(blocking, blocking.bits) for blocking in BLOCKINGS), TokensConfig(MXFP8, 4)]
    return [*stored, *(TokensConfig(number, bits) for number in (BF16, F16) for bits in (4, 8))]


def tokens(problem: Problem) -> KernelConfig:
    return rows.config(problem.a) if problem.a.rounded_to else reordering(problem)


def parts(problem: Problem) -> int:
    return 2 if problem.a == _IN_TWO_PARTS else 1


def _token_line(problem: Problem) -> Bytes:
    return Bytes(2 * ceil_div(problem.sizes.k, STEP_K) * STEP_K)


def rewrite(problem: Problem) -> rows.Tokens:
    """`tokens` spreads even one row over many SMs, but it cannot quantize."""
    if problem.a.rounded_to:
        return rows.rewrite(problem, order=problem.blocking.bits)
    sizes, epilogue, line = problem.sizes, problem.epilogue, _token_line(problem)
    buffers = (AT.a, AT.sfa, WORKSPACE, *slots.amax_to_prepare(epilogue))
    launch = (tokens(problem), *buffers, slots.sizes(problem), problem.a.layout(problem.strides.a), NO_TILES)
    strides = Strides(line, Bytes(sizes.m * parts(problem) * line))
    return rows.Tokens([launch], WORKSPACE, strides, slots.terms(epilogue), sizes.l * strides.batch)


def fits(problem: Problem) -> bool:
    return problem.sizes.l * problem.sizes.m * _token_line(problem) <= _LARGEST_WORKSPACE


class Streaming(Route[Problem]):
    problem_type = Problem
    takes_a_bound = True
    portable = False
    tiles: tuple[int, ...] = TILE_TOKENS

    def _choose(self, problem: Problem, device: Device) -> costs.Streaming:
        m, n, k, l = problem.sizes
        return costs.streaming(Sizes(m * parts(problem), n, k, l), device, largest_tile=self.tiles[-1])

    def serves(self, problem: Problem) -> bool:
        """Asking for a tile or a cluster shape is asking for the dense kernel."""
        return problem.a.k_major and problem.b.k_major and problem.tiling == Tiling()

    def kernels(self, problem: Problem) -> list[KernelConfig]:
        return [tokens(problem), *(_stream(problem.b, tile, self.portable) for tile in self.tiles)]

    def all_kernels(self) -> list[KernelConfig]:
        scaled = [Operand(E2M1 if blocking.bits == 4 else E4M3, blocking) for blocking in BLOCKINGS]
        scaled += [Operand(E5M2, MXFP8)]
        return [*all_reorderings(), *(_stream(b, tile, self.portable) for b in scaled for tile in self.tiles)]

    def estimate(self, problem: Problem, device: Device) -> float:
        m, n, k, _ = problem.sizes
        # With a tiny K, the padding of the tokens could outgrow the dense route's workspace.
        is_wasteful = problem.a != _IN_TWO_PARTS and m * _token_line(problem) > 2 * (m + n) * k
        return NEVER if is_wasteful or not fits(problem) else self._choose(problem, device).time

    def plan(self, problem: Problem, device: Device) -> Plan:
        sizes, strides, epilogue = slots.sizes(problem), problem.strides, problem.epilogue
        launches, address, token_strides, terms, workspace_bytes = rewrite(problem)
        _, tile, splits = self._choose(problem, device)
        output = OUTPUTS.index(epilogue.output)
        work = Work(splits, parts(problem), 0, output, token_strides, strides.b, strides.c)
        buffers = (address, AT.b, AT.sfb, AT.c, slots.amax(epilogue))
        gemm = (_stream(problem.b, tile, self.portable), *buffers, terms, sizes, work)
        return Launches(device, [*launches, gemm], workspace_bytes)


class PortableStreaming(Streaming):
    """For Blackwell, with Hopper's costs, as none have been measured there."""

    portable = True
    tiles = PORTABLE_TILE_TOKENS

    def __init__(self, same_widths: bool) -> None:
        """As for `Dequantizing`."""
        self._same_widths = same_widths

    def serves(self, problem: Problem) -> bool:
        is_wanted = self._same_widths or problem.a.blocking != problem.b.blocking
        return is_wanted and not problem.a.rounded_to and super().serves(problem)

    def all_kernels(self) -> list[KernelConfig]:
        """Only the operator has E8M0 blocks of 16, and both its operands are of one width."""
        if self._same_widths:
            return super().all_kernels()
        unused = [TokensConfig(blocking, blocking.bits) for blocking in BLOCKINGS]
        return [
            each for each in super().all_kernels() if each not in unused and MXFP4_16.name not in each.name
        ]

    def estimate(self, problem: Problem, device: Device) -> float:
        return super().estimate(problem, device) if problem.sizes.m <= MOST_PORTABLE_ROWS else NEVER
