"""Whatever a tensor is, every entry gives the right result for it or says why not."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from gemm_amax import (
    BlockScaledTensor,
    Gated,
    GemmAmax,
    gemm,
    gemm_amax_wrapper,
    grouped_gemm,
    mxfp,
    quantize,
    stack,
)
from gemm_amax.fp8_gemm import matmul_fp8, quantize_weight
from gemm_amax.nn import BlockScaledExperts, BlockScaledLinear
from tests.support.calls import compiled
from tests.support.cases import Case
from tests.support.quantized import assert_same_bits, normal

M, N, K, E = 4, 32, 64, 3
OPERATOR_NAMES = ("a", "b", "sfa", "sfb", "c", "amax")


def with_global_scale(weight, global_scale):
    return BlockScaledTensor(weight._elements, weight._blocked_scales, global_scale, "nvfp4", K)


def product_entries(device):
    """`gemm` and `grouped_gemm`, in each way that they can end."""
    x, bias = normal(M, K).to(device).bfloat16(), normal(E, N).to(device)
    tokens, weights = quantize(x, "nvfp4"), quantize(normal(E, N, K, seed=1).to(device), "nvfp4")
    scalar, offs = bias[0, 0].abs(), torch.tensor([1, 1, 3], dtype=torch.int32, device=device)

    def dense(a, global_scale, **named):
        return gemm(a, with_global_scale(weights[0], global_scale), **named)

    def grouped(a, global_scale, **named):
        return grouped_gemm(a, with_global_scale(weights, global_scale), **named)

    def block_scaled(product, global_scale, out_amax, **named):
        """Here `global_scale` is A's."""
        a = with_global_scale(tokens, global_scale)
        c, amax = product(a, weights.global_scale, **named, out_format="nvfp4", out_amax=out_amax)
        return c.dequantize(), amax

    terms = {"a": x, "alpha": bias[1], "global_scale": scalar, "out": torch.zeros(M, N, device=device)}
    scales = {"global_scale": bias[1, :M, None].abs(), "out_amax": 100 * scalar}
    return {
        "gemm": (dense, {**terms, "bias": bias[0]}),
        "gemm_relu": (partial(dense, activation="relu"), {**terms, "bias": bias[0]}),
        "gemm_to_nvfp4": (partial(block_scaled, dense, activation=Gated()), scales),
        "grouped": (grouped, {**terms, "bias": bias, "offs": offs}),
        "grouped_to_nvfp4": (partial(block_scaled, grouped, offs=offs), scales),
    }


def experts_entry(device):
    gate_up, down = (quantize(normal(E, *shape).to(device), "nvfp4") for shape in [(2 * N, K), (K, N)])
    biases = {"gate_up_bias": normal(E, 2 * N).to(device), "down_bias": normal(E, K).to(device)}
    layer = BlockScaledExperts(gate_up, down, **biases)
    weights, index = normal(M, E).to(device).softmax(-1).topk(2)

    def call(gate_up_bias, down_bias, **named):
        given = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        return torch.func.functional_call(layer, given, (), named)

    x = normal(M, K).to(device).bfloat16()
    return call, {"hidden_states": x, "top_k_index": index, "top_k_weights": weights, **biases}


