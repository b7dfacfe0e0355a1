"""Float8Linear's numbers: against torchao, against the definition of MXFP8, and in each way of calling it."""

import copy
import dataclasses

import pytest
import torch
import torchao.float8
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor

from gemm_amax import float8
from gemm_amax.float8 import Float8GemmConfig, Float8Linear, _products
from tests.support import fp8_block
from tests.support.calls import ROOT, python

TORCHAO_RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")
RECIPES = (*TORCHAO_RECIPES, "mxfp8", "blockwise")
BFLOAT16_ROUNDING = 2**-8
EXACT, FAST = 5e-5, 1e-3  # gemm's two precisions


def configured(recipe, library=float8, **changes):
    return dataclasses.replace(library.Float8LinearConfig.from_recipe_name(recipe), **changes)


def convert(linear, recipe, library=float8, **changes):
    config = configured(recipe, library, **changes)
    return library.convert_to_float8_training(copy.deepcopy(linear), config=config)


def problem(device="cpu", dtype=torch.float32, leading=(2, 32), k=96, n=160, bias=True):
    """Magnitudes differ from row to row and from column to column, so a scale on the wrong axis shows."""

    def uneven(*shape):
        rows, columns = torch.rand(*shape[:-1], 1) * 3, torch.rand(shape[-1]) * 3
        return (torch.randn(shape) * (rows + columns - 3).exp2()).to(device, dtype)

    linear = nn.Linear(k, n, bias, device, dtype)
    linear.weight.data = uneven(n, k)
    return linear, uneven(*leading, k), uneven(*leading, n)


def step(layer, x, grad, call=None):
    """The output, then the gradients of the input and of each parameter."""
    layer.zero_grad()
    x = x.clone().requires_grad_()
    y = layer(x) if call is None else call(x)
    y.backward(grad.to(y.dtype))
    return [y.detach(), x.grad, *(parameter.grad for parameter in layer.parameters())]


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def assert_near(got, expected, bound):
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours.double() - theirs.double()).norm() <= bound * theirs.double().norm()


class Calls(TorchDispatchMode):
    """The arguments of each call of one operator."""

    def __init__(self, op):
        super().__init__()
        self.op, self.calls = op, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket is self.op:
            self.calls.append(args)
        return op(*args, **(kwargs or {}))


def supply_row_scales(monkeypatch):
    """On the CPU, an older torch._scaled_mm takes none."""
    native = torch.ops.aten._scaled_mm.default

    def scaled_mm(a, b, scale_a, scale_b, **options):
        if scale_a.dim() == 0:
            return native(a, b, scale_a, scale_b, **options)
        return (a.double() @ b.double() * scale_a * scale_b).to(options["out_dtype"])

    if torch.__version__ < "2.13" and not torch.cuda.is_available():
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """CPU tensors go through torch._scaled_mm."""
    monkeypatch.setattr(_products, "_has_tensor_cores", lambda tensor: True)
    supply_row_scales(monkeypatch)


