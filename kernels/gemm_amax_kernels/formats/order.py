"""The order of K in a token matrix whose weights are decoded a block to a lane.

wgmma gives the four lanes of a row interleaved words of k. But a sum does not care about its order. So
lane t simply takes the t-th 32 weights of each k-tile of 128, and the r-th word that it decodes meets word
4r + t of the token's row.

For example, lane 1 decodes k = 32 to 63. As bfloat16 from fp8 its words are (32, 33), (34, 35), …, so those
values of A go to words 1, 5, … From fp4 they are (32, 36), (33, 37), (34, 38), (35, 39), (40, 44), …
"""

import cutlass.cute as cute
from cutlass import Uint32

from gemm_amax_kernels.arch import convert, ptx
from gemm_amax_kernels.config.weights import TILE_K

LANE_K = TILE_K // 4


def transpose_lanes(words: list[Uint32], apart: int) -> list[Uint32]:
    """A 4 × 4 matrix with a row in each of four lanes, by swapping blocks of one and then of two. If 4 apart:

    lane 0    a0 a1 a2 a3      a0 b0 a2 b2      a0 b0 c0 d0
    lane 4    b0 b1 b2 b3  →   a1 b1 a3 b3  →   a1 b1 c1 d1
    lane 8    c0 c1 c2 c3      c0 d0 c2 d2      a2 b2 c2 d2
    lane 12   d0 d1 d2 d3      c1 d1 c3 d3      a3 b3 c3 d3
    """
    words = list(words)
    for size in (1, 2):
        is_second = (cute.arch.lane_idx() & apart * size) != 0
        for first in (index for index in range(4) if not index & size):
            given = ptx.select(is_second, words[first], words[first + size])
            taken = cute.arch.shuffle_sync_bfly(given, apart * size)
            words[first] = ptx.select(is_second, taken, words[first])
            words[first + size] = ptx.select(is_second, words[first + size], taken)
    return words


def four_apart(pairs: list[Uint32]) -> list[Uint32]:
    """(0, 1), (2, 3), (4, 5), (6, 7) become (0, 4), (1, 5), (2, 6), (3, 7)."""
    return [
        convert.permute(pairs[half], pairs[half + 2], which) for half in (0, 1) for which in (0x5410, 0x7632)
    ]
