"""`matmul_fp8` and `quantize_weight` against the definition of DeepSpeed's byte, in float64."""

import math

import pytest
import torch

from gemm_amax.fp8_gemm import matmul_fp8, quantize_weight
from tests.support import oracle
from tests.support.cases import assert_identical, bits
from tests.support.oracle import E4M3
from tests.support.quantized import FLOATS, assert_same_bits, label, normal, to_float32, varied

pytestmark = pytest.mark.every_route

BF16, F16, U8 = torch.bfloat16, torch.float16, torch.uint8
EXACT_BOUND = 5e-5  # on the error of the float32 sums, relative to the largest
MAGNITUDES = [math.ldexp(1 + mantissa / 8, exponent - 7) for exponent in range(16) for mantissa in range(8)]
BYTE_VALUES = torch.tensor(MAGNITUDES + [-value for value in MAGNITUDES], dtype=torch.float64)

every_dtype = pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
every_code = pytest.mark.parametrize("code", [U8, E4M3], ids=label)


def scaled_weight(weight, scale, group, dtype):
    codes = bits(weight).cpu()
    elements = BYTE_VALUES[codes.long()] if weight.dtype == U8 else oracle.decode(codes, E4M3)
    k, n = weight.shape
    scales = scale.cpu().double().flatten()[(torch.arange(k)[:, None] * n + torch.arange(n)) // group]
    return oracle.round_to(to_float32(elements * scales), dtype)


def reference(inp, weight, scale, group):
    return inp.detach().cpu().double() @ scaled_weight(weight, scale, group, inp.dtype)


def integers(low, high, *shape, seed):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed))