@pytest.mark.parametrize("recipe", TORCHAO_RECIPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("power_of_2", [False, True])
def test_emulation_gives_torchaos_bits(recipe, dtype, power_of_2):
    linear, x, grad = problem(dtype=dtype)
    options = {"emulate": True, "round_scales_to_power_of_2": power_of_2}
    expected = step(convert(linear, recipe, torchao.float8, **options), x, grad)
    assert_same(step(convert(linear, recipe, **options), x, grad), expected)
    assert_same(step(convert(linear, recipe, round_scales_to_power_of_2=power_of_2), x, grad), expected)


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("recipe", TORCHAO_RECIPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_scaled_mm_matches_torchao(recipe, dtype, device):
    linear, x, grad = problem(device, dtype)
    expected = step(convert(linear, recipe, torchao.float8), x, grad)
    assert_near(step(convert(linear, recipe), x, grad), expected, BFLOAT16_ROUNDING)


def mx_product(a, b, dtypes):
    a, b = (
        MXTensor.to_mx(each.cpu().contiguous(), dtype, 32, ScaleCalculationMode.RCEIL)
        .dequantize(torch.float32)
        .to(each.device, torch.float64)
        for each, dtype in zip((a, b), dtypes, strict=True)
    )
    return a @ b.T


@pytest.mark.parametrize("mode", ["fast", "exact", "emulate", "e5m2"])
def test_mxfp8_quantizes_along_each_contracted_dimension(mode, device):
    linear, x, grad = problem(device, leading=(256,), k=384, n=160)
    e4m3 = torch.float8_e4m3fn
    narrow = torch.float8_e5m2 if mode == "e5m2" else e4m3
    cast = float8.CastConfig(scaling_granularity=float8.ScalingGranularity.BLOCKWISE, target_dtype=narrow)
    changes = {"cast_config_grad_output": cast, "cast_config_grad_output_for_grad_weight": None}
    if mode in ("exact", "e5m2"):
        changes |= {f"gemm_config_{of}": Float8GemmConfig() for of in ("output", "grad_input", "grad_weight")}
    weight, bias = linear.weight.detach(), linear.bias.detach()
    expected = [
        mx_product(x, weight, (e4m3, e4m3)) + bias,
        mx_product(grad, weight.T, (narrow, e4m3)),
        mx_product(grad.T, x.T, (narrow, e4m3)),
        grad.double().sum(0),
    ]
    got = step(convert(linear, "mxfp8", emulate=mode == "emulate", **changes), x, grad)
    assert_near(got, expected, FAST if mode == "fast" else EXACT)


@pytest.mark.parametrize("emulate", [False, True])
def test_blockwise_has_squares_for_the_weight_and_rows_for_the_others(emulate, device):
    def rounded(x, rows=1):
        elements, scales = fp8_block.quantize(x.detach(), rows)
        return (elements * scales.repeat_interleave(128, 1)[:, : x.shape[1]]).to(device)

    linear, x, grad = problem(device, leading=(300,), k=392, n=160, bias=False)
    weight = rounded(linear.weight, 128)
    expected = [rounded(x) @ weight.T, rounded(grad) @ weight, rounded(grad.T) @ rounded(x.T).T]
    assert_near(
        step(convert(linear, "blockwise", emulate=emulate), x, grad), expected, EXACT if emulate else FAST
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"cast_config_input": configured("mxfp8").cast_config_input},
            "blocks of one length, got 32 and 128",
        ),
        ({"round_scales_to_power_of_2": True}, "False for blocks of 128"),
    ],
)
def test_what_blockwise_cannot_do_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        configured("blockwise", **changes)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "mxfp8"])
@pytest.mark.parametrize("fast", ["output", "grad_input", "grad_weight"])
def test_use_fast_accum_reaches_its_own_product(recipe, fast):
    names = ("output", "grad_input", "grad_weight")
    linear, x, grad = problem("meta")
    layer = convert(
        linear, recipe, **{f"gemm_config_{name}": Float8GemmConfig(name == fast) for name in names}
    )
    op, place = (torch.ops.gemm_amax.gemm, 3) if recipe == "mxfp8" else (torch.ops.aten._scaled_mm, 7)
    with Calls(op) as seen:
        step(layer, x, grad)
    assert [args[place : place + 1] in ((True,), ("fast",)) for args in seen.calls] == [
        name == fast for name in names
    ]


ODD_SIZES = [((5,), 24, 40), ((1,), 16, 32), ((16,), 32, 1), ((3, 7), 1, 19), ((), 20, 16)]


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("leading", "k", "n"), ODD_SIZES, ids=str)
def test_pad_inner_dim_allows_any_size(recipe, leading, k, n, device):
    linear, x, grad = problem(device, leading=leading, k=k, n=n, bias=False)
    expected = step(convert(linear, recipe, emulate=True), x, grad)
    got = step(convert(linear, recipe, pad_inner_dim=True), x, grad)
    assert_near(got, expected, BFLOAT16_ROUNDING + FAST)


