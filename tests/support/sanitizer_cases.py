"""Ragged problems for compute-sanitizer to watch: `python -m tests.support.sanitizer_cases`.

Operands are built and results checked on the CPU, so the GPU runs little but the library's kernels.
"""

import functools
import itertools
from unittest import mock

import torch

from gemm_amax import GemmAmax, GemmAmaxSm90, capabilities, gemm, gemm_amax_wrapper, grouped_gemm, quantize
from gemm_amax._routes import grouped
from gemm_amax.fp8_gemm import matmul_fp8
from gemm_amax.nn import BlockScaledLinear
from gemm_amax_kernels.config.wide import TILE_TOKENS
from tests.api import test_grouped
from tests.api.test_activation import BOUND as ACTIVATION_BOUND
from tests.kernels import test_fused
from tests.nn import test_experts as test_nn_experts
from tests.support import (
    activated_rows,
    both_ways,
    few_rows,
    fp8_block,
    quantized,
    sm120,
    trained_experts,
    transposed,
)
from tests.support.activations import GPT_OSS, activated
from tests.support.calls import (
    choosing_experts,
    hoppers_grouped_kernels,
    native_class,
    on_the_scaled_kernel,
    on_the_wide_kernel,
    only_route,
    preferring,
)
from tests.support.cases import BOUND, Case, assert_identical, copy_to
from tests.support.oracle import E2M1, E4M3, E5M2
from tests.test_fp8_gemm import check_exact, exact_arguments

CASES = [
    Case(261, 276, 208, 2),
    Case(272, 144, 75, 2, majors="mn", c_dtype=torch.bfloat16, c_major="m"),
    Case(144, 261, 48, 1, "mxfp8_e5m2", majors="mk", c_dtype=E5M2, c_major="m"),
    Case(133, 272, 80, 1, "e4m3_e5m2", majors="kn", c_dtype=E4M3),
    Case(144, 272, 130, 1, "e5m2_e4m3", majors="mn", c_dtype=torch.float16),
    Case(261, 288, 96, 2, "mxfp4", c_dtype=E2M1),
    Case(132, 259, 160, 1, "mxfp4_block16", c_major="m"),
    Case(133, 264, 608, 1, "nvfp4", c_dtype=torch.bfloat16),  # wraps around the pipeline's stages
    Case(1, 4, 32, 1, "nvfp4"),
    Case(5, 8, 32, 150, "mxfp4", c_dtype=torch.bfloat16),  # more tiles than multiprocessors
    Case(5, 8, 16, 150, c_dtype=torch.float16),
    Case(5, 8, 0),
]
CONFIGS = list(itertools.product([(128, 128), (128, 256)], [(1, 1), (2, 1), (1, 2)]))

