"""Every private name of torch that the library uses. Each has no public form, or only a slow one."""

import operator
import sys
from typing import Any

import torch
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

count_dispatch_modes = _private("_C._len_torch_dispatch_stack")
in_functorch_transform = _private("_C._are_functorch_transforms_active")
in_jit_trace = _private("_C._is_tracing")

scaled_mm = _private("_scaled_mm")
unsafe_view = _private("ops.aten._unsafe_view.default")
to_copy = _private("ops.aten._to_copy")
pin_memory = _private("ops.aten._pin_memory")

make_wrapper_subclass = _private("Tensor._make_wrapper_subclass")
no_torch_function = _private("_C._disabled_torch_function_impl")
register_pytree_node = _private("utils._pytree.register_pytree_node")
attribute_key = _private("utils._pytree.GetAttrKey")
tree_map_only = _private("utils._pytree.tree_map_only")

USED += ["autograd.forward_ad._current_level", "ops.aten.add_.Tensor._schema.is_mutable"]


def in_forward_mode() -> bool:
    """Whether any tensor can have a tangent."""
    return forward_ad._current_level >= 0


def mutates(op: Any) -> bool:
    return op._schema.is_mutable


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and loaded if there is a DTensor.
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(dtensor: Any) -> torch.Tensor:
    """Unlike `to_local`, this is the very object that the DTensor holds."""
    return dtensor._local_tensor


def is_pending_collective(tensor: Any) -> bool:
    """A functional collective's result, whose `wait()` gives the tensor."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return module is not None and isinstance(tensor, module.AsyncCollectiveTensor)
