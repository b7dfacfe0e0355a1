"""One or many safetensors files, seen as one mapping of tensors."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

_INDEX = ".safetensors.index.json"
_NUMBERED_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")


class Checkpoint(Mapping[str, torch.Tensor]):
    """A tensor is read when it is asked for. The files stay open as long as `stack`."""

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        files, promised = _find_files(path)
        self._open_all(path if path.is_dir() else path.parent, files, stack)
        for name, file in promised.items():
            if name not in self._homes:
                raise ValueError(f"{file}: expected the tensor {name}, which the index lists")

    @classmethod
    def from_files(cls, files: Sequence[Path], stack: contextlib.ExitStack) -> "Checkpoint":
        """Exactly these files. The configuration is looked for beside the first."""
        if not files:
            raise ValueError("files: expected at least one safetensors file, got none")
        checkpoint = cls.__new__(cls)
        checkpoint._open_all(Path(files[0]).parent, [Path(file) for file in files], stack)
        return checkpoint

    def _open_all(self, folder: Path, files: Sequence[Path], stack: contextlib.ExitStack) -> None:
        self.folder = folder
        self.metadata: dict[Path, dict[str, str]] = {}
        self._homes: dict[str, tuple[Path, Any]] = {}
        for file in files:
            self._open(file, stack)

    def _open(self, file: Path, stack: contextlib.ExitStack) -> None:
        if not file.is_file():
            raise FileNotFoundError(f"{file}: no such file or folder")
        try:
            reader = stack.enter_context(safe_open(file, framework="pt"))
        except SafetensorError as error:
            raise ValueError(f"{file}: truncated, or not a safetensors file ({error})") from error
        self.metadata[file] = reader.metadata() or {}
        for name in reader.keys():  # noqa: SIM118, as it is no dict
            if name in self._homes:
                raise ValueError(f"{name}: found in both {self._homes[name][0]} and {file}")
            self._homes[name] = file, reader

    def dtype_name(self, name: str) -> str:
        """As safetensors spells it, such as "U8" or "F8_E4M3"."""
        return self._homes[name][1].get_slice(name).get_dtype()

    def shape(self, name: str) -> tuple[int, ...]:
        """Of the tensor that reading gives, from the header alone."""
        shape = tuple(self._homes[name][1].get_slice(name).get_shape())
        # safetensors counts fp4 values, and torch counts pairs of them.
        return (*shape[:-1], shape[-1] // 2) if self.dtype_name(name) == "F4" else shape

    def __getitem__(self, name: str) -> torch.Tensor:
        file, reader = self._homes[name]
        try:
            # A copy is aligned as the kernels need, and outlives any change to the mapped file.
            tensor = reader.get_tensor(name)
            return tensor.view(torch.uint8).clone().view(tensor.dtype) if tensor.dim() else tensor.clone()
        except SafetensorError as error:
            raise ValueError(f"{name}: cannot be read from {file} ({error})") from error

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)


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


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file}: not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file}: expected a JSON object, got {type(content).__name__}")
    return content


def _find_files(path: Path) -> tuple[list[Path], dict[str, Path]]:
    """The files to open, and where an index says that each tensor is."""
    if not path.is_dir():
        return _follow_index(path) if path.name.endswith(_INDEX) else ([path], {})
    # Hidden files include the `._` twins that macOS leaves on other file systems.
    visible = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    indexes = [file for file in visible if file.name.endswith(_INDEX)]
    if len(indexes) > 1:
        raise ValueError(f"{path}: has the indexes {', '.join(file.name for file in indexes)}; pass one")
    if indexes:
        return _follow_index(indexes[0])
    files = [file for file in visible if file.suffix == ".safetensors"]
    if not files:
        raise FileNotFoundError(f"{path}: has no .safetensors file")
    sets = [match.groups() for file in files if (match := _NUMBERED_SHARD.fullmatch(file.name))]
    for stem, count in set(sets):
        if (found := sets.count((stem, count))) < int(count):
            raise FileNotFoundError(f"{path}: has only {found} of the shards {stem}-*-of-{count}.safetensors")
    return files, {}


def _follow_index(index: Path) -> tuple[list[Path], dict[str, Path]]:
    listed = read_json(index).get("weight_map")
    if not (isinstance(listed, dict) and all(isinstance(file, str) for file in listed.values())):
        raise ValueError(f"{index}: expected a weight_map from tensor names to file names")
    promised = {name: index.parent / file for name, file in listed.items()}
    return sorted(set(promised.values())), promised
