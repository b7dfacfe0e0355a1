"""`quantize` gives the oracle's bytes on every device, so GPU and CPU also agree with each other."""

import math
import random

import pytest
import torch

from gemm_amax import quantize
from tests.support import oracle, quantized
from tests.support.cases import FORMATS, assert_identical, bits
from tests.support.quantized import (
    ALL_FORMATS,
    FLOATS,
    MX_FORMATS,
    RECIPES,
    every_finite,
    label,
    largest,
    varied,
)

recipes = pytest.mark.parametrize(("format", "rounding"), RECIPES)
formats = pytest.mark.parametrize("format", ALL_FORMATS)
dtypes = pytest.mark.parametrize("dtype", FLOATS, ids=label)


def check(x, format, rounding="rceil", amax=None):
    q = quantize(x, format, rounding=rounding, amax=amax)
    assert q.data.device == q.scales.device == x.device
    expected = quantized.quantize(x, format, rounding, amax)
    expected.check(q)
    assert_identical(q.dequantize().double().cpu(), expected.dequantize())
    return q


def check_both_layouts(x, *options):
    check(x.T.contiguous().T, *options)
    return check(x, *options)


@recipes
@dtypes
def test_random_matrix(format, rounding, dtype, device):
    check_both_layouts(varied(136, 288, dtype=dtype).to(device), format, rounding)


@formats
def test_default_rounding_is_rceil(format, device):
    x = varied(8, 256)
    quantized.quantize(x, format, "rceil").check(quantize(x.to(device), format))


@formats
@pytest.mark.parametrize(
    "shape",
    [(1,), (77,), (1, 1), (3, 15), (5, 17), (129, 33), (2, 130), (7, 464), (2, 3, 5, 70), (3, 130, 64)],
    ids=label,
)
def test_any_shape(format, shape, device):
    check(varied(*shape).to(device), format)


@formats
@pytest.mark.parametrize("shape", [(0,), (0, 64), (5, 0), (0, 4, 32), (2, 0, 33)], ids=label)
def test_empty(format, shape, device):
    check(torch.empty(shape, device=device), format)


VIEWS = {
    "transposed": lambda x: x[0].T,
    "transposed_ragged": lambda x: x[0, :131, :77].T,
    "transposed_batch": lambda x: x.mT,
    "leading_swapped": lambda x: x.transpose(0, 1),
    "batch_last": lambda x: x.permute(1, 2, 0),
    "pitched": lambda x: x[:, :130, :96],
    "pitched_short_block": lambda x: x[0, :, :72],
    "misaligned": lambda x: x[0, 1:, 3:99],
    "misaligned_contiguous": lambda x: x.flatten()[1 : 1 + 9 * 64].view(9, 64),
    "strided": lambda x: x[1, ::2, ::3],
    "expanded_rows": lambda x: x[0, :1].expand(5, -1),
    "expanded_columns": lambda x: x[0, :, :1].expand(-1, 40),
    "column": lambda x: x[0, :, 5],
}


@formats
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=label)
def test_a_view_is_read_without_its_surroundings(format, view, dtype, device):
    source = varied(2, 136, 160, dtype=dtype).to(device)
    buffer = torch.full_like(source, math.nan)
    inside = VIEWS[view](torch.arange(source.numel(), device=device).view_as(source))
    buffer.view(-1)[inside] = source.view(-1)[inside]
    before = buffer.clone()
    check(VIEWS[view](buffer), format)
    assert torch.equal(bits(buffer), bits(before))


@recipes
def test_every_finite_bfloat16_as_a_blocks_largest(format, rounding, device):
    values = every_finite(torch.bfloat16)
    x = torch.stack([values, values * 0.3], dim=1).to(device)
    check(x, format, rounding, 100.0)


@recipes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
def test_every_finite_value_among_its_neighbours_and_under_a_larger_one(format, rounding, dtype, device):
    values = every_finite(dtype).to(device)
    check_both_layouts(values.view(-1, 256), format, rounding)
    neighbours = values.view(-1, 8)
    leaders = [(neighbours[:, :1].float() * ratio).to(dtype).nan_to_num() for ratio in (5, 3e4)]
    x = torch.cat([torch.cat([neighbours, leader], dim=1) for leader in leaders])
    check(x, format, rounding, 1.0)


@recipes
@dtypes
def test_ties_go_to_even(format, rounding, dtype, device):
    grid = torch.tensor([v for v in oracle.VALUES[FORMATS[format].a] if 0 <= v < math.inf]).unique()
    ties = ((grid[1:] + grid[:-1]) / 2).to(dtype)
    near = [(bits(ties) + step).view(dtype) for step in (-1, 0, 1)]
    x = torch.stack([torch.full_like(ties, largest(format)), *near, *(-v for v in near)], dim=1)
    q = check_both_layouts(x.to(device), format, rounding, 448.0 * 6)
    assert (quantized.read(q).codes[:, [2, 5]] % 2 == 0).all()


