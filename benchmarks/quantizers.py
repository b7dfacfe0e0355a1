"""Quantizers, the bytes that they are held to, and the copy that sets their speed limit."""

from typing import Any

import torch

import gemm_amax
from benchmarks.harness import Absent, Contender, WrongResultError
from benchmarks.operands import E8M0_BIAS, NVFP4, Format, encode_e2m1, encode_fp8, to_blocked

COPY = "copy"
TORCHAO = "torchao, compiled"

# Compiled code divides approximately, which moves some values across a tie.
TORCHAO_MISMATCHES = 0.01


class Expected:
    """An ordinary matrix's elements, blocked scales and dequantized values, with MX scales rounded up.

    The checks poison what they have read, so that a result left in reused memory cannot pass.
    """

    def __init__(self, x: torch.Tensor, format: Format, per_row: bool = False) -> None:
        def divide(dividend: torch.Tensor, divisor: float) -> torch.Tensor:
            # Given a Python number, CUDA would multiply by its reciprocal.
            return dividend / torch.tensor(divisor, device=x.device)

        blocks = x.contiguous().float().unflatten(1, (-1, format.block))
        block_amax = blocks.abs().amax(-1)
        ideal = divide(block_amax, format.largest)
        self.format, self.amax = format, block_amax.amax(1, keepdim=True) if per_row else block_amax.max()
        if format == NVFP4:
            limits = torch.finfo(format.scale_dtype)
            self.global_scale = divide(self.amax, limits.max * format.largest)
            ideal = (ideal / self.global_scale).clamp(limits.tiny, limits.max)
            scale_bytes, scales = encode_fp8(ideal, format.scale_dtype)
            factors = self.global_scale.reciprocal() / scales
        else:
            fractions, exponents = ideal.frexp()
            exponents -= (fractions == 0.5).int()
            scale_bytes = (E8M0_BIAS + exponents).to(torch.uint8)
            factors = ((E8M0_BIAS - exponents) << 23).view(torch.float32)
        scaled = (blocks * factors[..., None]).clamp(-format.largest, format.largest).flatten(1)
        self.elements, rounded = (
            encode_e2m1(scaled) if format.is_fp4 else encode_fp8(scaled, format.element_dtype)
        )
        self.values = (rounded.view_as(blocks) / factors[..., None]).flatten(1)
        self.scales = to_blocked(scale_bytes)
        self.bytes_moved = x.nbytes + self.elements.nbytes + scale_bytes.nbytes

    def check(self, elements: torch.Tensor, blocked_scales: torch.Tensor, mismatches: float = 0.0) -> None:
        _require_bytes("elements", elements, self.elements, mismatches)
        _require_bytes("scales", blocked_scales, self.scales, mismatches)


def _require_bytes(what: str, actual: torch.Tensor, expected: torch.Tensor, mismatches: float) -> None:
    actual = actual.view(torch.uint8)
    if actual.numel() != expected.numel():
        raise WrongResultError(f"the {what} have {actual.numel()} bytes, expected {expected.numel()}")
    wrong = int((actual.flatten() != expected.flatten()).count_nonzero())
    actual.fill_(0xFF)
    if wrong > mismatches * expected.numel():
        raise WrongResultError(f"{wrong} of {expected.numel()} bytes of the {what} are wrong")


def ours(x: torch.Tensor, expected: Expected) -> Contender:
    format = expected.format.name.lower()

    def check(q: gemm_amax.BlockScaledTensor) -> None:
        if expected.format == NVFP4 and q.global_scale != expected.global_scale:
            raise WrongResultError(f"the global scale is {q.global_scale}, expected {expected.global_scale}")
        expected.check(q.data, to_blocked(q.scales.view(torch.uint8)))

    return Contender("quantize", lambda: gemm_amax.quantize(x, format, amax=expected.amax), check)


def copy(expected: Expected) -> Contender:
    """Moves as many bytes as a quantizer, so a speed relative to it is a share of the copy rate."""
    source = torch.randint(256, (expected.bytes_moved // 2,), dtype=torch.uint8, device=expected.amax.device)
    target = torch.empty_like(source)
    return Contender(COPY, lambda: target.copy_(source), lambda done: _require_bytes("copy", done, source, 0))


def torchao(x: torch.Tensor, expected: Expected) -> Contender | Absent:
    """The same job under torch.compile, blocked scales included."""
    try:
        from torchao.prototype.mx_formats import config, mx_tensor, nvfp4_tensor, utils
    except ImportError as error:
        return Absent(TORCHAO, str(error))
    format = expected.format

    def to_nvfp4(x: torch.Tensor, amax: torch.Tensor) -> Any:
        global_scale = nvfp4_tensor.per_tensor_amax_to_scale(amax)
        scales, elements = nvfp4_tensor.nvfp4_quantize(x.contiguous(), format.block, global_scale)
        return elements, utils.to_blocked(scales)

    def to_mx(x: torch.Tensor, _: torch.Tensor) -> Any:
        mode = config.ScaleCalculationMode.RCEIL
        scales, elements = mx_tensor.to_mx(x.contiguous(), format.element_dtype, format.block, mode)
        return elements, utils.to_blocked(scales.view(torch.uint8))

    compiled = torch.compile(to_nvfp4 if format == NVFP4 else to_mx, fullgraph=True, dynamic=False)
    return Contender(
        TORCHAO,
        lambda: compiled(x, expected.amax),
        lambda result: expected.check(result[0], result[1], TORCHAO_MISMATCHES),
    )
