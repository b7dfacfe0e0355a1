"""The oracle for tensors that carry their scales, and operands for `gemm`.

Arithmetic is float64, rounded to float32 wherever the definition says so. The library only wraps bytes.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from gemm_amax import BlockScaledTensor
from tests.support import oracle
from tests.support.cases import FORMATS, assert_identical, bits
from tests.support.oracle import E2M1, E4M3, E8M0

MX_FORMATS = ("mxfp8", "mxfp8_e5m2", "mxfp4")
ALL_FORMATS = (*MX_FORMATS, "nvfp4")
RECIPES = [*((format, mode) for format in MX_FORMATS for mode in ("rceil", "floor")), ("nvfp4", "rceil")]
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
SMALLEST_GLOBAL_SCALE = 2.0**-120
FAST_PAIRS = [("mxfp8", "mxfp8"), ("mxfp8", "mxfp4"), ("mxfp4", "mxfp4")]
FAST_BOUND = 1e-3  # on ‖C − ref‖ / ‖ref‖


def to_float32(values):
    return oracle.round_to(torch.as_tensor(values, dtype=torch.float64), torch.float32)


def largest(format):
    return oracle.PRECISION[FORMATS[format].a][2]


def pack(codes):
    codes = F.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack(data):
    return torch.stack([data & 0xF, data >> 4], dim=-1).flatten(-2)


@dataclass
class Plain:
    """A block-scaled tensor as uint8 codes: one for each element, and one for each block.

    The global scale is a number, or a float32 tensor that broadcasts to (..., rows, 1).
    """

    format: str
    codes: torch.Tensor
    scales: torch.Tensor
    global_scale: float | torch.Tensor | None = None

    @property
    def data(self):
        return pack(self.codes) if FORMATS[self.format].a == E2M1 else self.codes

    def values(self):
        """Each element times its block's scale, in float64. The global scale is left out."""
        format = FORMATS[self.format]
        scales = oracle.decode(self.scales, format.scale).repeat_interleave(format.block, dim=-1)
        return oracle.decode(self.codes, format.a) * scales[..., : self.codes.shape[-1]]

    def factor(self):
        """The global scale, in float64."""
        return to_float32(1.0 if self.global_scale is None else self.global_scale).to(self.codes.device)

    def dequantize(self, dtype=torch.float32):
        return oracle.round_to(to_float32(to_float32(self.values()) * self.factor()), dtype)

    def tensor(self, device=None):
        """The library's tensor over a copy of these bytes. For fp4, K must be even."""
        format = FORMATS[self.format]
        data, scales = (part.to(device or part.device, copy=True) for part in (self.data, self.scales))
        return BlockScaledTensor.from_plain(
            data.view(format.a), scales.view(format.scale), self.format, self.global_scale
        )

    def rows(self, count):
        whole = self.global_scale[:count] if torch.is_tensor(self.global_scale) else self.global_scale
        return Plain(self.format, self.codes[:count], self.scales[:count], whole)

    def check(self, q):
        """`q` has exactly these bytes, in the documented form."""
        format, q = FORMATS[self.format], no_parameter(q)
        assert (q.format, q.shape) == (self.format, self.codes.shape)
        assert (q.data.dtype, q.scales.dtype) == (format.a, format.scale)
        assert q.data.is_contiguous()
        assert q.scales.is_contiguous()
        assert_identical(bits(q.scales).cpu(), self.scales.cpu())
        assert_identical(bits(q.data).cpu(), self.data.cpu())
        if self.global_scale is None:
            assert q.global_scale is None
        elif torch.is_tensor(self.global_scale):
            assert (q.global_scale.dtype, q.global_scale.shape) == (torch.float32, self.global_scale.shape)
            assert_identical(q.global_scale.cpu(), self.global_scale.cpu())
        else:
            assert (q.global_scale.dtype, q.global_scale.shape) == (torch.float32, ())
            assert q.global_scale.item() == self.global_scale


def no_parameter(q):
    """A layer's weight as a plain `BlockScaledTensor`, whose `data` is the elements."""
    return BlockScaledTensor(q._elements, q._blocked_scales, q.global_scale, q.format, q._k, q.dtype)


