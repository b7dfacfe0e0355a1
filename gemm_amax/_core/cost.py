"""How long a launch takes, in µs: one formula, on the constants of `cost_table`. Only the order matters."""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from api_base.device import Device
from gemm_amax._core.cost_table import TABLE
from gemm_amax_kernels.config.arguments import Sizes
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.weights import TILE_K, TILE_WEIGHTS

# Of two kernels that both wait for memory, the one with less to do should win.
_TIE_BREAKER = 0.01


class Constants(NamedTuple):
    start: float  # of a launch
    fixed: float  # a work tile's prologue and epilogue
    fixed_per_token: float
    k_tile: float
    k_tile_per_token: float
    split: float  # a fix-up, however many partial sums it adds
    partial: float
    memory: float  # the least time, as a multiple of what reading takes at the card's peak rate


class Effort(NamedTuple):
    """What a launch has to do. `row` names its constants, and the others count."""

    row: str
    waves: float = 1
    k_tiles: float = 0  # of a work tile
    tokens: float = 0  # of a work tile
    splits: float = 0  # the fix-ups that an SM waits for
    partials: float = 0  # the partial sums that those add
    bytes: float = 0  # that have to come from memory
    launches: float = 1


CONSTANTS = {row: Constants(*values) for row, values in TABLE.items()}


def formula(effort: Effort, c: Constants, memory_rate: float, larger: Callable[..., float] = max) -> float:
    """waves × (fixed + k-tiles × each), or what memory allows. The fit passes tensors, and their `larger`."""
    _, waves, k_tiles, tokens, splits, partials, read, launches = effort
    each = c.fixed + tokens * c.fixed_per_token + k_tiles * (c.k_tile + tokens * c.k_tile_per_token)
    busy = waves * each + splits * c.split + partials * c.partial
    return launches * c.start + larger(busy, c.memory * read / memory_rate + _TIE_BREAKER * busy)


def microseconds(efforts: Iterable[Effort], device: Device) -> float:
    time, rate = 0.0, device.memory_rate or math.inf
    for effort in efforts:
        time += formula(effort, CONSTANTS[effort.row], rate)
    return time


def least(row: str, sizes: Sizes, tile_tokens: int, device: Device) -> float:
    """No schedule of tiles of 128 weights is quicker than their even spread over the SMs, in one wave."""
    (m, n, k, l), c = sizes, CONSTANTS[row]
    k_tiles = ceil_div(m, tile_tokens) * n * k * l / (TILE_WEIGHTS * TILE_K * device.sm_count)
    return c.start + c.fixed + k_tiles * c.k_tile


def of_a_pass(moved_bytes: float, row: str = "pass", launches: float = 1) -> Effort:
    return Effort(row, 1, moved_bytes / 1e6, 0, 0, 0, moved_bytes, launches)


class Option(NamedTuple):
    """One way to schedule a kernel. That is a run-time argument, such as the number of splits."""

    time: float
    schedule: Any = None
    efforts: Sequence[Effort] = ()


class Cost(NamedTuple):
    """`time` is that of the first and quickest of the `options`, with what runs `before` any of them."""

    time: float
    options: Sequence[Option] = (Option(0.0),)
    before: Sequence[Effort] = ()


def ranked(schedules: Iterable[tuple[Any, Sequence[Effort]]], device: Device) -> list[Option]:
    """The quickest first. Times are rounded, so that equals tie and keep their order."""
    options = [Option(round(microseconds(efforts, device), 6), each, efforts) for each, efforts in schedules]
    return sorted(options, key=itemgetter(0))


def total(options: Sequence[Option], before: Sequence[Effort], device: Device) -> Cost:
    return Cost(options[0].time + microseconds(before, device), options, before)
