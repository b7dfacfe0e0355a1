"""What the tests of whole models share. `tests.support.foreign.tiny` builds them."""

import copy

import torch

from gemm_amax import BlockScaledTensor
from gemm_amax.nn import BlockScaledExperts, BlockScaledLinear

ARCHITECTURES = ("llama", "gpt2", "gpt_oss", "qwen3_moe", "mixtral", "deepseek_v3")
TOKENS = torch.randint(3, 64, (2, 9), generator=torch.Generator().manual_seed(1))
# Between float32 models with the same weights. Ours round each layer's input to bfloat16, by 2^-9 at most.
# A row out of place, or a scale that is off by a tenth, gives over ten times this.
SAME_WEIGHTS = 2.0**-7


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(tokens.to(model.device), use_cache=False).logits.cpu()


def loss(model):
    tokens = TOKENS.to(model.device)
    return model(tokens, labels=tokens, use_cache=False).loss


def trainable(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def layers(model):
    ours = (BlockScaledLinear, BlockScaledExperts)
    return {name: module for name, module in model.named_modules() if isinstance(module, ours)}


def weights(model):
    """The block-scaled parameters, or this rank's parts of them."""
    local = (getattr(each, "_local_tensor", each) for each in model.parameters())
    return [each for each in local if isinstance(each, BlockScaledTensor)]


def dense_matrices(model):
    """The last two parts of their names."""
    dense = {name: each for name, each in model.named_parameters() if not isinstance(each, BlockScaledTensor)}
    names = [name for name, each in dense.items() if each.dim() > 1 and not name.endswith("bias")]
    return {".".join(name.split(".")[-2:]) for name in names}


def _rounded(module, inputs):
    """As our layers round their input. Without it, a router that follows may break a near tie another way."""
    return inputs[0] + (inputs[0].bfloat16() - inputs[0]).detach()


@torch.no_grad()
def dequantized(model, dense):
    """A float32 copy of `dense`, which runs transformers' own code, with the weights of `model`'s layers."""
    twin = copy.deepcopy(dense).float()
    for name, layer in layers(model).items():
        module = twin.get_submodule(name)
        if isinstance(layer, BlockScaledLinear):
            weight = layer.weight.dequantize()
            module.weight.copy_(weight if isinstance(module, torch.nn.Linear) else weight.T)
            module.register_forward_pre_hook(_rounded)
            continue
        first, down = layer.gate_up.dequantize(), layer.down.dequantize()
        if module.has_gate and module.is_concatenated:
            first = torch.cat([first[:, 0::2], first[:, 1::2]], 1)
        own = module.gate_up_proj if module.has_gate else module.up_proj
        own.copy_(first.mT if module.is_transposed else first)
        module.down_proj.copy_(down.mT if module.is_transposed else down)
    return twin


def assert_same_state(actual, expected):
    actual, expected = actual.state_dict(), expected.state_dict()
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name].cpu(), expected[name].cpu())] == []
