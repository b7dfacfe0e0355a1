"""`quantize(rounding="mse")` keeps a scale whose error, in float64, is the least of its candidates'."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gemm_amax import gemm, quantize
from gemm_amax._routes.reference import mse
from gemm_amax_kernels.config.formats import FORMATS as DESCRIPTIONS
from tests.api.test_quantize import VIEWS, special_blocks
from tests.support import oracle, quantized
from tests.support.cases import FORMATS, assert_identical, bits
from tests.support.oracle import E4M3, E8M0
from tests.support.quantized import (
    ALL_FORMATS,
    FLOATS,
    MX_FORMATS,
    assert_same_bits,
    label,
    normal,
    to_float32,
    varied,
)

formats = pytest.mark.parametrize("format", ALL_FORMATS)
TARGETS = (3.5, 4, 4.5, 5, 5.5, 6, 6.5, 7)
# The library compares float32 errors. A difference, its square and five sums round by 2^-24 each, and the
# product with the unit and the difference count twice: ten roundings, for each of the two that are compared.
NEAR_TIE = 20 * 2.0**-24


def as_blocks(x, format):
    size = FORMATS[format].block
    return F.pad(x.detach().cpu().double(), (0, -x.shape[-1] % size)).unflatten(-1, (-1, size))


def global_scale(x, amax, per_row):
    if amax is None:
        magnitudes = x.detach().cpu().double().abs()
        amax = magnitudes.amax(-1, keepdim=True) if per_row else magnitudes.max()
    return to_float32(to_float32(amax).cpu() / (256 * 6)).clamp(min=quantized.SMALLEST_GLOBAL_SCALE)


def candidates(blocks, format, whole):
    """The values of the scales to try. For MX, that is far more than the library tries."""
    largest = blocks.abs().amax(-1)
    if format == "nvfp4":
        ideal = (to_float32(to_float32(largest / target) / whole) for target in TARGETS)
        return torch.stack([oracle.round_to(each.clamp(2.0**-6, 448), E4M3) for each in ideal])
    middle = (largest.clamp(min=2.0**-200) / quantized.largest(format)).log2().round()
    return torch.stack([(middle + step).clamp(-127, 127).exp2() for step in range(-4, 4)])


def restore(blocks, format, scales, whole):
    """The elements under these scales, and what they dequantize to."""
    factors = to_float32(to_float32(1 / whole) / scales)
    scaled = to_float32(blocks * factors[..., None])
    top = quantized.largest(format)
    elements = oracle.round_to(scaled.clamp(-top, top), FORMATS[format].a)
    return elements, to_float32(to_float32(elements * scales[..., None]) * whole[..., None])


def check(x, format, amax=None, per_row=False):
    q = quantize(x, format, rounding="mse", amax=amax, per_row=per_row)
    assert (q.format, q.shape, q.dtype, q.device) == (format, x.shape, x.dtype, x.device)
    got, blocks, whole = quantized.read(q.cpu()), as_blocks(x, format), to_float32(1.0)
    if format == "nvfp4":
        whole = global_scale(x, amax, per_row)
        assert_identical(q.global_scale.cpu().double(), whole)
    else:
        assert q.global_scale is None

    scales, tried = oracle.decode(got.scales, FORMATS[format].scale), candidates(blocks, format, whole)
    assert (scales == tried).any(0).all()
    elements, restored = restore(blocks, format, scales, whole)
    assert_identical(oracle.decode(got.codes, FORMATS[format].a), elements.flatten(-2)[..., : x.shape[-1]])
    assert_identical(q.dequantize().cpu().double(), restored.flatten(-2)[..., : x.shape[-1]])
    least = (restore(blocks, format, tried, whole)[1] - blocks).square().sum(-1).amin(0)
    assert ((restored - blocks).square().sum(-1) <= least * (1 + NEAR_TIE)).all()
    return q


def squared_error(x, format, rounding):
    restored = quantize(x, format, rounding=rounding).dequantize()
    return (as_blocks(restored, format) - as_blocks(x, format)).square().sum(-1)


@formats
@pytest.mark.parametrize("dtype", FLOATS, ids=label)
def test_random_matrix(format, dtype, device):
    check(varied(136, 288, dtype=dtype).to(device), format)


@formats
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("shape", [(1,), (77,), (1, 1), (3, 15), (129, 33), (2, 3, 5, 70)], ids=label)
def test_any_shape(format, shape, per_row, device):
    check(varied(*shape).to(device), format, per_row=per_row)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_the_bits_of_its_copy_on_the_cpu_and_is_left_as_it_is(format, view, device):
    x = VIEWS[view](varied(2, 136, 160, dtype=torch.float32).to(device))
    copy = x.cpu().clone(memory_format=torch.contiguous_format)
    q = quantize(x, format, rounding="mse")
    assert torch.equal(x.cpu(), copy)
    assert_same_bits(q, quantize(copy, format, rounding="mse"))


@formats
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("shape", [(0,), (0, 64), (5, 0), (2, 0, 33), (3, 70)], ids=label)
def test_empty_tensors_and_zeros_are_as_with_rceil(format, shape, per_row, device):
    x = torch.zeros(shape, device=device)
    assert_same_bits(*(quantize(x, format, rounding=each, per_row=per_row) for each in ("mse", "rceil")))


@formats
@pytest.mark.parametrize("dtype", FLOATS, ids=label)
@pytest.mark.parametrize("options", [{}, {"amax": 3.0}, {"per_row": True}], ids=str)
def test_blocks_with_a_nan_or_an_infinity_are_as_with_rceil(format, dtype, options, device):
    x = special_blocks(dtype)[7:].to(device)
    q, plain = (quantize(x, format, rounding=each, **options) for each in ("mse", "rceil"))
    is_special = ~as_blocks(x, format).isfinite().all(-1)
    assert_identical(bits(q.scales).cpu()[is_special], bits(plain.scales).cpu()[is_special])
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(q.dequantize()), kind(plain.dequantize()))


@formats
def test_rows_of_every_size(format, device):
    sizes = torch.tensor([0, 1e-44, 1e-38, 1e-33, 1e-20, 1, 1e20, 3.4e38], dtype=torch.float64)
    x = normal(8, 512).double()
    x = (x / x.abs().amax(1, keepdim=True) * sizes[:, None]).float().to(device)
    assert check(x, format, per_row=True).dequantize().isfinite().all()


@formats
def test_every_finite_bfloat16_among_its_neighbours(format, device):
    check(quantized.every_finite(torch.bfloat16).view(-1, 96).to(device), format, per_row=True)


def test_nvfp4_scales_keep_their_floor(device):
    x = normal(24, 64) * torch.arange(24.0).neg().exp2()[:, None]
    scales = oracle.decode(bits(check(x.to(device), "nvfp4").scales), E4M3)
    assert scales.min() == 2.0**-6


@pytest.mark.parametrize("amax", [0.0, 0.37, 41.0, 1e9])
def test_nvfp4_takes_the_amax_it_is_given(amax, device):
    x = varied(33, 96).to(device)
    assert_same_bits(check(x, "nvfp4", amax), check(x, "nvfp4", torch.tensor(amax, device=device)))
    check(x, "nvfp4", amax * normal(33, 1, device=device).exp2(), per_row=True)


@pytest.mark.parametrize("format", MX_FORMATS)
def test_no_mx_block_is_worse_than_with_another_rounding(format, device):
    x = varied(64, 512, dtype=torch.float32).to(device)
    for rounding in ("rceil", "floor"):
        assert (squared_error(x, format, "mse") <= squared_error(x, format, rounding) * (1 + NEAR_TIE)).all()


@pytest.mark.parametrize(("format", "ratio"), [("nvfp4", 0.77), ("mxfp4", 0.95)])
def test_the_gain_on_normal_values(format, ratio, device):
    x = normal(256, 1024).to(device)
    assert squared_error(x, format, "mse").sum() <= ratio * squared_error(x, format, "rceil").sum()


def test_of_equal_errors_the_scale_of_rceil_stays(device):
    q = quantize(torch.full((32,), 3.5, device=device), "mxfp4", rounding="mse")  # 4 × 1, or 6 × 0.5
    assert oracle.decode(bits(q.scales), E8M0).item() == 1


@formats
@pytest.mark.parametrize("shape", [(1000,), (3, 333), (37, 40), (300, 1), (2, 3, 9, 70)], ids=label)
def test_chunks_change_no_bit(format, shape, device, monkeypatch):
    x = varied(*shape).to(device)
    expected = quantize(x, format, rounding="mse", per_row=True)
    monkeypatch.setattr(mse, "_CPU_CHUNK", 256)
    monkeypatch.setattr(mse, "_DEVICE_CHUNK", 256)
    assert_same_bits(quantize(x, format, rounding="mse", per_row=True), expected)


class LargestFloats(TorchDispatchMode):
    """The most bytes of any new floating-point tensor."""

    nbytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        made = [] if op.is_view else [each for each in tree_leaves(result) if each.is_floating_point()]
        self.nbytes = max([self.nbytes, *(each.nbytes for each in made)])
        return result


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("shape", [(4096, 4096), (2**24,), (2, 2048, 4096)], ids=label)
def test_the_search_reads_no_value_and_copies_only_a_chunk(format, shape):
    """A tensor on the meta device has no values, so a step that waited for one would raise."""
    x = torch.empty(shape[::-1], dtype=torch.bfloat16, device="meta").permute(*reversed(range(len(shape))))
    q = quantize(x, format, rounding="mse")
    assert (q.shape, q.device) == (x.shape, x.device)
    whole = x.new_empty((), dtype=torch.float32)
    with LargestFloats() as largest:
        mse.quantize_into(q._elements, q._blocked_scales, x, DESCRIPTIONS[format], whole)
    assert largest.nbytes == 16 * 2**20


@formats
def test_a_parameter_gives_plain_data_that_gemm_takes(format, device):
    q = check(torch.nn.Parameter(normal(40, 72).to(device)), format)
    assert not any(part.requires_grad for part in (q.data, q.scales, q.dequantize()))
    x = normal(8, 72, seed=1).bfloat16().to(device)
    quantized.check_within(5e-5, gemm(x, q, out_dtype=torch.float32), quantized.product(x, q))


@formats
def test_it_compiles_whole_with_dynamic_sizes(format, device):
    def searched(x):
        return quantize(x, format, rounding="mse", per_row=True)

    torch.compiler.reset()
    compiled = torch.compile(searched, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in ((8, 96), (130, 70)):
        x = varied(*shape).to(device)
        assert_same_bits(compiled(x), searched(x))
