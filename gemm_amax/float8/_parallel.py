"""The layer under tensor parallelism, where its parameters, input and output are DTensors.

Each rank multiplies its own shards. A block's scale depends on that block alone, so while shards meet between
blocks, every cast is what one process would make, and the ranks need not agree on anything.
"""

from collections.abc import Callable
from typing import Any

from torch import Size, Tensor

from api_base import checks
from api_base.torch_compat import is_dtensor
from gemm_amax._api.arguments import WIDE_DTYPES, check_tensor
from gemm_amax.float8._config import Float8LinearConfig, products
from gemm_amax_kernels.common.formats import MXFP8, ceil_div

_FEATURES = ("out_features", "in_features")


def check_weight(weight: Any, config: Float8LinearConfig) -> None:
    """From sizes that all ranks know, so that all raise and none is left waiting in a collective."""
    placements, ranks = weight.placements, weight.device_mesh.size()
    is_split = len(placements) == 1 and (placements[0].is_shard(0) or placements[0].is_shard(1))
    if not is_split:
        expected = "a DTensor that ColwiseParallel or RowwiseParallel has split over a 1-D mesh"
        raise ValueError(f"weight: expected {expected}, got the placements {placements}")
    for product in products(config):
        for kind in (product.a.kind, product.b.kind):
            expected = 'block scales, as in the "mxfp8" recipe, under tensor parallelism'
            checks.require(kind in ("blockwise", "disabled"), "config", expected, f"{kind} scales")
    # The output contracts one dimension of the weight, and the input's gradient the other.
    dim = placements[0].dim
    size = weight.shape[dim]
    shard = ceil_div(size, ranks)
    if shard < size and shard % MXFP8.size:
        raise ValueError(
            f"{_FEATURES[dim]}: {size} over {ranks} ranks gives shards of {shard}, which cut through a block "
            f"of {MXFP8.size} elements that share a scale. Use a multiple of {MXFP8.size * ranks} or fewer "
            "ranks, or leave this layer out with module_filter_fn."
        )


def check_input(input: Any, weight: Any) -> None:
    expected = "a DTensor on the mesh of the layer's sharded weight"
    checks.require(is_dtensor(input), "input", expected, f"a {type(input).__name__}")
    checks.require(input.device_mesh == weight.device_mesh, "input", expected, "one on another mesh")
    check_tensor("input", input.to_local(), WIDE_DTYPES)


def linear(local_linear: Callable[..., Tensor], input: Any, weight: Any, bias: Any) -> Tensor:
    """`local_linear(input, weight, bias)` of this rank's shards, as its part of the whole output."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard  # slow to import

    mesh, by_features = weight.device_mesh, Shard(input.dim() - 1)
    layouts: tuple[Any, ...]  # of the input, its gradient, the bias and the output
    if splits_output := weight.placements[0].is_shard(0):
        layouts = Replicate(), Partial(), Shard(0), by_features
    else:
        layouts = by_features, by_features, Replicate(), Partial()
    of_input, of_gradient, of_bias, of_output = ([each] for each in layouts)

    x = input.redistribute(placements=of_input).to_local(grad_placements=of_gradient)
    if bias is not None:
        bias = bias.redistribute(placements=of_bias).to_local()
        if not splits_output and mesh.get_local_rank():
            bias = bias - bias.detach()  # The sum over the ranks takes it once, and each gets its gradient.
    y = local_linear(x, weight.to_local(), bias)
    shape = (*input.shape[:-1], weight.shape[0])  # Shards may be uneven, so it does not follow from `y`.
    return DTensor.from_local(y, mesh, of_output, shape=Size(shape), stride=_contiguous_strides(shape))


def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return tuple(strides[::-1])