# Format, shape, type, and whether the last two dimensions are stored transposed.
QUANTIZE_CASES = [
    ("mxfp8", (133, 208), torch.bfloat16, False),
    ("mxfp8", (136, 75), torch.bfloat16, True),
    ("mxfp8_e5m2", (2, 5, 33), torch.float32, False),
    ("mxfp4", (261, 77), torch.float16, False),
    ("mxfp4", (2, 131, 290), torch.float32, True),
    ("nvfp4", (130, 464), torch.bfloat16, False),
    ("nvfp4", (264, 144), torch.float16, True),
    ("nvfp4", (1,), torch.float32, False),
]
# M, N, K, the kinds of a and b, batches, and the type of C.
GEMM_CASES = [
    (1, 133, 4130, ("nvfp4", "nvfp4"), (), torch.bfloat16),  # few tiles and a long K, which is split
    (9, 261, 1190, ("mxfp8", "mxfp8_e5m2"), (), E4M3),
    (33, 40, 352, ("mxfp4", "mxfp4"), (3,), torch.float32),
    (7, 129, 1042, (torch.bfloat16, "mxfp4"), (), torch.float16),
    (129, 21, 464, (torch.float16, "nvfp4"), (), torch.bfloat16),
    (1100, 133, 70, ("nvfp4", "nvfp4"), (), torch.bfloat16),
    (1100, 40, 75, (torch.bfloat16, "mxfp8"), (), torch.float32),
    (1100, 21, 130, (torch.float16, "mxfp4"), (), E5M2),
    (5, 9, 0, ("mxfp8", "mxfp8"), (), torch.float32),
]
# For each token tile. The last has so many tiles that K is not split, and laps the stages.
IN_PLACE_CASES = [
    (3, 133, 4130, (torch.bfloat16, "nvfp4"), (), torch.bfloat16),
    (9, 21, 1190, (torch.bfloat16, "mxfp4"), (2,), torch.float32),
    (19, 8, 1400, (torch.bfloat16, "mxfp8"), (130,), torch.bfloat16),
]
# An exact product and a fast one for each token tile. Each has four patches.
WIDE_CASES = [
    (
        (133, 261, 710, (torch.bfloat16, "nvfp4"), (), torch.bfloat16),
        (133, 264, 1350, ("mxfp8", "mxfp4"), (), torch.float32),
    ),
    (
        (163, 133, 330, ("mxfp8_e5m2", "mxfp8"), (2,), torch.float32),
        (163, 21, 544, ("mxfp4", "mxfp4"), (2,), torch.bfloat16),
    ),
    (
        (211, 259, 352, ("nvfp4", "nvfp4"), (), E4M3),
        (211, 259, 710, ("mxfp8", "mxfp8"), (), torch.float16),
    ),
    (
        (261, 257, 464, (torch.bfloat16, "mxfp4"), (), torch.float16),
        (261, 257, 650, ("mxfp8", "mxfp4"), (), torch.bfloat16),
    ),
]
# Rows, K, the input's type, and the formats of the weight and of the activations.
LAYER_CASES = [
    (3, 2090, torch.bfloat16, "nvfp4", "nvfp4"),
    (2, 33000, torch.float32, "mxfp4", "mxfp8"),  # a row that outgrows the registers of its CTA
    (133, 96, torch.float16, "mxfp8", "mxfp8"),
]
# M, N, K, the kinds of a and b, the activation, and the format of C.
OUTPUT_CASES = [
    (3, 266, 1190, (torch.bfloat16, "mxfp4"), GPT_OSS, "mxfp8"),
    (133, 75, 130, ("nvfp4", "nvfp4"), "relu2", "nvfp4"),
]
# T, N, K, the kinds of a and b, the ends as given, and as they are clamped if that differs.
GROUPED_CASES = [
    (163, 133, 330, (torch.bfloat16, "mxfp4"), [3, 3, 143, 144, 161], None),  # two rows are unused
    (4, 256, 2090, ("nvfp4", "nvfp4"), [0, 1, 1, 2, 3, 3, 4], None),
    (700, 40, 96, ("mxfp8", "mxfp4"), [0, 700], None),
    (37, 21, 75, ("mxfp8", "mxfp8"), [-4, 9, 5, 2**31 - 1], [0, 9, 9, 37]),
]
# Tokens, how many experts each chooses, and the formats of the weights and of the activations.
EXPERTS_CASES = [(1, 3, "nvfp4", None), (37, 2, "mxfp4", "mxfp8"), (70, 2, "mxfp8", None)]
# The route, its tile, the kind of a, M, and how many rows of b share a scale.
FP8_BLOCK_CASES = [
    ("scaled", 256, "fp8_block", 133, 128),
    ("scaled", 64, "fp8_block", 133, 1),
    ("scaled", 160, "fp8_block", 133, 128),
    ("scaled", 192, "fp8_block", 133, 1),
    ("narrow fp8_block", 64, "fp8_block", 69, 128),
    ("fused scaled", 128, "fp8_block", 133, 128),
    ("grouped scaled", 256, "fp8_block", 163, 128),
    ("gemv", (8, 16), torch.bfloat16, 3, 128),
    ("narrow", 64, "fp8_block", 69, 128),
    ("narrow in place", 16, torch.bfloat16, 9, 128),
    ("grouped narrow", 32, "fp8_block", 69, 128),
    ("wide", 208, torch.bfloat16, 211, 128),
]
# M, N, K, the group size, and the types of the input and the weight.
FP8_CASES = [
    (1, 144, 4130, 16, torch.bfloat16, torch.uint8),  # K is split
    (9, 256, 1400, 128, torch.bfloat16, E4M3),  # groups divide a row
    (17, 272, 1190, 80, torch.float16, torch.uint8),  # groups straddle rows
    (33, 16, 75, 48, torch.bfloat16, E4M3),  # groups span several rows
    (70, 400, 129, 400, torch.float16, E4M3),
    (261, 144, 136, 128, torch.bfloat16, torch.uint8),
    (5, 48, 1, 48, torch.bfloat16, torch.uint8),
]


