"""Small rules about arguments. Each raises a ValueError with the name, what was expected and what came."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from api_base.tensors import ALIGNMENT, TensorDesc


def require(holds: bool, name: str, expected: str, got: Any) -> None:
    if not holds:
        raise ValueError(f"{name}: expected {expected}, got {got}")


def one_of(name: str, value: Any, allowed: Collection[Any], kind: str = "") -> None:
    if value not in tuple(allowed):
        choices = "one of " * (len(allowed) > 1) + ", ".join(map(repr, allowed))
        raise ValueError(f"{name}: expected {kind}{choices}, got {value!r}")


def dtype(name: str, tensor: TensorDesc, allowed: Collection[Any]) -> None:
    one_of(name, tensor.dtype, allowed, "dtype ")


def rank(name: str, tensor: TensorDesc, dimensions: int) -> None:
    require(len(tensor.shape) == dimensions, name, f"{dimensions} dimensions", f"shape {tensor.shape}")


def shape(name: str, tensor: TensorDesc, expected: tuple[int, ...]) -> None:
    require(tensor.shape == expected, name, f"shape {expected}", tensor.shape)


def has_strides(tensor: TensorDesc, expected: Sequence[int]) -> bool:
    """The stride of a dimension of size 1 means nothing, and neither does any of an empty tensor."""
    triples = zip(tensor.shape, tensor.stride, expected, strict=True)
    return not tensor.numel or all(size == 1 or got == wanted for size, got, wanted in triples)


def strides(name: str, tensor: TensorDesc, expected: Sequence[int], meaning: str) -> None:
    require(has_strides(tensor, expected), name, f"strides {tuple(expected)} ({meaning})", tensor.stride)


def contiguous_dimension(name: str, tensor: TensorDesc, candidates: Mapping[int, str]) -> int:
    """Which of the named dimensions has stride 1. Its extent and the other strides must be aligned."""
    if not tensor.numel:
        return next(iter(candidates))
    found = [d for d in candidates if tensor.stride[d] == 1 and tensor.shape[d] > 1]
    found = found or [d for d in candidates if tensor.shape[d] == 1]
    layouts = " or ".join(f"{label}-major" for label in candidates.values())
    require(bool(found), name, f"a {layouts} layout", f"strides {tensor.stride}")
    major, width = found[0], tensor.dtype.itemsize
    extent = tensor.shape[major] * width
    expected = f"the contiguous dimension, {candidates[major]}, to be aligned to {ALIGNMENT} bytes"
    require(extent % ALIGNMENT == 0, name, expected, f"{extent} bytes (shape {tensor.shape})")
    others = (tensor.stride[d] for d, size in enumerate(tensor.shape) if d != major and size > 1)
    aligned = all(stride * width % ALIGNMENT == 0 for stride in others)
    require(aligned, name, f"strides aligned to {ALIGNMENT} bytes", f"{tensor.stride} of {tensor.dtype}")
    return major


def distinct_elements(name: str, tensor: TensorDesc) -> None:
    """Each stride must clear everything that the smaller ones reach."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride, tensor.shape, strict=True)):
        if size > 1 and tensor.numel:
            got = f"strides {tensor.stride} for shape {tensor.shape}"
            require(stride >= reach, name, "elements that do not overlap", got)
            reach += (size - 1) * stride


def address(name: str, tensor: TensorDesc) -> None:
    got = f"one that is {tensor.misalignment} bytes past that"
    require(not tensor.misalignment, name, f"an address aligned to {ALIGNMENT} bytes", got)


def same_device(tensors: Mapping[str, Any]) -> None:
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        require(
            tensor.device == first.device, name, f"the device of {first_name}, {first.device}", tensor.device
        )


def pair(name: str, value: Any, allowed: Collection[int]) -> tuple[int, int]:
    """A tile or cluster shape."""
    valid = isinstance(value, Sequence) and len(value) == 2 and all(v in tuple(allowed) for v in value)
    require(valid, name, f"two numbers out of {tuple(allowed)}", repr(value))
    return int(value[0]), int(value[1])