@pytest.mark.parametrize("recipe", TORCHAO_RECIPES)
@pytest.mark.parametrize(("leading", "k", "n"), ODD_SIZES, ids=str)
def test_layouts_pass_torchs_rules_for_cuda(recipe, leading, k, n):
    """torch holds meta tensors to them."""
    linear, x, grad = problem("meta", leading=leading, k=k, n=n)
    got = step(convert(linear, recipe, pad_inner_dim=True), x, grad)
    assert [each.shape for each in got] == [grad.shape, x.shape, (n, k), (n,)]


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(("sizes", "name"), [({"k": 24}, "output"), ({"leading": (5,)}, "grad_weight")])
def test_odd_sizes_without_padding_are_refused(sizes, name):
    linear, x, grad = problem(**sizes)
    with pytest.raises(ValueError, match=f"product for {name}: .* multiples of 16.*pad_inner_dim"):
        step(convert(linear, "tensorwise"), x, grad)


@pytest.mark.parametrize("recipe", RECIPES)
def test_autocast(recipe, device):
    linear, x, grad = problem(device)
    layer = convert(linear, recipe)
    expected = step(layer, x, grad, lambda x: layer(x.bfloat16()))
    with torch.autocast(device, torch.bfloat16):
        got = step(layer, x, grad)
    assert [each.dtype for each in got] == [torch.bfloat16, *[torch.float32] * 3]
    assert_same(got, expected)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(recipe, reentrant, device):
    linear, x, grad = problem(device, torch.bfloat16)
    model = nn.Sequential(convert(linear, recipe), nn.ReLU(inplace=True))
    got = step(model, x, grad, lambda x: checkpoint(model, x, use_reentrant=reentrant))
    assert_same(got, step(model, x, grad))


