"""What a device can do."""

from dataclasses import dataclass

import torch

from api_base import device as devices
from gemm_amax._backends import BACKENDS
from gemm_amax_kernels.common.formats import FORMATS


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
    backend = BACKENDS.get(found.arch) if found.can_load_kernels else None
    support = backend.SUPPORT if backend else "unsupported"
    return Capabilities(
        found.name, found.arch, backend.NAME if backend else None, dict.fromkeys(FORMATS, support)
    )
