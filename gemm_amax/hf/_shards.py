"""This rank's part of a weight, as transformers' plans for tensor and expert parallelism have placed it."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from api_base import checks
from api_base.torch_compat import is_dtensor
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax.nn._dense import Mount
from gemm_amax.nn._weight import sharding


def check_supported(model: Any) -> None:
    distributed = getattr(model.config, "distributed_config", None)
    for name in ("fsdp_size", "dp_size", "pp_size"):
        size = getattr(distributed, name, None) or 1
        checks.require(
            size == 1, name, "1, as block-scaled layers are split only by tp_size and ep_size", size
        )


def own_part(whole: Tensor, like: Any) -> Tensor:
    """`like` is the parameter on meta, which is a DTensor if it is sharded."""
    if not is_dtensor(like):
        return whole
    from transformers.distributed.sharding_utils import DtensorShardOperation

    return DtensorShardOperation(like).shard_tensor(whole)


def as_like(part: Tensor, like: Any) -> Tensor:
    if not is_dtensor(like):
        return part
    return sharding.placed_like(part.clone(memory_format=torch.contiguous_format), like)


def _own_indices(like: Any, dim: int) -> Tensor:
    sizes = [-1 if each == dim else 1 for each in range(like.dim())]
    numbers = torch.arange(like.shape[dim], dtype=torch.int32).view(sizes).expand(like.shape)
    return own_part(numbers, like).movedim(dim, -1)[(0,) * (like.dim() - 1)].long()


def own_rows_and_columns(
    name: str, rows: Tensor, like: Any, mount: Mount, block: int
) -> tuple[Tensor, slice | None]:
    """Of the (..., N) `rows`, and of K, where that is split."""
    if not is_dtensor(like):
        return rows, None
    indices = [_own_indices(like, dim) for dim in range(like.dim())]
    k_dim = like.dim() - 1 - mount.is_transposed
    columns, k = indices.pop(k_dim), like.shape[k_dim]
    for dim, own in enumerate(indices):
        rows = rows.index_select(dim, own)
    if len(columns) == k:
        return rows, None
    start, stop = int(columns[0]), int(columns[-1]) + 1
    checks.require(
        stop - start == len(columns), name, "a plan that gives each rank one range of inputs", like.placements
    )
    if start % block or (stop < k and stop % block):
        raise ValueError(
            f"{name}: this rank's inputs {start}:{stop} of {k} cut through a block of {block} elements that "
            "share a scale. Use fewer ranks, or leave this layer out of the plan."
        )
    return rows, slice(start, stop)


def with_agreed_global_scale(weight: BlockScaledTensor, like: Any) -> BlockScaledTensor:
    """Each rank has kept as few values as its own rows need. A state's parts must have one shape on all."""
    if not is_dtensor(like) or (whole := weight.global_scale) is None:
        return weight
    is_by_row = whole.dim() > 0 and whole.shape[-2] > 1
    extremes = torch.stack([whole.max(), -whole.min(), whole.new_tensor(is_by_row)])
    for group in like.device_mesh.get_all_groups():
        torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, group)
    most, negated_least, is_by_row = extremes.tolist()
    if most == -negated_least:
        return dataclasses.replace(weight, global_scale=whole.max())
    *experts, rows, _ = weight.shape
    shape = (*experts, rows if is_by_row or not experts else 1, 1)
    return dataclasses.replace(weight, global_scale=whole.expand(shape))


def place(layer: Any, mount: Mount, like: Any, is_bias: bool) -> None:
    """Make a layer's weight or bias a DTensor, if the dense parameter that it stands for is one."""
    if not is_dtensor(like):
        return
    from torch.distributed.tensor import Shard

    dims = list(range(like.dim()))  # the dense parameter's, in our order
    if mount.is_transposed and not is_bias:
        dims[-2:] = dims[-1], dims[-2]

    def ours(placement: Any) -> Any:
        if not hasattr(placement, "dim"):
            return placement
        dim = dims.index(placement.dim % len(dims))
        # A rank has a range of each half, which is one range once gate and up are interleaved.
        is_one_range = type(placement) is Shard or (
            mount.has_halves and dim == len(dims) - (1 if is_bias else 2)
        )
        return Shard(dim) if is_one_range else type(placement)(dim, split_factor=placement.split_factor)

    name = layer._BIASES[mount.stem] if is_bias else mount.stem
    own, shape = layer._parameters[name], [like.shape[dim] for dim in dims]
    whole = sharding.placed(own.detach(), like.device_mesh, list(map(ours, like.placements)), shape)
    layer._parameters[name] = nn.Parameter(whole, own.requires_grad)
