"""Every accepted type, layout, size and tile gives the oracle's C and amax."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support.calls import native_class, run, wrap
from tests.support.cases import (
    FORMATS,
    MAIN_FORMATS,
    TILES_AND_CLUSTERS,
    Case,
    bits,
    input_majors,
    outputs,
    random_case,
    storage_bytes,
    support_table,
)
from tests.support.oracle import E2M1, E4M3

pytestmark = pytest.mark.every_route


@pytest.mark.parametrize("case", support_table(l=2), ids=str)
def test_support_table(case, device):
    run(case.build(device)).check()


@pytest.mark.parametrize(("c_dtype", "c_major"), outputs("nvfp4"), ids=str)
def test_wrapper_allocates_the_output_asked_for(c_dtype, c_major, device):
    problem = Case(l=2, format="nvfp4", c_dtype=c_dtype, c_major=c_major).build(device)
    c, amax = wrap(problem)
    problem.check_result(c, amax)
    assert c.stride() == problem.c.stride()
    assert amax.shape == (1, 1, 1)


@pytest.mark.parametrize("format", MAIN_FORMATS)
@pytest.mark.parametrize(
    ("m", "n", "k", "l", "c_major"),
    [
        (1, 4, 32, 1, "n"),
        (4, 1, 32, 1, "m"),
        (1, 4, 32, 5, "n"),
        (3, 516, 96, 1, "n"),
        (516, 3, 96, 2, "m"),
        (127, 124, 160, 1, "n"),
        (128, 128, 128, 1, "n"),
        (129, 132, 288, 3, "n"),
        (260, 257, 1056, 1, "m"),
        (256, 512, 1024, 2, "n"),
    ],
)
def test_tiny_and_ragged_sizes(m, n, k, l, c_major, format, device):
    run(Case(m, n, k, l, format, c_major=c_major).build(device)).check()


@pytest.mark.parametrize(
    ("majors", "k"),
    [("kk", 16), ("kk", 48), ("kn", 80), ("mk", 144), *(("mn", k) for k in (1, 7, 33, 63, 65, 129, 250))],
)
def test_k_that_ends_inside_a_block(majors, k, device):
    run(Case(k=k, l=2, majors=majors, padded=True).build(device)).check()


@pytest.mark.parametrize("seed", range(100))
def test_random_layouts(seed, device):
    case = random_case(random.Random(seed))
    print(case)
    problem = case.build(device)
    before = [storage_bytes(tensor).clone() for tensor in problem.inputs]
    run(problem).check()
    problem.check_result(*wrap(problem))
    assert all(map(torch.equal, before, map(storage_bytes, problem.inputs))), "an input was written"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("c_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_full_precision_data_is_within_the_bound(format, c_dtype, device):
    case = Case(k=2080, format=format, majors=input_majors(format)[-1], c_dtype=c_dtype, exact=False)
    run(case.build(device)).check()


@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_longest_k_is_within_the_bound(format, device):
    run(Case(72, 136, 16384, format=format, exact=False).build(device)).check()


@pytest.mark.parametrize(("tile", "cluster"), TILES_AND_CLUSTERS, ids=str)
def test_tiles_and_clusters(tile, cluster, device):
    for case in (Case(528, 272, 96, 2, majors="mn", c_major="m"), Case(261, 544, 160, format="nvfp4")):
        run(case.build(device), mma_tiler_mn=tile, cluster_shape_mn=cluster).check()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tile", "cluster"),
    [(None, None), ((128, 128), (1, 1)), ((128, 128), (1, 2)), ((128, 256), (2, 1)), ((256, 256), (2, 2))],
    ids=str,
)
@pytest.mark.parametrize(
    "case",
    [
        Case(3201, 3336, 416, c_dtype=torch.bfloat16),
        Case(1424, 1680, 333, 4, "e5m2_e4m3", majors="mn", c_major="m", padded=True),
        Case(2945, 4128, 32, format="mxfp4", c_dtype=E2M1),
        Case(40, 48, 64, 700, "nvfp4", c_dtype=E4M3),
        Case(4096, 4096, 4096, format="nvfp4", exact=False),
    ],
    ids=str,
)
def test_more_tiles_than_multiprocessors(case, tile, cluster):
    run(case.build("cuda"), mma_tiler_mn=tile, cluster_shape_mn=cluster).check()


@pytest.mark.gpu
def test_more_batches_than_a_grid_dimension_holds():
    run(Case(2, 4, 32, 66000).build("cuda")).check()


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_the_architectures_own_class(format):
    run(Case(l=2, format=format).build("cuda"), native_class()).check()


@pytest.mark.parametrize("format", MAIN_FORMATS)
@pytest.mark.parametrize("atom_view", [True, False])
@pytest.mark.parametrize("e8m0_as", [torch.uint8, torch.int8], ids=str)
def test_integer_aliases(e8m0_as, atom_view, format, device):
    run(
        Case(l=2, format=format, atom_view=atom_view, fp4_as=torch.uint8, e8m0_as=e8m0_as).build(device)
    ).check()


@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize(("format", "majors"), [("mxfp8", "kk"), ("mxfp8", "mn"), ("nvfp4", "kk")])
def test_operand_broadcast_along_l(side, format, majors, device):
    problem = Case(l=3, format=format, majors=majors).build(device)
    setattr(problem, side, getattr(problem, side)[:, :, :1].expand(-1, -1, 3))
    run(problem).check()


def test_batches_interleaved_with_rows(device):
    problem = Case(l=3).build(device)
    for name in "abc":
        tensor = getattr(problem, name)
        _, columns, l = tensor.shape
        setattr(problem, name, tensor.as_strided(tensor.shape, (l * columns, 1, columns)))
    run(problem).check()


@pytest.mark.parametrize("stride", [0, 1, 7])
def test_stride_of_a_size_one_dimension_means_nothing(stride, device):
    problem = Case(m=1, k=96).build(device)
    for name in ("a", "b", "sfa", "sfb", "c", "amax"):
        tensor = getattr(problem, name)
        strides = [
            stride if size == 1 else old for size, old in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        setattr(problem, name, tensor.as_strided(tensor.shape, strides))
    run(problem).check()


def test_one_tensor_as_both_operands(device):
    problem = Case(m=160).build(device)
    problem.b, problem.sfb = problem.a, problem.sfa
    run(problem).check()


@pytest.mark.parametrize(
    "case",
    [
        Case(),
        Case(majors="mn", c_dtype=E4M3, c_major="m"),
        Case(format="nvfp4", c_dtype=E2M1),
        Case(format="mxfp4"),
    ],
    ids=str,
)
def test_both_entries_give_identical_bits(case, device):
    case = replace(case, l=2, padded=True, exact=False)
    first, *others = (run(case.build(device), dlpack=dlpack) for dlpack in (None, True, False))
    first.check()
    for other in others:
        assert torch.equal(storage_bytes(other.c), storage_bytes(first.c))
        assert torch.equal(other.amax, first.amax)


@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_same_inputs_give_the_same_bits(format, device):
    size = 2304 if device == "cuda" else 256
    problem = Case(size, size, 1024, format=format, exact=False).build(device)
    c, amax = wrap(problem)
    problem.check_result(c, amax)
    for _ in range(5):
        c_again, amax_again = wrap(problem)
        assert torch.equal(bits(c_again), bits(c))
        assert torch.equal(amax_again, amax)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [*(Case(1000, 768, 512, 2, format) for format in MAIN_FORMATS), Case(1024, 768, 203, majors="mn")],
    ids=str,
)
def test_workspace_is_two_bytes_per_element_and_is_given_back(case):
    problem = case.build("cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    run(problem)
    after = torch.cuda.memory_stats()
    padded_k = -(-case.k // 8) * 8
    assert after["requested_bytes.all.peak"] - before <= 2 * (case.m + case.n) * padded_k * case.l
    assert after["requested_bytes.all.current"] <= before
    problem.check()
