"""FP8 with a float32 scale for each 128 elements: quantizing, the tensor, and products on any device."""

import io

import pytest
import torch

from gemm_amax import BlockScaledTensor, Gated, cat, gemm, interleave, quantize, stack
from tests.support import fp8_block, oracle
from tests.support.cases import assert_identical, bits
from tests.support.fp8_block import FORMAT, check_product, operand, tokens, values
from tests.support.quantized import FLOATS, label, normal, to_float32, varied

KINDS = [(FORMAT, "exact"), (FORMAT, "fast"), (torch.bfloat16, "exact"), (torch.float16, "exact")]


def assert_same(q, other):
    assert (q.format, q.shape) == (other.format, other.shape)
    assert torch.equal(bits(q.data).cpu(), bits(other.data).cpu())
    assert torch.equal(q.scales.view(torch.int32).cpu(), other.scales.view(torch.int32).cpu())


@pytest.mark.parametrize("rows_per_scale", [1, 128])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [*(((260, 392), each) for each in FLOATS), ((3, 132, 129), torch.bfloat16), ((2, 128, 5), torch.float32)],
    ids=label,
)
def test_quantize_and_dequantize(device, shape, dtype, transposed, rows_per_scale):
    x = varied(*shape, dtype=dtype).to(device)
    x[..., 5, :] = 0
    q = quantize(x.mT.contiguous().mT if transposed else x, FORMAT, rows_per_scale=rows_per_scale)
    elements, scales = fp8_block.quantize(x, rows_per_scale)
    assert (q.data.dtype, q.scales.dtype, q.global_scale, q.dtype) == (
        oracle.E4M3,
        torch.float32,
        None,
        dtype,
    )
    assert_identical(q.scales.double().cpu(), scales)
    assert_identical(oracle.read(q.data).cpu(), elements)
    assert_identical(q.dequantize(dtype).double(), oracle.round_to(to_float32(values(q)), dtype))


@pytest.mark.parametrize("rows_per_scale", [1, 128])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_just_its_block(device, value, rows_per_scale):
    x, spoiled = normal(200, 300), torch.zeros(200, 300, dtype=torch.bool)
    x[130, 260], spoiled[slice(130, 131) if rows_per_scale == 1 else slice(128, None), 256:] = value, True
    q = quantize(x.to(device), FORMAT, rows_per_scale=rows_per_scale)
    assert torch.equal(q.dequantize().isnan().cpu(), spoiled)
    assert_same(q, quantize(x, FORMAT, rows_per_scale=rows_per_scale))
    c, amax = gemm(torch.ones(3, 300, dtype=torch.bfloat16, device=device), q)
    assert torch.equal(c.isnan().cpu(), spoiled.any(1).expand(3, -1))
    assert amax.isnan()


@pytest.mark.parametrize("shape", [(0, 128), (4, 0), (2, 0, 130), (130,)], ids=label)
def test_shapes_at_the_edge(device, shape):
    q = quantize(torch.ones(shape, device=device), FORMAT, rows_per_scale=128 if len(shape) > 1 else 1)
    assert q.scales.shape == (*shape[:-1], -(-shape[-1] // 128))
    again = BlockScaledTensor.from_plain(q.data, q.scales, FORMAT)
    torch.testing.assert_close(again.dequantize().cpu(), torch.ones(shape))


def test_bad_arguments_name_their_cause():
    x, q = normal(4, 256), operand((4, 256), "cpu")
    for format, count in ((FORMAT, 64), ("mxfp8", 128)):
        with pytest.raises(ValueError, match=f"rows_per_scale: expected for {format}"):
            quantize(x, format, rows_per_scale=count)
    with pytest.raises(ValueError, match=r"scales: expected shape \(4, 2\)"):
        BlockScaledTensor.from_plain(q.data, q.scales[:1], FORMAT)
    with pytest.raises(ValueError, match="blocks of 128"):
        q[:, 32:]
    with pytest.raises(ValueError, match="goes with b's fp8_block"):
        gemm(quantize(x, "mxfp8"), q)


def test_indexing_joining_and_saving_change_no_value(device):
    q = operand((2, 140, 300), device, 128)
    whole = values(q)
    for index in (
        1,
        (0, slice(3, 135, 2)),
        (..., slice(128, None)),
        (1, 7, slice(256)),
        (..., slice(300, None)),
    ):
        assert_identical(values(q[index]), whole[index])
    assert_identical(values(cat([q[0], q[1, :9]])), torch.cat([whole[0], whole[1, :9]]))
    assert_identical(values(interleave(q[0], q[1])), whole.transpose(0, 1).flatten(0, 1))
    assert_same(stack([q[0], q[1]]), q)
    torch.save(q, file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue())), q)


@pytest.mark.parametrize(("kind", "precision"), KINDS, ids=label)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 130, 300), (20, 392, 1100), (70, 37, 33), (300, 520, 400)])
def test_products(device, m, n, k, kind, precision):
    a, b = tokens((m, k), kind, device), operand((n, k), device, 128)
    check_product(a, b, precision=precision)
    terms = {"bias": normal(n).to(device), "alpha": normal(n, seed=1).to(device)}
    check_product(a, b, precision=precision, out_dtype=torch.bfloat16, **terms)


@pytest.mark.parametrize(("kind", "precision"), KINDS, ids=label)
def test_a_batch_under_global_scales(device, kind, precision):
    a, b = tokens((2, 150, 260), kind, device), operand((2, 200, 260), device, 128)
    b.global_scale = normal(2, 200, 1).exp2().to(device)
    check_product(a, b, precision=precision)


@pytest.mark.parametrize(("kind", "precision"), KINDS, ids=label)
@pytest.mark.parametrize("ends", [[2, 2, 5], [150, 151, 420]], ids=str)
def test_experts_that_end_inside_a_block_of_scales(device, ends, kind, precision):
    a, b = tokens((ends[-1] + 3, 300), kind, device), operand((3, 200, 300), device, 128)
    check_product(a, b, ends, precision=precision, bias=normal(3, 200).to(device), activation=Gated())


@pytest.mark.parametrize(("kind", "precision"), KINDS[1:3], ids=label)
@pytest.mark.parametrize("ends", [None, [40, 150]], ids=str)
def test_a_quantized_c_is_the_float32_one_quantized(device, ends, kind, precision):
    a, b = tokens((150, 256), kind, device), operand((2, 600, 256) if ends else (600, 256), device, 128)
    plain = check_product(a, b, ends, precision=precision, activation=Gated())
    c = check_product(a, b, ends, precision=precision, activation=Gated(), out_format=FORMAT)
    assert_same(c, quantize(plain, FORMAT))


def test_compiled_with_dynamic_sizes(device):
    def step(x, w):
        a, b = quantize(x, FORMAT), quantize(w, FORMAT, rows_per_scale=128)
        return gemm(a, b, precision="fast", out_format=FORMAT)[0].dequantize(), b.scales

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (5, 140):
        x, w = normal(m, 260).to(device), normal(136, 260).to(device)
        assert all(map(torch.equal, compiled(x, w), step(x, w)))
