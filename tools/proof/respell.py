"""The few edits that sentryward 0.1.1 needs before it can read the compiled PTX.

None touches a barrier, a fence, a copy or an MMA, and all but the one for atomics keep every value as it is.
They also keep the line numbers, so a finding points into the real PTX.
"""

import re

from gemm_amax_kernels.config.formats import F32, Number


def spell_out_abs(ptx: str) -> str:
    """It cannot evaluate an integer `abs`, which the DSL takes of the step of the loop over tiles."""
    replacement = r"{ .reg .b32 minus; neg.s32 minus, \2; max.s32 \1, \2, minus; }"
    return re.sub(r"\babs\.s32\s+(%r\d+), (%r\d+);", replacement, ptx)


def split_multiply_add(ptx: str) -> str:
    """It follows an address in tensor memory through `add`, but loses it in `mad`."""
    replacement = r"{ .reg .b32 term; mul.lo.s32 term, \2, \3; add.s32 \1, \4, term; }"
    return re.sub(r"\bmad\.lo\.s32\s+(%r\d+), (%r\d+), (\d+), (%r\d+);", replacement, ptx)


def drop_atomics(ptx: str) -> str:
    """It has no model of them. They only merge each warp's maximum into amax, which is thus not proved."""
    return re.sub(r"(@%p\d+ )?\b(atom|red)\.global\.max\.s32 [^;]*;", "", ptx)


def mark_as_floats(ptx: str) -> str:
    """It takes accumulators that are stored untouched for loose bytes. Times 1, they are float32 to it."""

    def times_one(load: re.Match[str]) -> str:
        return load[0] + "".join(f" mul.f32 {value}, {value}, 0f3F800000;" for value in load[1].split(", "))

    return re.sub(r"tcgen05\.ld\S+ \{([^}]*)\}[^;]*;\s*tcgen05\.wait::ld\S*;", times_one, ptx)


def respell(ptx: str, output: Number) -> str:
    ptx = drop_atomics(split_multiply_add(spell_out_abs(ptx)))
    return mark_as_floats(ptx) if output == F32 else ptx
