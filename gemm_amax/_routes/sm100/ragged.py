"""Ragged groups, in three launches: a table of tiles, the tokens' scales for those tiles, and the product."""

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launch, Launches
from api_base.occupancy import resident_clusters
from gemm_amax._core import layouts
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import GroupedProblem
from gemm_amax._core.route import NEVER, Route
from gemm_amax._routes import groups as grouping
from gemm_amax._routes import slots
from gemm_amax._routes.slots import AT
from gemm_amax._routes.sm100 import operands
from gemm_amax_kernels.config.arguments import Schedule
from gemm_amax_kernels.config.formats import ATOM_BYTES, MXFP4, MXFP8, NVFP4
from gemm_amax_kernels.config.grouped import Groups
from gemm_amax_kernels.config.native import NativeConfig
from gemm_amax_kernels.config.passes import RealignConfig, TableConfig
from gemm_amax_kernels.config.tcgen05 import CHUNK_COLUMNS, CTA_ROWS

TILES = ((128, 128), (128, 256), (256, 256))


def choose_tile(problem: GroupedProblem, device: Device) -> tuple[int, int]:
    """Pairs for large groups, as in the dense kernel, and narrow tiles if wide ones would leave SMs idle."""
    (m, n, _, experts), (narrow, wide, pair) = problem.sizes, TILES
    if m >= 512 * experts:
        return pair
    tiles = grouping.likely_tiles(Groups(experts, m, 1, CTA_ROWS)) * grouping.patches(n, wide[1])
    return wide if tiles >= device.sm_count else narrow


def _config(problem: GroupedProblem, tile: tuple[int, int]) -> NativeConfig:
    return NativeConfig(operands.blocking(problem), *tile, "b" * operands.is_mixed(problem))


def _scale_bytes(problem: GroupedProblem, groups: Groups) -> int:
    """Once they are realigned. A lone expert's tiles start at atoms anyway."""
    rows = groups.most_tiles * groups.tile_lines if groups.experts > 1 else 0
    return layouts.blocked_bytes(1, rows, problem.sizes.k // operands.blocking(problem).size)


class RaggedTcgen05(Route[GroupedProblem]):
    problem_type = GroupedProblem
    is_native = True

    def serves(self, problem: GroupedProblem) -> bool:
        return operands.are_native(problem)

    def kernels(self, problem: GroupedProblem) -> list[KernelConfig]:
        return [TableConfig(), RealignConfig(), *(_config(problem, tile) for tile in TILES)]

    def all_kernels(self) -> list[KernelConfig]:
        kinds = [(MXFP8, ""), (MXFP4, ""), (NVFP4, ""), (MXFP8, "b")]
        products = [NativeConfig(blocking, *tile, padded) for blocking, padded in kinds for tile in TILES]
        return [TableConfig(), RealignConfig(), *products]

    def estimate(self, problem: GroupedProblem, device: Device) -> float:
        """Clearing the padding of the weights' scales would read those of idle experts too."""
        (m, n, _, experts), (tile_m, tile_n) = problem.sizes, choose_tile(problem, device)
        groups = Groups(experts, m, 1, tile_m)
        patches, atoms = (
            groups.most_tiles * grouping.patches(n, tile_n),
            _scale_bytes(problem, groups) // ATOM_BYTES,
        )
        is_too_large = (
            max((experts + 1) * n, groups.most_tiles * tile_m, patches, atoms) > grouping.LARGEST_COUNT
        )
        has_runs = n % (CHUNK_COLUMNS << problem.activation.is_gated) == 0
        has_k = operands.fit_tma(problem) and not operands.ends_inside_an_mma(problem)
        return 0.0 if has_runs and has_k and not is_too_large else NEVER

    def plan(self, problem: GroupedProblem, device: Device) -> Plan:
        m, n, k, experts = sizes = problem.sizes
        config = _config(problem, choose_tile(problem, device))
        groups, cluster = Groups(experts, m, 1, config.tile_m), (config.ctas_per_mma, 1)
        shape = (groups.most_tiles, grouping.patches(n, config.tile_n))
        clusters = min(shape[0] * shape[1], resident_clusters(device, cluster))
        schedule = Schedule(*cluster, clusters, *shape, shape[0] * shape[1])

        scale_bytes = _scale_bytes(problem, groups)
        table, sfa, scale_rows = WORKSPACE + scale_bytes, AT.sfa, m
        launches: list[Launch] = [grouping.listing(table, groups)]
        if scale_bytes:
            sfa, scale_rows, blocks = WORKSPACE, groups.most_tiles * config.tile_m, k // config.blocking.size
            launches.append((RealignConfig(), AT.sfa, table, sfa, groups, blocks, scale_bytes // ATOM_BYTES))
        finish = (
            slots.terms(problem.epilogue),
            problem.activation,
            grouping.target(problem),
            grouping.pitches(problem),
        )
        stored = (problem.a.layout(problem.strides.a), problem.b.layout(problem.strides.b))
        launches.append(
            (config, AT.a, AT.b, sfa, AT.sfb, table, *finish, sizes, *stored, scale_rows, schedule)
        )
        return operands.aligning(problem, Launches(device, launches, scale_bytes + groups.table_bytes))