@pytest.mark.parametrize("format", MX_FORMATS)
@pytest.mark.parametrize("rounding", ["rceil", "floor"])
def test_float32_on_both_sides_of_every_change_of_scale(format, rounding, device):
    powers = torch.tensor([2.0**e for e in range(-149, 128)], dtype=torch.float64)
    edges = torch.cat([powers, powers * largest(format)]).float()
    x = (bits(edges)[:, None] + torch.arange(-3, 4, dtype=torch.int32)).view(torch.float32)
    check(x[x.isfinite()][:, None].to(device), format, rounding)


@pytest.mark.parametrize(("rounding", "expected"), [("rceil", [127, 127, 127, 128]), ("floor", [127] * 4)])
def test_known_scale_bytes(rounding, expected, device):
    x = torch.tensor([[4.0], [5.0], [6.0], [7.0]], device=device)
    assert bits(quantize(x, "mxfp4", rounding=rounding).scales).flatten().tolist() == expected


def special_blocks(dtype):
    info = torch.finfo(dtype)
    ramp = torch.linspace(-1, 1, 32, dtype=torch.float64)
    sizes = [0.0, info.tiny * info.eps * 4, info.tiny, info.tiny * 3, info.tiny * 200, 1.0, info.max]
    rows = [ramp * size for size in sizes]
    for special in (math.inf, -math.inf, math.nan, -math.nan):
        rows += [ramp.index_fill(0, torch.tensor(place), special) for place in (0, 9, 18, 31)]
    rows += [torch.tensor([math.inf, math.nan] * 16), torch.tensor([math.inf, info.max] * 16)]
    return torch.stack([torch.cat([row, ramp]) for row in rows]).to(dtype)


@recipes
@dtypes
def test_zero_tiny_huge_infinite_and_nan_blocks(format, rounding, dtype, device):
    check_both_layouts(special_blocks(dtype).repeat(8, 1).to(device), format, rounding, 3.0)


@recipes
@dtypes
def test_a_nan_anywhere_in_a_block_is_kept_and_stays_there(format, rounding, dtype, device):
    x = torch.ones(64, 64, dtype=dtype).fill_diagonal_(math.nan).to(device)
    q = check_both_layouts(x, format, rounding, 1.0)
    block = torch.arange(64, device=device) // FORMATS[format].block
    assert torch.equal(q.dequantize().isnan(), block[:, None] == block)
    assert bits(q.scales)[0, 0].item() == (0x7F if format == "nvfp4" else 0xFF)


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_nvfp4_does_not_hide_a_special_value_that_sets_its_amax(special, device):
    x = varied(4, 64)
    x[2, 17] = special
    q, on_cpu = quantize(x.to(device), "nvfp4"), quantize(x, "nvfp4")
    assert not q.dequantize()[2, 17].isfinite()
    quantized.assert_same_bits((q.data, q.scales), (on_cpu.data, on_cpu.scales))
    assert_identical(q.dequantize().cpu(), on_cpu.dequantize())


@formats
def test_zeros_stay_zeros(format, device):
    q = check(torch.zeros(3, 64, device=device), format)
    assert (q.dequantize() == 0).all()


@pytest.mark.parametrize("size", [1e-44, 1e-38, 1e-33, 1e-20, 1e20, 3e38])
def test_nvfp4_of_a_tiny_or_huge_tensor(size, device):
    x = varied(16, 128, dtype=torch.float64)
    check((x / x.abs().max() * size).float().to(device), "nvfp4")


@pytest.mark.parametrize("amax", [0.0, 0.37, 41.0, 1e9])
def test_nvfp4_takes_the_amax_it_is_given(amax, device):
    x = varied(33, 96).to(device)
    expected = quantized.quantize(x, "nvfp4", amax=amax)
    expected.check(quantize(x, "nvfp4", amax=amax))
    for shape in ((), (1,), (1, 1, 1)):
        tensor = torch.full(shape, amax, device=device)
        q = quantize(x, "nvfp4", amax=tensor)
        assert tensor.item() == quantized.to_float32(amax).item()
        tensor.fill_(7)
        expected.check(q)


@formats
def test_the_option_that_a_format_has_no_use_for_is_ignored(format, device):
    x = varied(8, 64).to(device)
    unused = {"rounding": "floor"} if format == "nvfp4" else {"amax": 0.01}
    quantized.quantize(x, format).check(quantize(x, format, **unused))


