"""The instruction set. Importing a module adds its instructions to the table."""

from tools.ptx_interpreter.instructions import (  # noqa: F401
    arithmetic,
    barriers,
    control,
    conversions,
    flags,
    loads,
    mma,
    tensor_memory,
    tma,
    warp_mma,
)
from tools.ptx_interpreter.instructions.table import bind

__all__ = ["bind"]
