"""Faults that users of other block-scaled GEMMs have met. Those about streams are in test_streams.py."""

import gc
import math
import weakref
from dataclasses import replace

import pytest
import torch

from gemm_amax import GemmAmax, gemm, gemm_amax_wrapper, quantize
from tests.support import oracle
from tests.support.calls import compiled, run, wrap
from tests.support.cases import (
    FORMATS,
    MAIN_FORMATS,
    UNPACKED_OUTPUTS,
    Case,
    assert_identical,
    bits,
    check_exact,
    naming,
    storage_bytes,
)
from tests.support.oracle import E2M1, E4M3

pytestmark = pytest.mark.every_route


def assert_refused(problem, pattern):
    with pytest.raises(ValueError, match=pattern):
        GemmAmax(*problem.tensors, sf_vec_size=problem.format.block).check_support()
    with pytest.raises(ValueError, match=pattern):
        wrap(problem)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("padding", [0xFF, 0x7F, 0xFE])
def test_scale_padding_does_not_leak(padding, format, device):
    clean, dirty = (
        run(Case(8, 40, 96, 1, format, scale_padding=byte).build(device)) for byte in (0, padding)
    )
    dirty.check()
    assert torch.equal(bits(dirty.c), bits(clean.c))
    assert torch.equal(dirty.amax, clean.amax)


@pytest.mark.parametrize("c_dtype", UNPACKED_OUTPUTS, ids=str)
@pytest.mark.parametrize("row", [0, 77, 299])
def test_a_nan_is_not_lost_in_the_reduction(row, c_dtype, device):
    problem = Case(300, 272, 64, 2, c_dtype=c_dtype).build(device)
    problem.fill("a", 32.0)
    problem.fill("b", 32.0)
    elements = problem.full("a", 32.0)
    elements[row, 5, 0] = math.nan
    problem.write("a", elements)
    run(problem).check()
    is_nan = oracle.read(problem.c).isnan()
    assert is_nan[row, :, 0].all()
    assert is_nan.sum() == 272
    assert problem.amax.isnan()
    assert wrap(problem)["amax_tensor"].isnan()


def test_scales_of_a_shorter_k_are_refused(device):
    problem = Case(k=1024).build(device)
    problem.sfa = Case(k=128).build(device).sfa
    assert_refused(problem, naming("sfa"))


def test_scales_of_another_block_size_are_refused(device):
    problem = Case(k=1024, format="mxfp4").build(device)
    problem.sfa = Case(k=1024, format="mxfp4_block16").build(device).sfa
    assert_refused(problem, naming("sfa"))


def test_scrambled_scales_are_refused(device):
    problem = Case(m=256, k=256).build(device)
    problem.sfa = bits(problem.sfa).contiguous().view(problem.sfa.dtype)
    assert_refused(problem, r"(?s)\bsfa\b.*stride")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int32], ids=str)
def test_amax_of_the_wrong_type_is_refused(dtype, device):
    problem = Case().build(device)
    amax = torch.zeros(1, 1, 1, dtype=dtype, device=device)
    with pytest.raises(ValueError, match=naming("amax")):
        GemmAmax(*problem.inputs, problem.c, amax).check_support()
    with pytest.raises(ValueError, match=naming("amax")):
        compiled(problem).execute(*problem.inputs, problem.c, amax)
    problem.check_untouched()
    assert amax.item() == 0


@pytest.mark.parametrize("fp4_as", [E2M1, torch.uint8], ids=str)
def test_uint8_is_checked_as_fp4(fp4_as, device):
    case = Case(format="nvfp4", fp4_as=fp4_as)
    assert_refused(replace(case, k=48).build(device), naming("a"))  # rows of 24 bytes
    run(replace(case, k=96).build(device)).check()  # rows of 48 bytes


def test_packed_output(device):
    problem = Case(l=2, format="mxfp4").build(device)
    c, amax = gemm_amax_wrapper(*problem.inputs, c_dtype=E2M1)
    assert (c.dtype, c.shape) == (E2M1, (144, 80, 2))
    check_exact(c, amax, problem.reference())


@pytest.mark.parametrize("k", [128, 1024])
def test_another_k_at_execute_with_the_old_scales(k, device):
    sample, other = Case(k=256).build(device), Case(k=k).build(device)
    op = compiled(sample)
    op.execute(*sample.tensors)
    with pytest.raises(ValueError, match=naming("sfa")):
        op.execute(other.a, other.b, sample.sfa, sample.sfb, other.c, other.amax)
    other.check_untouched()
    op.execute(*other.tensors)
    other.check()


