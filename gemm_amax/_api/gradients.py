"""Results that have no derivative. The forward call works, and a backward pass that reaches them raises.

An entry asks for the `sources` among its arguments, computes beside autograd, and hands both to `refusing`.
"""

import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from api_base import checks, gate, torch_compat

Sources = Sequence[tuple[str, Tensor]]  # the arguments that need a gradient, by name
Result = TypeVar("Result")


class Derived:
    """Of a block-scaled tensor, whose integer parts cannot be in autograd's graph: what it was made from.

    A leaf is held weakly, so that quantizing a weight does not keep it alive. Any other tensor is held by
    an empty one that follows it in the graph.
    """

    global_scale: Tensor | None
    _leaves: tuple[weakref.ref[Tensor], ...] = ()
    _links: tuple[Tensor, ...] = ()


def are_needed(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def sources(**arguments: Any) -> Sources:
    """Every call runs this, before its arguments are checked, so it is one flat loop that takes anything."""
    found: list[tuple[str, Tensor]] = []
    if not torch.is_grad_enabled():
        return found
    # What vmap hands to a function never says that it requires grad.
    is_hidden = not torch.compiler.is_dynamo_compiling() and torch_compat.in_functorch_transform()
    for name, value in arguments.items():
        if value is None:
            continue
        if isinstance(value, Derived):
            if value._links or value._leaves:
                for linked in (*value._links, *[leaf() for leaf in value._leaves]):
                    if linked is not None and (is_hidden or linked.requires_grad):
                        found.append((name, linked))
            value = value.global_scale
            if value is None:
                continue
        if isinstance(value, Tensor) and (value.requires_grad or (is_hidden and value.is_floating_point())):
            found.append((name, value))
    return found


def refusing(result: Result, found: Sources, who: str) -> Result:
    """`result`, a new plain or block-scaled tensor of the entry `who`, as what follows from `found`."""
    if not found:
        return result
    names = " and ".join({name: None for name, _ in found})
    message = (
        f"{who} has no derivative for its {names}, but the backward pass needs that gradient. To leave the "
        "branch out, detach what requires grad (before `quantize`, if it is quantized) or call it under "
        "torch.no_grad(). The layers pass gradients, and so does a product's C of 16 or 32 bits, to a plain "
        "`a` and to `bias`."
    )
    return _refusing(result, found, message)


def last(grad: Tensor, *inputs: Tensor) -> Tensor:
    """What a backward pass has made of `inputs` beside autograd. A second one that reaches it raises.

    torch's `once_differentiable` overlooks saved tensors, and would drop their terms.
    """
    if not torch.is_grad_enabled():
        return grad
    found = [each for tensor in inputs for each in sources(input=tensor)]
    return _refusing(grad, found, "grouped_gemm and a layer of experts have no second derivative")


def anew(result: Tensor) -> Tensor:
    """A `Function`'s result: no view, which could not be changed in place, and if compiled no alias."""
    return result.clone() if torch.compiler.is_compiling() else result.detach()


def _refusing(result: Result, found: Sources, message: str) -> Result:
    given: Any = result
    if isinstance(given, Derived):
        leaves = [source for _, source in found if _is_a_leaf(source)]
        given._leaves = tuple([weakref.ref(source) for source in leaves])
        given._links = tuple([_link(source, message) for _, source in found if not _is_a_leaf(source)])
    elif given.is_floating_point():
        for _, source in found:
            given = _Refusal.apply(given, source, message)
    return given


def _is_a_leaf(source: Tensor) -> bool:
    return not gate.is_watched() and source.is_leaf


def _link(source: Tensor, message: str) -> Tensor:
    return _Refusal.apply(source.new_empty((), dtype=torch.float32), source, message)


def check_target(name: str, target: Tensor) -> None:
    """As torch's own in-place operations do."""
    is_refused = target.requires_grad and torch.is_grad_enabled() and target.is_leaf
    checks.require(not is_refused, name, "a tensor to overwrite", "a leaf that requires grad")


@torch.library.custom_op("gemm_amax::refuse_gradient", mutates_args=())
def _refuse(grad: Tensor, shape: Sequence[int], dtype: torch.dtype, message: str) -> Tensor:
    """An op, because torch.compile traces the backward pass even of a call that never has one.

    Zeros are no reason to raise: compiled code sends them to each of its results that the loss does not use.
    """
    if grad.dtype == torch.float4_e2m1fn_x2 or grad.float().any():
        raise NotImplementedError(message)
    return grad.new_zeros(shape, dtype=dtype)


_refuse.register_fake(lambda grad, shape, dtype, message: grad.new_empty(shape, dtype=dtype))


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, source: Tensor, message: str) -> Tensor:
        return anew(result)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
        _, source, ctx.message = inputs
        ctx.shape, ctx.dtype, ctx.device = source.shape, source.dtype, source.device

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if not ctx.needs_input_grad[1]:  # It was only hidden.
            return grad, None, None
        return grad, _refuse(grad, ctx.shape, ctx.dtype, ctx.message).to(ctx.device), None
