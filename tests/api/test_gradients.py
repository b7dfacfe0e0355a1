"""No entry drops a gradient. Where it has none, its forward call works and the backward pass raises."""

import gc
import weakref

import pytest
import torch
from torch import nn

from gemm_amax import BlockScaledTensor, Gated, cat, gemm, grouped_gemm, mxfp, quantize, stack
from gemm_amax.fp8_gemm import matmul_fp8, quantize_weight
from gemm_amax.nn import BlockScaledLinear
from tests.support.calls import compiled, wrap
from tests.support.cases import Case
from tests.support.quantized import assert_same_bits, normal

N = 64
FP8 = torch.float8_e4m3fn


def calls(device):
    """By name, a function from an (N, N) bfloat16 tensor to a result that depends on it."""
    plain, offs = normal(N, N, seed=1).to(device).bfloat16(), torch.full((1,), N, device=device).int()
    w, tokens, (codes, scale) = quantize(plain, "nvfp4"), quantize(plain, "mxfp8"), quantize_weight(plain, N)
    experts, data, scales = stack([w]), tokens.data, tokens.scales.view(torch.uint8)

    def under(global_scale):
        return BlockScaledTensor(w._elements, w._blocked_scales, global_scale, "nvfp4", N)

    def into(product, *operands, dtype=torch.float32, **options):
        out = torch.zeros(N, N, dtype=dtype, device=device)
        product(*operands, out=out, **options)
        return out

    def size(x):
        return x.float().abs().amax()

    return {
        "amax": lambda x: gemm(x, w)[1],
        "amax, of bias": lambda x: gemm(plain, w, bias=x[0], activation="relu")[1],
        "alpha": lambda x: gemm(plain, w, alpha=x[0])[0],
        "several": lambda x: gemm(quantize(x, "nvfp4"), w, alpha=x[0], bias=x[1])[0],
        "fp8 c": lambda x: gemm(x, w, out_dtype=FP8)[0],
        "quantized a": lambda x: gemm(quantize(x, "nvfp4"), w)[0],
        "quantized b": lambda x: gemm(plain, quantize(x.T, "mxfp4", rounding="mse"))[0],
        "moved, cut and joined": lambda x: gemm(plain, cat([w, quantize(x, "nvfp4").to(device)[:8]]))[0],
        "b.global_scale": lambda x: gemm(plain, under(size(x)))[0],
        "out": lambda x: into(gemm, x, w, alpha=x[0]),
        "activation": lambda x: gemm(plain, w, alpha=x[0], activation=Gated())[0],
        "activation and out": lambda x: into(gemm, x, w, activation="relu", dtype=FP8),
        "batch": lambda x: gemm(x[None], experts, out_format="mxfp8")[0].dequantize(),
        "out_format": lambda x: gemm(gemm(x, w, out_format="mxfp8")[0], tokens)[0],
        "out_amax": lambda x: gemm(plain, w, out_format="nvfp4", out_amax=size(x))[0].dequantize(),
        "grouped amax": lambda x: grouped_gemm(x, experts, offs)[1],
        "grouped b": lambda x: grouped_gemm(plain, quantize(x[None], "mxfp4"), offs, bias=x[:1])[0],
        "grouped out": lambda x: into(grouped_gemm, x, experts, offs, alpha=x[0]),
        "dequantize": lambda x: quantize(x, "mxfp8").dequantize(),
        "quantize's amax": lambda x: quantize(plain, "nvfp4", amax=size(x)).dequantize(),
        "dequantize's global_scale": lambda x: under(size(x)).dequantize(),
        "from_plain": lambda x: BlockScaledTensor.from_plain(data, scales, "mxfp8", size(x)).dequantize(),
        "matmul_fp8": lambda x: matmul_fp8(x, codes, scale, N),
        "matmul_fp8's scale": lambda x: matmul_fp8(plain, codes, x[0].float(), N),
        "downcast": lambda x: mxfp.downcast_to_mxfp(x, FP8, 1)[0],
        "downcast in torch": lambda x: mxfp.downcast_to_mxfp_torch(x, FP8, 1)[0],
        "upcast": lambda x: mxfp.upcast_from_mxfp(x.to(FP8), scales, torch.float32, 1),
        "upcast in torch": lambda x: mxfp.upcast_from_mxfp_torch(x.to(FP8), scales, torch.float32, 1),
    }


every_call = pytest.mark.parametrize("name", calls("cpu"))


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


def leaf(device):
    return normal(N, N).to(device).bfloat16().requires_grad_()


def refused():
    return pytest.raises(NotImplementedError, match="has no derivative")