def exact_arguments(m, n, k, group, device, dtype=BF16, code=U8, seed=0):
    """Terms are multiples of 2^-7 below 8, so float32 holds every partial sum up to K = 16384."""
    inp = (integers(-2, 3, m, k, seed=seed) / 2).to(dtype)
    weight = integers(0x38, 0x48, k, n, seed=seed + 1) + 0x80 * integers(0, 2, k, n, seed=seed + 2)
    scale = integers(1, 17, k * n // group, seed=seed + 3) / 8
    return inp.to(device), weight.to(U8).view(code).to(device), scale.to(device)


def random_arguments(m, n, k, group, device, dtype=BF16, code=U8):
    """Any finite byte, and scales whose products have to be rounded."""
    weight = integers(0, 256, k, n, seed=1).to(U8)
    if code == E4M3:
        weight = weight.masked_fill(weight & 0x7F == 0x7F, 0)
    scale = normal(k * n // group, seed=2) / 300
    return normal(m, k).to(device, dtype), weight.view(code).to(device), scale.to(device)


def check_exact(c, inp, weight, scale, group):
    assert (c.dtype, c.device, c.is_contiguous()) == (inp.dtype, inp.device, True)
    assert_identical(c.cpu().double(), oracle.round_to(reference(inp, weight, scale, group), inp.dtype))
    c.fill_(math.nan)  # The allocator may hand this memory to the next call.


def run_exact(inp, weight, scale, group):
    check_exact(matmul_fp8(inp, weight, scale, group), inp, weight, scale, group)


@every_dtype
@every_code
@pytest.mark.parametrize("factor", [1.0, -0.3, 1.2345e-5, 0.0, 130.0])
def test_every_byte_is_decoded_scaled_and_rounded(dtype, code, factor, device):
    # Each byte in each of 16 neighbouring columns and rows.
    weight = ((torch.arange(256)[:, None] + 17 * torch.arange(16)) % 256).to(U8)
    if code == E4M3:
        weight = weight.masked_fill(weight & 0x7F == 0x7F, 0)
    inp, scale = torch.eye(256, dtype=dtype, device=device), torch.full((256,), factor, device=device)
    run_exact(inp, weight.view(code).to(device), scale, 16)


@every_dtype
@pytest.mark.parametrize(
    ("code", "values"),
    [(U8, [2**-7, 2**-7 * 1.125, 1, 480, -(2**-7), -480]), (E4M3, [0, 2**-9, 1, math.nan, 0, math.nan])],
    ids=["uint8", "e4m3fn"],
)
def test_the_two_codes_differ_at_their_ends(dtype, code, values, device):
    weight = torch.tensor([[0x00, 0x01, 0x38, 0x7F, 0x80, 0xFF] * 8], dtype=U8, device=device).view(code)
    c = matmul_fp8(torch.ones(1, 1, dtype=dtype, device=device), weight, torch.ones(3, device=device), 16)
    assert_identical(c.cpu().double(), torch.tensor([values * 8], dtype=torch.float64))


@pytest.mark.parametrize(
    ("dtype", "factor"), [(BF16, 2.0**-110), (BF16, 2.0**118), (F16, 2.0**-20)], ids=label
)
@every_code
def test_scales_far_from_one(dtype, factor, code, device):
    _, weight, scale = exact_arguments(1, 32, 16, 16, device, dtype, code)
    run_exact(torch.eye(16, dtype=dtype, device=device), weight, scale * factor, 16)


@every_dtype
@every_code
@pytest.mark.parametrize(
    ("n", "k", "group"),
    [
        *((384, 40, group) for group in (16, 32, 48, 64, 128, 192, 384)),
        *((144, 280, group) for group in (32, 80, 112, 128)),  # straddle rows
        *((48, 160, group) for group in (64, 96, 256, 512, 48 * 160)),  # exceed a row
        (1040, 16, 256),
        (40, 36, 32),
        (7, 48, 16),
    ],
)
def test_group_sizes(n, k, group, dtype, code, device):
    run_exact(*exact_arguments(19, n, k, group, device, dtype, code), group)


@every_dtype
@pytest.mark.parametrize("m", [1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257, 390])
def test_ragged_m(m, dtype, device):
    run_exact(*exact_arguments(m, 144, 200, 48, device, dtype, seed=m), 48)


@every_dtype
@pytest.mark.parametrize("n", [1, 8, 15, 16, 17, 112, 127, 128, 129, 136, 144, 256, 272, 1040])
def test_ragged_n(n, dtype, device):
    run_exact(*exact_arguments(5, n, 144, 16, device, dtype, seed=n), 16)


@every_code
@pytest.mark.parametrize("m", [3, 70])
@pytest.mark.parametrize("k", [1, 7, 8, 63, 127, 128, 129, 257, 1025, 1190, 4130])
def test_ragged_k_and_k_long_enough_to_split(k, m, code, device):
    run_exact(*exact_arguments(m, 144, k, 48, device, code=code, seed=k), 48)


def test_more_tiles_than_multiprocessors(device):
    run_exact(*exact_arguments(260, 6160, 24, 80, device), 80)


@every_dtype
@every_code
@pytest.mark.parametrize(("m", "n", "k"), [(1, 128, 4096), (200, 272, 520), (9, 100, 1024)])
def test_random_data_is_summed_in_float32_and_rounded_once(m, n, k, dtype, code, device):
    arguments = random_arguments(m, n, k, 64, device, dtype, code)
    c, expected = matmul_fp8(*arguments, 64).cpu().double(), reference(*arguments, 64)
    slack = EXACT_BOUND * oracle.amax(expected)
    low, high = (oracle.round_to(expected + sign * slack, dtype) for sign in (-1, 1))
    assert_identical(c, c.clamp(low, high).nan_to_num())


@every_dtype
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_a_special_value_reaches_only_its_own_row_or_columns(dtype, special, device):
    inp, weight, scale = exact_arguments(20, 144, 130, 48, device, dtype)
    inp[3, -1], scale[-1] = special, special
    assert reference(inp, weight, scale, 48).isfinite().sum() == 19 * 96
    run_exact(inp, weight, scale, 48)


def inside(tensor, margin):
    """The same values, amid bytes that read as NaN."""
    raw = bits(tensor)
    shape = [size + 2 * margin for size in tensor.shape]
    around = torch.full(shape, 255 if raw.dtype == U8 else -1, dtype=raw.dtype, device=raw.device)
    return around[(slice(margin, -margin),) * raw.dim()].copy_(raw).view(tensor.dtype)


VIEWS = {
    "transposed": lambda x: x.t().contiguous().t(),
    "aligned window": lambda x: inside(x, 16),
    "misaligned window": lambda x: inside(x, 1),
    "aligned offset": lambda x: inside(x.flatten(), 16).view(x.shape),
    "misaligned offset": lambda x: inside(x.flatten(), 1).view(x.shape),
    "strided": lambda x: bits(x).repeat_interleave(2, dim=-1)[..., ::2].view(x.dtype),
    "expanded": lambda x: x[:1].expand(x.shape),
}


@every_code
@pytest.mark.parametrize("k", [75, 136])
@pytest.mark.parametrize("view", VIEWS)
def test_views(view, k, code, device):
    arguments = exact_arguments(21, 144, k, 48, device, code=code)
    for place in range(3):
        run_exact(*(VIEWS[view](x) if index == place else x for index, x in enumerate(arguments)), 48)


@pytest.mark.parametrize("leading", [(), (6,), (2, 3), (2, 0, 3)])
def test_leading_dimensions_and_shaped_scales(leading, device):
    inp, weight, scale = exact_arguments(math.prod(leading), 64, 40, 32, device)
    for shaped in (scale.view(-1, 1), scale.view(40, 2), scale.view(40, 2).T.contiguous().T):
        run_exact(inp.view(*leading, 40), weight, shaped, 32)


@every_dtype
@every_code
@pytest.mark.parametrize(("m", "n", "k"), [(0, 32, 16), (5, 0, 16), (5, 32, 0), (0, 0, 0)])
def test_empty_sizes(m, n, k, dtype, code, device):
    c = matmul_fp8(*exact_arguments(m, n, k, 16, device, dtype, code), 16)
    assert_same_bits(c, torch.zeros(m, n, dtype=dtype))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 128, 8192), (150, 272, 1024)])
