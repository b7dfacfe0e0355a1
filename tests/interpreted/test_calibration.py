"""NVIDIA's kernels, which are known to work on hardware, must give the right C in the interpreter.

They build their descriptors, tensor maps and layouts with CUTLASS, and share no code with ours. So a
misreading of the ISA that the interpreter had in common with our kernel would show here.
"""

import dataclasses

import pytest
import torch

from tests.support import oracle
from tests.support.cases import FORMATS, Case
from tests.support.quantized import exact_operands, product, unpack
from tools.ptx_interpreter import Fault, Kind, Relaxed

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]
slow = pytest.mark.slow

# With the fault that each of them raises when it is enforced.
RELAXED_RULES = {
    Relaxed.LOAD_WAIT: (Kind.EARLY_USE, "tcgen05.ld"),
    Relaxed.THREAD_SYNC_FENCES: (Kind.RACE, "tensor memory"),
    Relaxed.COPY_AFTER_MMA: (Kind.RACE, r"(?s)tcgen05\.mma.*tcgen05\.cp"),
    Relaxed.SCALE_ID_IN_ADDRESS: (Kind.ILLEGAL, "not in lane 0"),
    Relaxed.REPEATED_DEALLOC: (Kind.ILLEGAL, "tcgen05.dealloc"),
}


def run(case, tile, cluster, seed, relaxed):
    from tests.interpreted import nvidia

    problem = case.build("cpu")
    trace = nvidia.run(problem, tile, cluster, seed, relaxed)
    problem.check()
    return trace


@pytest.mark.parametrize(
    ("format", "majors", "tile", "cluster"),
    [
        ("mxfp8", "kk", (128, 128), (1, 1)),
        ("mxfp8", "mn", (128, 256), (2, 2)),
        ("nvfp4", "kk", (128, 128), (2, 1)),
        ("nvfp4", "kk", (256, 256), (2, 2)),
        ("mxfp8", "mn", (256, 128), (2, 1)),  # 64 rows of B in each CTA, hence the 64-byte swizzle
        pytest.param("mxfp8", "kk", (128, 256), (1, 2), marks=slow),
        pytest.param("mxfp8", "mn", (128, 128), (1, 1), marks=slow),
        pytest.param("mxfp8_e5m2", "mk", (128, 128), (4, 1), marks=slow),
        pytest.param("mxfp4", "kk", (128, 256), (1, 1), marks=slow),
        pytest.param("mxfp4_block16", "kk", (128, 128), (1, 4), marks=slow),
        pytest.param("nvfp4", "kk", (128, 128), (1, 1), marks=slow),
        pytest.param("nvfp4", "kk", (128, 256), (2, 2), marks=slow),
        pytest.param("nvfp4", "kk", (256, 128), (4, 1), marks=slow),
        pytest.param("mxfp4", "kk", (256, 256), (2, 1), marks=slow),
        pytest.param("mxfp8", "kk", (256, 256), (4, 2), marks=slow),
        pytest.param("mxfp8", "mn", (256, 256), (2, 1), marks=slow),
    ],
    ids=str,
)
def test_nvidias_kernels_are_right(format, majors, tile, cluster, seed):
    # They let scale padding into amax, and need whole tiles of M for a pair.
    m, n = 128 * cluster[0] - (16 if tile[0] == 128 else 0), tile[1] * cluster[1] - 16
    # The amax kernel refuses this tile with a wide C.
    narrow = (format, tile) == ("nvfp4", (128, 256))
    c_dtype = torch.float8_e4m3fn if narrow else torch.float32
    case = Case(m, n, 768, 2, format, majors, c_dtype, scale_padding=0)
    relaxed = ~Relaxed.NOTHING if tile[0] == 128 else ~Relaxed.REPEATED_DEALLOC
    relaxed &= ~Relaxed.SWIZZLE_FROM_ANY_LINE
    trace = run(case, tile, cluster, seed, relaxed)
    assert trace.count("tcgen05.mma", f"cta_group::{tile[0] // 128}")
    assert bool(trace.count("cp.async.bulk.tensor", "multicast")) == (cluster != (1, 1))


