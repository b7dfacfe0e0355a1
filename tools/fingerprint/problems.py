"""The grid of problems, all through the public API. A problem's label is what two fingerprints match."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32

import gemm_amax
from gemm_amax import Gated, float8, fp8_gemm, nn

# It makes the inputs, and gives the call with each of them as a keyword.
Problem = Callable[[], partial[Any]]
Problems = Iterator[tuple[str, Problem]]

FORMATS = ("mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4")
# What A is, and B's format.
PAIRS = (
    *((format, format) for format in FORMATS),
    ("mxfp8", "mxfp4"),
    ("mxfp8_e5m2", "mxfp8"),
    *itertools.product((bfloat16, float16), FORMATS),
)
ROWS = (1, 7, 16, 24, 48, 64, 100, 128, 200, 384, 1000, 2048, 8192)
# N and K: Llama 3's 8B and 70B, a shard of each, Qwen3-0.6B, gpt-oss, a head, and two that fill no tile.
WEIGHTS = (
    *((6144, 4096), (28672, 4096), (4096, 14336), (8192, 28672), (768, 4096), (8192, 1024), (1024, 3072)),
    *((5120, 2880), (151936, 2048), (1000, 1056), (136, 160)),
)
# Experts, choices, hidden and intermediate size: Mixtral, Qwen3-30B, gpt-oss, DeepSeek-V3, and a ragged one.
MIXTURES = (
    (8, 2, 4096, 14336),
    (128, 8, 2048, 768),
    (32, 4, 2880, 2880),
    (256, 8, 7168, 2048),
    (5, 2, 416, 96),
)
EPILOGUES: dict[str, dict[str, Any]] = {
    "plain": {},
    "f32": {"out_dtype": float32},
    "f16 alpha": {"out_dtype": float16, "alpha": 0.5},
    "bias alphas": {"bias": True, "alpha": True},
    "gelu bias": {"activation": "gelu", "bias": True},
    "swiglu": {"activation": Gated()},
    "clamped to mxfp8": {"activation": Gated(alpha=1.702, limit=7.0, up_offset=1.0), "out_format": "mxfp8"},
    "relu2 to mxfp4": {"activation": "relu2", "out_format": "mxfp4"},
    "to nvfp4": {"out_format": "nvfp4", "out_amax": 100.0},
}
_E4M3, _E5M2, _E2M1, _E8M0 = (
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float4_e2m1fn_x2,
    torch.float8_e8m0fnu,
)
# The operator's elements, scales and block size, and which of A, B and C are not contiguous along K or N.
OPERANDS = (
    *((_E4M3, _E8M0, 32, turned) for turned in ("", "a", "b", "abc")),
    (_E5M2, _E8M0, 32, "c"),
    *((_E2M1, scale, block, "") for scale, block in ((_E8M0, 32), (_E8M0, 16), (_E4M3, 16))),
)


def _operand(kind: Any, *shape: int) -> Any:
    """`kind` is a format or a dtype."""
    if isinstance(kind, str):
        return gemm_amax.quantize(torch.empty(shape, dtype=bfloat16), kind)
    return torch.empty(shape, dtype=kind)


def _terms(epilogue: str, *bias_shape: int) -> dict[str, Any]:
    tensors = {"bias": _operand(bfloat16, *bias_shape), "alpha": _operand(float32, bias_shape[-1])}
    return {name: tensors[name] if value is True else value for name, value in EPILOGUES[epilogue].items()}


def _gemm(pair: Any, precision: str, epilogue: str, m: int, weight: Any, batch: Any = ()) -> partial[Any]:
    a, b = _operand(pair[0], *batch, m, weight[1]), _operand(pair[1], *batch, *weight)
    return partial(gemm_amax.gemm, a=a, b=b, precision=precision, **_terms(epilogue, weight[0]))


def _grouped_gemm(pair: Any, precision: str, epilogue: str, m: int, mixture: Any) -> partial[Any]:
    experts, choices, k, half = mixture
    a, b = _operand(pair[0], m * choices, k), _operand(pair[1], experts, 2 * half, k)
    offs, terms = _operand(torch.int32, experts), _terms(epilogue, experts, 2 * half)
    return partial(gemm_amax.grouped_gemm, a=a, b=b, offs=offs, precision=precision, **terms)


def _forward(layer: torch.nn.Module, parts: dict[str, Any], **inputs: Tensor) -> partial[Any]:
    """The layer shares the memory of its `parts`, which are keywords only so that it has their names."""
    layer.requires_grad_(False)
    return partial(lambda **_: layer(*inputs.values()), **inputs, **parts)


def _linear(
    pair: Any, dtype: torch.dtype, precision: str, has_bias: bool, m: int, weight: Any
) -> partial[Any]:
    parts = {"weight": _operand(pair[1], *weight), "bias": _operand(dtype, weight[0]) if has_bias else None}
    layer = nn.BlockScaledLinear(**parts, activations=pair[0], precision=precision)
    return _forward(layer, parts, x=_operand(dtype, m, weight[1]))


def _experts(
    pair: Any, dtype: torch.dtype, precision: str, has_bias: bool, m: int, mixture: Any
) -> partial[Any]:
    (experts, choices, hidden, inner), parts = mixture, {}
    for name, n, k in (("gate_up", 2 * inner, hidden), ("down", hidden, inner)):
        parts[name] = _operand(pair[1], experts, n, k)
        parts[f"{name}_bias"] = _operand(dtype, experts, n) if has_bias else None
    layer = nn.BlockScaledExperts(**parts, activations=pair[0], precision=precision)
    index, weights = _operand(torch.int64, m, choices), _operand(float32, m, choices)
    return _forward(layer, parts, x=_operand(dtype, m, hidden), index=index, weights=weights)


def _operator(operands: Any, c_dtype: torch.dtype, tiling: Any, l: int, m: int, weight: Any) -> partial[Any]:
    (element, scale, block, turned), (n, k) = operands, weight

    def matrix(name: str, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
        columns //= 2 if dtype == _E2M1 else 1
        lines, length = (columns, rows) if name in turned else (rows, columns)
        stored = _operand(dtype, l, lines, length + -length % 16)[..., :length]
        return stored.permute(2, 1, 0) if name in turned else stored.permute(1, 2, 0)

    def call(a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor, c: Tensor, amax: Tensor) -> None:
        operator = gemm_amax.GemmAmax(a, b, sfa, sfb, c, amax, float32, tiling[0], tiling[1], block)
        operator.check_support()
        operator.compile()
        operator.execute(a, b, sfa, sfb, c, amax)

    sfa, sfb = (_operand(scale, l, -(-rows // 128), -(-k // block // 4), 32, 4, 4) for rows in (m, n))
    a, b, c = matrix("a", element, m, k), matrix("b", element, n, k), matrix("c", c_dtype, m, n)
    return partial(call, a=a, b=b, sfa=sfa, sfb=sfb, c=c, amax=_operand(float32, 1))


def _quantize(format: str, dtype: torch.dtype, options: Any, turned: bool, shape: Any) -> partial[Any]:
    x = _operand(dtype, *shape[::-1]).t() if turned else _operand(dtype, *shape)
    return partial(gemm_amax.quantize, x=x, format=format, **options)


def _dequantize(format: str, dtype: torch.dtype, shape: Any) -> partial[Any]:
    return partial(lambda x: x.dequantize(dtype), x=_operand(format, *shape))


def _matmul_fp8(dtype: torch.dtype, code: Any, group: int, m: int, weight: Any) -> partial[Any]:
    (n, k), (stored, subnormals) = weight, code
    tensors = {"inp": _operand(dtype, m, k), "weight": _operand(stored, k, n)}
    options = {"quantization_group_size": group, "subnormals": subnormals}
    return partial(fp8_gemm.matmul_fp8, **tensors, scale=_operand(float32, n * k // group), **options)


def _float8(m: int, weight: Any) -> partial[Any]:
    config = float8.Float8LinearConfig.from_recipe_name("mxfp8")
    layer = float8.Float8Linear(weight[1], weight[0], dtype=bfloat16, config=config)

    def call(x: Tensor, grad: Tensor, **parameters: Tensor) -> Any:
        y = layer(x)
        return y, torch.autograd.grad(y, (x, *parameters.values()), grad)

    x, grad = _operand(bfloat16, m, weight[1]).requires_grad_(), _operand(bfloat16, m, weight[0])
    return partial(call, x=x, grad=grad, **dict(layer.named_parameters()))


def _sample(count: int, make: Callable[..., partial[Any]], *axes: Any) -> Problems:
    """At most `count` of the axes' combinations. A hash of the label chooses, so most outlast a new value."""
    named = [[(re.sub(r"torch\.|[' ]", "", str(value)), value) for value in axis] for axis in axes]
    every = {" ".join(word for word, _ in each): each for each in itertools.product(*named)}
    for words in sorted(sorted(every, key=lambda words: hashlib.sha256(words.encode()).digest())[:count]):
        yield f"{make.__name__[1:]} {words}", partial(make, *(value for _, value in every[words]))