def test_every_run_gives_the_same_bits_and_leaves_its_arguments_alone(m, n, k, device):
    arguments = random_arguments(m, n, k, 128, device)
    first = matmul_fp8(*arguments, 128)
    for _ in range(5):
        assert_same_bits(matmul_fp8(*arguments, 128), first)
    assert_same_bits(arguments, random_arguments(m, n, k, 128, device))


def test_arguments_may_require_grad(device):
    inp, weight, scale = exact_arguments(3, 32, 16, 16, device)
    c = matmul_fp8(inp.requires_grad_(), weight, scale.requires_grad_(), 16)
    check_exact(c.detach(), inp.detach(), weight, scale.detach(), 16)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(1, 144, 4130), (200, 272, 136), (5, 24, 64)])
def test_a_cuda_graph_replays_on_new_data(m, n, k):
    arguments = exact_arguments(m, n, k, 16, "cuda")
    matmul_fp8(*arguments, 16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        c = matmul_fp8(*arguments, 16)
    for seed in (10, 20, 30):
        for old, new in zip(arguments, exact_arguments(m, n, k, 16, "cuda", seed=seed), strict=True):
            old.copy_(new)
        graph.replay()
        check_exact(c, *arguments, 16)


@every_code
def test_torch_compile_with_a_changing_m(code, device):
    torch.compiler.reset()
    compiled = torch.compile(matmul_fp8, fullgraph=True, backend="aot_eager")
    for m in (5, 33, 130):
        arguments = exact_arguments(m, 144, 75, 48, device, code=code)
        check_exact(compiled(*arguments, 48), *arguments, 48)


def test_torch_compile_of_quantize_weight(device):
    torch.compiler.reset()
    weight = varied(24, 64).to(device)
    compiled = torch.compile(quantize_weight, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(weight, 32), quantize_weight(weight, 32))


@pytest.mark.parametrize(("n", "dtype"), [(144, BF16), (24, F16)], ids=label)
def test_opcheck(n, dtype, device):
    inp, weight, scale = exact_arguments(5, n, 40, 16, device, dtype)
    results = torch.library.opcheck(torch.ops.gemm_amax.matmul_fp8, (inp, weight, scale, 16, False))
    assert set(results.values()) == {"SUCCESS"}


def with_subnormals():
    """DeepSpeed 0.20's byte is e4m3, but for the two codes that are NaN there."""
    values = oracle.decode(torch.arange(256).to(U8), E4M3)
    return torch.where(values.isnan(), BYTE_VALUES, values)


@every_dtype
@pytest.mark.parametrize("m", [3, 256])
def test_every_byte_with_subnormals(dtype, m, device):
    weight = ((torch.arange(256)[:, None] + 17 * torch.arange(16)) % 256).to(U8)
    rows, scale = torch.eye(256, dtype=dtype, device=device), torch.full((256,), 0.75, device=device)
    parts = [matmul_fp8(part, weight.to(device), scale, 16, subnormals=True) for part in rows.split(m)]
    assert torch.equal(torch.cat(parts).cpu().double(), with_subnormals()[weight.long()] * 0.75)


def test_quantize_weight_with_subnormals_gives_the_nearest_bytes(device):
    magnitudes = with_subnormals()[:128]
    ties = ((magnitudes[:-1] + magnitudes[1:]) / 2).float()
    near = torch.cat(
        [magnitudes.float(), ties, ties.nextafter(ties * 0), ties.nextafter(ties * 2), ties[:3] / 9]
    )
    plain = torch.stack([near, -near])
    weight, scale = quantize_weight(plain.to(device), 512, subnormals=True)
    assert scale.tolist() == [1, 1]
    assert_same_bits(weight, nearest_bytes(plain.double(), magnitudes))


def test_deepspeeds_quantizer_is_accepted_and_changes_nothing(device):
    arguments = exact_arguments(5, 32, 40, 16, device)
    for c in (matmul_fp8(*arguments, 16, object()), matmul_fp8(*arguments, 16, quantizer=object())):
        check_exact(c, *arguments, 16)


def test_subnormals_must_be_a_flag():
    with pytest.raises(ValueError, match=r"^subnormals"):
        matmul_fp8(*exact_arguments(5, 32, 40, 16, "cpu"), 16, subnormals="yes")


def nearest_bytes(values, magnitudes=BYTE_VALUES[:128]):
    """By distance to each magnitude. Of two that are equally near, the even byte wins."""
    distances = (values.abs()[..., None] - magnitudes).abs()
    is_nearest = distances == distances.amin(-1, keepdim=True)
    codes = (is_nearest * (2 - torch.arange(128) % 2)).argmax(-1)
    return (codes + 0x80 * values.signbit()).to(U8)


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
@pytest.mark.parametrize("group", [16, 48, 128, 320])
@pytest.mark.parametrize("view", ["aligned offset", "transposed"])
def test_quantize_weight_gives_the_nearest_bytes(dtype, group, view, device):
    plain = varied(40, 96, dtype=dtype)
    weight, scale = quantize_weight(VIEWS[view](plain.to(device)), group)
    assert (weight.device.type, scale.device.type, weight.is_contiguous()) == (device, device, True)
    groups = plain.double().view(-1, group)
    scales = to_float32(groups.abs().amax(1) / 480)
    assert_same_bits(scale, scales.float())
    assert_same_bits(weight, nearest_bytes(to_float32(groups / scales[:, None])).view(40, 96))


def test_quantize_weight_gives_back_every_byte(device):
    weight, scale = quantize_weight((BYTE_VALUES / 4).float().view(16, 16).to(device), 256)
    assert (weight.flatten().tolist(), scale.tolist()) == (list(range(256)), [0.25])


@pytest.mark.parametrize("sign", [1, -1])
def test_quantize_weight_breaks_ties_to_even(sign, device):
    ties, below = ((BYTE_VALUES[:127] + BYTE_VALUES[1:128]) / 2).float(), torch.arange(127)
    rows = torch.stack([ties.nextafter(ties * 0), ties, ties.nextafter(ties * 2)])
    plain = sign * torch.cat([rows, torch.full((3, 1), 480.0)], dim=1)
    weight, _ = quantize_weight(plain.to(device), 128)
    expected = torch.stack([below, below + below % 2, below + 1]) + (0x80 if sign < 0 else 0)
    assert_same_bits(weight[:, :127], expected.to(U8))


@every_dtype
def test_a_round_trip_is_within_half_a_step(dtype, device):
    plain = normal(64, 96)
    plain[::7, ::5] = 0
    weight, scale = quantize_weight(plain.to(device), 32)
    back = matmul_fp8(torch.eye(64, dtype=dtype, device=device), weight, scale, 32).cpu().double()
    # The code has no zero: what lies below its smallest magnitude becomes that.
    smallest = 2**-7 * scale.cpu().repeat_interleave(32).view(64, 96)
    quantizing = torch.maximum(plain.abs() / 16, smallest)
    rounding = torch.finfo(dtype).eps / 2 * back.abs().clamp(min=torch.finfo(dtype).tiny)
    assert ((back - plain).abs() <= quantizing + rounding).all()


@every_dtype
def test_a_group_of_zeros_comes_back_as_zeros(dtype, device):
    plain = normal(4, 32).to(device)
    plain[1, 16:], plain[2, :16] = 0.0, -0.0
    weight, scale = quantize_weight(plain, 16)
    assert (scale == 0).nonzero().flatten().tolist() == [3, 4]
    back = matmul_fp8(torch.eye(4, dtype=dtype, device=device), weight, scale, 16)
    assert torch.equal(back == 0, plain == 0)


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_a_special_weight_spoils_its_own_group_and_no_other(special, device):
    plain = normal(4, 48).to(device)
    clean_weight, clean_scale = quantize_weight(plain, 16)
    plain[1, 20] = special
    weight, scale = quantize_weight(plain, 16)
    others = torch.arange(12, device=device) != 4
    assert_same_bits(scale[others], clean_scale[others])
    assert_same_bits(weight.view(12, 16)[others], clean_weight.view(12, 16)[others])
    c = matmul_fp8(torch.ones(1, 4, dtype=BF16, device=device), weight, scale, 16)
    assert c.isfinite().tolist() == [[True] * 16 + [False] * 16 + [True] * 16]
    assert_identical(c[0, 20:21].cpu().float(), torch.tensor([special]))


@pytest.mark.parametrize("shape", [(0, 32), (32, 0)])
def test_quantize_an_empty_weight(shape, device):
    result = quantize_weight(torch.empty(shape, device=device), 16)
    assert_same_bits(result, (torch.empty(shape, dtype=U8), torch.empty(0)))


BAD_GROUPS = [0, -16, 8, 24, 48, 1024, 16.0, True, None, "16"]


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("inp", lambda x: x.float()),
        ("inp", lambda x: x.tolist()),
        ("inp", lambda x: x[:, :-1]),
        ("inp", lambda x: x[0, 0]),
        ("weight", lambda x: x.view(torch.int8)),
        ("weight", lambda x: x.view(torch.float8_e5m2)),
        ("weight", lambda x: x.bfloat16()),
        ("weight", lambda x: x.flatten()),
        ("weight", lambda x: x[None]),
        ("weight", lambda x: x.to("meta")),
        ("weight", lambda x: None),
        ("scale", lambda x: x.double()),
        ("scale", lambda x: x.bfloat16()),
        ("scale", lambda x: x[:-1]),
        ("scale", lambda x: x.repeat(2)),
        ("scale", lambda x: x.to("meta")),
        ("scale", lambda x: 1.0),
        *(("quantization_group_size", lambda _, group=group: group) for group in BAD_GROUPS),
    ],
)
def test_matmul_fp8_names_a_bad_argument(name, spoil, device):
    inp, weight, scale = exact_arguments(3, 32, 16, 16, device)
    arguments = {"inp": inp, "weight": weight, "scale": scale, "quantization_group_size": 16}
    with pytest.raises(ValueError, match=rf"^{name}: expected .*got "):
        matmul_fp8(**{**arguments, name: spoil(arguments[name])})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weight", torch.ones(16, 32, dtype=U8)),
        ("weight", torch.ones(16, 32, dtype=torch.float64)),
        ("weight", torch.ones(512)),
        ("weight", torch.ones(2, 16, 16)),
        ("weight", None),
        *(("group_size", group) for group in BAD_GROUPS),
    ],
)
def test_quantize_weight_names_a_bad_argument(name, value):
    with pytest.raises(ValueError, match=rf"^{name}: expected .*got "):
        quantize_weight(**{"weight": torch.ones(16, 32), "group_size": 16, name: value})
