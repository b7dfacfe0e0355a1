"""The Blackwell kernel against the oracle, through the public API."""

import itertools
import math
import random

import pytest
import torch

from gemm_amax import GemmAmax, GemmAmaxSm100, gemm_amax_wrapper, gemm_amax_wrapper_sm100
from tests.api import test_faults, test_numbers
from tests.support.calls import run, wrap
from tests.support.cases import FORMATS, TILES_AND_CLUSTERS, Case, bits, input_majors, outputs, random_case
from tests.support.oracle import E2M1, E4M3, E5M2
from tools.ptx_interpreter import Fault, Kind, Relaxed

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]

TILES = sorted({tile for tile, _ in TILES_AND_CLUSTERS})


def check(blackwell, case, tile, cluster=None):
    """Run one case on exactly this tile and cluster, and return the launch's trace."""
    cluster = cluster or (tile[0] // 128, 1)
    run(case.build("cpu"), GemmAmaxSm100, mma_tiler_mn=tile, cluster_shape_mn=cluster).check()
    config, trace = blackwell.configs[-1], blackwell.traces[-1]
    assert (config.tile_m, config.tile_n) == tile
    assert trace.launch.cluster == (math.prod(cluster), 1, 1)
    assert trace.count("tcgen05.mma", f"cta_group::{tile[0] // 128}")
    return trace


def count_products(blackwell):
    return sum(bool(trace.count("tcgen05.mma")) for trace in blackwell.traces)


def param(*values, quick):
    name = "-".join("x".join(map(str, v)) if isinstance(v, tuple) else str(v) for v in values)
    return pytest.param(*values, id=name, marks=() if quick else pytest.mark.slow)


def pairwise(rows):
    """Some of the rows, in which any two values that share a row in the whole table still do."""
    pairs = {row: set(itertools.combinations(enumerate(row), 2)) for row in rows}
    missing, chosen = set().union(*pairs.values()), []
    while missing:
        chosen.append(max(rows, key=lambda row: len(pairs[row] & missing)))
        missing -= pairs[chosen[-1]]
    return chosen


def support_table():
    rows = [
        (format, majors, c_dtype, c_major, tile)
        for format in FORMATS
        for majors in input_majors(format)
        for c_dtype, c_major in outputs(format)
        for tile in TILES
    ]
    seen = set()
    for index, row in enumerate(pairwise(rows)):
        format, majors, c_dtype, c_major, tile = row
        case = Case(160, 160, 288, 1, format, majors, c_dtype, c_major, padded=index % 2 == 1, seed=index)
        # The quick part has each value once.
        yield param(case, tile, quick=not seen.issuperset(enumerate(row)))
        seen.update(enumerate(row))


@pytest.mark.parametrize(("case", "tile"), list(support_table()))
def test_types_layouts_and_tiles(case, tile, blackwell):
    check(blackwell, case, tile)


QUICK_CLUSTERS = {
    ("mxfp8", (128, 128), (4, 4)),
    ("mxfp8", (256, 128), (4, 2)),
    ("mxfp8", (256, 256), (2, 2)),
    ("nvfp4", (128, 256), (1, 4)),
    ("nvfp4", (256, 256), (4, 2)),
}


@pytest.mark.parametrize(
    ("format", "tile", "cluster"),
    [
        param(format, *shapes, quick=(format, *shapes) in QUICK_CLUSTERS)
        for format in ("mxfp8", "nvfp4")
        for shapes in TILES_AND_CLUSTERS
    ],
)
def test_every_tile_and_cluster(format, tile, cluster, blackwell):
    """Every CTA has a part of C, the last ones a ragged one. A is M-major and B N-major where they can be."""
    m, n = 128 * cluster[0] - 16, tile[1] * cluster[1] - 48
    trace = check(blackwell, Case(m, n, 288, 1, format, input_majors(format)[-1]), tile, cluster)
    assert bool(trace.count("cp.async.bulk.tensor", "multicast")) == (cluster != (1, 1))


@pytest.mark.parametrize(
    ("format", "tile", "cluster"),
    [
        param("mxfp8", (128, 128), (1, 1), quick=True),
        param("nvfp4", (128, 256), (1, 1), quick=True),
        param("nvfp4", (256, 256), (2, 1), quick=True),
        param("mxfp8", (256, 128), (2, 2), quick=True),
        param("mxfp8", (128, 256), (2, 2), quick=False),
        param("mxfp8", (256, 256), (4, 2), quick=False),
        param("mxfp4", (256, 256), (2, 2), quick=False),
        param("mxfp4_block16", (256, 128), (4, 1), quick=False),
        param("mxfp4", (128, 128), (1, 4), quick=False),
    ],
)
def test_four_tiles_on_a_cta_wrap_both_rings(format, tile, cluster, blackwell):
    """One cluster does it all. In every other patch, most of its tiles lie wholly outside C."""
    blackwell.sm_count = math.prod(cluster)
    k = 416 if format == "mxfp8" else 832
    case = Case(128 * cluster[0] + 8, tile[1] * cluster[1] - 8, k, 2, format)
    trace = check(blackwell, case, tile, cluster)
    config = blackwell.configs[-1]
    assert trace.launch.grid == trace.launch.cluster
    assert trace.most_phases >= math.ceil(4 * math.ceil(k / config.tile_k) / config.stages) >= 3


@pytest.mark.parametrize("tile", [param(tile, quick=tile == (256, 256)) for tile in TILES])
def test_one_tile_wraps_the_stage_ring(tile, blackwell):
    trace = check(blackwell, Case(100, 120, 1792), tile)
    config = blackwell.configs[-1]
    assert trace.most_phases == math.ceil(1792 / config.tile_k / config.stages) >= 2


@pytest.mark.slow
@pytest.mark.parametrize(("tile", "cluster"), [((128, 128), (1, 1)), ((256, 128), (4, 1))], ids=str)
def test_more_rows_than_one_band_of_the_schedule(tile, cluster, blackwell):
    blackwell.sm_count = 12
    check(blackwell, Case(17 * 128 + 5, 136, 32), tile, cluster)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(12))