def entries(device):
    """By name: a function of some tensors, and ordinary ones to call it with."""
    x, w, bias = normal(M, K).to(device).bfloat16(), normal(N, K, seed=1).to(device), normal(N).to(device)
    weight, scalar = quantize(w, "nvfp4"), bias[0].abs()
    layer, problem = BlockScaledLinear(weight, bias), Case(16, 32, 64).build(device)
    op = compiled(problem)

    def call_layer(input, bias):
        return torch.func.functional_call(layer, {"bias": bias}, (input,))

    def execute(a, b, sfa, sfb, c, amax):
        op.execute(a, b, sfa, sfb, c, amax)
        return c, amax

    def by_name(*names):
        return dict(zip(names, (tensor.clone() for tensor in problem.tensors), strict=False))

    groupwise = dict(zip(("weight", "scale"), quantize_weight(w.T, 32), strict=True))
    parts = dict(zip(("tensor", "scale"), mxfp.downcast_to_mxfp(w, torch.uint8, 1), strict=True))
    return {
        **product_entries(device),
        "experts": experts_entry(device),
        "quantize": (lambda x, amax: quantize(x, "nvfp4", amax=amax).dequantize(), {"x": x, "amax": scalar}),
        "quantize_rows": (
            lambda x, amax: quantize(x, "nvfp4", amax=amax, per_row=True).dequantize(),
            {"x": x, "amax": bias[:M].abs()},
        ),
        "dequantize": (
            lambda global_scale: with_global_scale(weight, global_scale).dequantize(),
            {"global_scale": scalar},
        ),
        "layer": (call_layer, {"input": x, "bias": bias}),
        "matmul_fp8": (
            lambda **named: matmul_fp8(**named, quantization_group_size=32),
            {"inp": x, **groupwise},
        ),
        "downcast": (lambda src_tensor: mxfp.downcast_to_mxfp(src_tensor, torch.uint8, 1), {"src_tensor": w}),
        "upcast": (lambda **named: mxfp.upcast_from_mxfp(**named, target_dtype=torch.half, axis=1), parts),
        "execute": (execute, by_name(*OPERATOR_NAMES) | {"amax": torch.zeros(1, device=device)}),
        "wrapper": (lambda **named: tuple(gemm_amax_wrapper(*named.values())), by_name(*OPERATOR_NAMES[:4])),
    }


PRODUCTS = ["gemm", "gemm_relu", "gemm_to_nvfp4", "grouped", "grouped_to_nvfp4", "experts"]
ENTRIES = [
    *PRODUCTS,
    "quantize",
    "quantize_rows",
    "dequantize",
    "layer",
    "matmul_fp8",
    "downcast",
    "upcast",
    "execute",
    "wrapper",
]
every_entry = pytest.mark.parametrize("entry", ENTRIES)


def with_each_changed(entry, device, change, wanted=lambda tensor: True):
    """For each argument: its name, a call with that one changed, and the result with none changed."""
    function, ordinary = entries(device)[entry]
    names = [name for name, tensor in ordinary.items() if wanted(tensor)]
    assert names

    def call(**changed):
        return function(**{name: tensor.clone() for name, tensor in ordinary.items()} | changed)

    return [
        (name, lambda name=name: call(**{name: change(ordinary[name].clone())}), call()) for name in names
    ]


def in_errors(name):
    """A global scale is named with its operand."""
    return rf"([ab]\.)?{name}"


def as_ordinary(result):
    if isinstance(result, tuple):
        return tuple(map(as_ordinary, result))
    result = result.wait() if isinstance(result, AsyncCollectiveTensor) else result
    return result.as_subclass(torch.Tensor).resolve_neg()


class Tagged(torch.Tensor):
    pass


@every_entry
@pytest.mark.parametrize(
    "change", [lambda t: t.as_subclass(Tagged), AsyncCollectiveTensor], ids=["subclass", "collective"]
)
def test_a_tensor_that_can_unwrap_itself_gives_the_right_result(entry, change, device):
    for _, call, expected in with_each_changed(entry, device, change):
        assert_same_bits(as_ordinary(call()), expected)


def is_wide(tensor):
    return tensor.itemsize > 1


def is_wide_float(tensor):
    return is_wide(tensor) and tensor.is_floating_point()


@pytest.mark.parametrize("entry", [*PRODUCTS, "quantize", "dequantize", "layer", "matmul_fp8", "downcast"])
def test_a_lazily_negated_view_is_read_as_its_values(entry, device):
    for _, call, expected in with_each_changed(entry, device, lambda t: torch._neg_view(-t), is_wide):
        assert_same_bits(as_ordinary(call()), expected)


def test_execute_refuses_to_write_through_a_negated_view(device):
    for name, call, _ in with_each_changed("execute", device, torch._neg_view, is_wide):
        with pytest.raises(ValueError, match=f"^{name}: .*negated"):
            call()


@pytest.fixture
def mesh(device):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


@every_entry
def test_a_dtensor_is_refused_by_name(entry, mesh, device):
    for name, call, _ in with_each_changed(
        entry, device, lambda t: DTensor.from_local(t, mesh, [Replicate()])
    ):
        with pytest.raises(ValueError, match=f"^{in_errors(name)}: .*DTensor"):
            call()


