"""What a device can do."""

from dataclasses import dataclass

import torch

from api_base import device as devices
from gemm_amax import _routes
from gemm_amax_kernels.config.formats import FORMATS, FP8_BLOCK


@dataclass(frozen=True)
class Capabilities:
    """`formats` maps each format's name to "native", "decoded" or "unsupported"."""

    device: str
    architecture: str
    backend: str | None
    formats: dict[str, str]


def capabilities(device: torch.device | str | int | None = None) -> Capabilities:
    """Of `device`, or else of the current GPU, or else of the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    where = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if where.type == "cuda":
        if (where.index or 0) >= torch.cuda.device_count():
            raise RuntimeError(f"there is no {where}: torch sees {torch.cuda.device_count()} GPUs")
        where = torch.device("cuda", torch.cuda.current_device() if where.index is None else where.index)
    found = devices.inspect(where)
    if found.arch not in _routes.TABLE or not found.can_load_kernels:
        return Capabilities(found.name, found.arch, None, dict.fromkeys(FORMATS, "unsupported"))
    backend = _routes.TABLE[found.arch]
    support = dict.fromkeys(FORMATS, "native" if backend.is_native else "decoded")
    support[FP8_BLOCK.name] = "native" if backend.name == "sm90" else "decoded"
    return Capabilities(found.name, found.arch, backend.name, support)
