"""The oracle for "fp8_block", operands whose scales are no powers of two, and a check of any product."""

import math

import torch
import torch.nn.functional as F

import gemm_amax
from gemm_amax import BlockScaledTensor, gemm, grouped_gemm
from tests.support import oracle
from tests.support.activations import activated
from tests.support.cases import BOUND, bits
from tests.support.oracle import E4M3
from tests.support.quantized import FAST_BOUND, no_parameter, normal, to_float32

FORMAT = "fp8_block"


def quantize(x, rows_per_scale=1):
    """The elements' values and the scales that finite values must give, both in float64."""
    x, (rows, k) = x.cpu().double(), x.shape[-2:]
    blocks = F.pad(x, (0, -k % 128, 0, -rows % rows_per_scale)).unflatten(-1, (math.ceil(k / 128), 128))
    largest = blocks.unflatten(-3, (-1, rows_per_scale)).abs().amax((-1, -3))
    scales = to_float32(largest / 448).clamp(min=2.0**-126).repeat_interleave(rows_per_scale, -2)
    scaled = to_float32(blocks * to_float32(1 / scales)[..., None]).flatten(-2)
    return oracle.round_to(scaled[..., :rows, :k], E4M3), scales[..., :rows, :]


def values(q):
    if not isinstance(q, BlockScaledTensor):
        return q.double()
    q = no_parameter(q)
    scales = q.scales.double().repeat_interleave(128, -1)[..., : q.shape[-1]]
    return oracle.decode(bits(q.data), E4M3) * scales * (1 if q.global_scale is None else q.global_scale)


def operand(shape, device, rows_per_scale=1, seed=0, interleaved=False):
    """Rows share scales from the start of each matrix, or every other row does if they are `interleaved`."""
    *leading, rows, k = shape
    elements = normal(*shape, seed=seed).mul(100).clamp(-448, 448).to(E4M3)
    scales = normal(*leading, rows + 1, math.ceil(k / 128), seed=seed + 1).exp2() / 300
    row = torch.arange(rows)
    owner = row // (2 * rows_per_scale) * 2 + row % 2 if interleaved else row // rows_per_scale
    return BlockScaledTensor.from_plain(elements.to(device), scales[..., owner, :].to(device), FORMAT)


def tokens(shape, kind, device):
    """`kind` is the format, or a dtype."""
    return operand(shape, device, seed=7) if kind == FORMAT else normal(*shape, seed=7).to(device, kind)


def check_the_range_of_scales(m, kind, device):
    """Each row of A meets one block of K. Along a row of B the scales leap, and a few are negative."""
    powers = torch.tensor([[-90, 40, 0], [40, -90, 0], [-13, -12, 70], [0, 0, 0]]).repeat(34, 1)
    b, a = operand((136, 300), device), tokens((m, 300), torch.float32, device)
    scales = b.scales * (2.0**powers * normal(136, 3).sign()).to(device)
    scales[3::4, 1] = 0
    b = BlockScaledTensor.from_plain(b.data, scales, FORMAT)
    a = a * (torch.arange(300) // 128 == torch.arange(m)[:, None] % 3).to(device)
    a = gemm_amax.quantize(a, FORMAT) if kind == FORMAT else a.to(kind)
    c, _ = gemm(a, b, out_dtype=torch.float32)
    limit = BOUND * (values(a).abs() @ values(b).abs().T) + 2.0**-110
    assert ((c - values(a) @ values(b).T).abs() <= limit).all()


def check_product(a, b, ends=None, *, bias=None, alpha=None, activation=None, precision="exact", **options):
    """Within numerics.md's bound of float64, beside what rounding C costs."""
    left, right = values(a), values(b)
    scale = 1.0 if alpha is None else alpha
    options = {"out_dtype": torch.float32, "precision": precision, "activation": activation, **options}
    if ends is None:
        c, amax = gemm(a, b, bias=bias, alpha=alpha, **options)
        reference = left @ right.mT * scale + (0 if bias is None else bias)
    else:
        offs = torch.tensor(ends, dtype=torch.int32, device=b.device)
        c, amax = grouped_gemm(a, b, offs, bias=bias, alpha=alpha, **options)
        reference = left.new_zeros(len(left), right.shape[1])
        for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            own = 0 if bias is None else bias[expert]
            reference[start:end] = left[start:end] @ right[expert].T * scale + own
    reference = activated(reference, activation)
    bound = (FAST_BOUND if precision == "fast" else BOUND) * (2 if activation else 1)
    if isinstance(c, BlockScaledTensor):
        got, rounding = c.dequantize().double(), 0.15 if "fp4" in c.format else 0.04
    else:
        got, rounding = c.double(), torch.finfo(c.dtype).eps / 2
    assert got.shape == reference.shape
    assert (got - reference).norm() <= (bound + rounding) * reference.norm()
    assert (got - reference).abs().max() <= 4 * (bound + rounding) * reference.abs().max()
    assert abs(amax.item() / reference.abs().max().item() - 1) <= 2 * bound
    return c
