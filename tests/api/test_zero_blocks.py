"""Whatever scale a block of zeros came with, it costs `precision="fast"` nothing."""

import io

import pytest
import torch

from gemm_amax import BlockScaledTensor, gemm, grouped_gemm, quantize
from gemm_amax.nn import BlockScaledLinear
from tests.support import quantized
from tests.support.calls import LARGE_KERNELS, only_route, preferring
from tests.support.cases import assert_identical, bits
from tests.support.quantized import (
    FAST_BOUND,
    FAST_PAIRS,
    MX_FORMATS,
    Plain,
    check_within,
    label,
    normal,
    product,
)

FAST = {"out_dtype": torch.float32, "precision": "fast"}
formats = pytest.mark.parametrize("format", MX_FORMATS)
pairs = pytest.mark.parametrize("pair", FAST_PAIRS, ids=label)
hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper's kernels"
)


def lowered(plain):
    """What the scales must become."""
    sign = 0x8 if plain.format == "mxfp4" else 0x80
    blocks = (plain.codes & (sign - 1)).split(32, -1)
    is_zero = torch.stack([~block.any(-1).bool() for block in blocks], -1) & (plain.scales != 255)
    return Plain(plain.format, plain.codes, plain.scales.amin(-1, True).where(is_zero, plain.scales))


def sparse(shape, format):
    """Most blocks have only zeros of either sign, or one other element, which may be anywhere."""
    generator, sign = torch.Generator().manual_seed(0), 0x8 if format == "mxfp4" else 0x80

    def below(limit, shape):
        return torch.randint(limit, shape, generator=generator).to(torch.uint8)

    codes = below(2, shape) * sign + (below(48, shape) == 0) * below(sign, shape)
    scales = below(256, (*shape[:-1], -(-shape[-1] // 32)))
    scales.view(-1)[::7] = 255
    return Plain(format, codes, scales)


@formats
@pytest.mark.parametrize("shape", [(320,), (300, 202), (2, 3, 5, 128)], ids=label)
def test_only_the_scales_of_zeros_change_and_no_value_does(format, shape, device):
    plain = sparse(shape, format)
    q = plain.tensor(device)
    assert (lowered(plain).scales != plain.scales).any()
    lowered(plain).check(q)
    assert_identical(q.dequantize().double().cpu(), plain.dequantize())


@formats
def test_in_slabs_from_any_address_and_compiled(format, device, monkeypatch):
    plain = sparse((37, 128), format)
    data, scales = plain.data.to(device), plain.scales.to(device)
    shifted = torch.cat([data.flatten()[:1], data.flatten()])[1:].view_as(data)
    traced = torch.compile(BlockScaledTensor.from_plain, fullgraph=True, dynamic=True, backend="aot_eager")
    lowered(plain).check(traced(data, scales, format))
    torch.compiler.reset()
    monkeypatch.setattr("gemm_amax._api.zero_blocks._SLAB_BYTES", 1000)
    for given in (data, shifted):
        q = BlockScaledTensor.from_plain(given, scales, format)
        lowered(plain).check(q)
        assert q.data.data_ptr() == given.data_ptr()
    assert torch.equal(scales.cpu(), plain.scales)
    assert BlockScaledTensor.from_plain(data.to("meta"), scales.to("meta"), format).shape == (37, 128)


def test_a_saved_tensor_is_treated_alike(monkeypatch):
    plain = quantized.with_blocks_of_zeros((4, 256), "mxfp8")
    state = plain.tensor().__getstate__() | {"scales": plain.scales}
    monkeypatch.setattr(BlockScaledTensor, "__getstate__", lambda q: state)
    torch.save(plain.tensor(), file := io.BytesIO())
    lowered(plain).check(torch.load(io.BytesIO(file.getvalue())))


@formats
def test_our_own_quantizers_give_zeros_the_least_scale(format, device):
    x, w = normal(5, 128).to(device).bfloat16(), normal(128, 128, seed=1).to(device)
    x[:, 32:64], w[32:64] = 0, 0
    made = [quantize(x, format, rounding=rounding) for rounding in ("rceil", "floor", "mse")]
    for q in (*made, gemm(x, quantize(w, format), out_format=format)[0]):
        assert ((bits(q.scales) == 0).cpu() == torch.tensor([False, True, False, False])).all()


def operands(pair, side, m, n, k=512):
    """The one on this side has the zeros."""
    shapes = enumerate(zip([(m, k), (n, k)], pair, strict=True))
    return [
        quantized.with_blocks_of_zeros(shape, format)
        if index == side
        else quantized.quantize(normal(*shape, seed=1), format)
        for index, (shape, format) in shapes
    ]


sides = pytest.mark.parametrize("side", [0, 1], ids=["a", "b"])


@pytest.mark.gpu
@pairs
@sides
@pytest.mark.parametrize("kernel", LARGE_KERNELS)
def test_fast_gemm(pair, side, kernel):
    a, b = operands(pair, side, 4096, 256)
    with preferring(kernel):
        result = gemm(a.tensor("cuda"), b.tensor("cuda"), **FAST)
    check_within(FAST_BOUND, result, product(a, b).cuda())


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
@pytest.mark.parametrize("kernel", LARGE_KERNELS)
def test_fast_layer(format, kernel):
    x, b = normal(4096, 512, seed=1), quantized.with_blocks_of_zeros((256, 512), format)
    with preferring(kernel):
        y = BlockScaledLinear(b.tensor("cuda"), activations="mxfp8", precision="fast")(x.cuda())
    expected = product(quantized.quantize(x, "mxfp8"), b)
    assert (y.cpu() - expected).norm() <= FAST_BOUND * expected.norm()


@pytest.mark.gpu
@hopper
@pairs
@sides
@pytest.mark.parametrize("tile", [64, 288], ids=["narrow", "wide"])
def test_fast_grouped_gemm(pair, side, tile):
    a, b = operands(pair, side, 300, 256)
    experts = Plain(b.format, b.codes[None], b.scales[None]).tensor("cuda")
    with only_route("grouped narrow fast" if tile == 64 else "grouped wide fast", tile):
        result = grouped_gemm(a.tensor("cuda"), experts, torch.tensor([300]).int().cuda(), **FAST)
    check_within(FAST_BOUND, result, product(a, b).cuda())


@pytest.mark.gpu
@hopper
@sides
@pytest.mark.parametrize("route", ["fused wide fast", "fused dense fast"])
def test_fast_gemm_with_an_activation(route, side):
    a, b = operands(("mxfp8", "mxfp8"), side, 300, 256)
    with only_route(route):
        result = gemm(a.tensor("cuda"), b.tensor("cuda"), activation="relu", **FAST)
    check_within(FAST_BOUND, result, product(a, b).relu().cuda())
