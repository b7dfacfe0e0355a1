"""Every private name of torch that the library uses. Each has no public form, or only a slow one."""

import functools
import operator
import sys
from typing import Any

import torch
from packaging.version import Version
from torch.autograd import forward_ad

USED: list[str] = []  # below `torch`


def _private(path: str) -> Any:
    """A torch built without CUDA lacks some, so the error waits for a call."""
    USED.append(path)

    def missing(*arguments: Any, **keywords: Any) -> Any:
        raise RuntimeError(f"gemm-amax needs torch.{path}, which torch {torch.__version__} does not have")

    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return missing


current_device = _private("_C._cuda_getDevice")
current_stream = _private("_C._cuda_getCurrentRawStream")  # of a device index, as a handle
# Memory from torch's allocator on the current device, without the cost of a tensor.
allocate = _private("_C._cuda_cudaCachingAllocator_raw_alloc")
free = _private("_C._cuda_cudaCachingAllocator_raw_delete")
_empty_on_current_device = _private("_C._dynamo.guards._empty_strided_cuda")
count_write = _private("_C._increment_version")  # of a sequence of tensors, for autograd

# Called with tensors, it gives an object whose `check` compares others with them: in type, dispatch keys,
# dtype, device, shape and strides.
tensor_guards = functools.partial(
    _private("_C._dynamo.guards.TensorGuards"), dynamic_dims_sizes=None, dynamic_dims_strides=None
)

count_dispatch_modes = _private("_C._len_torch_dispatch_stack")
in_pre_dispatch_trace = functools.partial(  # its modes have a stack of their own
    _private("_C._dispatch_tls_is_dispatch_key_included"), _private("_C.DispatchKey.PreDispatch")
)
in_functorch_transform = _private("_C._are_functorch_transforms_active")
in_jit_trace = _private("_C._is_tracing")

scaled_mm = _private("_scaled_mm")
grouped_mm = _private("_grouped_mm")
# Where that is one kernel, for bfloat16.
GROUPED_MM_ARCHS = ("sm_90a", "sm_100a") if Version(torch.__version__).release >= (2, 9) else ("sm_90a",)
unsafe_view = _private("ops.aten._unsafe_view.default")
to_copy = _private("ops.aten._to_copy")
pin_memory = _private("ops.aten._pin_memory")

make_wrapper_subclass = _private("Tensor._make_wrapper_subclass")
no_torch_function = _private("_C._disabled_torch_function_impl")
register_pytree_node = _private("utils._pytree.register_pytree_node")
attribute_key = _private("utils._pytree.GetAttrKey")
tree_map_only = _private("utils._pytree.tree_map_only")
tree_leaves = _private("utils._pytree.tree_leaves")
subclasses_as_plain = _private("_C.DisableTorchFunctionSubclass")  # a context
shares_memory = _private("_C._is_alias_of")
write_count = operator.attrgetter("_version")  # of a tensor and its views

USED += ["autograd.forward_ad._current_level", "ops.aten.add_.Tensor._schema.is_mutable"]
USED += ["ops.aten.add_.Tensor._op", "Tensor._version"]

_FORWARD_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def empty(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    ordinal: int | None,
) -> torch.Tensor:
    """`ordinal` is the device's among CUDA's, if it has one."""
    if ordinal is not None and ordinal == current_device():
        return _empty_on_current_device(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def in_forward_mode() -> bool:
    """Whether any tensor can have a tangent."""
    return forward_ad._current_level >= 0


def mutates(op: Any) -> bool:
    return op._schema.is_mutable


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that `op` writes to, with lists of tensors flattened."""
    formal = op._schema.arguments
    given = dict(zip((each.name for each in formal), args, strict=False)) | kwargs
    return tree_leaves(
        [given.get(each.name) for each in formal if each.alias_info and each.alias_info.is_write]
    )


def intercept(op: Any, call: Any) -> Any:
    """Send Python's calls of a newly defined op to `call`, and return the way into the dispatcher."""
    dispatch, op._op = op._op, call
    return dispatch


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and loaded if there is a DTensor.
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(dtensor: Any) -> torch.Tensor:
    """Unlike `to_local`, this is the very object that the DTensor holds."""
    return dtensor._local_tensor


def is_parallelized(module: torch.nn.Module) -> bool:
    """Whether a plan of `parallelize_module` has sharded it, and put its own hooks around `forward`."""
    return getattr(module, "_distribute_module_applied", False)


def carry_parallelism(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Give the forward hooks of a parallelized module to the one that takes its place."""
    for name in _FORWARD_HOOKS:
        getattr(target, name).update(getattr(source, name))
    vars(target)["_distribute_module_applied"] = True


def carry_gradient_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    """Give a parameter's hooks to the one that takes its place. Their handles then serve both."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(source, name)) is not None:
            setattr(target, name, hooks)


def is_pending_collective(tensor: Any) -> bool:
    """A functional collective's result, whose `wait()` gives the tensor."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return module is not None and isinstance(tensor, module.AsyncCollectiveTensor)


def become(module: torch.nn.Module, other: torch.nn.Module) -> None:
    """Give `module` the class, tensors and attributes of `other`. It keeps its hooks and its holders."""
    own = {name for name in vars(torch.nn.Module()) if "hook" in name} | {"training"}
    module.__class__ = type(other)
    vars(module).update({name: value for name, value in vars(other).items() if name not in own})


def has_state_dict_hook(module: torch.nn.Module, hook: Any) -> bool:
    """It may be asked of a module whose constructor has not yet run."""
    return hook in vars(module).get("_state_dict_hooks", {}).values()


def replace_state_dicts(module: torch.nn.Module, hook: Any) -> None:
    """By what `hook` returns, which the public kind of hook may not do."""
    module._register_state_dict_hook(hook)
