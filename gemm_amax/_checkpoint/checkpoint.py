"""Named tensors, from files or from memory, with what their writer has said about them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch

from api_base import checks
from gemm_amax._checkpoint.files import Safetensors, find_files, read_configs

# As safetensors spells them. It only shortens the other names, as from "float8_e5m2" to "F8_E5M2".
_DTYPE_NAMES = {
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
}


@runtime_checkable
class Lazy(Protocol):
    """A mapping that knows a tensor's `Checkpoint.dtype_name` and shape without reading it."""

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]: ...


class Checkpoint(Mapping[str, torch.Tensor]):
    """`config` is what config.json holds, or just its `quantization_config`. `metadata` is as in safetensors.

    `tensors` may be on any device, and are never changed. If reading one takes time, they should be `Lazy`.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        config: Mapping[str, Any] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self._tensors = tensors
        self._describe = tensors.describe if isinstance(tensors, Lazy) else self._look_at
        if config and "quant_method" in config:
            config = {"quantization_config": config}
        # Both by where they come from, which is what an error names.
        self.configs: dict[str, Mapping[str, Any]] = {"config": config} if config else {}
        self.metadata: dict[str, Mapping[str, str]] = {"metadata": metadata} if metadata else {}

    @classmethod
    def from_files(cls, files: Sequence[Path], stack: contextlib.ExitStack) -> "Checkpoint":
        """Exactly these safetensors files, open as long as `stack`. The config lies beside the first."""
        if not files:
            raise ValueError("files: expected at least one safetensors file, got none")
        return cls._open([Path(file) for file in files], Path(files[0]).parent, stack)

    @classmethod
    def from_path(cls, path: Path, stack: contextlib.ExitStack) -> "Checkpoint":
        """A safetensors file, a folder of shards, or their index."""
        files, promised = find_files(path)
        checkpoint = cls._open(files, path if path.is_dir() else path.parent, stack)
        for name, file in promised.items():
            if name not in checkpoint:
                raise ValueError(f"{file}: expected the tensor {name}, which the index lists")
        return checkpoint

    @classmethod
    def _open(cls, files: Sequence[Path], folder: Path, stack: contextlib.ExitStack) -> "Checkpoint":
        checkpoint = cls(tensors := Safetensors(files, stack))
        checkpoint.configs, checkpoint.metadata = read_configs(folder), tensors.metadata
        return checkpoint

    def _look_at(self, name: str) -> tuple[str, tuple[int, ...]]:
        tensor = self._tensors[name]
        checks.require(isinstance(tensor, torch.Tensor), name, "a tensor", type(tensor).__name__)
        dtype = str(tensor.dtype).removeprefix("torch.")
        other = dtype.replace("float", "f").replace("uint", "u").replace("int", "i").upper()
        return _DTYPE_NAMES.get(dtype, other), tuple(tensor.shape)

    def dtype_name(self, name: str) -> str:
        """As safetensors spells it, such as "U8" or "F8_E4M3"."""
        return self._describe(name)[0]

    def shape(self, name: str) -> tuple[int, ...]:
        return self._describe(name)[1]

    def __getitem__(self, name: str) -> torch.Tensor:
        """A copy on the CPU. It is aligned as the kernels need, and outlives any change to a mapped file."""
        tensor = self._tensors[name].detach()
        checks.require(not tensor.is_meta, name, "a tensor with values", "one on the meta device")
        # torch cannot copy every narrow dtype.
        plain = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
        return plain.to("cpu", copy=True, memory_format=torch.contiguous_format).view(tensor.dtype)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


@dataclass(frozen=True)
class Part:
    """A tensor that has not been read. If `is_transposed`, its last two dimensions are seen swapped."""

    checkpoint: Checkpoint
    name: str
    is_transposed: bool = False

    @property
    def dtype(self) -> str:
        return self.checkpoint.dtype_name(self.name)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.checkpoint.shape(self.name)
        return (*shape[:-2], shape[-1], shape[-2]) if self.is_transposed else shape

    def read(self) -> torch.Tensor:
        """Narrow numbers come as bytes."""
        tensor = self.checkpoint[self.name]
        tensor = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
        return tensor.mT.contiguous() if self.is_transposed else tensor

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.checkpoint.shape(self.name)}"


@dataclass(frozen=True, kw_only=True)
class Gathered(Part):
    """Matrices of one dtype and shape, seen as fused experts, each of which has the rows of a few of them."""

    pieces: tuple[str, ...]
    experts: int

    @property
    def dtype(self) -> str:
        return self.checkpoint.dtype_name(self.pieces[0])

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = self.checkpoint.shape(self.pieces[0])
        return self.experts, rows * len(self.pieces) // self.experts, columns

    def read(self) -> torch.Tensor:
        return torch.cat([Part(self.checkpoint, name).read() for name in self.pieces]).view(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"
