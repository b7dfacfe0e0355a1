"""The calls that are checked. Their operands and their right results are made on the CPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm_amax._api import ops
from gemm_amax._api.activation import Gated, activate
from gemm_amax._api.experts import Experts, routed
from gemm_amax._api.experts.layer import Matrix, Settings
from gemm_amax._api.gemm import gemm, grouped_gemm
from gemm_amax._api.quantize import quantize
from gemm_amax._core.activating import ActivateProblem
from gemm_amax._core.problem import (
    CombineProblem,
    DequantizeProblem,
    GemmProblem,
    QuantizeProblem,
    ScatterProblem,
)
from gemm_amax.fp8_gemm import matmul_fp8

# On the error of a row, relative to its norm. The first two are those of docs/numerics.md.
EXACT, FAST, IN_BFLOAT16 = 5e-5, 1e-3, 2.0**-8


class Trial(NamedTuple):
    call: Callable[[], Any]
    expected: Tensor
    bound: float
    peer: Callable[[], Any] | None = None  # cuBLAS, on the same sizes in bfloat16
    read: Callable[[Any], Tensor] = lambda result: result


class Case(NamedTuple):
    name: str
    problem_type: type
    build: Callable[[torch.device, int], Trial]  # for a device and a size of N and K


def _normal(*shape: int) -> Tensor:
    """Its blocks differ in size, so that a scale in the wrong place shows."""
    generator = torch.Generator().manual_seed(sum(shape))
    sizes = torch.randint(-1, 2, (*shape[:-1], shape[-1] // 32, 1), generator=generator).exp2()
    return (torch.randn(*sizes.shape[:-1], 32, generator=generator) * sizes).flatten(-2).bfloat16()


@functools.cache
def _operand(kind: str, *shape: int) -> tuple[Any, Tensor]:
    """And its values. `kind` is a format, or "bfloat16"."""
    values = _normal(*shape)
    return (values, values.float()) if kind == "bfloat16" else (q := quantize(values, kind), q.dequantize())


def _with_amax(result: tuple[Tensor, Tensor]) -> Tensor:
    c, amax = result
    if amax != c.abs().max():
        raise AssertionError(f"amax is {amax.item()}, and the largest value {c.abs().max().item()}")
    return c


def _product(
    a_kind: str,
    b_kind: str,
    rows: int,
    precision: str,
    device: torch.device,
    size: int,
    gate: Gated | None = None,
) -> Trial:
    operands: Any = (*_operand(a_kind, rows, size), *_operand(b_kind, size, size), _normal(size))
    a, x, b, w, bias = (each.to(device) for each in operands)
    call = functools.partial(
        gemm, a, b, bias=bias, out_dtype=torch.float32, precision=precision, activation=gate
    )
    peer = functools.partial(torch.addmm, bias, x.bfloat16(), w.bfloat16().T)
    bound = (FAST if precision == "fast" else EXACT) * (2 if gate else 1)  # a gate multiplies two sums
    return Trial(call, activate(x.double() @ w.double().T + bias, gate), bound, peer, _with_amax)


def _experts(a_kind: str, b_kind: str, rows: int, precision: str, device: torch.device, size: int) -> Trial:
    """The second expert is idle, and the last row unused."""
    ends = [rows // 4, rows // 4, rows // 2, rows - 1]
    operands: Any = (*_operand(a_kind, rows, size), *_operand(b_kind, len(ends), size // 2 + 64, size))
    a, x, b, w = (each.to(device) for each in operands)
    groups = [(expert, slice(*ends)) for expert, ends in enumerate(zip([0, *ends], ends, strict=False))]
    expected = x.new_zeros(rows, w.shape[1], dtype=torch.float64)
    for expert, group in groups:
        expected[group] = x[group].double() @ w[expert].double().T
    offs, x, w = torch.tensor(ends, dtype=torch.int32, device=device), x.bfloat16(), w.bfloat16()
    options: Any = {"activation": Gated("relu"), "out_dtype": torch.float32, "precision": precision}
    return Trial(
        functools.partial(grouped_gemm, a, b, offs, **options),
        activate(expected, Gated("relu")),
        2 * (FAST if precision == "fast" else EXACT),
        lambda: [x[group] @ w[expert].T for expert, group in groups],
        _with_amax,
    )


def _layer(device: torch.device, size: int) -> Trial:
    """One token, with two of three experts. Three of its steps may round to bfloat16."""
    operands: Any = (_normal(1, size), *_operand("nvfp4", 3, size, size), torch.tensor([[2, 0]]))
    x, q, w, index = (each.to(device) for each in operands)
    weights, chosen = _normal(1, 32)[:, :2].abs().to(device), w[index[0]].double()
    expected = weights.double() @ ((x.double() @ chosen.mT).relu() @ chosen.mT)[:, 0]
    arguments = (x, index, weights, Matrix(q), Matrix(q), Settings("relu"))
    return Trial(lambda: Experts().run(*arguments), expected, 2 * IN_BFLOAT16)


def _routing(device: torch.device, size: int) -> Trial:
    """There and back, so each token is only weighted. One choice in eight is of an absent expert."""
    tokens, experts = size // 4 + 1, 7
    x, weights = (
        _normal(tokens, size).float().to(device),
        _normal(tokens, 32)[:, :5].abs().contiguous().to(device),
    )
    index = torch.randint(experts + 1, weights.shape, generator=torch.Generator().manual_seed(0)).to(device)

    def call() -> Tensor:
        rows, _, positions = ops.scatter(x, index, experts)
        return ops.combine(rows, positions, weights, torch.float32)

    return Trial(call, x.double() * (weights.double() * (index < experts)).sum(1, keepdim=True), EXACT)


def _activating(device: torch.device, size: int) -> Trial:
    """Each row's result, the gradient of its values, and that of its routing weight, side by side."""
    rows, gate = size // 4 + 1, Gated(alpha=1.702, limit=2.0, up_offset=1.0)
    values, grad, weights = (_normal(rows, n).float().to(device) for n in (2 * size, size, 32))
    leaves = values.requires_grad_(), weights[:, :1].requires_grad_()
    _, order = routed.scatter(grad, torch.zeros(rows, 1, dtype=torch.int32, device=device), 1)

    def with_gradients(results: Tensor) -> Tensor:
        return torch.cat([results.detach(), *torch.autograd.grad(results, leaves, grad)], 1)

    return Trial(
        lambda: with_gradients(routed.activate(values, order, leaves[1], gate, torch.float32)),
        with_gradients(activate(values.double(), gate) * leaves[1]),
        EXACT,
    )


