"""A weight as the values that it stands for. They can be read by any operator, and written by none."""

from typing import Any

import torch
from torch import Tensor

from api_base import torch_compat

FROZEN = (
    "a block-scaled weight cannot be changed, since rounding would erase most of the change. Change the "
    "dense model and quantize that, or leave this layer dense. An adapter can stay as it is, unmerged"
)


class Values(Tensor):
    """A tensor with no memory, whose values `dense` computes."""

    __torch_function__ = torch_compat.no_torch_function

    def dense(self) -> Tensor:
        raise NotImplementedError

    def root(self) -> Any:
        """The weight whose values these are."""
        return self

    def tolist(self) -> Any:
        return self.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        from gemm_amax.nn._weight.rules import dispatch  # which needs the subclasses

        return dispatch(op, args, kwargs or {})


class View(Values):
    """Such as `weight.T`. Were it a dense copy, a write to it would be lost in silence."""

    def __new__(cls, weight: Values, size: Any, stride: Any, offset: int) -> "View":
        return without_memory(cls, weight, size, stride, offset)

    def __init__(self, weight: Values, *_: Any) -> None:
        self.weight = weight

    def dense(self) -> Tensor:
        return self.weight.dense().as_strided(self.shape, self.stride(), self.storage_offset())

    def root(self) -> Any:
        return self.weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a view of shape {tuple(self.shape)} of {self.weight!r}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().clone().__reduce_ex__(protocol)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["weight"], self.storage_offset()

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], offset: int, size: Any, stride: Any) -> "View":
        return View(inner["weight"], size, stride, offset)


def without_memory(cls: Any, like: Any, *layout: Any) -> Any:
    """Never an inference tensor, which could be no view of an ordinary one."""
    with torch.inference_mode(False):
        return torch_compat.make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=like.device)


def by_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What `op` gives for dense tensors with these values."""
    if any(isinstance(each, Values) for each in torch_compat.written_by(op, args, kwargs)):
        raise ValueError(f"weight: {FROZEN} (in {op})")
    if op.is_view and isinstance(first := args[0], Values):
        memory = torch.empty(first.root().shape, dtype=first.dtype, device="meta")
        views = op(
            memory.as_strided(first.shape, first.stride(), first.storage_offset()), *args[1:], **kwargs
        )

        def lazily(view: Tensor) -> Tensor:
            if view.dtype != first.dtype:
                raise ValueError(f"weight: a block-scaled weight has no bytes of {first.dtype} to view")
            layout = view.shape, view.stride(), view.storage_offset()
            is_whole = layout == (memory.shape, memory.stride(), 0)
            return type(first.root())(first.root()) if is_whole else View(first.root(), *layout)

        return torch_compat.tree_map_only(Tensor, lazily, views)
    args, kwargs = torch_compat.tree_map_only(Values, lambda each: each.dense(), (args, kwargs))
    return op(*args, **kwargs)
