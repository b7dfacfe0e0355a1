"""A layer's weight in the hands of code that takes it for an ordinary parameter."""

import copy
import io
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from gemm_amax import BlockScaledTensor, cat, gemm, quantize, stack
from gemm_amax._api.experts import chain
from gemm_amax.nn import BlockScaledExperts, BlockScaledLinear
from tests.support.quantized import ALL_FORMATS, assert_same_bits, normal, varied

N, K = 24, 80
# Never write this file again: it stands for those that users have saved.
SAVED = Path(__file__).parents[1] / "data" / "saved_weights_v1.pt"
every_mode = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])


def linear(format="nvfp4", device="cpu", seed=0):
    return BlockScaledLinear(quantize(varied(N, K, seed=seed).float().to(device), format))


def experts(device="cpu"):
    gate_up, down = (
        stack([quantize(varied(*shape, seed=seed).float().to(device), "nvfp4") for seed in range(3)])
        for shape in ((2 * N, K), (K, N))
    )
    return BlockScaledExperts(gate_up, down)


def test_it_is_a_frozen_parameter_and_a_block_scaled_tensor():
    model = nn.ModuleDict({"linear": linear(), "experts": experts()})
    shapes = {name: tuple(each.shape) for name, each in model.named_parameters()}
    assert shapes == {"linear.weight": (N, K), "experts.gate_up": (3, 2 * N, K), "experts.down": (3, K, N)}
    assert not list(model.buffers())
    for weight in model.parameters():
        assert isinstance(weight, nn.Parameter)
        assert isinstance(weight, BlockScaledTensor)
        assert not weight.requires_grad
        assert weight.numel() * weight.element_size() == pytest.approx(weight.nbytes)


READS = {
    "product": lambda w: normal(4, K).to(w.device) @ w.T,
    "linear": lambda w: nn.functional.linear(normal(4, K).to(w.device), weight=w),
    "data": lambda w: w.data + 0,
    "type": lambda w: w.type(torch.float16),
    "double": lambda w: (w.double() / 3).float(),
    "rows": lambda w: w[3:17].to(torch.bfloat16),
    "steps": lambda w: w[1::3, 5:60:2],
    "columns": lambda w: w[:, 32:75],
    "inside a block": lambda w: w[:, 7:],
    "row": lambda w: w[-2],
    "column": lambda w: w[:, 9],
    "gather": lambda w: w[torch.tensor([5, 0, 5])],
    "chunk": lambda w: torch.stack(w.chunk(2)) - torch.stack(w.chunk(2, 1)).view(2, -1, K),
    "unsqueeze": lambda w: w.unsqueeze(0).expand(2, -1, -1).transpose(1, 2)[1, 3:].reshape(-1),
    "pad": lambda w: nn.functional.pad(w, (0, 19, 0, 3)),
    "norm": lambda w: w.norm(dim=1),
    "list": lambda w: torch.tensor(w.T.tolist()),
    "copy": lambda w: torch.empty(N, K).copy_(w),
    "zeros": lambda w: torch.cat([w.new_zeros(2, K), torch.zeros_like(w)]),
    "deepcopy": copy.deepcopy,
}


@every_mode
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_torch_reads_its_values(format, read, mode, device):
    weight = linear(format, device).weight
    with mode():
        assert_same_bits(READS[read](weight) * 1, READS[read](weight.dequantize()))


def test_a_gradient_passes_code_that_multiplies_by_it():
    weight, x = linear().weight, normal(4, K).requires_grad_()
    assert_same_bits(
        *(torch.autograd.grad((x @ each.T).square().sum(), x) for each in (weight, weight.dequantize()))
    )


WRITES = {
    "data.copy_": lambda w: w.data.copy_(torch.ones(w.shape)),
    "detach.zero_": lambda w: w.detach().zero_(),
    "add_": lambda w: w.data.add_(1),
    "init": nn.init.normal_,
    "row": lambda w: w.data.__setitem__(0, 0),
    "rows": lambda w: w[:2].copy_(torch.ones(w[:2].shape)),
    "transposed": lambda w: w.mT.mul_(2),
    "flat": lambda w: w.view(-1)[3:].fill_(1),
    "out": lambda w: torch.add(w, 1, out=w.data),
    "foreach": lambda w: torch._foreach_mul_([w], 2),
    "data =": lambda w: setattr(w, "data", torch.ones(w.shape)),
    "train": lambda w: w.requires_grad_(),
    "train =": lambda w: setattr(w, "requires_grad", True),
}


@every_mode
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    "weight", [lambda: linear("mxfp8").weight, lambda: experts().down], ids=["linear", "experts"]
)
def test_a_write_is_refused_and_changes_nothing(weight, write, mode):
    own = weight()
    with (
        mode(),
        pytest.raises(ValueError, match=r"^weight: a block-scaled weight cannot be (changed|trained)"),
    ):
        WRITES[write](own)
    assert_same_bits(own, weight())


