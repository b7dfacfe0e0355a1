"""A tensor as a pickle keeps it. Files hold this, so whatever was once written must stay readable.

It is the plain parts, so that the layout in memory is free to change. Version 2 adds `dtype`, and allows any
global scale.
"""

from collections.abc import Mapping
from typing import Any

import torch

from api_base import checks
from gemm_amax._api.arguments import WIDE_DTYPES, check_format, check_tensor
from gemm_amax._core import formats
from gemm_amax_kernels.config.formats import ceil_div

VERSION = 2
UNKNOWN_DTYPE = torch.bfloat16
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in WIDE_DTYPES}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_KEYS = ("data", "scales", "format", "global_scale", "k")
_NAME = "a saved BlockScaledTensor"


def write(parts: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    return {"version": VERSION, **parts, "dtype": DTYPE_NAMES[dtype]}


def read(state: Any) -> tuple[list[Any], int, torch.dtype]:
    """The arguments of `from_plain`, to be checked further, and K and the dtype."""
    version = state.get("version") if isinstance(state, dict) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{_NAME}: expected a version number, got {version!r}")
    if version > VERSION:
        raise RuntimeError(f"a newer gemm-amax saved this BlockScaledTensor (version {version})")
    for key in _KEYS if version == 1 else (*_KEYS, "dtype"):
        checks.require(key in state, _NAME, f"the entry {key!r} in version {version}", "none of that name")
    *arguments, k = (state[key] for key in _KEYS)
    check_tensor(f"{_NAME}'s data", state["data"], (torch.uint8,))
    line, per_byte = state["data"].shape[-1], formats.per_item(check_format(state["format"]).element)
    fits = isinstance(k, int) and k >= 0 and ceil_div(k, per_byte) == line
    checks.require(fits, f"{_NAME}'s k", f"the K of rows of {line} bytes", repr(k))
    if version == 1:
        return arguments, k, UNKNOWN_DTYPE
    checks.one_of(f"{_NAME}'s dtype", state["dtype"], DTYPES)
    return arguments, k, DTYPES[state["dtype"]]
