"""How long a ragged kernel takes, in µs, if each row goes to a random expert. Fitted on Hopper."""

import math

from gemm_amax._routes import groups as grouping
from gemm_amax_kernels.common.formats import BF16
from gemm_amax_kernels.ragged.config import FETCH_BYTES, Groups, NarrowConfig, RaggedConfig

_LAUNCHES = 3.0
# An SM's time for a step of one tile. For the wide loops it grows with the width that the tile takes.
_NARROW_STEP, _TWO_CREWS_STEP = {8: 0.33, 16: 0.38, 24: 0.41, 32: 0.45, 48: 0.5, 64: 0.55}, 0.35
_EXACT_STEP, _FAST_STEP = (0.7, 0.0027), {64: (0.29, 0.0022), 288: (0.33, 0.0023)}
_EPILOGUE = {1: (0.7, 0.014), 2: (0.4, 0.008)}  # by the CTAs of an SM, which hide each other's
_WIDE_TILE = 0.9  # what a tile of the wide loops takes besides, which tells where K is short
# Where a row ends inside a fetch of L2's, two CTAs evict some of the rest before it is used.
_REFETCHING = 1.15


def _step(config: RaggedConfig, width: float) -> float:
    if isinstance(config, NarrowConfig):
        return _TWO_CREWS_STEP if config.two_crews else _NARROW_STEP[config.tile_tokens]
    fixed, per_line = _EXACT_STEP if config.operand == BF16 else _FAST_STEP[config.tile_tokens]
    return fixed + per_line * width


def time(
    config: RaggedConfig, groups: Groups, across: int, steps: int, line_bytes: int, sm_count: int
) -> float:
    """A tile of tokens meets `across` tiles of weights, whose rows have `line_bytes`."""
    tiles, ctas = grouping.likely_tiles(groups), config.ctas_per_sm
    width, (fixed, per_line) = config.tile_tokens, _EPILOGUE[ctas]
    if not isinstance(config, NarrowConfig):
        width = next((each for each in config.widths if each >= groups.rows / tiles), width)
        fixed += _WIDE_TILE
    step = _step(config, width) * (
        _REFETCHING if ctas == 2 and width == 8 and line_bytes % FETCH_BYTES else 1
    )
    waves = math.ceil(tiles * across / (sm_count * ctas))
    return _LAUNCHES + waves * ctas * (steps * step + fixed + per_line * width)
