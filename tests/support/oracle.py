"""The operator in float64, from the definitions of the formats alone.

It shares no code with the library and uses none of torch's narrow casts. Work stays on the tensors' device.
"""

import math
from functools import cache

import torch

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
E2M1 = torch.float4_e2m1fn_x2
E8M0 = torch.float8_e8m0fnu


def _minifloat(exponent_bits, mantissa_bits, specials=()):
    """The value of every code. `specials` replace the highest magnitudes."""
    bias = 2 ** (exponent_bits - 1) - 1
    steps = 2**mantissa_bits
    magnitudes = [
        math.ldexp((exponent > 0) + mantissa / steps, max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(steps)
    ]
    magnitudes[len(magnitudes) - len(specials) :] = specials
    return magnitudes + [-value for value in magnitudes]


VALUES = {
    E2M1: _minifloat(2, 1),
    E4M3: _minifloat(4, 3, [math.nan]),
    E5M2: _minifloat(5, 2, [math.inf, math.nan, math.nan, math.nan]),
    E8M0: [math.ldexp(1.0, byte - 127) for byte in range(255)] + [math.nan],
}

# Mantissa bits, exponent of the smallest normal number, largest finite value.
PRECISION = {
    torch.float32: (23, -126, (2 - 2.0**-23) * 2.0**127),
    torch.bfloat16: (7, -126, (2 - 2.0**-7) * 2.0**127),
    torch.float16: (10, -14, 65504.0),
    E4M3: (3, -6, 448.0),
    E5M2: (2, -14, 57344.0),
    E2M1: (1, 0, 6.0),
}


@cache
def _table(dtype, device):
    return torch.tensor(VALUES[dtype], dtype=torch.float64, device=device)


def element_type(dtype):
    return E2M1 if dtype == torch.uint8 else dtype


def scale_type(dtype):
    return E8M0 if dtype in (torch.uint8, torch.int8) else dtype


def decode(codes, dtype):
    return _table(dtype, codes.device)[codes.long()]


def encode(values, dtype):
    """The codes of values that `dtype` holds exactly."""
    table = _table(dtype, values.device)
    sign_bit = 0 if dtype == E8M0 else len(table) // 2
    magnitudes = table[: sign_bit or None].nan_to_num(nan=math.inf, posinf=math.inf)
    codes = torch.searchsorted(magnitudes, values.double().abs().contiguous()) + sign_bit * (values < 0)
    codes = torch.where(values.isnan(), 0xFF, codes).to(torch.uint8)
    if not identical(decode(codes, dtype), values).all():
        raise ValueError(f"{dtype} does not hold these values")
    return codes


def identical(x, y):
    return (x == y) | (x.isnan() & y.isnan())


def read(tensor):
    """An operand or a C as float64 (rows, columns, L), with packed fp4 unpacked."""
    dtype = element_type(tensor.dtype)
    if dtype not in VALUES:
        return tensor.double()
    codes = tensor.view(torch.uint8)
    if dtype == E2M1:
        codes = torch.stack([codes & 0xF, codes >> 4], dim=2).flatten(1, 2)
    return decode(codes, dtype)


def scale_offsets(rows, blocks, device):
    """Where scale (r, j) of one batch lies in the blocked layout."""
    r = torch.arange(rows, device=device)[:, None]
    j = torch.arange(blocks, device=device)[None, :]
    atom = (r // 128) * math.ceil(blocks / 4) + j // 4
    return atom * 512 + (r % 32) * 16 + (r % 128 // 32) * 4 + j % 4


def scale_bytes(scales):
    """A scale tensor in either form, as a uint8 view of shape (L, bytes)."""
    raw = scales.view(torch.uint8)
    contiguous_form = raw.shape[3:] == (32, 4, 4)
    return (raw if contiguous_form else raw.permute(5, 2, 4, 0, 1, 3)).flatten(1)


def dequantize(operand, scales, sf_vec_size):
    """Each element times its scale, as float64 (L, rows, K)."""
    elements = read(operand).permute(2, 0, 1)
    _, rows, k = elements.shape
    offsets = scale_offsets(rows, math.ceil(k / sf_vec_size), operand.device)
    plain = decode(scale_bytes(scales)[:, offsets], scale_type(scales.dtype))
    return elements * plain.repeat_interleave(sf_vec_size, dim=2)[:, :, :k]


def gemm(a, b, sfa, sfb, sf_vec_size):
    """C before any rounding, as float64 (M, N, L)."""
    return (dequantize(a, sfa, sf_vec_size) @ dequantize(b, sfb, sf_vec_size).mT).permute(1, 2, 0)


def amax(values):
    return values.abs().max().item() if values.numel() else 0.0


def round_to(values, dtype):
    """Round float64 values to nearest even. fp8 and fp4 saturate, and fp4, which has no NaN, gives +6."""
    dtype = element_type(dtype)
    mantissa_bits, min_exponent, largest = PRECISION[dtype]
    biased_exponent = ((values.view(torch.int64) >> 52) & 0x7FF).clamp(min=min_exponent + 1023)
    spacing = ((biased_exponent - mantissa_bits) << 52).view(torch.float64)
    rounded = (values / spacing).round() * spacing
    if dtype == E2M1:
        return rounded.clamp(-largest, largest).nan_to_num(nan=largest)
    if dtype in (E4M3, E5M2):
        return rounded.clamp(-largest, largest)
    return torch.where(rounded.abs() > largest, rounded * math.inf, rounded)
