"""A weight in a state_dict: copies in the stored format, which pass on what is written into them.

The scales in memory have no plain view, so the state cannot share them as torch's own states do. Yet loaders
such as `torch.distributed.checkpoint` write into a model's state, and expect the model to change.
"""

import dataclasses
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from api_base import checks, torch_compat
from api_base.torch_compat import is_dtensor
from gemm_amax._checkpoint import stored
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax.nn._weight import parts, sharding


class _Linked(Tensor):
    """An ordinary tensor that calls `on_write` after each write to it, or to a view of it."""

    on_write: Callable[[], None]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [each for each in torch_compat.tree_leaves((args, kwargs)) if isinstance(each, cls)]

        def linked_if_a_view(result: Tensor) -> Tensor:
            is_plain = type(result) is Tensor and result.layout == torch.strided
            owners = (each for each in given if is_plain and torch_compat.shares_memory(each, result))
            return next((_link(result, each.on_write) for each in owners), result)

        with torch_compat.subclasses_as_plain():
            versions = list(map(torch_compat.write_count, given))
            results = function(*args, **(kwargs or {}))
            for each, version in zip(given, versions, strict=True):
                if torch_compat.write_count(each) != version:
                    each.on_write()
            return torch_compat.tree_map_only(Tensor, linked_if_a_view, results)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Files hold plain tensors."""
        return unlinked(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.clone())


def _link(tensor: Tensor, on_write: Callable[[], None]) -> Tensor:
    with torch.inference_mode(False):  # Even a view can be an inference tensor, whose writes nobody counts.
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        linked = tensor.new_empty(0).set_(tensor.untyped_storage(), *layout).as_subclass(_Linked)
    linked.on_write = on_write
    return linked


def unlinked(tensor: Any) -> Any:
    with torch_compat.subclasses_as_plain():
        return tensor.detach() if isinstance(tensor, _Linked) else tensor


class _Removable(OrderedDict[str, Any]):
    """A model's state, in which `pop` of a weight's own name takes out all its parts.

    That is how torch's `ignore_frozen_params` leaves only an adapter, for Trainer's checkpoints under FSDP2.
    """

    def pop(self, key: str, *default: Any) -> Any:
        if f"{key}{stored.HEADER}" not in self:
            return super().pop(key, *default)
        for suffix in stored.SUFFIXES:
            super().pop(key + suffix, None)
        return super().pop(key, None)

    def __reduce__(self) -> Any:
        """Files hold a plain one."""
        return OrderedDict, *super().__reduce__()[1:]


def with_removable_weights(model: Any, state: dict[str, Any], prefix: str, _: Any) -> Any:
    """A state_dict hook. torch uses only the outermost module's result."""
    if prefix or not any(key.endswith(stored.HEADER) for key in state):
        return None
    removable = _Removable(state)
    vars(removable).update(getattr(state, "__dict__", {}))
    return removable


def write(layer: Any, name: str, stem: str) -> dict[str, Tensor]:
    """Of a layer's parameter. Under sharding, the parts are DTensors as it is."""
    weight = layer._parameters[name]
    with torch.inference_mode(False):
        copies = stored.write(layer._weight(name), stem, tuple(weight.shape), layer._state_device)
    state, on_write = {}, functools.partial(_pass_on, weakref.ref(layer), name, stem, copies)
    for key, part in copies.items():
        state[key] = part if part.is_meta else _link(part, on_write)
        if is_dtensor(weight) and key != stem + stored.HEADER and part.dim():
            state[key] = sharding.placed(state[key], weight.device_mesh, *_layout(weight, key, part))
    return state


def _pass_on(reference: Callable[[], Any], name: str, stem: str, copies: dict[str, Tensor]) -> None:
    """The layer takes all the parts as they are now. Those still to be written may hold anything."""
    if (layer := reference()) is None:
        return
    own, whole = layer._weight(name), copies.get(stem + stored.GLOBAL_SCALE)
    has_global_scale = check_header(layer._parameters[name], copies, stem).has_global_scale
    expected = "no global scale" if whole is None else "a global scale"
    checks.require(has_global_scale == (whole is not None), stem + stored.HEADER, expected, "the opposite")
    new = BlockScaledTensor.from_plain(
        copies[stem + stored.ELEMENTS], copies[stem + stored.SCALES], own.format
    )
    parts.overwrite(own, dataclasses.replace(new, global_scale=whole))


def _layout(weight: Any, key: str, part: Tensor) -> tuple[list[Any], tuple[int, ...]]:
    """A part's placements and whole shape. A global scale is replicated along what it is broadcast over."""
    from torch.distributed.tensor import Replicate

    *rows, k = weight.shape
    if key.endswith(stored.GLOBAL_SCALE):
        is_by_row = len(rows) == 1 or part.shape[-2] > 1
        shape = (*rows[:-1], rows[-1] if is_by_row else 1, 1)
        kept = range(len(rows) - (not is_by_row))
        return [each if getattr(each, "dim", 0) in kept else Replicate() for each in weight.placements], shape
    elements, scales = stored.line_lengths(sharding.local(weight).format, k)
    return weight.placements, (*rows, elements if key.endswith(stored.ELEMENTS) else scales)


def check_header(weight: Any, state: Mapping[str, Any], stem: str) -> stored.Header:
    def describe(format: str, shape: Any, shard: str | None) -> str:
        return f"{format} of shape {tuple(shape)}" + (f", the shard of {shard}" if shard else "")

    header, local = stored.read_header(state, stem), sharding.local(weight)
    place = (local.shape, sharding.describe(weight)) if header.shard else (weight.shape, None)
    expected, got = describe(local.format, *place), describe(header.format, header.shape, header.shard)
    checks.require(got == expected, stem + stored.HEADER, expected, got)
    return header


def read(weight: Any, state: Mapping[str, Any], stem: str) -> BlockScaledTensor:
    """This rank's share of what `state` has for a layer's parameter."""
    header = check_header(weight, state, stem)
    own = {key: state[key] for suffix in stored.SUFFIXES if (key := stem + suffix) in state}
    if is_dtensor(weight) and not header.shard:
        own = {key: _own_share(weight, key, part) for key, part in own.items()}
    for key, part in own.items():
        checks.require(not is_dtensor(part), key, "a local tensor, as the layer is not sharded", "a DTensor")
    with torch.inference_mode(False):  # or the layer would be unfit for gradients and for loading
        plain = {key: unlinked(part) for key, part in own.items()}
        new = stored.read(plain, stem, tuple(sharding.local(weight).shape))
        return parts.for_a_layer(parts.with_dimensions_of(plain.get(stem + stored.GLOBAL_SCALE), new))


def _own_share(weight: Any, key: str, part: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    if key.endswith(stored.HEADER) or not part.dim():
        return part
    mesh, (placements, _) = weight.device_mesh, _layout(weight, key, part)
    if not is_dtensor(part):
        return distribute_tensor(unlinked(part), mesh, placements, src_data_rank=None).to_local()
    places = [f"the shard of rank {each.device_mesh.get_coordinate()}" for each in (weight, part)]
    checks.require(places[0] == places[1], key, *places)
    return part.redistribute(mesh, placements).to_local()