@pytest.mark.parametrize("recipe", RECIPES)
def test_compiles_as_one_graph(recipe, device):
    torch.compiler.reset()
    linear, x, grad = problem(device)
    layer = convert(linear, recipe)
    call = torch.autocast(device, torch.bfloat16)(torch.compile(layer, fullgraph=True, backend="aot_eager"))
    assert_same(
        step(layer, x, grad, call), step(layer, x, grad, torch.autocast(device, torch.bfloat16)(layer))
    )


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("tensorwise", {"enable_fsdp_float8_all_gather": True}),
        ("rowwise", {"pad_inner_dim": True}),
        ("mxfp8", {}),
        pytest.param("blockwise", {}, marks=pytest.mark.slow),
        pytest.param("blockwise", {"emulate": True}, marks=pytest.mark.slow),
        pytest.param("mxfp8", {"emulate": True}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("as_on_a_gpu")
def test_compiles_with_checkpointing_and_changing_sizes(recipe, changes):
    torch.compiler.reset()
    linear, x, grad = problem(leading=(48,))
    layer = convert(linear, recipe, **changes)
    call = torch.compile(
        lambda x: checkpoint(layer, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    for rows in (48, 21 if "pad_inner_dim" in changes else 32):
        assert_same(step(layer, x[:rows], grad[:rows], call), step(layer, x[:rows], grad[:rows]))


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(("dtype", "emulate"), [(torch.bfloat16, False), (torch.float32, True)], ids=str)
def test_compiled_gradients_when_the_product_is_the_output(dtype, emulate, device):
    """With no bias and no conversion after it."""
    torch.compiler.reset()
    linear, x, grad = problem(device, dtype, bias=False)
    layer = convert(linear, "rowwise", emulate=emulate)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same(step(layer, x, grad, compiled), step(layer, x, grad))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_two_layers_compile_once_with_dynamic_sizes(recipe, backend):
    """dynamic=True makes Python floats symbolic too, and the second layer meets those of the first."""
    torch.compiler.reset()
    linear, x, grad = problem(leading=(80,), k=64, n=64, bias=False)
    model = convert(nn.Sequential(linear, nn.Linear(64, 64)), recipe)
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(model, dynamic=True, fullgraph=True, backend=counter)
    for rows in (48, 80):
        got, expected = (step(model, x[:rows], grad[:rows], call) for call in (compiled, model))
        assert_near(got, expected, EXACT if backend == "inductor" else 0)
    assert counter.frame_count == 1


def test_a_compiled_layer_is_not_reused_for_another_config():
    torch.compiler.reset()
    linear, x, grad = problem()
    for layer in (convert(linear, "tensorwise", round_scales_to_power_of_2=each) for each in (False, True)):
        compiled = torch.compile(layer, fullgraph=True, backend="eager")
        assert_same(step(layer, x, grad, compiled), step(layer, x, grad))


@pytest.mark.slow
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("recipe", TORCHAO_RECIPES)
def test_compiled_it_saves_the_matrices_that_torchao_does(recipe):
    torch.compiler.reset()
    linear, x, _ = problem(dtype=torch.bfloat16, leading=(64,))

    def saved(library):
        kept = []
        layer = torch.compile(convert(linear, recipe, library), fullgraph=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each), print):
            layer(x.requires_grad_())
        return sum(each.nbytes for each in kept if each.dim() == 2)

    assert 0 < saved(float8) == saved(torchao.float8)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_inductor(recipe):
    torch.compiler.reset()
    linear, x, grad = problem()
    layer = convert(linear, recipe)
    assert_near(step(layer, x, grad, torch.compile(layer, fullgraph=True)), step(layer, x, grad), EXACT)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("frozen", ["input", "weight"])
def test_a_gradient_that_nobody_needs_is_not_computed(recipe, frozen):
    linear, x, grad = problem()
    layer = convert(linear, recipe)
    _, *expected = step(layer, x, grad)
    layer.zero_grad()
    layer.weight.requires_grad_(frozen != "weight")
    y = layer(x.requires_grad_(frozen != "input"))
    with Calls(torch.ops.gemm_amax.gemm if recipe not in TORCHAO_RECIPES else torch.ops.aten.mm) as seen:
        y.backward(grad)
    assert len(seen.calls) == 1
    expected[frozen == "weight"] = None
    assert_same([x.grad, layer.weight.grad, layer.bias.grad], expected)


@pytest.mark.parametrize("recipe", RECIPES)
def test_empty_batches_and_zeros(recipe, device):
    for leading in ((2, 0), (16,)):
        linear, x, grad = problem(device, leading=leading)
        assert_same(step(convert(linear, recipe), x * 0, grad * 0), step(linear, x * 0, grad * 0))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_an_overflow_shows_in_the_gradients(recipe, bad, device):
    """A loss scaler depends on it."""
    linear, x, grad = problem(device)
    grad[0, 0, 0] = bad
    _, grad_input, grad_weight, _ = step(convert(linear, recipe), x, grad)
    assert not grad_input.isfinite().all()
    assert not grad_weight.isfinite().all()


@pytest.mark.parametrize("gather", [False, True])
def test_inference_mode(gather):
    linear, x, _ = problem(dtype=torch.bfloat16)
    layer = convert(linear, "tensorwise", enable_fsdp_float8_all_gather=gather)
    with torch.inference_mode():
        got = layer(x)
    assert_same(got, layer(x))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(4, 8), "input: expected 16 features"),
        (torch.ones(4, 16, dtype=torch.int32), "input: expected dtype"),
        (torch.ones(4, 16, device="meta"), "input: expected the device"),
        (torch.ones(()), "input: expected at least 1 dimension"),
    ],
)
def test_bad_inputs(x, message):
    with pytest.raises(ValueError, match=message):
        Float8Linear(16, 16)(x)


def test_the_output_is_no_view():
    """FSDP2's hooks on a view are lost when it is changed in place."""
    assert not Float8Linear(16, 16)(torch.randn(2, 8, 16))._is_view()


def test_second_derivatives_are_refused():
    x = torch.randn(16, 16, requires_grad=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(Float8Linear(16, 16)(x).sum(), x, create_graph=True)


@pytest.mark.slow
def test_a_transformer_follows_its_bfloat16_loss_curve():
    _, *results = python(ROOT / "examples" / "train_float8.py", "--steps", 200).splitlines()
    assert [line.partition(":")[0] for line in results if line.endswith("ok")] == ["bfloat16", *RECIPES]