def read(q):
    """The bytes of one of the library's tensors."""
    q = no_parameter(q)
    codes = unpack(bits(q.data))[..., : q.shape[-1]] if FORMATS[q.format].a == E2M1 else bits(q.data)
    whole = q.global_scale
    return Plain(q.format, codes, bits(q.scales), whole if whole is None or whole.dim() else whole.item())


def quantize(x, format, rounding="rceil", amax=None):
    """What quantizing must give. Besides "rceil" and "floor", `rounding` may be triton_kernels' "down"."""
    x, element, block = x.detach().cpu().double(), FORMATS[format].a, FORMATS[format].block
    k = x.shape[-1]
    blocks = F.pad(x, (0, -k % block)).unflatten(-1, (math.ceil(k / block), block))
    block_amax = blocks.abs().amax(-1)
    is_nan = block_amax.isnan()
    block_amax = block_amax.masked_fill(is_nan, 0)
    if format == "nvfp4":
        amax = oracle.amax(x) if amax is None else to_float32(amax).item()
        global_scale = max(to_float32(amax / (448 * 6)).item(), SMALLEST_GLOBAL_SCALE)
        ideal = to_float32(to_float32(block_amax / 6) / global_scale)
        scales = oracle.round_to(ideal.clamp(2.0**-6, 448), E4M3)
        factors = to_float32(to_float32(1 / global_scale) / scales)
        scale_codes = oracle.encode(scales, E4M3).masked_fill(is_nan, 0x7F)
    else:
        global_scale = None
        scale_codes = (_exponents(block_amax, largest(format), rounding) + 127).to(torch.uint8)
        factors = 1 / oracle.decode(scale_codes, E8M0)
        scale_codes = scale_codes.masked_fill(is_nan, 0xFF)

    scaled = to_float32(blocks * factors[..., None]).masked_fill(is_nan[..., None], 0)
    codes = oracle.encode(oracle.round_to(scaled.abs(), element), element)
    sign_bit = 0x8 if element == E2M1 else 0x80
    codes = (codes + sign_bit * blocks.signbit().to(torch.uint8)).masked_fill(is_nan[..., None], sign_bit - 1)
    return Plain(format, codes.flatten(-2)[..., :k], scale_codes, global_scale)


def quantize_rows(x, format, amax=None):
    """What `per_row=True` must give: each row, quantized alone."""
    if format != "nvfp4":
        return quantize(x, format)
    rows = x.reshape(-1, x.shape[-1])
    amaxes = [None] * len(rows) if amax is None else amax.flatten().tolist()
    alone = [quantize(row, format, amax=each) for row, each in zip(rows, amaxes, strict=True)]
    parts = zip(
        *((each.codes, each.scales, torch.tensor([each.global_scale])) for each in alone), strict=True
    )
    return Plain(format, *(torch.stack(part).view(*x.shape[:-1], -1) for part in parts))


def _exponents(block_amax, largest, rounding):
    if rounding == "floor":
        # Infinity counts as 2^128, which is how its exponent field reads.
        exponents = block_amax.clamp(2.0**-200, 2.0**128).frexp().exponent - math.frexp(largest)[1]
    else:
        fractions, exponents = to_float32(block_amax / largest).clamp(2.0**-200, 2.0**128).frexp()
        exponents = exponents - (1 if rounding == "down" else (fractions == 0.5).int())
    return exponents.clamp(-127, 127)


def normal(*shape, seed=0, device="cpu"):
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device)


def varied(*shape, dtype=torch.bfloat16, seed=0):
    """Normal values whose size changes every 16 elements, within float16's range."""
    sizes = normal(*shape[:-1], math.ceil(shape[-1] / 16), seed=seed + 1).mul(3).clamp(-10, 10).exp2()
    return (normal(*shape, seed=seed) * sizes.repeat_interleave(16, dim=-1)[..., : shape[-1]]).to(dtype)


