"""The calls that are checked and timed."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm_amax._api import backward, ops
from gemm_amax._api.activation import Gated, activate
from gemm_amax._api.experts import Experts, routed
from gemm_amax._api.experts.layer import Matrix, Settings
from gemm_amax._api.gemm import gemm, grouped_gemm
from gemm_amax._api.quantize import quantize
from gemm_amax._api.wrappers import gemm_amax_wrapper
from gemm_amax._core.problem import (
    ActivateProblem,
    CombineProblem,
    DequantizeProblem,
    GemmProblem,
    QuantizeProblem,
    ScatterProblem,
)
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax.fp8_gemm import matmul_fp8

# On the error of a row, relative to its norm. The first two are those of docs/numerics.md.
EXACT, FAST, IN_BFLOAT16 = 5e-5, 1e-3, 2.0**-8
MANY = 0  # rows, in place of their number: half as many as N
CPU = torch.device("cpu")


class Setting(NamedTuple):
    device: torch.device
    size: int  # of N and K
    source: torch.device = CPU  # of the operands. Only the CPU's can be trusted, but it is slow.


class Trial(NamedTuple):
    call: Callable[[], Any]
    expected: Tensor
    bound: float
    peer: Callable[[], Any] | None = None  # cuBLAS, on the same sizes in bfloat16
    read: Callable[[Any], Tensor] = lambda result: result


class Case(NamedTuple):
    name: str
    problem_type: type
    build: Callable[[Setting], Trial]


def _normal(source: torch.device, *shape: int) -> Tensor:
    """Its blocks differ in size, so that a scale in the wrong place shows."""
    options: Any = {"generator": torch.Generator(source).manual_seed(sum(shape)), "device": source}
    sizes = torch.randint(-1, 2, (*shape[:-1], shape[-1] // 32, 1), **options).exp2()
    return (torch.randn(*sizes.shape[:-1], 32, **options) * sizes).flatten(-2).bfloat16()


def _new_operand(source: torch.device, kind: str, *shape: int) -> tuple[Any, Tensor]:
    values = _normal(source, *shape)
    return (values, values.float()) if kind == "bfloat16" else (q := quantize(values, kind), q.dequantize())


_kept_operand = functools.cache(_new_operand)


def _operand(source: torch.device, kind: str, *shape: int) -> tuple[Any, Tensor]:
    """And its values. `kind` is a format, or "bfloat16". A GPU has no memory to keep them in."""
    return (_kept_operand if source == CPU else _new_operand)(source, kind, *shape)


def _with_amax(result: tuple[Tensor, Tensor]) -> Tensor:
    c, amax = result
    if amax != c.abs().max():
        raise AssertionError(f"amax is {amax.item()}, and the largest value {c.abs().max().item()}")
    return c


def _product(
    a_kind: str, b_kind: str, rows: int, precision: str, setting: Setting, gate: Gated | None = None
) -> Trial:
    device, size, source = setting
    a_pair, b_pair = _operand(source, a_kind, rows or size // 2, size), _operand(source, b_kind, size, size)
    operands: Any = (*a_pair, *b_pair, _normal(source, size))
    a, x, b, w, bias = (each.to(device) for each in operands)
    call = functools.partial(
        gemm, a, b, bias=bias, out_dtype=torch.float32, precision=precision, activation=gate
    )
    peer = functools.partial(torch.addmm, bias, x.bfloat16(), w.bfloat16().T)
    bound = (FAST if precision == "fast" else EXACT) * (2 if gate else 1)  # a gate multiplies two sums
    return Trial(call, activate(x.double() @ w.double().T + bias, gate), bound, peer, _with_amax)


def _blocks_of_16(setting: Setting) -> Trial:
    """The operator's fp4 with E8M0 scales, which no format has. They are NVFP4's, cut to powers of two."""
    (device, size, source), tensors, values = setting, [], []
    for rows in (size // 2, size):
        q = _operand(source, "nvfp4", rows, size)[0]
        q = BlockScaledTensor.from_plain(q.data, q.scales.view(torch.uint8) & 0x78, "nvfp4").to(device)
        exponents = (q._blocked_scales.view(torch.uint8) >> 3) + (127 - 7)  # from E4M3's bias to E8M0's
        tensors.append((q.data[..., None], exponents.view(1, -1, size // 64, 32, 4, 4)))
        values.append(q.to(source).dequantize().to(device))
    ((a, sfa), (b, sfb)), (x, w) = tensors, values
    return Trial(
        functools.partial(gemm_amax_wrapper, a, b, sfa, sfb, sf_vec_size=16),
        x.double() @ w.double().T,
        EXACT,
        functools.partial(torch.mm, x.bfloat16(), w.bfloat16().T),
        lambda result: _with_amax(result)[..., 0],
    )


def _experts(a_kind: str, b_kind: str, rows: int, precision: str, setting: Setting) -> Trial:
    """The second expert is idle, and the last row unused."""
    (device, size, source), rows = setting, rows or setting.size // 2
    ends = [rows // 4, rows // 4, rows // 2, rows - 1]
    weights = _operand(source, b_kind, len(ends), size // 2 + 64, size)
    operands: Any = (*_operand(source, a_kind, rows, size), *weights)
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


def _gradient(format: str, rows: int, has_groups: bool, setting: Setting) -> Trial:
    """dY·W. Of three experts, the second is idle, and the third starts inside an atom."""
    (device, size, source), rows = setting, rows or setting.size // 2
    shape = (3, size // 2 + 40, size) if has_groups else (size, size)
    operands: Any = (_normal(source, rows, size), *_operand(source, format, *shape))
    grad, b, w = (each.to(device) for each in operands)
    grad, cut = grad[:, : shape[-2]].contiguous(), rows // 3
    ends = torch.tensor([cut, cut, rows], dtype=torch.int32, device=device) if has_groups else None
    pairs = [(grad[:cut], w[0]), (grad[cut:], w[2])] if has_groups else [(grad, w)]
    narrow = [(x, each.bfloat16()) for x, each in pairs]
    return Trial(
        functools.partial(backward.input_gradient, grad, b, ends),
        torch.cat([x.double() @ each.double() for x, each in pairs]),
        IN_BFLOAT16,
        lambda: [x @ each for x, each in narrow],
    )


def _layer(setting: Setting) -> Trial:
    """One token, with two of three experts. Three of its steps may round to bfloat16."""
    device, size, source = setting
    operands: Any = (_normal(CPU, 1, size), *_operand(source, "nvfp4", 3, size, size), torch.tensor([[2, 0]]))
    x, q, w, index = (each.to(device) for each in operands)
    weights, chosen = _normal(CPU, 1, 32)[:, :2].abs().to(device), w[index[0]].double()
    expected = weights.double() @ ((x.double() @ chosen.mT).relu() @ chosen.mT)[:, 0]
    arguments = (x, index, weights, Matrix(q), Matrix(q), Settings("relu"))
    return Trial(lambda: Experts().run(*arguments), expected, 2 * IN_BFLOAT16)


def _routing(setting: Setting) -> Trial:
    """There and back, so each token is only weighted. One choice in eight is of an absent expert."""
    device, size, source = setting
    tokens, experts = size // 4 + 1, 7
    x, weights = (
        _normal(source, tokens, size).float().to(device),
        _normal(source, tokens, 32)[:, :5].abs().contiguous().to(device),
    )
    index = torch.randint(experts + 1, weights.shape, generator=torch.Generator().manual_seed(0)).to(device)

    def call() -> Tensor:
        rows, _, positions = ops.scatter(x, index, experts)
        return ops.combine(rows, positions, weights, torch.float32)

    return Trial(call, x.double() * (weights.double() * (index < experts)).sum(1, keepdim=True), EXACT)


def _activating(setting: Setting) -> Trial:
    """Each row's result, the gradient of its values, and that of its routing weight, side by side."""
    device, size, source = setting
    rows, gate = size // 4 + 1, Gated(alpha=1.702, limit=2.0, up_offset=1.0)
    values, grad, weights = (_normal(source, rows, n).float().to(device) for n in (2 * size, size, 32))
    leaves = values.requires_grad_(), weights[:, :1].requires_grad_()
    _, order = routed.scatter(grad, torch.zeros(rows, 1, dtype=torch.int32, device=device), 1)

    def with_gradients(results: Tensor) -> Tensor:
        return torch.cat([results.detach(), *torch.autograd.grad(results, leaves, grad)], 1)

    return Trial(
        lambda: with_gradients(routed.activate(values, order, leaves[1], gate, torch.float32)),
        with_gradients(activate(values.double(), gate) * leaves[1]),
        EXACT,
    )


