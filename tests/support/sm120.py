"""Checks of the kernel for SM120's tensor cores: for that GPU, for Hopper, and for the interpreter as either.

Operands are built and results compared on the CPU, so that a sanitizer sees little but the kernel.
"""

import contextlib
import itertools

import torch

from gemm_amax import GemmAmax, _routes, gemm, grouped_gemm, quantize, stack
from gemm_amax._core.problem import GemmProblem
from gemm_amax._routes import sm120
from gemm_amax.nn import BlockScaledExperts
from tests.support import quantized
from tests.support.activations import GPT_OSS, activated
from tests.support.cases import Case, copy_to
from tests.support.oracle import E2M1, E4M3, E5M2
from tests.support.quantized import check_result, exact_operand, normal, product, with_global_scales

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
NVFP4, MXFP4, MIXED = ("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), ("mxfp8", "mxfp4")

# Each K ends inside an atom of NaN scales, and each case laps its kernel's stages on one SM.
OPERATOR_CASES = [
    Case(133, 136, 352, 1, "nvfp4", c_dtype=BF16),
    Case(131, 16, 144, 2, "e4m3_e5m2", c_dtype=E4M3, padded=True),
    Case(5, 160, 288, 1, "mxfp4", c_dtype=E2M1),
    Case(20, 131, 416, 1, "mxfp4_block16", c_major="m"),
    Case(9, 132, 176, 1, "mxfp8", atom_view=False),
    Case(144, 5, 208, 1, "mxfp8_e5m2", c_dtype=E5M2, c_major="m"),
    Case(17, 24, 80, 3, "e5m2_e4m3", c_dtype=F16),
]
# The kinds of a and b, and the type of C.
GROUPED_CASES = [
    (NVFP4, BF16),
    (MIXED, F32),
    (MXFP4, F16),
    (("mxfp8_e5m2", "mxfp8"), E4M3),
]


@contextlib.contextmanager
def forced(arch):
    """The kernel takes every product that it can. On another GPU it emulates its MMA.

    It yields a list of the candidates that it has offered.
    """
    offered = []

    def change(kind, usual):
        own = list(sm120.candidates(kind, emulates=not arch.startswith("sm_12")))
        offered.extend(own)
        return [] if kind.a.rounded_to or (kind.groups and kind.groups.choices) else own or usual

    with _routes.replaced(arch, GemmProblem, change):
        yield offered


def check_operator(case, device):
    problem = case.build("cpu")
    tensors = [copy_to(tensor, device) for tensor in problem.tensors]
    GemmAmax(*tensors, sf_vec_size=problem.format.block)(*tensors)
    problem.c, problem.amax = (copy_to(tensor, "cpu") for tensor in tensors[4:])
    problem.check()


def check_gemm(pair, m, n, k, device, dtype=BF16, batch=()):
    """With every term of the epilogue."""
    a, b = quantized.exact_operands(m, n, k, pair, "cpu", batch)
    a, b = with_global_scales(a, (*batch, m, 1)), with_global_scales(b, (*batch, n, 1), seed=1)
    bias, alpha = normal(n, seed=1).bfloat16(), normal(n, seed=2)
    terms = {"bias": bias.to(device), "alpha": alpha.to(device)}
    c, amax = gemm(a.tensor(device), b.tensor(device), **terms, out_dtype=dtype)
    check_result((c.cpu(), amax.cpu()), product(a, b, bias, alpha), dtype)


def grouped(pair, ends, rows, n, k, device):
    """A call that takes further options, and its C in float64. Each expert has a global scale and a bias."""
    a, b = exact_operand((rows, k), pair[0], "cpu"), exact_operand((len(ends), n, k), pair[1], "cpu", seed=1)
    b, bias = with_global_scales(b, (len(ends), 1, 1)), normal(len(ends), n, seed=2)
    of_each, expected = product(a, b, bias[:, None]), torch.zeros(rows, n, dtype=torch.float64)
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        expected[start:end] = of_each[expert, start:end]
    operands = (a.tensor(device), b.tensor(device), torch.tensor(ends, dtype=torch.int32, device=device))

    def call(**options):
        return tuple(each.to("cpu") for each in grouped_gemm(*operands, bias=bias.to(device), **options))

    return call, expected


def check_groups(pair, dtype, device, k=160):
    """Groups and experts start inside atoms. One is empty, one has two tiles, and two rows are unused."""
    call, expected = grouped(pair, [3, 3, 133], 135, 72, k, device)
    check_result(call(out_dtype=dtype), expected, dtype)


def check_quantized_output(pair, format, activation, device):
    call, expected = grouped(pair, [14, 19], 20, 192, 64, device)
    wide, amax = result = call(activation=activation, out_dtype=F32)
    quantized.check_within(1e-6, result, activated(expected, activation))
    bound = amax.to(device) if format == "nvfp4" else None
    c, again = call(activation=activation, out_format=format, out_amax=bound)
    quantized.quantize(wide, format).check(c)
    assert again == amax


def check_experts(format, activations, tokens, device):
    """The oracle rounds where the layer does, but a float32 that is off by a bit can round the other way."""
    shapes, x = [(128, 96), (96, 64)], normal(tokens, 96, seed=7).bfloat16().float()
    matrices = [stack([quantize(normal(*each, seed=e) / 4, format) for e in range(3)]) for each in shapes]
    weights, index = normal(tokens, 3, seed=8).softmax(-1).topk(2)

    def linear(values, matrix):
        rounded = quantized.quantize_rows(values.float(), activations).dequantize()
        return rounded @ quantized.read(matrix).dequantize().mT

    of_each = linear(activated(linear(x, matrices[0]), GPT_OSS), matrices[1])
    expected = (of_each[index, torch.arange(tokens)[:, None]] * weights[..., None]).sum(1)
    layer = BlockScaledExperts(*matrices, activation=GPT_OSS, activations=activations).to(device)
    with torch.no_grad():
        y = layer(*(each.to(device) for each in (x, index, weights))).cpu()
    assert (y - expected).norm() <= 1e-3 * expected.norm()
