"""This rank's part of a weight, as transformers' plans for tensor and expert parallelism have placed it."""

from typing import Any

import torch
from torch import Tensor

from api_base import checks
from api_base.torch_compat import is_dtensor
from gemm_amax._checkpoint import stored
from gemm_amax.nn._dense import Mount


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
    own = part.clone(memory_format=torch.contiguous_format)
    return like.from_local(own, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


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


def mark(layer: Any, like: Any) -> None:
    layer._hf_quantized_needs_local_tp = True  # transformers' hooks then pass it plain tensors
    if is_dtensor(like):
        ranks = like.device_mesh.mesh.flatten().tolist()
        layer._shard = stored.describe_shard(ranks.index(like.device_mesh.get_rank()), len(ranks))
