"""Each bad argument is a ValueError that names it, from every entry, before anything is written."""

import itertools
import random

import pytest
import torch

from gemm_amax import GemmAmax, GemmAmaxSm90, GemmAmaxSm100, gemm_amax_wrapper, gemm_amax_wrapper_sm100
from tests.support.calls import compiled, wrap
from tests.support.cases import (
    TILES_AND_CLUSTERS,
    Case,
    allocate,
    bits,
    copy_to,
    naming,
    random_case,
    storage_bytes,
)
from tests.support.oracle import E2M1, E4M3, E5M2, E8M0

CLASSES = (GemmAmax, GemmAmaxSm90, GemmAmaxSm100)
WRAPPERS = (gemm_amax_wrapper, gemm_amax_wrapper_sm100)
NAMES = ("a", "b", "sfa", "sfb", "c", "amax")
FP8 = Case(160, 192, 256, 2)
MXFP4 = Case(160, 192, 256, 2, "mxfp4")
NVFP4 = Case(160, 192, 256, 2, "nvfp4")
PACKED_C = Case(160, 192, 256, 2, "mxfp4", c_dtype=E2M1)


def relaid(tensor, *, shape=None, strides=None, offset=0, dtype=None):
    """A tensor of zeros like this one, but for what is given."""
    shape, strides, dtype = shape or tensor.shape, strides or tensor.stride(), dtype or tensor.dtype
    span = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    buffer = torch.zeros(span * dtype.itemsize, dtype=torch.uint8, device=tensor.device)
    return buffer.view(dtype).as_strided(shape, strides, offset)


def stretched(tensor, axis, extra):
    strides = list(tensor.stride())
    strides[axis] += extra
    return relaid(tensor, strides=strides)


def transposed(tensor):
    rows, columns, _ = tensor.shape
    return relaid(tensor, strides=(1, rows, rows * columns))


def every_other(tensor):
    return relaid(tensor, strides=[2 * stride for stride in tensor.stride()])


def bad(names, what, change, case=FP8):
    return [pytest.param(case, name, change, id=f"{name}-{what}") for name in names.split()]