def test_a_dense_parameter_cannot_take_its_place():
    layer = linear()
    with pytest.raises(ValueError, match="cannot be changed"):
        layer.weight = nn.Parameter(torch.ones(N, K))
    with pytest.raises(ValueError, match="has put a dense tensor in the place"):
        torch.func.functional_call(layer, {"weight": torch.ones(N, K)}, normal(2, K))
    assert_same_bits(layer.weight, linear().weight)


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_another_weight_brings_its_bits(format, device):
    layer, other, x = linear(format, device), linear(format, device, seed=1), normal(2, K).to(device)
    for _ in range(3):  # so that it keeps a plan
        layer(x)
    layer.weight.data.copy_(other.weight)
    assert_same_bits((layer.weight, layer(x)), (other.weight, other(x)))
    layer.weight = linear(format, device).weight
    assert_same_bits(layer(x), linear(format, device)(x))


def test_rows_of_another_weight_bring_theirs_unless_they_need_another_global_scale():
    layer, other = linear("mxfp4"), linear("mxfp4", seed=1)
    layer.weight[4:9] = other.weight[:5]
    own = linear("mxfp4").weight
    assert_same_bits(layer.weight, cat([own[:4], other.weight[:5], own[9:]]))
    layer = linear()
    with pytest.raises(ValueError, match="global scale of their own"):
        layer.weight[4:9] = linear(seed=1).weight[:5]
    assert_same_bits(layer.weight, linear().weight)


def test_a_cast_of_its_data_changes_only_its_dtype():
    """As peft's `prepare_model_for_kbit_training` does to every parameter."""
    layer = linear().bfloat16()
    layer.weight.data = layer.weight.data.to(torch.float32)
    assert layer.weight.dtype == torch.float32
    assert_same_bits(layer.weight, linear().weight)


def test_it_does_what_a_block_scaled_tensor_does(device):
    q, x = quantize(varied(N, K).to(device), "nvfp4"), normal(4, K).to(device).bfloat16()
    weight = BlockScaledLinear(q).weight
    again = BlockScaledTensor.from_plain(
        weight.data.view(torch.uint8), weight.scales, "nvfp4", weight.global_scale
    )
    for use in (lambda w: w[2:9, 16:], lambda w: cat([w, w]), lambda w: w.cpu(), lambda w: gemm(x, w)):
        assert_same_bits((use(weight), use(again)), (use(q), use(q)))
    compiled = torch.compile(
        lambda w: gemm(x, w)[0] + w.dequantize().sum(), fullgraph=True, backend="aot_eager"
    )
    assert_same_bits(compiled(weight), gemm(x, q)[0] + q.dequantize().sum())
    torch.compiler.reset()


def test_a_compiled_layer_can_move_and_its_parts_are_static_for_cuda_graphs():
    static = []

    def compiler(graph, inputs):
        static.append(len(inputs) - len(torch._guards.TracingContext.get().fw_metadata.static_input_indices))
        return graph

    layer, x = linear(), normal(2, K)
    compiled = torch.compile(
        layer, fullgraph=True, backend=torch._dynamo.backends.common.aot_autograd(fw_compiler=compiler)
    )
    assert_same_bits(compiled(x), layer(x))
    assert static == [1]  # all but the input
    assert layer.half().to("meta").weight.is_meta
    torch.compiler.reset()


def test_saved_weights_keep_opening():
    row = torch.tensor([6, -4, 3, -2, 1.5, -1, 0.5, 0]).repeat(5)[:39]
    values = torch.stack([row, -row / 4, 2 * row])
    weights = {format: BlockScaledLinear(quantize(values, format)).weight for format in ALL_FORMATS}
    torch.save(weights, file := io.BytesIO())
    for loaded in (torch.load(SAVED), torch.load(io.BytesIO(file.getvalue()))):
        assert {each.dtype for each in loaded.values()} == {torch.float32}
        assert_same_bits(tuple(loaded.values()), tuple(weights.values()))


def test_a_weight_whose_global_scale_is_not_finite_makes_no_layer():
    with pytest.raises(ValueError, match=r"^weight\.global_scale: expected a finite"):
        BlockScaledLinear(quantize(torch.full((N, K), torch.inf), "nvfp4"))


def test_threads_with_other_sizes_each_run_their_own_plan(monkeypatch):
    """Another thread's call comes between every two lines of this one's."""

    class Chain:
        def __init__(self, signature, *_):
            self.run = lambda passed: torch.tensor([signature[0][0][0], len(passed[0][0])])

    def call(tokens):
        return layer(torch.zeros(tokens, K).bfloat16(), torch.zeros(tokens, 1).int(), torch.ones(tokens, 1))

    def interrupt(frame, event, _):
        if frame.f_code.co_name != "_by_chain":
            return None
        call(7)
        return interrupt

    monkeypatch.setattr(chain, "find", Chain)
    layer, previous = experts(), sys.gettrace()
    sys.settrace(interrupt)
    try:
        planned, given = call(3).tolist()
    finally:
        sys.settrace(previous)
    assert planned == given == 3