def run_operators():
    for index, (case, (tile, cluster)) in enumerate(zip(CASES, itertools.cycle(CONFIGS))):
        print(case, tile, cluster, flush=True)
        problem = case.build("cpu")
        tensors = [copy_to(tensor, "cuda") for tensor in problem.tensors]
        options = {"mma_tiler_mn": tile, "cluster_shape_mn": cluster, "sf_vec_size": problem.format.block}
        GemmAmax(*tensors, **options, dlpack=False if index % 2 else None)(*tensors)
        problem.c, problem.amax = (copy_to(tensor, "cpu") for tensor in tensors[4:])
        problem.check()

    # The wrapper also sets up amax, and its C has no guard bytes behind it.
    problem = CASES[0].build("cpu")
    result = gemm_amax_wrapper(*(copy_to(tensor, "cuda") for tensor in problem.inputs))
    problem.check_result(*(copy_to(tensor, "cpu") for tensor in result))


def run_quantizers():
    for format, shape, dtype, is_transposed in QUANTIZE_CASES:
        print("quantize", format, shape, dtype, is_transposed, flush=True)
        x = quantized.varied(*shape, dtype=dtype)
        q = quantize(copy_to(x.mT.contiguous().mT if is_transposed else x, "cuda"), format)
        expected = quantized.quantize(x, format)
        expected.check(q.to("cpu"))
        assert_identical(q.dequantize(dtype).cpu().double(), expected.dequantize(dtype))
        if format == "nvfp4":
            q = quantize(copy_to(x.mT.contiguous().mT if is_transposed else x, "cuda"), format, per_row=True)
            expected = quantized.quantize_rows(x, format)
            expected.check(q.to("cpu"))
            assert_identical(q.dequantize(dtype).cpu().double(), expected.dequantize(dtype))


def run_gemms(cases, precision, check):
    for m, n, k, pair, batch, dtype in cases:
        print("gemm", m, n, k, pair, batch, dtype, precision, flush=True)
        a, b = quantized.exact_operands(m, n, k, pair, "cpu", batch)
        bias, alpha = quantized.normal(n, seed=1).bfloat16(), quantized.normal(n, seed=2)
        operands = (quantized.as_argument(operand, "cuda") for operand in (a, b))
        c, amax = gemm(*operands, bias=bias.cuda(), alpha=alpha.cuda(), out_dtype=dtype, precision=precision)
        check((c.cpu(), amax.cpu()), quantized.product(a, b, bias, alpha), dtype)


def run_layers():
    for m, k, dtype, format, activations in LAYER_CASES:
        print("layer", m, k, dtype, format, activations, flush=True)
        x, weight = quantized.varied(m, k, dtype=dtype), quantized.exact_operand((21, k), format, "cpu")
        y = BlockScaledLinear(weight.tensor("cuda"), activations=activations)(copy_to(x, "cuda")).cpu()
        expected = quantized.product(quantized.quantize_rows(x, activations), weight)
        assert (y - expected).norm() <= (BOUND + torch.finfo(dtype).eps) * expected.norm()


def run_outputs():
    for m, n, k, pair, activation, format in OUTPUT_CASES:
        print("gemm", m, n, k, pair, activation, format, flush=True)
        a, b = quantized.exact_operands(m, n, k, pair, "cpu")
        operands = [quantized.as_argument(operand, "cuda") for operand in (a, b)]
        wide, amax = gemm(*operands, activation=activation, out_dtype=torch.float32)
        expected = activated(quantized.product(a, b), activation)
        quantized.check_within(ACTIVATION_BOUND, (wide.cpu(), amax.cpu()), expected)
        c, _ = gemm(*operands, activation=activation, out_format=format, out_amax=amax)
        quantized.quantize(wide, format).check(c.to("cpu"))


def run_groups(cases=GROUPED_CASES):
    for t, n, k, pair, ends, clamped in cases:
        print("grouped_gemm", t, n, k, pair, ends, flush=True)
        a = quantized.exact_operand((t, k), pair[0], "cpu")
        b = quantized.exact_operand((len(ends), n, k), pair[1], "cpu", seed=1)
        operands = (quantized.as_argument(operand, "cuda") for operand in (a, b))
        c, amax = grouped_gemm(*operands, torch.tensor(ends, dtype=torch.int32, device="cuda"))
        quantized.check_result((c.cpu(), amax.cpu()), test_grouped.reference(a, b, clamped or ends))