@every_call
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_forward_call_works_and_the_backward_pass_raises(name, backend, device):
    call, x = calls(device)[name], leaf(device)
    expected = call(x.detach())
    assert not expected.requires_grad
    with torch.no_grad():
        assert not call(x).requires_grad
    result = (torch.compile(call, fullgraph=True, backend=backend) if backend else call)(x)
    assert_same_bits(result.detach(), expected)
    with refused():
        torch.autograd.grad(x.sum() + result.float().sum(), x)


def test_inductor_raises_only_if_the_loss_depends_on_the_product(device):
    w, x = quantize(normal(N, N).to(device), "mxfp8"), leaf(device)

    @torch.compile(fullgraph=True, dynamic=True)
    def call(x):
        return 2 * x, gemm(quantize(x, "mxfp8"), w)[0]

    call(x)[0].sum().backward()
    assert (x.grad == 2).all()
    with refused():
        sum(call(x)).sum().backward()


@pytest.mark.parametrize("source", [lambda x: x, lambda x: 2 * x], ids=["leaf", "result"])
def test_a_quantized_tensor_remembers_its_source_into_and_out_of_compiled_code(source, device):
    x, options = leaf(device), {"fullgraph": True, "backend": "aot_eager"}
    with refused():
        torch.compile(lambda q: q.dequantize(), **options)(quantize(source(x), "mxfp8")).sum().backward()
    with refused():
        torch.compile(lambda x: quantize(x, "mxfp8"), **options)(source(x)).dequantize().sum().backward()


@pytest.mark.parametrize("name", ["alpha", "quantized a"])
def test_torchs_transforms_drop_nothing(name, device):
    call, x = calls(device)[name], leaf(device)
    with refused():
        (x + torch.vmap(call)(x[None])).sum().backward()
    with refused():
        torch.func.grad(lambda x: (x + call(x)).sum())(x.detach())


def test_the_error_names_the_entry_and_its_arguments():
    with pytest.raises(NotImplementedError, match=r"^gemm has no .* its a and alpha, .*detach"):
        calls("cpu")["several"](leaf("cpu")).sum().backward()


def test_a_result_may_be_changed_in_place_and_an_out_used_again(device):
    w, x = quantize(normal(N, N).to(device), "mxfp8"), leaf(device)
    out, expected = torch.empty_like(x), gemm(x.detach(), w)[0]
    assert torch.equal(gemm(x, w)[0].relu_(), expected.relu())
    for a in (x, x, x.detach()):
        assert gemm(a, w, out=out)[0] is out
        assert torch.equal(out, expected)
    (x + out).sum().backward()  # what depended on x has been overwritten
    assert (x.grad == 1).all()
    with pytest.raises(ValueError, match=r"^out: .*leaf that requires grad"):
        gemm(x.detach(), w, out=x)


def test_a_quantized_weight_does_not_keep_its_parameter_alive(device):
    linear, x = nn.Linear(N, N, device=device), leaf(device).detach()
    w, dense = quantize(linear.weight, "nvfp4"), weakref.ref(linear.weight)
    with refused():
        gemm(x, w)[0].sum().backward()
    assert not gemm(x, quantize(linear.weight.detach(), "nvfp4"))[0].requires_grad
    linear.requires_grad_(False)
    assert not gemm(x, w)[0].requires_grad
    del linear
    gc.collect()
    assert dense() is None
    assert not torch.compile(gemm, fullgraph=True, backend="aot_eager")(x, w)[0].requires_grad


def test_a_layer_freezes_its_weight_and_retains_no_graph(device):
    dense, x = nn.Parameter(normal(N, N).to(device)), leaf(device)
    layer, alive = BlockScaledLinear(quantize(dense.T, "nvfp4")), weakref.ref(dense)
    layer(x).sum().backward()
    assert dense.grad is None
    assert x.grad.any()
    del dense
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "case", [Case(), Case(format="nvfp4", c_dtype=torch.float4_e2m1fn_x2)], ids=["fp8", "fp4"]
)
def test_the_operator_and_its_wrapper(case, device):
    problem = case.build(device)
    op = compiled(problem)
    for _ in range(3):
        op.execute(*problem.tensors)
    problem.a.requires_grad_()
    for _ in range(3):
        op.execute(*problem.tensors)
    for c, amax in (wrap(problem), (problem.c, problem.amax)):
        problem.check_result(c.detach(), amax.detach())
        for result in (c, amax):
            # On a GPU torch refuses first, as it cannot fill a gradient of float4.
            is_float4 = result.is_cuda and problem.c.dtype == torch.float4_e2m1fn_x2
            with pytest.raises(NotImplementedError, match=r"derivative|Float4") if is_float4 else refused():
                result.backward(result.detach())


def test_the_operator_does_not_overwrite_a_leaf(device):
    problem = Case().build(device)
    with pytest.raises(ValueError, match=r"^c: .*leaf that requires grad"):
        compiled(problem).execute(*problem.inputs, problem.c.detach().requires_grad_(), problem.amax)
    problem.check_untouched()