def problems() -> Problems:
    precisions, wide, both = ("exact", "fast"), (bfloat16, float16, float32), (False, True)
    yield from _sample(450, _gemm, PAIRS, precisions, list(EPILOGUES)[:4], ROWS, WEIGHTS)
    yield from _sample(260, _gemm, PAIRS, precisions, list(EPILOGUES)[4:], ROWS, WEIGHTS)
    tall = (160, 256, 320, 480, 512, 640)  # where the choice among the tallest tiles is close
    yield from _sample(240, _gemm, PAIRS[:10], precisions, ("plain", "swiglu"), tall, WEIGHTS[:4])
    yield from _sample(20, _gemm, PAIRS, precisions, EPILOGUES, ROWS, WEIGHTS[4:8], [(3,)])
    yield from _sample(260, _grouped_gemm, PAIRS, precisions, EPILOGUES, ROWS, MIXTURES)
    layers = (*PAIRS[:6], *((None, format) for format in FORMATS))
    yield from _sample(300, _linear, layers, wide, precisions, both, ROWS, WEIGHTS)
    yield from _sample(130, _experts, layers, wide, precisions, both, ROWS, MIXTURES)
    untiled, tilings = [(None, None)], [((128, 128), (1, 1)), ((128, 256), (2, 2)), ((256, 256), (2, 1))]
    yield from _sample(40, _operator, OPERANDS, wide, untiled, (1, 2), ROWS, WEIGHTS)
    rows, weights = (16, 48, 128, 400, 2048, 8192), WEIGHTS[:9]  # which suit every layout
    yield from _sample(200, _operator, OPERANDS, (*wide, _E4M3, _E5M2), untiled, (1, 2), rows, weights)
    yield from _sample(40, _operator, OPERANDS[-3:], [_E2M1], untiled, (1, 2), rows, weights)
    yield from _sample(80, _operator, OPERANDS, wide, tilings, [1], rows, weights)
    options = [{}, {"rounding": "floor"}, {"per_row": True}, {"amax": 3.0}]
    yield from _sample(160, _quantize, FORMATS, wide, options, both, [(1, 4096), (104, 1000), (8192, 14336)])
    yield from _sample(24, _dequantize, FORMATS, wide, [(7, 1000), (8192, 4096)])
    codes = [(torch.uint8, False), (torch.uint8, True), (_E4M3, False)]
    yield from _sample(120, _matmul_fp8, wide[:2], codes, (128, 512), ROWS, WEIGHTS[:9])
    yield from _sample(6, _float8, (384, 8192), WEIGHTS[:3])