def test_random_cases(number, blackwell):
    rng = random.Random(number)
    blackwell.sm_count = rng.randint(1, 16)
    shapes = [(tile, cluster) for tile, cluster in TILES_AND_CLUSTERS if math.prod(cluster) <= 4]
    check(blackwell, random_case(rng), *rng.choice(shapes))


@pytest.mark.parametrize(
    ("case", "tile"),
    [
        param(Case(1, 4, 16), (128, 128), quick=True),
        param(Case(1, 4, 16), (256, 256), quick=True),
        param(Case(129, 132, 144, 3, padded=True, atom_view=False), (128, 128), quick=True),
        param(Case(16, 16, 1, 2, majors="mn"), (128, 128), quick=True),
        param(Case(16, 80, 137, 2, majors="mn", padded=True), (256, 128), quick=True),
        param(Case(3, 32, 32, 2, "nvfp4", c_dtype=E2M1, padded=True), (128, 128), quick=False),
        param(Case(144, 1, 48, 2, "e4m3_e5m2", c_dtype=E5M2, c_major="m"), (256, 256), quick=False),
    ],
)
def test_tiny_ragged_and_batched(case, tile, blackwell):
    check(blackwell, case, tile)


@pytest.mark.parametrize("padding", [0xFF, 0x7F])
@pytest.mark.parametrize(
    ("format", "k"),
    [
        param(format, k, quick=(format, k) in {("mxfp8", 160), ("mxfp4", 96), ("nvfp4", 288)})
        for format in ("mxfp8", "mxfp4", "mxfp4_block16", "nvfp4")
        for k in (32, 64, 96, 160, 288)
    ],
)
def test_scale_padding_never_reaches_c(format, k, padding, blackwell):
    """An fp4 MMA takes 64 elements, so all of these but 64 end inside one."""
    problem = Case(8, 40, k, 1, format, scale_padding=padding).build("cpu")
    before = [bits(tensor).clone() for tensor in problem.inputs]
    run(problem, GemmAmaxSm100).check()
    assert all(map(torch.equal, map(bits, problem.inputs), before))
    assert len(blackwell.traces) == (1 if format == "mxfp8" or k == 64 else 2)


@pytest.mark.parametrize("dlpack", [True, False])
@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a"])
@pytest.mark.parametrize(("format", "tile"), [("mxfp8", (128, 128)), ("nvfp4", (256, 256))], ids=str)
def test_both_entries_on_both_architectures(format, tile, arch, dlpack, blackwell):
    blackwell.arch, texts = arch, []
    blackwell.edit = lambda ptx: texts.append(ptx) or ptx
    problem = Case(40, 48, 96, 1, format, padded=True).build("cpu")
    run(problem, GemmAmaxSm100, mma_tiler_mn=tile, cluster_shape_mn=(2, 1), dlpack=dlpack).check()
    assert blackwell.through_dlpack == [dlpack]
    assert f".target {arch}" in texts[0]


@pytest.mark.parametrize(
    ("m", "n", "tile"), [(100, 64, (128, 128)), (200, 64, (256, 128)), (512, 256, (256, 256))], ids=str
)
def test_the_heuristics_choices(m, n, tile, blackwell):
    run(Case(m, n, 64).build("cpu"), GemmAmax).check()
    assert [(config.tile_m, config.tile_n) for config in blackwell.configs] == [tile]


@pytest.mark.parametrize("wrapper", [gemm_amax_wrapper, gemm_amax_wrapper_sm100])
@pytest.mark.parametrize(
    "case",
    [Case(48, 64, 64, 2, c_dtype=E4M3, c_major="m"), Case(40, 64, 96, 2, "nvfp4", c_dtype=E2M1)],
    ids=str,
)
def test_wrappers_return_a_fresh_amax(case, wrapper, blackwell):
    problem = case.build("cpu")
    problem.check_result(*wrap(problem, wrapper))
    problem.fill("a", 0.0)
    assert wrap(problem, wrapper)["amax_tensor"].item() == 0
    assert count_products(blackwell) == 2


def test_special_values(blackwell):
    """A few of those that test_common_cases.py has in full."""
    test_numbers.test_nan_scale_makes_a_block_of_zeros_nan("nvfp4", "cpu")
    test_numbers.test_inf_in_a_ragged_c_gives_amax_inf(torch.float32, "a", "cpu")
    test_numbers.test_every_scale_byte("mxfp8", "kk", "b", "cpu")
    test_numbers.test_an_old_nan_stays(-0x400000, Case(), "cpu")
    test_faults.test_offsets_beyond_32_bits(2, "c", "cpu")
    assert count_products(blackwell) == 5


def test_the_kernel_counts_on_copies_following_mmas(blackwell):
    """This is the one rule that is relaxed for it, and only a second stage needs that."""
    blackwell.relaxed = Relaxed.NOTHING
    check(blackwell, Case(8, 8, 128), (128, 128))
    with pytest.raises(Fault, match=r"(?s)tcgen05\.mma.*tcgen05\.cp") as caught:
        check(blackwell, Case(8, 8, 256), (128, 128))
    assert caught.value.kind is Kind.RACE
