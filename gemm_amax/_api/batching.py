"""Ragged groups of rows as batches of equal matrices, which the dense products can take.

On a GPU the host never learns where the groups end, so every shape here follows from T and E alone. Each
group is cut into tiles of one height, and its last tile is filled up with rows whose results are dropped.
With a height of 4, the ends [5, 5, 7] and T = 8:

    tile    0          1          2          3
    expert  0          0          2          2 (spare)
    rows    0 1 2 3    4 5 6 7    5 6 7 7    7 7 7 7
    kept    x x x x    x          x x
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from gemm_amax_kernels.config.formats import ceil_div

# From (L,) experts and the (L, height) rows that each is to take, to their (L, height, N) results.
Multiply = Callable[[Tensor, Tensor], Tensor]

BATCH_BYTES = 2**28  # of the experts' copies that exist at one time
# Up to this many rows, a product's time goes into reading its weight.
_LEAST_HEIGHT = 16


def over_groups(offs: Tensor, result: Tensor, expert_bytes: int, multiply: Multiply) -> Tensor:
    """Fill the (T, N) `result`, with zeros past the last end. `multiply` copies `expert_bytes` an expert."""
    if offs.device.type == "cpu":
        return group_by_group(offs, result, expert_bytes, multiply)
    return tile_by_tile(offs, result, expert_bytes, multiply)


def expert_of_each_row(ends: Tensor, rows: int) -> Tensor:
    """It is E for those past the last end."""
    return torch.searchsorted(ends, torch.arange(rows, device=ends.device, dtype=ends.dtype), right=True)


def sensible_ends(offs: Tensor, rows: int) -> Tensor:
    """They never fall, and stay in [0, rows]."""
    return offs.long().clamp(0, rows).cummax(0).values


def group_by_group(offs: Tensor, result: Tensor, expert_bytes: int, multiply: Multiply) -> Tensor:
    groups = list(itertools.pairwise([0, *offs.tolist()]))
    for expert, (start, end) in enumerate(groups):
        if not start <= end <= len(result):
            expected = f"ends that never fall and stay in [0, {len(result)}]"
            raise ValueError(f"offs: expected {expected}, got {end} after {start} at index {expert}")
    result.zero_()
    for expert, (start, end) in enumerate(groups):
        if start < end and result.numel():
            rows = torch.arange(start, end, device=offs.device)
            result[start:end] = multiply(rows.new_full((1,), expert), rows[None])[0]
    return result


def _tiling(rows: int, experts: int) -> tuple[int, int]:
    """The height, and the most tiles that any ends can need. Half a mean group wastes half of all rows."""
    height = min(rows, ceil_div(rows, 2 * experts * _LEAST_HEIGHT) * _LEAST_HEIGHT)
    return height, (rows + min(rows, experts) * (height - 1)) // height


def tile_by_tile(offs: Tensor, result: Tensor, expert_bytes: int, multiply: Multiply) -> Tensor:
    total, experts = len(result), len(offs)
    if not (result.numel() and experts):
        return result.zero_()
    height, count = _tiling(total, experts)
    ends = sensible_ends(offs, total)
    sizes = torch.diff(ends, prepend=ends.new_zeros(1))
    tiles = (sizes + height - 1) // height
    tile_ends = tiles.cumsum(0)
    # A place is a row of the tiles laid end to end. It is this much further on than its row of A.
    shift = (tile_ends - tiles) * height - (ends - sizes)
    places = torch.arange(count * height, device=offs.device).view(count, height)
    tile_experts = expert_of_each_row(tile_ends, count).clamp_(max=experts - 1)
    tile_rows = (places - shift[tile_experts, None]).clamp_(max=total - 1)

    step = max(1, BATCH_BYTES // max(1, expert_bytes))
    parts = [multiply(*batch) for batch in zip(tile_experts.split(step), tile_rows.split(step), strict=True)]
    tiled = (parts[0] if len(parts) == 1 else torch.cat(parts)).flatten(0, 1)

    row_experts = expert_of_each_row(ends, total)
    own_places = torch.arange(total, device=offs.device) + shift[row_experts.clamp(max=experts - 1)]
    torch.index_select(tiled, 0, own_places.clamp_(max=len(tiled) - 1), out=result)
    return result.masked_fill_((row_experts == experts)[:, None], 0)