@mock.patch.object(grouped, "FEW_WAVES", 0)
def run_grouped_kernels():
    for route, tile, pair in hoppers_grouped_kernels():
        print(route, tile, pair, flush=True)
        a, b, ends = test_grouped.operands([3, 0, 2 * tile + 1, 1], "cpu", pair, n=192, k=1190, unused=2)
        operands = [quantized.as_argument(operand, "cuda") for operand in (a, b)]
        operands.append(torch.tensor(ends, dtype=torch.int32, device="cuda"))
        with only_route(route, tile):
            options = {"activation": GPT_OSS, "precision": "fast"}
            wide, amax = grouped_gemm(*operands, **options, out_dtype=torch.float32)
            c, _ = grouped_gemm(*operands, **options, out_format="nvfp4", out_amax=amax)
            rounded, _ = grouped_gemm(*operands, **options)
        quantized.assert_same_bits(rounded, wide.bfloat16())
        expected = activated(test_grouped.reference(a, b, ends), GPT_OSS)
        quantized.check_within(quantized.FAST_BOUND, (wide.cpu(), amax.cpu()), expected)
        quantized.quantize(wide, "nvfp4").check(c.to("cpu"))


def run_fused_kernels():
    for (route, pair), tile in zip(test_fused.WIDE[:1] + test_fused.WIDE[3:], (160, 256, 256), strict=True):
        print(route, tile, pair, flush=True)
        with on_the_wide_kernel(tile, clusters=3, way=-1):
            test_fused.check(route, pair, tile + 5, 320, 330, "cuda", test_fused.OUTPUTS[1:3])
    test_fused.check("fused dense fast", ("mxfp8", "mxfp4"), 133, 320, 330, "cuda", test_fused.OUTPUTS[1:4])


def run_experts():
    for tokens, k, format, activations in EXPERTS_CASES:
        print("experts", tokens, k, format, activations, flush=True)
        layer = test_nn_experts.with_trained_biases(test_nn_experts.make(format, activations=activations))
        call = test_nn_experts.routed("cpu", tokens, k)
        call[1][0, 0] = -1  # an expert of another rank
        reference = functools.partial(test_nn_experts.reference, layer)
        expected = test_nn_experts.gradients(reference, layer, *call)
        results = test_nn_experts.gradients(layer.to("cuda"), layer, *(each.to("cuda") for each in call))
        for result, right in zip(results, expected, strict=True):
            test_nn_experts.assert_close(result.cpu(), right)
    for dtype in (torch.bfloat16, torch.float16):
        print("trained experts", dtype, flush=True)
        trained_experts.check(trained_experts.make("cuda"), trained_experts.routed("cuda", dtype, 50))
    for shape in activated_rows.SHAPES:
        activated_rows.check("cuda", *shape)


def run_few_rows():
    for pair, tile, slices, m, batch in [
        ((torch.bfloat16, "mxfp4"), (8, 32), 3, 11, (2,)),
        ((torch.float16, "mxfp8"), (8, 16), 16, 1, ()),
        ((torch.bfloat16, "nvfp4"), (16, 32), 1, 19, ()),
    ]:
        print("gemv", pair, tile, slices, flush=True)
        few_rows.check_gemv("cuda", pair, tile, slices, m, 133, 2090, batch)
    with only_route("grouped gemv"):
        run_groups(GROUPED_CASES[1::2])
    layer = test_nn_experts.make("mxfp4", hidden=160, inner=96)
    call = test_nn_experts.routed("cpu", 3, 4, dtype=torch.bfloat16, hidden=160)
    call[1][0, 0] = -1
    expected = test_nn_experts.reference(layer, *call)
    with choosing_experts():
        y = layer.to("cuda")(*(copy_to(each, "cuda") for each in call))
    test_nn_experts.assert_close(y.cpu(), expected, 2.0**-7)


def run_outliers():
    for m, steering in [(3, only_route("gemv")), (37, only_route("narrow"))] + [
        (tile + 5, on_the_wide_kernel(tile, 3, -1)) for tile in (160, 208)
    ]:
        print("float16 with outliers", m, flush=True)
        with steering:
            few_rows.check_outliers("cuda", "mxfp4", m, 136, 416)


def run_fp8_products():
    for m, n, k, group, dtype, code in FP8_CASES:
        print("matmul_fp8", m, n, k, group, dtype, code, flush=True)
        tensors = exact_arguments(m, n, k, group, "cpu", dtype, code)
        check_exact(matmul_fp8(*(tensor.cuda() for tensor in tensors), group).cpu(), *tensors, group)


