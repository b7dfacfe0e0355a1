"""`quantize`, `dequantize` and `gemm` under torch.compile and in CUDA graphs give what eager gives."""

import contextlib

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from gemm_amax import BlockScaledTensor, gemm, mxfp, quantize
from gemm_amax.nn import BlockScaledLinear
from tests.support.calls import python
from tests.support.cases import MAIN_FORMATS
from tests.support.quantized import assert_same_bits, label, normal, varied

N, K = 136, 208


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


def traced(function, **options):
    """The whole front end and the fake implementations, without inductor's long compiles."""
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def inputs(m, device, seed=0, n=N, k=K):
    return varied(m, k, seed=seed).to(device), varied(n, k, seed=9).to(device), normal(n).to(device)


def layer(x, w, bias, format="nvfp4", precision="exact"):
    c, amax = gemm(quantize(x, format), quantize(w, format), bias=bias, precision=precision)
    return c, amax, quantize(c, format, amax=amax)


@pytest.mark.parametrize(("backend", "format"), [("inductor", "nvfp4"), ("aot_eager", "mxfp8")])
def test_a_changing_m_compiles_twice_at_most(backend, format, device):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for m in (33, 7, 128, 129, 257, 1100):
        arguments = inputs(m, device, seed=m)
        assert_same_bits(compiled(*arguments, format), layer(*arguments, format))
    assert counter.frame_count <= 2


def test_every_size_dynamic(device):
    compiled = traced(layer, dynamic=True)
    for m, n, k in [(5, 24, 64), (130, 133, 75), (1, 24, 64), (0, 24, 64)]:
        arguments = inputs(m, device, n=n, k=k)
        assert_same_bits(compiled(*arguments), layer(*arguments))


@pytest.mark.parametrize("format", ["mxfp8_e5m2", "nvfp4"])
def test_block_scaled_tensors_go_in_and_come_out(format, device):
    def function(a, b):
        c, amax = gemm(a, b, alpha=0.5)
        return quantize(c.T, format, rounding="floor", amax=amax), a.dequantize(torch.bfloat16), a

    compiled = traced(function)
    for m in (5, 130):
        a, b = (quantize(tensor, format) for tensor in inputs(m, device)[:2])
        assert_same_bits(compiled(a, b), function(a, b))


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_plain_parts_inside_a_graph(format, device):
    def function(x):
        q = quantize(x, format)
        rebuilt = BlockScaledTensor.from_plain(q.data, q.scales, q.format, q.global_scale)
        return q.data, q.scales, rebuilt.dequantize().view(q.shape)

    x = varied(2, 130, 96).to(device)
    assert_same_bits(traced(function)(x), function(x))


@pytest.mark.parametrize("dynamic", [None, True])
def test_global_scales_for_each_row(dynamic, device):
    def function(x, weight, channels):
        q = quantize(x, "nvfp4", per_row=True)
        given = quantize(x, "nvfp4", amax=x.abs().amax(-1) / 2, per_row=True)
        by_channel = BlockScaledTensor.from_plain(weight.data, weight.scales, "nvfp4", channels)
        return q, given.dequantize(), gemm(q, by_channel)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, backend=counter, dynamic=dynamic)
    for m in (5, 130, 33):
        x, w, bias = inputs(m, device)
        arguments = x, quantize(w, "nvfp4", per_row=True), bias[:, None]
        assert_same_bits(compiled(*arguments), function(*arguments))
    assert counter.frame_count <= 2


def test_weight_only_with_every_option(device):
    def function(x, weight, bias, alpha, out):
        c, amax = gemm(x, weight, bias=bias, alpha=alpha, precision="fast", out=out[..., 1:])
        return c * 2, amax

    x, w, bias = inputs(6, device)
    arguments = x.view(2, 3, K), quantize(w, "mxfp4"), torch.nn.Parameter(bias), bias.flip(0)
    outs = [torch.zeros(2, 3, N + 1, device=device) for _ in range(2)]
    result = traced(function)(*arguments, outs[0])
    assert_same_bits(result, function(*arguments, outs[1]))
    assert_same_bits(*outs)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_floats_that_change_between_calls(backend, dynamic, device):
    def function(x, weight, alpha, amax):
        return gemm(quantize(x, "nvfp4", amax=amax), weight, alpha=alpha)

    x, w, _ = inputs(5, device)
    counter, weight = CompileCounterWithBackend(backend), quantize(w, "nvfp4")
    compiled = torch.compile(function, fullgraph=True, backend=counter, dynamic=dynamic)
    for numbers in [(0.5, 3.0), (0.3, 100.0), (-2.0, 0.7), (1.7, 0.1), (2.7, 9.5)]:
        assert_same_bits(compiled(x, weight, *numbers), function(x, weight, *numbers))
    assert counter.frame_count <= 2


