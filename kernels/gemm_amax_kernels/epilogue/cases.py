"""The epilogues that models use most, for which a kernel has code with no run-time choices left in it."""

from typing import NamedTuple

from cutlass import Int32, Int64

from gemm_amax_kernels.arch import ptx
from gemm_amax_kernels.config.arguments import FUNCTIONS, Finish
from gemm_amax_kernels.config.formats import BF16, E4M3, F32, OUTPUTS, Number


class Case(NamedTuple):
    function: str
    is_gated: bool
    output: Number
    has_scales: bool = False


COMMON = (
    Case("", False, BF16),
    Case("", False, F32),
    Case("silu", True, BF16),
    Case("silu", True, E4M3, has_scales=True),
)
ANY = len(COMMON)  # the number of the last case, which takes all the rest
OF_GROUPS = (0, 1, 2, 3)  # those that the grouped kernels have
# Those of a fused `gemm`, with the most common first. On an H100, code past a kernel's first 64 KB or so
# comes from memory only as it is reached, which takes some 8 µs for an epilogue. So they are few.
OF_ONE_MATRIX = (3, 2)


def has_scales(number: int) -> bool:
    """Whether C is known to have them."""
    return number != ANY and COMMON[number].has_scales


def find(finish: Finish, among: tuple[int, ...] = OF_GROUPS) -> Int32:
    """The first that fits."""
    (_, activation, target), found = finish, Int32(ANY)
    for number in reversed(among):
        case = COMMON[number]
        is_it = (activation.function == FUNCTIONS.index(case.function)) & (
            activation.is_gated == int(case.is_gated)
        )
        is_it &= target.output == OUTPUTS.index(case.output)
        is_it &= target.scales != 0 if case.has_scales else target.scales == 0
        found = ptx.select(is_it, Int32(number), found)
    return found


def fix(finish: Finish, number: int) -> Finish:
    """With constants in place of what the case decides, so that the compiler drops the other branches."""
    if number == ANY:
        return finish
    (terms, activation, target), case = finish, COMMON[number]
    activation = activation._replace(
        function=Int32(FUNCTIONS.index(case.function)), is_gated=Int32(case.is_gated)
    )
    scales = target.scales if case.has_scales else Int64(0)
    return Finish(
        terms,
        activation,
        target._replace(output=Int32(OUTPUTS.index(case.output)), scales=scales, bound=Int64(0)),
    )
