"""A linear layer under torch's tensor parallelism, where its input, bias and output are DTensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Size, Tensor

from api_base import checks
from api_base.tensors import contiguous_strides
from api_base.torch_compat import is_dtensor
from gemm_amax._api.arguments import WIDE_DTYPES, check_tensor
from gemm_amax_kernels.config.formats import ceil_div

FEATURES = ("out_features", "in_features")


class Sharding(NamedTuple):
    """How an (out_features, in_features) weight is shared out among the ranks."""

    mesh: Any
    dim: int

    def own_part(self, size: int) -> slice:
        share = ceil_div(size, self.mesh.size())
        start = share * self.mesh.get_local_rank()
        return slice(min(start, size), min(start + share, size))

    def check_blocks(self, size: int, block: int) -> None:
        """From sizes that all ranks know, so that all raise and none is left waiting in a collective."""
        ranks = self.mesh.size()
        share = ceil_div(size, ranks)
        if share < size and share % block:
            raise ValueError(
                f"{FEATURES[self.dim]}: {size} over {ranks} ranks gives shards of {share}, which cut through "
                f"a block of {block} elements that share a scale. Use a multiple of {block * ranks} or fewer "
                "ranks, or leave this layer unconverted."
            )


def sharding_of(weight: Any) -> Sharding:
    placements = weight.placements
    if not (len(placements) == 1 and (placements[0].is_shard(0) or placements[0].is_shard(1))):
        expected = "a DTensor that ColwiseParallel or RowwiseParallel has split over a 1-D mesh"
        raise ValueError(f"weight: expected {expected}, got the placements {placements}")
    return Sharding(weight.device_mesh, placements[0].dim)


def check_input(input: Any, mesh: Any, in_features: int) -> None:
    expected = "a DTensor on the mesh of the layer's sharded weight"
    checks.require(is_dtensor(input), "input", expected, f"a {type(input).__name__}")
    checks.require(input.device_mesh == mesh, "input", expected, "one on another mesh")
    check_tensor("input", input.to_local(), WIDE_DTYPES)
    if input.shape[-1] != in_features:
        raise ValueError(f"input: expected {in_features} features, got shape {tuple(input.shape)}")


def linear(
    local: Callable[..., Tensor], input: Any, bias: Any, sharding: Sharding, out_features: int
) -> Tensor:
    """`local(input, bias)` of this rank's shards, as its part of the whole output."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard  # slow to import

    mesh, by_features = sharding.mesh, Shard(input.dim() - 1)
    layouts: tuple[Any, ...]  # of the input, its gradient, the bias and the output
    if sharding.dim == 0:
        layouts = Replicate(), Partial(), Shard(0), by_features
    else:
        layouts = by_features, by_features, Replicate(), Partial()
    of_input, of_gradient, of_bias, of_output = ([each] for each in layouts)

    x = input.redistribute(placements=of_input).to_local(grad_placements=of_gradient)
    if bias is not None:
        bias = bias.redistribute(placements=of_bias).to_local()
        if sharding.dim == 1 and mesh.get_local_rank():
            bias = bias - bias.detach()  # The sum over the ranks takes it once, and each gets its gradient.
    shape = (*input.shape[:-1], out_features)  # Shards may be uneven, so it does not follow from this one.
    strides = contiguous_strides(shape)
    return DTensor.from_local(local(x, bias), mesh, of_output, shape=Size(shape), stride=strides)