@pytest.mark.parametrize(
    ("m", "tile", "is_swapped"),
    [
        (5, (128, 8), True),
        pytest.param(29, (128, 32), True, marks=slow),
        pytest.param(112, (128, 128), False, marks=slow),
        (256, (256, 256), False),
    ],
    ids=str,
)
def test_nvidias_kernel_for_mxfp8_by_mxfp4_is_right(m, tile, is_swapped, seed):
    """It has padded fp4 on either side of the MMA, and narrow tiles."""
    from tests.interpreted import nvidia

    a, b = exact_operands(m, 240, 384, ("mxfp8", "mxfp4"), "cpu")
    c, trace = nvidia.run_mixed(a.tensor(), b.tensor(), tile, is_swapped, seed, ~Relaxed.NOTHING)
    assert torch.equal(c, product(a, b).bfloat16())
    assert trace.count("tcgen05.mma", "mxf8f6f4")


@pytest.mark.parametrize("rule", RELAXED_RULES, ids=lambda rule: rule.name)
def test_each_relaxed_rule_is_needed(rule, seed):
    kind, pattern = RELAXED_RULES[rule]
    with pytest.raises(Fault, match=pattern) as caught:
        run(Case(112, 112, 768, 2, scale_padding=0), (128, 128), (1, 1), seed, ~rule)
    assert caught.value.kind is kind


def test_the_kernel_for_mxfp8_by_mxfp4_aligns_its_tiles_to_only_128_bytes(seed):
    from tests.interpreted import nvidia

    a, b = (each.tensor() for each in exact_operands(5, 128, 128, ("mxfp8", "mxfp4"), "cpu"))
    with pytest.raises(Fault, match="too far into its swizzle pattern"):
        nvidia.run_mixed(a, b, (128, 8), True, seed, ~Relaxed.SWIZZLE_FROM_ANY_LINE)


@pytest.mark.parametrize(
    ("left", "right", "form"),
    [
        ("nvfp4", "nvfp4", ("4X", "ue4m3")),
        ("mxfp8", "mxfp4", ("1X", "e4m3.e2m1")),
        pytest.param("mxfp8_e5m2", "mxfp4", ("1X", "e5m2.e2m1"), marks=slow),
        pytest.param("mxfp4", "mxfp4", ("2X", "ue8m0"), marks=slow),
        pytest.param("mxfp4_block16", "mxfp4_block16", ("4X", "ue8m0"), marks=slow),
        pytest.param("mxfp8", "mxfp8", ("1X", "e4m3.e4m3"), marks=slow),
        pytest.param("mxfp8", "mxfp8_e5m2", ("1X", "e4m3.e5m2"), marks=slow),
        pytest.param("mxfp8_e5m2", "mxfp8", ("1X", "e5m2.e4m3"), marks=slow),
        pytest.param("mxfp8_e5m2", "mxfp8_e5m2", ("1X", "e5m2.e5m2"), marks=slow),
    ],
    ids=str,
)
def test_nvidias_kernel_for_sm120_is_right(left, right, form, seed):
    """It uses every selector of bytes and of threads, and needs no rule relaxed."""
    from tests.interpreted import nvidia_sm120

    a, b = (Case(136, 120, 320, 1, each, seed=index).build("cpu") for index, each in enumerate((left, right)))
    format = dataclasses.replace(FORMATS[left], b=FORMATS[right].b)
    operands = (a.a, b.b, oracle.scale_bytes(a.sfa), oracle.scale_bytes(b.sfb))
    c, trace = nvidia_sm120.run(format, *operands, seed, Relaxed.NOTHING)
    assert torch.equal(c.double(), oracle.gemm(a.a, b.b, a.sfa, b.sfb, format.block)[..., 0])
    assert trace.count("mma.sync", *form)


def test_nvidias_decoder_of_fp4_is_right(seed):
    from tests.interpreted import nvidia_sm120

    packed = torch.arange(0, 7 * 128, 7).to(torch.uint8)
    values, trace = nvidia_sm120.decode(packed, seed, Relaxed.NOTHING)
    assert torch.equal(values.double(), oracle.decode(unpack(packed), oracle.E2M1))
    assert trace.count("cvt", "e2m1x2") == 4