def test_every_m_from_1_to_300(device):
    whole = Case(300, 16, 32).build(device)
    reference = whole.reference()
    for m in range(1, 301):
        sfa = whole.sfa[:, :, : math.ceil(m / 128)]
        check_exact(*gemm_amax_wrapper(whole.a[:m], whole.b, sfa, whole.sfb), reference[:m])


def test_the_wrappers_cache_pins_no_memory(device):
    problem = Case(m=37, n=52).build(device)  # a shape of its own, so that this call fills the cache
    tensors = [*problem.inputs, *wrap(problem), *wrap(problem)]
    references = [weakref.ref(owner) for tensor in tensors for owner in (tensor, tensor.untyped_storage())]
    del problem, tensors
    gc.collect()
    assert [reference() for reference in references] == [None] * 16


def test_an_operator_pins_no_memory(device):
    problem = Case().build(device)
    op = compiled(problem)
    op.execute(*problem.tensors)
    references = [weakref.ref(tensor.untyped_storage()) for tensor in problem.tensors]
    del problem
    gc.collect()
    assert [reference() for reference in references] == [None] * 6


@pytest.mark.gpu
def test_one_shape_on_the_cpu_and_a_gpu():
    for device in ("cpu", "cuda", "cpu"):
        problem = Case().build(device)
        problem.check_result(*wrap(problem))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_one_shape_on_two_gpus():
    current = torch.cuda.current_device()
    for device in ("cuda:0", "cuda:1", "cuda:0"):
        problem = Case().build(device)
        problem.check_result(*wrap(problem))
        run(problem).check()
        assert torch.cuda.current_device() == current


@pytest.mark.gpu
def test_c_with_more_than_2_to_the_31_elements():
    if torch.cuda.get_device_properties(0).total_memory < 16 * 2**30:
        pytest.skip("needs 16 GiB of GPU memory")
    problem = Case(65536, 34816, 32, c_dtype=torch.bfloat16).build("cuda")
    run(problem)
    a = oracle.dequantize(problem.a, problem.sfa, 32)[0]
    b = oracle.dequantize(problem.b, problem.sfb, 32)[0]
    largest = 0.0
    for a_rows, c_rows in zip(a.split(2048), problem.c[:, :, 0].split(2048), strict=True):
        reference = a_rows @ b.T
        assert_identical(c_rows.double(), oracle.round_to(reference, torch.bfloat16))
        largest = max(largest, oracle.amax(reference))
    assert problem.amax.item() == largest


@pytest.mark.parametrize("name", ["a", "b", "c"])
@pytest.mark.parametrize("axis", [0, 2], ids=["rows", "batches"])
def test_offsets_beyond_32_bits(axis, name, device):
    """The buffer is 2 GiB, but only a few of its pages are ever touched."""
    problem = Case(16, 16, 32, 16, c_dtype=E4M3).build(device)
    tensor = getattr(problem, name)
    strides = list(tensor.stride())
    strides[axis] = 2**31 // 15 // 16 * 16 + 16
    buffer = torch.empty(15 * strides[axis] + len(storage_bytes(tensor)), dtype=torch.uint8, device=device)
    setattr(problem, name, buffer.as_strided(tensor.shape, strides).copy_(bits(tensor)).view(tensor.dtype))
    run(problem).check_result(problem.c, problem.amax)


@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_empty_batch(format, device):
    c, amax = wrap(Case(m=0, format=format).build(device))
    assert c.shape == (0, 160, 1)
    assert amax.tolist() == [[[0.0]]]


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "k"), [("mxfp8", 128256 * 4096), ("nvfp4", 2**29 + 2**20)])
def test_one_row_beyond_32_bits(format, k):
    """Its count of bits, and for NVFP4 the bytes of its scales' atoms, are beyond them."""
    x = torch.full((k,), 6.0, dtype=torch.bfloat16, device="cuda")
    x[-64:] = -0.375
    assert torch.equal(quantize(x, format).dequantize(torch.bfloat16), x)


@pytest.mark.gpu
def test_the_longest_k():
    """In bits it is 2^31."""
    x = torch.zeros(1, 2**28, dtype=torch.bfloat16, device="cuda")
    x[0, 0], x[0, -1] = 2, 3
    weight = quantize(x, "mxfp8")
    assert gemm(x, weight)[0].item() == gemm(weight, weight)[0].item() == 13


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**31, 32), (1, 2**31)], ids=str)
def test_a_quantizer_names_its_limit(shape):
    x = torch.ones(1, shape[1], dtype=torch.bfloat16, device="cuda").expand(shape)
    with pytest.raises(NotImplementedError, match="2147483392"):
        quantize(x, "mxfp8")