BAD_TENSORS = [
    *bad("a b sfa sfb c amax", "none", lambda t: None),
    *bad("a b sfa sfb c amax", "list", lambda t: [1.0]),
    *bad("a b sfa sfb c amax", "float64", lambda t: relaid(t, dtype=torch.float64)),
    *bad("a b sfa sfb c amax", "extra dimension", lambda t: t[None]),
    *bad("a b sfa sfb c", "missing dimension", lambda t: t[..., 0]),
    *bad("a b sfa sfb c", "unaligned pointer", lambda t: relaid(t, offset=8 // t.dtype.itemsize)),
    *bad("a b sfa sfb c", "no unit stride", every_other),
    *bad("a b c", "unaligned row stride", lambda t: stretched(stretched(t, 2, 1024), 0, 1)),
    *bad("a b c", "unaligned batch stride", lambda t: stretched(t, 2, 1)),
    *bad("a b", "bfloat16", lambda t: relaid(t, dtype=torch.bfloat16)),
    *bad("a b", "fnuz", lambda t: t.view(torch.float8_e4m3fnuz)),
    *bad("a b c", "int8", lambda t: relaid(t, dtype=torch.int8)),
    *bad("a b", "fp4 not K-major", transposed, MXFP4),
    *bad("b", "another K", lambda t: t[:, :128]),
    *bad("b c", "another L", lambda t: t[:, :, :1]),
    *bad("b", "fp4 with fp8", lambda t: t[:, :128].view(E2M1)),
    *bad(
        "b",
        "fp8 with fp4",
        lambda t: relaid(t, shape=(192, 256, 2), strides=(256, 1, 49152), dtype=E4M3),
        MXFP4,
    ),
    *bad("sfa sfb", "e5m2", lambda t: t.view(E5M2)),
    *bad("sfa sfb", "e4m3 with fp8", lambda t: t.view(E4M3)),
    *bad("sfa sfb", "e4m3 per 32", lambda t: t.view(E4M3), MXFP4),
    *bad("sfb", "not the type of sfa", lambda t: t.view(E8M0), NVFP4),
    *bad("sfa sfb", "too few rows", lambda t: t[:, :, :1]),
    *bad("sfa sfb", "too few blocks", lambda t: t[:, :, :, :, :1]),
    *bad("sfa sfb", "too few batches", lambda t: t[..., :1]),
    *bad("sfa sfb", "scrambled", lambda t: bits(t).contiguous().view(t.dtype)),
    *bad("sfa sfb", "plain layout", lambda t: relaid(t, shape=(160, 8, 2), strides=(8, 1, 1280))),
    *bad("c", "another M", lambda t: t[:-1]),
    *bad("c", "another N", lambda t: t[:, :-4]),
    *bad("c", "e8m0", lambda t: relaid(t, dtype=E8M0)),
    *bad("c", "fp4 from fp8", lambda t: relaid(t[:, :96], dtype=E2M1)),
    *bad("c", "fp4 not N-major", transposed, PACKED_C),
    *bad("c", "fp4 not halved", lambda t: relaid(t, shape=(160, 192, 2), strides=(192, 1, 30720)), PACKED_C),
    *bad("c", "broadcast rows", lambda t: t[:1].expand(t.shape)),
    *bad("c", "broadcast batches", lambda t: t[:, :, :1].expand(t.shape)),
    *bad("c", "overlapping rows", lambda t: stretched(t, 0, -4)),
    *bad("c", "overlapping batches", lambda t: stretched(t, 2, -192)),
    *bad("amax", "two elements", lambda t: t.new_zeros(2)),
    *bad("amax", "no element", lambda t: t.new_zeros(0)),
]

BAD_OPTIONS = [
    *(("acc_dtype", value) for value in (torch.float16, torch.float64, "float16", None)),
    *(("sf_vec_size", value) for value in (0, 8, 16, 64, -32, "32", None, [32])),
    *(
        ("mma_tiler_mn", value)
        for value in ((64, 128), (128, 192), (128,), (128, 128, 64), 128, ("128", "128"))
    ),
    *(("cluster_shape_mn", value) for value in ((0, 1), (3, 1), (1, 8), (-2, 1), (1,), 2, (None, 1))),
]


def assert_classes_refuse(tensors, argument, **options):
    for cls in CLASSES:
        op = cls(*tensors, **options)
        for step in (op.check_support, op.compile):
            with pytest.raises(ValueError, match=naming(argument)):
                step()


def assert_wrappers_refuse(inputs, argument, **options):
    for wrapper in WRAPPERS:
        with pytest.raises(ValueError, match=naming(argument)):
            wrapper(*inputs, **options)


def assert_every_entry_refuses(problem, name, value):
    """The good call comes first, so that anything remembered from it gets its chance to hide the bad one."""
    op = compiled(problem)
    op.execute(*problem.tensors)
    wrap(problem)
    problem.poison()

    tensors = [value if other == name else getattr(problem, other) for other in NAMES]
    before = storage_bytes(value).clone() if isinstance(value, torch.Tensor) else None
    assert_classes_refuse(tensors, name, sf_vec_size=problem.format.block)
    with pytest.raises(ValueError, match=naming(name)):
        op.execute(*tensors)
    if name in NAMES[:4]:
        case = problem.case
        options = {"c_dtype": case.c_dtype, "c_major": case.c_major, "sf_vec_size": problem.format.block}
        assert_wrappers_refuse(tensors[:4], name, **options)
    problem.check_untouched()
    assert before is None or torch.equal(storage_bytes(value), before)

    op.execute(*problem.tensors)
    problem.check()


@pytest.mark.parametrize(("case", "name", "change"), BAD_TENSORS)
def test_bad_tensor(case, name, change, device):
    problem = case.build(device)
    assert_every_entry_refuses(problem, name, change(getattr(problem, name)))


@pytest.mark.parametrize("seed", range(40))
def test_random_layout_with_one_misalignment(seed, device):
    rng = random.Random(seed)
    problem = random_case(rng, largest=150).build(device)
    name = rng.choice(NAMES[:5])
    tensor = getattr(problem, name)
    shift = rng.randrange(1, 16 // tensor.dtype.itemsize)
    axes = [axis for axis in range(tensor.ndim) if tensor.shape[axis] > 1 and tensor.stride(axis) > 1]
    axis = rng.choice([None, *axes])
    changed = relaid(tensor, offset=shift) if axis is None else stretched(tensor, axis, shift)
    assert_every_entry_refuses(problem, name, changed)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (Case(k=40, padded=True), "a"),
        (Case(m=136, majors="mk"), "a"),
        (Case(n=136, majors="kn"), "b"),
        (Case(k=40, majors="mk"), "b"),
        (Case(n=162), "c"),
        (Case(m=146, c_major="m"), "c"),
        (Case(n=164, c_dtype=torch.bfloat16), "c"),
        (Case(n=168, c_dtype=E4M3), "c"),
        (Case(n=144, format="mxfp4", c_dtype=E2M1), "c"),
    ],
    ids=str,
)
def test_unaligned_contiguous_extent(case, name, device):
    problem = case.build(device)
    assert_classes_refuse(problem.tensors, name)
    assert_wrappers_refuse(problem.inputs, name, c_dtype=case.c_dtype, c_major=case.c_major)


def test_unaligned_extent_under_aligned_strides(device):
    problem = Case(k=64).build(device)
    assert_classes_refuse((problem.a[:, :40], problem.b[:, :40], *problem.tensors[2:]), "a")


@pytest.mark.parametrize("name", ["a", "b"])
def test_c_at_the_address_of_an_input(name, device):
    problem = Case(128, 128, 128, c_dtype=E4M3).build(device)
    op = compiled(problem)
    with pytest.raises(ValueError, match=f"^c: .* overlap with {name}"):
        op.execute(*problem.inputs, getattr(problem, name).view(128, 128, 1), problem.amax)
    problem.check_untouched()


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES[1:])
def test_one_tensor_on_another_device(name):
    problem = FP8.build("cuda")
    assert_every_entry_refuses(problem, name, copy_to(getattr(problem, name), "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize(("compiled_on", "given_on"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_execute_on_another_device(compiled_on, given_on):
    op, other = compiled(FP8.build(compiled_on)), FP8.build(given_on)
    with pytest.raises(ValueError, match=naming("a")):
        op.execute(*other.tensors)
    other.check_untouched()


@pytest.mark.parametrize(("name", "dtype"), [("a", E5M2), ("b", E5M2), ("c", torch.bfloat16)], ids=str)
def test_execute_with_another_valid_dtype(name, dtype, device):
    problem = FP8.build(device)
    op = compiled(problem)
    setattr(problem, name, allocate(*getattr(problem, name).shape, dtype, device))
    with pytest.raises(ValueError, match=naming(name)):
        op.execute(*problem.tensors)
    problem.check_untouched()


@pytest.mark.parametrize(("name", "value"), BAD_OPTIONS, ids=str)
def test_bad_option(name, value, device):
    problem = FP8.build(device)
    wrap(problem)
    assert_classes_refuse(problem.tensors, name, **{name: value})
    assert_wrappers_refuse(problem.inputs, name, **{name: value})


def test_bad_dlpack():
    assert_classes_refuse(FP8.build("cpu").tensors, "dlpack", dlpack="yes")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("c_major", value) for value in ("k", "", None, 1)),
        *(
            ("c_dtype", value)
            for value in (torch.float64, torch.int32, E8M0, "float64", "float", "nothing", None)
        ),
        ("stream", "default"),
        ("stream", 1.5),
        ("stream", -1),
        ("stream", True),
    ],
    ids=str,
)
def test_bad_wrapper_option(name, value, device):
    problem = FP8.build(device)
    wrap(problem)
    with pytest.raises(ValueError, match=naming(name)):
        gemm_amax_wrapper(*problem.inputs, **{name: value})