def run_fp8_block():
    x = quantized.varied(132, 168)
    for rows, given in ((1, x), (128, x.mT.contiguous().mT)):
        q = quantize(copy_to(given, "cuda"), "fp8_block", rows_per_scale=rows)
        assert_identical(q.scales.cpu().double(), fp8_block.quantize(x, rows)[1])
        assert_identical(q.dequantize().cpu(), q.cpu().dequantize())
    for route, tile, kind, m, rows_per_scale in FP8_BLOCK_CASES:
        print(route, tile, kind, flush=True)
        ends = [3, 3, m - 2] if route.startswith("grouped") else None
        a = fp8_block.tokens((m, 1190), kind, "cuda")
        b = fp8_block.operand((3, 136, 1190) if ends else (264, 1190), "cuda", rows_per_scale)
        options = {"activation": GPT_OSS} if route.startswith("fused") else {"out_dtype": torch.bfloat16}
        with only_route(route, tile):
            fp8_block.check_product(a, b, ends, precision="fast", **options)
    a, b = fp8_block.tokens((133, 1190), "fp8_block", "cuda"), fp8_block.operand((264, 1190), "cuda", 128)
    for way in (0, 1):
        with on_the_scaled_kernel(128, (2, 1), way):
            fp8_block.check_product(a, b, precision="fast")
    for format in both_ways.FORMATS[:2]:
        both_ways.check_both_ways(copy_to(x[1:].bfloat16(), "cuda"), format)


def run_transposed():
    for index, format in enumerate(transposed.FORMATS):
        for name, tile in transposed.grouped_kernels(format):
            print(name, tile, format, flush=True)
            with only_route(name, tile):
                transposed.check_groups("cuda", [3, 0, tile + 5], format, n=680, k=160)
        with only_route("wide, transposed", (128, 208, 256)[index % 3]):
            transposed.check_groups("cuda", 261, format, n=680, k=288)


def run_sm120():
    with sm120.forced(capabilities().architecture):
        for case in [*sm120.OPERATOR_CASES, *CASES[7:10]]:
            print("sm120", case, flush=True)
            sm120.check_operator(case, "cuda")
        sm120.check_gemm(sm120.MIXED, 133, 21, 610, "cuda")
        for pair, dtype in sm120.GROUPED_CASES:
            print("grouped sm120", pair, dtype, flush=True)
            sm120.check_groups(pair, dtype, "cuda", k=610)
        sm120.check_quantized_output(sm120.MIXED, "mxfp8", GPT_OSS, "cuda")
        sm120.check_experts("nvfp4", "nvfp4", 50, "cuda")


def main():
    check_fast = functools.partial(quantized.check_within, quantized.FAST_BOUND)
    run_operators()
    run_quantizers()
    run_gemms(GEMM_CASES, "exact", quantized.check_result)
    run_fp8_products()
    with preferring("dense"):
        run_gemms(GEMM_CASES[5:7], "exact", quantized.check_result)
        run_gemms([fast for _, fast in WIDE_CASES[:2]], "fast", check_fast)
        run_gemms(
            [(1101, 1103, 70, ("mxfp8", "mxfp8"), (), torch.bfloat16)], "fast", check_fast
        )  # rows share CTAs
        run_fp8_products()
    for tile, clusters, (exact, fast) in zip(TILE_TOKENS, (3, 5, 3, 5), WIDE_CASES, strict=True):
        with on_the_wide_kernel(tile, clusters, way=-1):
            run_gemms([exact], "exact", quantized.check_result)
            run_gemms([fast], "fast", check_fast)
    with only_route("narrow, mma.sync"):
        run_gemms(GEMM_CASES[:4], "exact", quantized.check_result)
    with only_route("narrow in place, mma.sync"):
        run_gemms(IN_PLACE_CASES, "exact", quantized.check_result)
    if native_class() is GemmAmaxSm90:
        with only_route("narrow in place"):
            run_gemms(IN_PLACE_CASES, "exact", quantized.check_result)
        run_grouped_kernels()
        run_fused_kernels()
        run_outliers()
        run_fp8_block()
        run_transposed()
        with only_route("wide in chunks"):
            run_gemms([WIDE_CASES[0][0]], "invariant", quantized.check_result)
    run_sm120()
    run_few_rows()
    run_layers()
    run_outputs()
    run_groups()
    run_experts()
    print("all results right")


if __name__ == "__main__":
    main()
