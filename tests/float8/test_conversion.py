"""`convert_to_float8_training` keeps all that a layer had, or changes nothing."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from gemm_amax.float8 import Float8Linear, Float8LinearConfig, convert_to_float8_training

LAYER_HOOKS = [
    "register_forward_pre_hook",
    "register_forward_hook",
    "register_full_backward_pre_hook",
    "register_full_backward_hook",
    "register_state_dict_pre_hook",
    "register_state_dict_post_hook",
    "register_load_state_dict_pre_hook",
    "register_load_state_dict_post_hook",
]


def use(model):
    model(torch.randn(4, 16, requires_grad=True)).sum().backward()
    model.load_state_dict(model.state_dict())


@pytest.mark.parametrize("is_root", [False, True])
@pytest.mark.parametrize("register", LAYER_HOOKS)
def test_a_layers_hook_is_kept_and_its_handle_removes_it(register, is_root):
    linear, seen = nn.Linear(16, 16), []
    handle = getattr(linear, register)(lambda layer, *_: seen.append(type(layer)))
    model = convert_to_float8_training(linear if is_root else nn.Sequential(linear))
    use(model)
    handle.remove()
    use(model)
    assert seen == [Float8Linear]


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_weights_hook_is_kept_under_float8_all_gather(register):
    model, seen = nn.Sequential(nn.Linear(16, 16)), []
    handle = getattr(model[0].weight, register)(lambda tensor: seen.append(tensor.shape))
    convert_to_float8_training(model, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True))
    use(model)
    handle.remove()
    use(model)
    assert seen == [(16, 16)]


def test_buffers_other_parameters_attributes_and_outside_references_are_kept():
    linear, x = nn.Linear(16, 16), torch.randn(4, 16)
    expected = Float8Linear.from_float(copy.deepcopy(linear))(x)
    linear.register_buffer("mask", torch.ones(16))
    linear.gain, linear.tag = nn.Parameter(torch.ones(())), "mine"
    model = convert_to_float8_training(nn.Sequential(linear))
    assert set(model.state_dict()) == {"0.weight", "0.bias", "0.mask", "0.gain"}
    assert model[0].tag == "mine"
    assert torch.equal(linear(x), expected)


def check_refused(model, message, **options):
    kinds = [type(layer) for layer in model]
    with pytest.raises(ValueError, match=message):
        convert_to_float8_training(model, **options)
    assert [type(layer) for layer in model] == kinds


def test_a_replaced_forward_is_refused():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    inner = model[1].forward
    model[1].forward = lambda x: 2 * inner(x)
    check_refused(model, "^1: its `forward` has been replaced")


def test_two_answers_for_one_layer_are_refused():
    twice = nn.Linear(16, 16)
    model = nn.Sequential(nn.Linear(16, 16), twice, twice)
    check_refused(model, "one answer for 1 and 2", module_filter_fn=lambda _, name: name != "2")


def test_a_layer_that_fsdp_has_taken_over_is_refused():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        fully_shard(model[1], mesh=init_device_mesh("cpu", (1,)))
        check_refused(model, "^1: .*before fully_shard")
    finally:
        dist.destroy_process_group()
