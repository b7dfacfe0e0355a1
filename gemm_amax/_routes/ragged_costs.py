"""How long a ragged kernel takes, in µs, if each row goes to a random expert. Fitted on Hopper."""

import math
from typing import NamedTuple

from api_base.device import Device
from gemm_amax._routes import groups as grouping
from gemm_amax_kernels.config.formats import BF16
from gemm_amax_kernels.config.grouped import (
    Groups,
    NarrowConfig,
    NarrowFastConfig,
    RaggedConfig,
    RaggedWideConfig,
)


class _Tile(NamedTuple):
    """An SM's time for each step of a tile, and for the rest. Both may grow with the tile's width."""

    step: float
    step_per_line: float
    rest: float
    rest_per_line: float


FEW_WAVES = 2  # In so few, claiming tiles gains nothing.
_LAUNCHES = 3.0
_LAST_CLAIM = 0.6  # the waves by which CTAs that claim their tiles end later than an even share would
_NARROW_STEP, _TWO_CREWS_STEP = {8: 0.34, 16: 0.38, 32: 0.41, 48: 0.46, 64: 0.55}, 0.35
_NARROW_REST = {1: (0.7, 0.014), 2: (0.4, 0.008)}  # by the CTAs of an SM, which hide each other's
_NARROW_FAST = {1: _Tile(0.37, 0, 0.35, 0.03), 2: _Tile(0.36, 0, 0.16, 0.02)}
_WIDE_EXACT, _WIDE_FAST = _Tile(0.7, 0.0027, 1.6, 0.014), _Tile(0.31, 0.0021, 1.6, 0.014)
_REFETCHING, _REFETCHING_FAST = 1.06, 1.12
_SATURATING = 0.66  # the share of the memory's peak rate from which a product mostly waits for it


def _tile(config: RaggedConfig) -> _Tile:
    if isinstance(config, RaggedWideConfig):
        return _WIDE_EXACT if config.operand == BF16 else _WIDE_FAST
    if config.is_fast:
        return _NARROW_FAST[config.ctas_per_sm]
    step = _TWO_CREWS_STEP if config.two_crews else _NARROW_STEP[config.tile_tokens]
    return _Tile(step, 0, *_NARROW_REST[config.ctas_per_sm])


def _refetches(config: RaggedConfig, line_bytes: int) -> bool:
    """Where a row ends inside a fetch of L2's, two CTAs evict some of the rest before it is used."""
    return (
        isinstance(config, NarrowConfig) and config.ctas_per_sm == 2 and line_bytes % config.fetch_bytes != 0
    )


def count_waves(config: RaggedConfig, tiles: float, across: int, sm_count: int) -> float:
    """Each of the `tiles` of tokens meets `across` tiles of weights."""
    return tiles * across / (sm_count * config.ctas_per_sm)


def time(
    config: RaggedConfig, groups: Groups, across: int, steps: int, line_bytes: int, sm_count: int
) -> float:
    """The rows of the weights have `line_bytes`."""
    tiles = grouping.likely_tiles(groups)
    width, waves = config.tile_tokens, count_waves(config, tiles, across, sm_count)
    if isinstance(config, (NarrowFastConfig, RaggedWideConfig)):
        width = next((each for each in config.widths if each >= groups.rows / tiles), width)
    waves, tile = waves + _LAST_CLAIM if waves > FEW_WAVES else math.ceil(waves), _tile(config)
    if not config.is_fast and _refetches(config, line_bytes):
        tile = tile._replace(step=tile.step * _REFETCHING)
    each = steps * (tile.step + tile.step_per_line * width) + tile.rest + tile.rest_per_line * width
    return _LAUNCHES + waves * config.ctas_per_sm * each


def handicap(
    config: RaggedConfig, groups: Groups, n: int, line_bytes: int, time: float, device: Device
) -> float:
    """A factor for the choice among a route's kernels, whose `time` assumes that memory keeps up.

    The fast loop is slowed by what two CTAs fetch twice only where it does not.
    """
    if not (config.is_fast and _refetches(config, line_bytes) and device.memory_rate):
        return 1
    rate = min(groups.experts, grouping.likely_tiles(groups)) * n * line_bytes / time
    return _REFETCHING_FAST if rate > _SATURATING * device.memory_rate else 1
