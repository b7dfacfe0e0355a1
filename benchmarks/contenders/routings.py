"""Which experts the tokens choose, in a rotation that finds none of them in L2."""

import torch
from torch import Tensor

from benchmarks.contenders import products
from benchmarks.contenders.operands import MXFP4, Format
from benchmarks.harness import graphs
from benchmarks.shapes import Model


def _generator() -> torch.Generator:
    """Every contender and run gets the same groups. With few tokens, times follow how many are in use."""
    return torch.Generator().manual_seed(0)


def uniform(model: Model, tokens: int) -> Tensor:
    """(tokens, top): distinct experts for each token, all as likely."""
    return torch.rand(tokens, model.experts, generator=_generator()).topk(model.top).indices


def skewed(model: Model, tokens: int) -> Tensor:
    """Half of the rows go to one expert, and the rest to the others at random.

    A token thus has that expert several times, which only a product on sorted rows can be given.
    """
    index = torch.randint(1, model.experts, (tokens * model.top,), generator=_generator())
    index[::2] = 0
    return index.view(tokens, model.top)


def with_shares(model: Model, tokens: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """A router's choice, as a layer takes it."""
    shares = torch.rand(tokens, model.top, device=device).softmax(-1).bfloat16()
    return uniform(model, tokens).to(device), shares


def bytes_in_use(model: Model, index: Tensor, format: Format) -> int:
    return len(index.unique()) * products.stored_bytes(model.mlp, format)


def rotation(model: Model, index: Tensor, device: torch.device) -> list[Tensor]:
    """`index` under several numberings of the experts. Each takes those that have waited longest.

    So all have groups of the same sizes, and read as many bytes.
    """
    used, ranks = index.unique(return_inverse=True)
    queue = torch.randperm(model.experts, generator=_generator())
    turns = graphs.copies_needed(bytes_in_use(model, index, MXFP4), device)
    return [queue.roll(-turn * len(used))[ranks].to(device) for turn in range(turns)]
