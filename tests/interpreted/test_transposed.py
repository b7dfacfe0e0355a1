"""The backward pass's kernels, which read a weight the other way."""

from itertools import product

import pytest
import torch

from gemm_amax._routes import stream_k
from gemm_amax_kernels.config.gemm import GemmConfig
from tests.interpreted.edits import editing, replace
from tests.support import transposed
from tests.support.calls import only_route
from tests.support.quantized import exact_operand, label
from tests.support.transposed import FORMATS, check_extreme_scales, check_groups
from tools.ptx_interpreter import Relaxed

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]
SLOW = pytest.mark.slow
NARROW, WIDE = "grouped narrow, transposed", "grouped wide, transposed"


def cases(quick, *axes):
    return [pytest.param(*each, marks=[] if each in quick else [SLOW]) for each in product(*axes)]


def kernels(gpu):
    return [config for config in gpu.configs if isinstance(config, GemmConfig)]


@pytest.mark.parametrize(
    ("format", "tile"), [*cases([("nvfp4", 32)], FORMATS[:-1], (32, 64)), (FORMATS[-1], 64)]
)
def test_the_narrow_loop(hopper, format, tile):
    """No expert but the first starts an atom, and the third's first k-tile lies in two."""
    hopper.sm_count = 1
    with only_route(NARROW, tile):
        check_groups("cpu", [3, 0, tile + 1, 1], format, n=168, k=160)
    assert [config.weights.is_transposed for config in kernels(hopper)] == [True]


@pytest.mark.parametrize("format", [pytest.param(each, marks=SLOW) for each in FORMATS])
def test_the_grouped_wide_loop(hopper, format):
    hopper.sm_count = 1
    with only_route(WIDE):
        check_groups("cpu", [3, 0, 288 + 150], format, n=168, k=160)


@SLOW
def test_the_grouped_wide_loop_in_every_width(hopper):
    with only_route(WIDE):
        check_groups("cpu", [1, 97, 145, 193, 225, 257], "mxfp4", n=40, k=64)


@pytest.mark.parametrize(("format", "tile"), cases([("mxfp4", 128)], FORMATS, (128, 208, 256)))
def test_one_matrix(hopper, format, tile):
    with only_route("wide, transposed", tile):
        check_groups("cpu", tile + 3, format, n=168, k=160 if tile == 128 else 288)
    assert [config.tile_tokens for config in kernels(hopper)] == [tile]


def test_one_matrix_whose_sum_three_clusters_share(hopper):
    hopper.sm_count = 6
    with only_route("wide, transposed", 128, (stream_k.Grid(1, 1, 5, 1), stream_k.Sharing(1, 3, 1), 3)):
        check_groups("cpu", 5, "mxfp4", n=520, k=64)
    assert hopper.traces[-1].count("st.release")


@pytest.mark.parametrize(("arch", "format"), cases([("sm_120a", "mxfp8")], ("sm_100a", "sm_120a"), FORMATS))
def test_on_blackwell_it_needs_no_rule_relaxed(blackwell, arch, format):
    blackwell.arch, blackwell.relaxed, blackwell.sm_count = arch, Relaxed.NOTHING, 1
    with only_route("grouped narrow, mma.sync, transposed"):
        check_groups("cpu", [3, 0, 66], format, n=168, k=160)


@pytest.mark.parametrize("format", [pytest.param(each, marks=SLOW) for each in FORMATS])
def test_two_tiles_of_weights_to_a_stage(blackwell, format):
    blackwell.relaxed, blackwell.sm_count = Relaxed.NOTHING, 1
    with only_route("grouped stacked, transposed"):
        check_groups("cpu", [3, 0, 128 + 33], format, n=168, k=288)


@pytest.mark.parametrize(
    ("format", "route"),
    cases([("mxfp4", NARROW)], ("mxfp4", "mxfp8", "nvfp4"), (NARROW, WIDE)),
)
def test_extreme_scales_and_nan(hopper, format, route):
    with only_route(route, 32 if route == NARROW else None):
        check_extreme_scales("cpu", [2, 0, 3, 0], format)


@pytest.mark.parametrize(
    ("dtype", "global_scales", "each_term"),
    [
        (torch.bfloat16, (3, 1, 1), 2.0**-22),
        (torch.bfloat16, (3, 37, 1), 2.0**-8),
        (torch.float16, (), 2.0**-16),
        (torch.float32, (37, 1), 2.0**-15),
    ],
    ids=label,
)
def test_global_scales_wider_gradients_and_an_odd_n(hopper, dtype, global_scales, each_term):
    with only_route(NARROW, 32):
        check_groups("cpu", [2, 0, 3], "nvfp4", 37, 40, each_term, dtype, global_scales)


def test_senseless_ends_are_clamped(hopper):
    grad = exact_operand((10, 8), torch.bfloat16, "cpu")
    with only_route(NARROW, 32):
        b = transposed.weight((3, 8, 32), "nvfp4", "cpu", (3, 8, 1))
        transposed.check(grad, b, [5, 5, 10], 2.0**-8, given_ends=[5, 3, 2**31 - 1])


FAULTS = {
    "a plain ldmatrix": replace(r"\.trans\.shared", ".shared"),
    "the scales of the next expert": replace(r"@wanted ld\.shared\.u8", "ld.shared.u8"),
    "each lane's own factors": replace(
        r"shfl\.sync\.idx\.b32\s+(%r\d+), (%r\d+), [^;]*;", r"mov.b32 \1, \2;"
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_are_caught(hopper, fault):
    hopper.edit = editing(FAULTS[fault], "ldmatrix")
    with only_route(NARROW, 32), pytest.raises(AssertionError, match="Tensor-likes are not"):
        check_extreme_scales("cpu", [2, 0, 3, 0], "mxfp4")
