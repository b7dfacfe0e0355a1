"""A weight that ranks share: a DTensor whose local part is a `BlockScaledWeight`."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from api_base.torch_compat import is_dtensor, local_part
from gemm_amax._core.formats import pad
from gemm_amax.nn._weight import parts
from gemm_amax_kernels.config.formats import ceil_div


def local(weight: Any) -> Any:
    return local_part(weight) if is_dtensor(weight) else weight


def placed(part: Tensor, mesh: Any, placements: Any, shape: Any) -> Any:
    """The DTensor of `shape` of which this rank has `part`."""
    from torch.distributed.tensor import DTensor  # slow to import

    strides = torch.empty(shape, device="meta").stride()
    with torch.no_grad():
        return DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=strides)


def placed_like(part: Tensor, like: Any) -> Any:
    """`part` itself if `like` is no DTensor."""
    return placed(part, like.device_mesh, like.placements, like.shape) if is_dtensor(like) else part


def describe(weight: Any) -> str | None:
    if not is_dtensor(weight):
        return None
    ranks = weight.device_mesh.mesh.flatten().tolist()
    return f"rank {ranks.index(weight.device_mesh.get_rank())} of {len(ranks)}"


def before_all_gather(
    shard: Any, mesh: Any, shape: torch.Size, strides: Any, module: Any, policy: Any
) -> Any:
    """FSDP2 gathers each row's bytes."""
    rows = parts.rows_as_bytes(parts.resized(shard, (ceil_div(shape[0], mesh.size()), *shard.shape[1:])))
    if shape[0] % mesh.size():  # It then insists on the dense shard's shape.
        rows = pad(rows, (4 * shard.shape[-1] - rows.shape[-1],)).view(torch.int32)
    return (rows,), shape[0]


def after_all_gather(shard: Any, gathered: Any, count: int, dtype: torch.dtype, *, out: Any = None) -> Any:
    whole = parts.from_bytes(gathered[0].view(torch.uint8)[:count], shard)
    if out is None:
        weight = type(shard)(dataclasses.replace(whole, dtype=dtype))
        return weight, tuple(part for part in parts.of(weight) if part is not None)
    # Through `data`, or autograd would take the parts that it has saved for changed.
    parts.overwrite(parts.mapped(out, lambda part: part.data), whole)
    return None