@pytest.mark.parametrize(("case", "c_major"), [(FP8, "n"), (MXFP4, "m")], ids=str)
def test_wrapper_refuses_a_packed_c_outside_the_table(case, c_major, device):
    with pytest.raises(ValueError, match=f"{naming('c')}|c_dtype|c_major"):
        gemm_amax_wrapper(*case.build(device).inputs, c_major=c_major, c_dtype=E2M1)


def test_execute_refuses_a_bad_stream(device):
    problem = FP8.build(device)
    with pytest.raises(ValueError, match="stream"):
        compiled(problem).execute(*problem.tensors, current_stream="default")
    problem.check_untouched()


@pytest.mark.parametrize("cls", [GemmAmaxSm90, GemmAmaxSm100])
def test_exactly_the_listed_tiles_and_clusters_reach_the_device_check(cls):
    tensors = FP8.build("cpu").tensors
    tiles = itertools.product((64, 128, 192, 256, 512), repeat=2)
    for tile, cluster in itertools.product(tiles, itertools.product((0, 1, 2, 3, 4, 8), repeat=2)):
        listed = (tile, cluster) in TILES_AND_CLUSTERS
        error, pattern = (
            (RuntimeError, "GemmAmax") if listed else (ValueError, "mma_tiler_mn|cluster_shape_mn")
        )
        with pytest.raises(error, match=pattern):
            cls(*tensors, mma_tiler_mn=tile, cluster_shape_mn=cluster).check_support()


def test_a_refusal_says_what_was_expected_and_what_came():
    problem = FP8.build("cpu")
    with pytest.raises(ValueError, match=r"(?s)\bamax\b.*float32.*bfloat16"):
        GemmAmax(*problem.inputs, problem.c, problem.amax.bfloat16()).check_support()