def _deepspeed(device: torch.device, size: int) -> Trial:
    weight, x = _normal(size, size).to(torch.float8_e4m3fn).to(device), _normal(5, size).to(device)
    scales = (torch.arange(size * size // 128, device=device) % 3).float().exp2()
    values = (weight.float().view(-1, 128) * scales[:, None]).view(size, size).bfloat16()
    call = functools.partial(matmul_fp8, x, weight, scales, 128)
    return Trial(call, x.double() @ values.double(), IN_BFLOAT16, functools.partial(torch.mm, x, values))


def _quantizing(format: str, device: torch.device, size: int) -> Trial:
    call = functools.partial(quantize, _normal(size, size).to(device), format)
    return Trial(call, _operand(format, size, size)[1], 0, read=lambda q: q.cpu().dequantize())


def _dequantizing(format: str, device: torch.device, size: int) -> Trial:
    q, values = _operand(format, size, size)
    return Trial(q.to(device).dequantize, values, 0)


def _products(what: str, build: Any, *all_options: tuple[str, str, int, str]) -> list[Case]:
    return [
        Case(
            f"{rows} {what}, {a} × {b}, {precision}",
            GemmProblem,
            functools.partial(build, a, b, rows, precision),
        )
        for a, b, rows, precision in all_options
    ]


CASES = [
    *_products(
        "rows",
        _product,
        ("bfloat16", "nvfp4", 3, "exact"),
        ("mxfp8", "mxfp4", 20, "exact"),
        ("nvfp4", "nvfp4", 100, "exact"),
        ("bfloat16", "fp8_block", 20, "exact"),
        ("bfloat16", "nvfp4", 200, "invariant"),
        ("mxfp8", "mxfp8", 520, "fast"),
        ("fp8_block", "fp8_block", 520, "fast"),
    ),
    *_products(
        "grouped",
        _experts,
        ("bfloat16", "nvfp4", 12, "exact"),
        ("mxfp8", "mxfp4", 500, "fast"),
        ("fp8_block", "fp8_block", 500, "fast"),
    ),
    *_products(
        "gated",
        functools.partial(_product, gate=Gated("relu")),
        ("mxfp8", "mxfp4", 520, "fast"),
        ("fp8_block", "fp8_block", 520, "fast"),
    ),
    Case("a layer of experts, 1 token", GemmProblem, _layer),
    *(Case("5 of 7 experts", problem_type, _routing) for problem_type in (ScatterProblem, CombineProblem)),
    Case("a gate, forward and backward", ActivateProblem, _activating),
    Case("matmul_fp8, 5 rows", GemmProblem, _deepspeed),
    *(Case(format, QuantizeProblem, functools.partial(_quantizing, format)) for format in ("mxfp8", "nvfp4")),
    *(
        Case(format, DequantizeProblem, functools.partial(_dequantizing, format))
        for format in ("mxfp8", "nvfp4")
    ),
]
