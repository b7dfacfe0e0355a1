"""Which experts the tokens choose, in a rotation that finds none of them in L2."""

import torch
from torch import Tensor

from benchmarks import graphs
from benchmarks.mixtures import Experts


def _generator() -> torch.Generator:
    """Every run and suite gets the same groups. With few tokens, times follow how many experts are in use."""
    return torch.Generator().manual_seed(0)


def uniform(experts: Experts, tokens: int) -> Tensor:
    """(tokens, top): distinct experts for each token, all as likely."""
    shape = experts.shape
    scores = torch.rand(tokens, shape.experts, generator=_generator())
    return scores.topk(shape.top).indices.to(experts.device)


def skewed(experts: Experts, tokens: int) -> Tensor:
    """Half of the rows go to one expert, and the rest to the others at random.

    A token thus has that expert several times, which only a product on sorted rows can be given.
    """
    shape = experts.shape
    index = torch.randint(1, shape.experts, (tokens * shape.top,), generator=_generator())
    index[::2] = 0
    return index.view(tokens, shape.top).to(experts.device)


def bytes_in_use(experts: Experts, index: Tensor) -> int:
    return len(index.unique()) * (experts.gate_up.expert_bytes + experts.down.expert_bytes)


def rotation(experts: Experts, index: Tensor) -> list[Tensor]:
    """`index` under several numberings of the experts. Each takes those that have waited longest.

    So all have groups of the same sizes, and read as many bytes.
    """
    used, ranks = index.unique(return_inverse=True)
    queue = torch.randperm(experts.shape.experts, device=experts.device)
    turns = graphs.copies_needed(bytes_in_use(experts, index), experts.device)
    return [queue.roll(-turn * len(used))[ranks] for turn in range(turns)]