def without_storage(tensor):
    """As FSDP leaves a view of a parameter between uses. Its address is not null."""
    flat = tensor.new_empty(64 + tensor.untyped_storage().nbytes())
    view = flat.as_strided(tensor.shape, tensor.stride(), 64)
    flat.untyped_storage().resize_(0)
    return view


@every_entry
def test_freed_storage_is_refused(entry, device):
    for _, call, _ in with_each_changed(entry, device, without_storage):
        with pytest.raises(ValueError, match="no storage"):
            call()


@pytest.mark.parametrize("entry", [*PRODUCTS, "quantize", "layer", "matmul_fp8", "downcast", "execute"])
def test_a_sparse_tensor_is_refused_by_name(entry, device):
    for name, call, _ in with_each_changed(entry, device, torch.Tensor.to_sparse, is_wide):
        with pytest.raises(ValueError, match=f"^{in_errors(name)}: .*sparse"):
            call()


@pytest.mark.parametrize(
    "entry", [*PRODUCTS, "quantize", "dequantize", "layer", "matmul_fp8", "downcast", "execute"]
)
def test_a_tangent_is_refused_by_name(entry, device):
    with forward_ad.dual_level():
        for name, call, _ in with_each_changed(
            entry, device, lambda t: forward_ad.make_dual(t, t.clone()), is_wide_float
        ):
            with pytest.raises(NotImplementedError, match=f"^{in_errors(name)} has a tangent"):
                call()


def test_jvp_of_a_layer_is_refused_and_vmap_is_right(device):
    function, arguments = entries(device)["layer"]
    x, bias = arguments.values()
    with pytest.raises(NotImplementedError, match="tangent"):
        torch.func.jvp(lambda x: function(x, bias), (x,), (x,))
    assert_same_bits(
        torch.vmap(lambda row: function(row, bias))(x), torch.stack([function(row, bias) for row in x])
    )


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        ("gemm_to_nvfp4", "out_amax"),
        ("grouped_to_nvfp4", "global_scale"),
        ("experts", "hidden_states"),
        ("experts", "top_k_index"),
        ("experts", "top_k_weights"),
        ("experts", "down_bias"),
    ],
)
def test_vmap_over_one_argument_is_right(entry, name, device):
    function, arguments = entries(device)[entry]

    def call(tensor):
        result = function(**arguments | {name: tensor})
        return result[0] if isinstance(result, tuple) else result

    batch = torch.stack([arguments[name], arguments[name] * 2])
    assert_same_bits(torch.vmap(call)(batch), torch.stack([call(each) for each in batch]))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_trace_of_experts_follows_other_routing(pre_dispatch, device):
    function, arguments = entries(device)["experts"]
    traced = make_fx(lambda named: function(**named), pre_dispatch=pre_dispatch)(arguments)
    other = arguments | {"top_k_index": arguments["top_k_index"] + 1}
    assert_same_bits(traced(other), function(**other))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **kwargs or {})


def warm_up(layer, x):
    """Until the layer knows this call without asking what watches it."""
    for _ in range(2):
        layer(x)
    assert layer._call._repeated


def test_a_layer_that_knows_its_call_still_notices_autocast_gradients_and_modes(device):
    layer = BlockScaledLinear(quantize(normal(N, K).to(device), "mxfp4"), normal(N).to(device))
    x = normal(M, K).to(device)
    layer.requires_grad_(False)
    warm_up(layer, x)
    with torch.autocast(device, torch.float16):
        assert [layer(x).dtype for _ in range(3)] == [torch.float16] * 3
    warm_up(layer, x)
    assert layer(x.clone().requires_grad_()).requires_grad
    warm_up(layer, x)
    layer.bias.requires_grad_()
    assert layer(x).requires_grad
    with torch.no_grad():
        warm_up(layer, x)
    assert layer(x).requires_grad
    with torch.no_grad():
        with Recorder() as recorder:
            layer(x)
        assert torch.ops.gemm_amax.linear.default in recorder.seen


def test_a_jit_trace_does_not_lose_the_product(device):
    layer = BlockScaledLinear(quantize(normal(N, K).to(device), "mxfp4"))
    first, second = (normal(M, K, seed=seed).to(device).bfloat16() for seed in (1, 2))
    warm_up(layer, first)
    with pytest.warns((torch.jit.TracerWarning, DeprecationWarning)):
        traced = torch.jit.trace(layer, first)
    assert_same_bits(traced(second), layer(second))


