"""What the routes for ragged groups have in common."""

import math

from api_base import launches
from api_base.launches import Launch
from gemm_amax._core.problem import Buffers, Extent, GroupedBuffers, GroupedProblem
from gemm_amax._routes.slots import AT, NULL
from gemm_amax_kernels.config.arguments import Bytes, ScaleRule
from gemm_amax_kernels.config.formats import ATOM_ROWS, K_GRANULE, OUTPUTS, Rounding, ceil_div
from gemm_amax_kernels.config.grouped import LANE_COLUMNS, Groups, Pitches, Target
from gemm_amax_kernels.config.passes import TableConfig

_MORE = GroupedBuffers(
    *launches.addresses(len(Buffers._fields + GroupedBuffers._fields))[len(Buffers._fields) :]
)
ENDS = _MORE.ends
LARGEST_COUNT = 2**30  # of B's rows, of token lines, and of patches. The kernels add to them in 31 bits.


def patches(n: int, columns: int) -> int:
    """The most of this width that an expert's rows can touch, since each starts at an atom."""
    return ceil_div(n + ATOM_ROWS - math.gcd(n, ATOM_ROWS), columns)


def likely_tiles(groups: Groups) -> float:
    """If each row goes to a random expert. The groups' sizes then vary by the root of their mean."""
    used = groups.experts * (1 - (1 - 1 / groups.experts) ** groups.rows)
    mean = groups.rows / used
    spread = math.sqrt(mean * (1 - 1 / groups.experts))
    sizes = [
        min(groups.rows, max(1, mean + each * spread)) for each in (-1.3, -0.5, 0, 0.5, 1.3)
    ]  # quintiles
    return used * sum(math.ceil(size * groups.parts / groups.tile_lines) for size in sizes) / len(sizes)


def has_whole_runs(problem: GroupedProblem) -> bool:
    """Whether a row of C is made of what the epilogue stores at once: a lane's columns, or a block."""
    granule = K_GRANULE if problem.out_format else LANE_COLUMNS
    return problem.sizes.n % (granule << problem.activation.is_gated) == 0


def target(problem: GroupedProblem) -> Target:
    output, format = OUTPUTS.index(problem.epilogue.output), problem.out_format
    c = (AT.c, problem.strides.c.line, output, AT.amax)
    if format is None:
        return Target(*c, NULL, NULL, NULL, ScaleRule(0, 0.0, 0))
    bound, whole = (_MORE.bound, _MORE.c_global) if format.has_global_scale else (NULL, NULL)
    return Target(*c, _MORE.sfc, bound, whole, ScaleRule.of(Rounding.UP, format.element))


def pitches(problem: GroupedProblem) -> Pitches:
    n, epilogue = problem.sizes.n, problem.epilogue
    global_values = {Extent.EACH_ROW: n, Extent.EACH_EXPERT: 1}.get(epilogue.b_global, 0)
    return Pitches(Bytes(4 * global_values), Bytes(n * epilogue.bias.bits // 8 if epilogue.bias else 0))


def listing(table: int, groups: Groups) -> Launch:
    """It fills the table, and clears amax."""
    return TableConfig(), ENDS, table, AT.amax, groups