@formats
def test_a_parameter_gives_plain_data(format, device):
    q = check(torch.nn.Parameter(varied(8, 64).to(device)), format)
    assert not any(part.requires_grad for part in (q.data, q.scales, q.dequantize()))


@pytest.mark.parametrize("seed", range(40))
def test_round_trip(seed, device):
    rng = random.Random(seed)
    format, dtype = rng.choice(ALL_FORMATS), rng.choice(FLOATS)
    shape = [rng.randint(1, limit) for limit in (3, 140, 200)[rng.randrange(3) :]]
    x = varied(*shape, dtype=dtype, seed=seed).to(device)
    q = check(x.mT.contiguous().mT if x.dim() > 1 and rng.random() < 0.5 else x, format)
    restored, plain = q.dequantize(), quantized.read(q)

    # No element is further away than half a step of its own grid.
    mantissa_bits, min_exponent, _ = oracle.PRECISION[FORMATS[format].a]
    scales = oracle.decode(plain.scales, FORMATS[format].scale) * (plain.global_scale or 1.0)
    scales = scales.repeat_interleave(FORMATS[format].block, dim=-1)[..., : shape[-1]]
    half_step = torch.maximum(x.double().abs(), scales * 2.0**min_exponent) * 2.0 ** -(mantissa_bits + 1)
    float32_roundings = x.double().abs() * 2.0**-21
    assert ((restored.double() - x.double()).abs() <= half_step + float32_roundings).all()

    assert_identical(quantize(-x, format).dequantize(), -restored)
    assert_identical(quantize(x.float() * 16, format).dequantize(), restored * 16)
    if format != "nvfp4":
        assert_identical(quantize(restored, format).dequantize(), restored)


@pytest.mark.gpu
@formats
@pytest.mark.parametrize("shape", [(1100, 2080), (3, 70001), (70001, 24)], ids=label)
def test_many_tiles(format, shape):
    x = varied(*shape)
    expected = quantized.quantize(x, format)
    for view in (x.cuda(), x.cuda().T.contiguous().T):
        q = quantize(view, format)
        expected.check(q)
        assert_identical(q.dequantize().double(), quantized.read(q).dequantize())


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_more_than_2_to_the_31_elements(transposed):
    if torch.cuda.get_device_properties(0).total_memory < 32 * 2**30:
        pytest.skip("needs 32 GiB of GPU memory")
    rows, k = 65536 + 256, 32768
    x = torch.zeros((k, rows) if transposed else (rows, k), dtype=torch.bfloat16, device="cuda")
    x = x.T if transposed else x
    x[-8:] = varied(8, k).cuda()
    q, expected = quantize(x, "mxfp8"), quantized.quantize(x[-8:], "mxfp8")
    assert_identical(bits(q.data)[-8:].cpu(), expected.data)
    assert_identical(bits(q.scales)[-8:].cpu(), expected.scales)
    assert_identical(q.dequantize(torch.bfloat16)[-8:].double().cpu(), expected.dequantize(torch.bfloat16))


@pytest.mark.gpu
@formats
def test_a_transposed_view_is_not_copied(format):
    x = quantized.normal(2048, 4096, device="cuda").bfloat16().T
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    quantize(x, format)
    assert torch.cuda.max_memory_allocated() - before < x.nbytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(4, 32, dtype=torch.int32)}, r"^x\b.*int32"),
        ({"x": torch.ones(4, 32, dtype=torch.uint8)}, r"^x\b.*uint8"),
        ({"x": torch.ones(4, 32, dtype=torch.float64)}, r"^x\b.*float64"),
        ({"x": torch.ones(4, 32).to(oracle.E4M3)}, r"^x\b.*float8_e4m3fn"),
        ({"x": torch.tensor(1.0)}, r"^x\b"),
        ({"x": [1.0, 2.0]}, r"^x\b"),
        ({"format": "fp4"}, r"^format\b.*fp4"),
        ({"format": oracle.E4M3}, r"^format\b"),
        ({"rounding": "nearest"}, r"^rounding\b.*nearest"),
        ({"format": "nvfp4", "amax": torch.ones(2)}, r"^amax\b"),
        ({"format": "nvfp4", "amax": "1"}, r"^amax\b"),
    ],
)
def test_refusals(change, message, device):
    arguments = {"x": torch.ones(4, 32), "format": "mxfp8"} | change
    arguments = {name: v.to(device) if torch.is_tensor(v) else v for name, v in arguments.items()}
    with pytest.raises(ValueError, match=message):
        quantize(arguments.pop("x"), arguments.pop("format"), **arguments)


@pytest.mark.gpu
def test_an_amax_on_another_device_is_refused():
    with pytest.raises(ValueError, match=r"^amax\b.*cuda"):
        quantize(torch.ones(4, 32), "nvfp4", amax=torch.ones(1, device="cuda"))