@pytest.mark.parametrize(
    ("global_scale", "message"),
    [
        (torch.ones((), dtype=torch.bfloat16), "bfloat16"),
        (torch.ones(3), r"\(3,\)"),
        (torch.ones(N), rf"\({N},\)"),
        (torch.ones(N - 1, 1), rf"\({N - 1}, 1\)"),
        (torch.ones((), device="meta"), "meta"),
    ],
)
def test_a_replaced_global_scale_is_checked(global_scale, message, device):
    weight = quantize(normal(N, K).to(device), "nvfp4")
    good, experts, offs = weight[:], stack([weight]), torch.full((1,), N, dtype=torch.int32, device=device)
    weight.global_scale = global_scale if global_scale.is_meta else global_scale.to(device)
    experts.global_scale = weight.global_scale
    for call in (
        weight.dequantize,
        lambda: gemm(weight, weight),
        lambda: grouped_gemm(weight, stack([good]), offs),
        lambda: grouped_gemm(good, experts, offs),
    ):
        with pytest.raises(ValueError, match=f"global.*{message}"):
            call()


@pytest.mark.parametrize(
    ("entry", "name"),
    [("gemm", "out"), ("gemm_relu", "out"), ("grouped", "out"), ("execute", "c"), ("execute", "amax")],
)
def test_autograd_sees_what_is_written(entry, name, device):
    function, arguments = entries(device)[entry]
    loss = (torch.ones((), device=device, requires_grad=True) * arguments[name]).sum()
    function(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("strides", [(N - 1, 1), (1, 1), (2, 4), (0, 1)], ids=str)
@pytest.mark.parametrize("entry", ["gemm", "gemm_relu", "grouped"])
def test_an_out_that_overlaps_itself_is_refused(entry, strides, device):
    function, arguments = entries(device)[entry]
    with pytest.raises(ValueError, match=r"^out: .*overlap"):
        function(**arguments | {"out": torch.zeros(4 * M * N, device=device).as_strided((M, N), strides)})


@every_entry
def test_a_warm_call_from_a_new_thread(entry, device):
    """Such a thread has no CUDA context until the runtime has a reason to give it one."""
    function, arguments = entries(device)[entry]
    expected = function(**arguments)
    function(**arguments)  # leaves free blocks, so that the allocator need not call CUDA either
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(lambda: function(**arguments)).result(), expected)


def test_an_operator_takes_a_subclass_as_a_sample(device):
    problem = Case().build(device)
    GemmAmax(*(tensor.as_subclass(Tagged) for tensor in problem.tensors))(*problem.tensors)
    problem.check()


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_trace_of_real_tensors_records_the_product(pre_dispatch, device):
    layer = BlockScaledLinear(quantize(normal(N, K).to(device), "nvfp4"))
    x, other = (normal(M, K, seed=seed).to(device).bfloat16() for seed in (1, 2))
    warm_up(layer, x)
    traced = make_fx(layer, pre_dispatch=pre_dispatch)(x)
    assert torch.ops.gemm_amax.linear.default in [node.target for node in traced.graph.nodes]
    assert_same_bits(traced(other), layer(other))


def moved_by_one_element(tensor):
    memory = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.itemsize + 1)
    return memory.as_strided(tensor.shape, tensor.stride(), 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (moved_by_one_element, "^c: .*16"),
        (lambda c: c.view(torch.int32), "^c: .*dtype"),
        (lambda c: c[1:], "^c: .*shape"),
        (lambda c: c.as_strided(c.shape, (0, 1, 0)), "^c: "),
        (lambda c: torch.empty_like(c, device="meta"), "^c: .*meta"),
        (lambda c: None, "^c: .*NoneType"),
    ],
    ids=["address", "dtype", "shape", "strides", "device", "none"],
)
def test_an_operator_that_has_learnt_its_tensors_still_notices_a_change(change, message, device):
    problem = Case(16, 32, 64).build(device)
    op = compiled(problem)
    for _ in range(3):
        op.execute(*problem.tensors)
    with pytest.raises(ValueError, match=message):
        op.execute(*problem.inputs, change(problem.c), problem.amax)
    op.execute(*problem.tensors)
    problem.check()