def _deepspeed(setting: Setting) -> Trial:
    device, size, source = setting
    weight, x = (
        _normal(source, size, size).to(torch.float8_e4m3fn).to(device),
        _normal(CPU, 5, size).to(device),
    )
    scales = (torch.arange(size * size // 128, device=device) % 3).float().exp2()
    values = (weight.float().view(-1, 128) * scales[:, None]).view(size, size).bfloat16()
    call = functools.partial(matmul_fp8, x, weight, scales, 128)
    return Trial(call, x.double() @ values.double(), IN_BFLOAT16, functools.partial(torch.mm, x, values))


def _quantizing(format: str, setting: Setting) -> Trial:
    device, size, source = setting
    call = functools.partial(quantize, _normal(source, size, size).to(device), format)
    return Trial(call, _operand(source, format, size, size)[1], 0, read=lambda q: q.cpu().dequantize())


def _dequantizing(format: str, setting: Setting) -> Trial:
    device, size, source = setting
    q, values = _operand(source, format, size, size)
    return Trial(q.to(device).dequantize, values, 0)


def _products(what: str, build: Any, *all_options: tuple[str, str, int, str]) -> list[Case]:
    return [
        Case(
            f"{rows or 'many'} {what}, {a} × {b}, {precision}",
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
        ("bfloat16", "nvfp4", 128, "exact"),
        ("mxfp8_e5m2", "mxfp8", 48, "exact"),
        ("mxfp4", "mxfp4", 200, "exact"),
        ("nvfp4", "nvfp4", MANY, "exact"),
        ("mxfp8", "mxfp4", MANY, "exact"),
        ("bfloat16", "fp8_block", 20, "exact"),
        ("bfloat16", "nvfp4", 200, "invariant"),
        ("mxfp8", "mxfp8", 520, "fast"),
        ("fp8_block", "fp8_block", 40, "fast"),
        ("fp8_block", "fp8_block", 520, "fast"),
    ),
    *_products(
        "grouped",
        _experts,
        ("bfloat16", "nvfp4", 12, "exact"),
        ("nvfp4", "nvfp4", 100, "exact"),
        ("nvfp4", "nvfp4", MANY, "exact"),
        ("bfloat16", "mxfp4", MANY, "exact"),
        ("mxfp8", "mxfp4", 500, "fast"),
        ("fp8_block", "fp8_block", 500, "fast"),
    ),
    *_products(
        "gated",
        functools.partial(_product, gate=Gated("relu")),
        ("mxfp8", "mxfp4", 520, "fast"),
        ("fp8_block", "fp8_block", 520, "fast"),
    ),
    *(
        Case(
            f"gradient of {rows or 'many'} {what}, {format}",
            GemmProblem,
            functools.partial(_gradient, format, rows, what == "grouped"),
        )
        for what, format, rows in (
            ("rows", "nvfp4", MANY),
            ("grouped", "mxfp4", MANY),
            ("grouped", "mxfp8", 100),
        )
    ),
    Case("many rows, fp4 in E8M0 blocks of 16", GemmProblem, _blocks_of_16),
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