def every_finite(dtype):
    """Every finite value of a 16-bit type, in the order of their bits."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    return values[values.isfinite()]


def exact_operand(shape, kind, device, seed=0):
    """Values so coarse that float32 holds every partial sum of a product. `kind` is a format or a dtype."""
    values = oracle.round_to(2 * normal(*shape, seed=seed, device=device).double(), E2M1)
    if kind in FLOATS:
        return (values / 8).to(kind)
    format = FORMATS[kind]
    choices = [2, 4, 8] if format.scale == E8M0 else [2, 3, 4, 6, 8]
    choices = oracle.encode(torch.tensor(choices, device=device) / 32, format.scale)
    blocks = (*shape[:-1], math.ceil(shape[-1] / format.block))
    generator = torch.Generator(device).manual_seed(seed + 1000)
    scales = choices[torch.randint(len(choices), blocks, generator=generator, device=device)]
    global_scale = to_float32(0.7 + 0.3 * (seed % 5)).item() if kind == "nvfp4" else None
    return Plain(kind, oracle.encode(values, format.a), scales, global_scale)


def exact_operands(m, n, k, pair, device, batch=()):
    a = exact_operand((*batch, m, k), pair[0], device, seed=m)
    return a, exact_operand((*batch, n, k), pair[1], device, seed=m + n + 1)


def with_blocks_of_zeros(shape, format, seed=0):
    """Small values, and 128 columns of zeros under a scale of 1, as some quantizers write them."""
    values = normal(*shape, seed=seed) * (1e-3 if format == "mxfp8" else 1e-6)
    values[..., 32:160] *= 0  # of both signs
    plain = quantize(values, format)
    plain.scales[..., 1:5] = 127
    return plain


def with_global_scales(operand, shape, seed=0):
    """The operand under global scales of this shape, which all differ and use every bit of a float32."""
    scales = normal(*shape, seed=seed + 2000).exp2().to(operand.codes.device)
    return replace(operand, global_scale=scales if scales.numel() != 1 else scales.item())


def as_argument(operand, device=None):
    return operand.tensor(device) if isinstance(operand, Plain) else operand.to(device or operand.device)


def product(a, b, bias=None, alpha=None):
    """C in float64. The factor on the sums is the float32 one, and so are sums under A's row of scales."""
    a, b = (read(x) if isinstance(x, BlockScaledTensor) else x for x in (a, b))
    a_values, a_scale = (a.values(), a.factor()) if isinstance(a, Plain) else (a.double(), to_float32(1.0))
    sums, b_scale = a_values @ b.values().mT, b.factor()
    if a_scale.numel() != 1:
        sums, a_scale = to_float32(sums * a_scale), to_float32(1.0)
    alpha = to_float32(1.0 if alpha is None else alpha).to(sums.device).flatten()
    factor = to_float32(to_float32(a_scale.item() * (b_scale.mT if b_scale.dim() > 1 else b_scale)) * alpha)
    return sums * factor + (0.0 if bias is None else bias.double())


def check_result(result, reference, dtype=torch.bfloat16):
    """C and amax are the roundings of the exact result."""
    c, amax = _check_form(result, reference, dtype)
    accumulated = to_float32(reference)
    assert_identical(c, oracle.round_to(accumulated, dtype))
    assert_identical(amax.double().cpu()[None], torch.tensor([oracle.amax(accumulated)], dtype=torch.float64))


def check_within(bound, result, reference, dtype=torch.float32):
    c, amax = _check_form(result, reference, dtype)
    top = oracle.amax(reference)
    assert abs(amax.item() - top) <= bound * top
    if dtype == torch.float32:
        assert ((c - reference).norm() / reference.norm()).item() <= bound
        assert amax.item() == oracle.amax(c)
    else:
        low, high = (oracle.round_to(reference + sign * bound * top, dtype) for sign in (-1, 1))
        assert_identical(c, c.clamp(low, high).nan_to_num())


def _check_form(result, reference, dtype):
    c, amax = result
    assert (c.dtype, c.shape, c.device) == (dtype, reference.shape, reference.device)
    assert (amax.dtype, amax.shape, amax.device) == (torch.float32, (), reference.device)
    return oracle.read(c), amax


def assert_same_bits(actual, expected):
    """For tensors, block-scaled or not, and tuples of them."""
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
    elif isinstance(expected, BlockScaledTensor):
        read(expected).check(actual)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert_identical(bits(actual).cpu().flatten(), bits(expected).cpu().flatten())


def label(value):
    """A test id for a dtype or a tuple."""
    return "-".join(map(label, value)) if isinstance(value, tuple) else str(value).removeprefix("torch.")