def test_mxfp(device):
    def function(x):
        tensor, scale = mxfp.downcast_to_mxfp(x, torch.uint8, 0)
        return tensor, scale, mxfp.upcast_from_mxfp(tensor, scale, torch.bfloat16, 0)

    x = varied(70, 40).to(device)
    assert_same_bits(traced(function)(x), function(x))


def test_the_first_call_of_a_process_may_be_a_compiled_one(device):
    script = f"""
from tests.api.test_torch_compile import assert_same_bits, inputs, layer, traced
arguments = inputs(33, "{device}")
assert_same_bits(traced(layer)(*arguments), layer(*arguments))
print("equal")
"""
    assert python("-c", script).split() == ["equal"]


class OpRecorder(TorchDispatchMode):
    """Notes the calls of the library's custom ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "gemm_amax":
            self.calls.append((op, args, kwargs))
        return op(*args, **(kwargs or {}))


def custom_op_calls(function, *arguments):
    """What the compiled function hands to each op, so that these tests need not know the ops' schemas."""
    recorder = OpRecorder()

    def backend(graph, _):
        def run(*tensors):
            with recorder:
                return graph(*tensors)

        return run

    torch.compile(function, fullgraph=True, backend=backend)(*arguments)
    return recorder.calls


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_opcheck(format, device):
    def function(x, w, bias):
        weight = quantize(w, format, amax=bias[0].abs())
        scaled = gemm(quantize(x.mT, format), weight, bias=bias, alpha=bias, out_dtype=torch.float32)
        by_row = quantize(x.mT, format, per_row=True).dequantize()
        return scaled, gemm(x.mT, weight), weight.dequantize(torch.bfloat16), layer(x.mT), by_row

    x, w, bias = varied(2, 75, 5).to(device), varied(133, 75).to(device), normal(133).to(device)
    layer = BlockScaledLinear(quantize(w, format), bias, activations=format)
    calls = custom_op_calls(function, x, w, bias)
    assert {op.name() for op, _, _ in calls} == {
        f"gemm_amax::{n}" for n in ("quantize", "dequantize", "gemm", "linear")
    }
    for call in calls:
        assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


def test_eager_calls_do_not_go_through_the_dispatcher(device):
    arguments = inputs(5, device)
    with torch.autograd.profiler.profile() as trace:
        layer(*arguments)[2].dequantize()
    names = [event.name for event in trace.function_events]
    assert names
    assert [name for name in names if name.startswith("gemm_amax::")] == []


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_replays(function, x, *others):
    """Each replay sees the new input, and gives its amax even though that is smaller."""
    function(x, *others)
    with no_host_sync():
        function(x, *others)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(x, *others)
    amaxes = []
    for seed in range(3):
        x.copy_(normal(*x.shape, seed=seed, device="cuda") / 16**seed)
        graph.replay()
        assert_same_bits(result, function(x, *others))
        amaxes.append(result[1].item())
    assert amaxes[0] > amaxes[1] > amaxes[2]


@pytest.mark.gpu
@pytest.mark.parametrize("format", MAIN_FORMATS)
@pytest.mark.parametrize(("m", "precision"), [(1, "exact"), (70, "exact"), (1100, "exact"), (1100, "fast")])
def test_cuda_graph(format, m, precision):
    check_replays(layer, *inputs(m, "cuda", n=1030, k=1040), format, precision)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [3, 1100])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
def test_cuda_graph_of_a_weight_only_layer_with_python_numbers(m, dtype):
    def function(x, w):
        return gemm(x, quantize(w, "nvfp4", amax=900.0), alpha=0.3, out_dtype=torch.float32)

    x, w, _ = inputs(m, "cuda", k=2050)
    check_replays(function, x.to(dtype), w)


@pytest.mark.gpu
def test_cuda_graph_of_a_compiled_function():
    check_replays(traced(layer), *inputs(33, "cuda"))


@pytest.mark.gpu
def test_inductors_own_cuda_graphs():
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):
        arguments = inputs(16, "cuda", seed, k=4096)
        assert_same_bits(compiled(*arguments), layer(*arguments))


@pytest.mark.gpu
def test_work_is_ordered_on_the_current_stream():
    x, w, bias = inputs(33, "cuda")
    expected = layer(x, w, bias)
    expected_values = expected[2].dequantize()
    late, side = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        result = layer(late.copy_(x), w, bias)
        values = result[2].dequantize()
    torch.cuda.synchronize()
    assert_same_bits((*result, values), (*expected, expected_values))
