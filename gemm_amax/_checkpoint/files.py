"""One or many safetensors files, seen as one mapping of tensors, and the JSON files beside them."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

_INDEX = ".safetensors.index.json"
_NUMBERED_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")


class Safetensors(Mapping[str, torch.Tensor]):
    """A tensor is read when it is asked for. The files stay open as long as `stack`."""

    def __init__(self, files: Sequence[Path], stack: contextlib.ExitStack) -> None:
        self.metadata: dict[str, Mapping[str, str]] = {}  # by file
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
        self.metadata[str(file)] = reader.metadata() or {}
        for name in reader.keys():  # noqa: SIM118, as it is no dict
            if name in self._homes:
                raise ValueError(f"{name}: found in both {self._homes[name][0]} and {file}")
            self._homes[name] = file, reader

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        header = self._homes[name][1].get_slice(name)
        dtype, shape = header.get_dtype(), tuple(header.get_shape())
        # safetensors counts fp4 values, and torch counts pairs of them.
        return dtype, (*shape[:-1], shape[-1] // 2) if dtype == "F4" else shape

    def __getitem__(self, name: str) -> torch.Tensor:
        file, reader = self._homes[name]
        try:
            return reader.get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"{name}: cannot be read from {file} ({error})") from error

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)


def read_configs(folder: Path) -> dict[str, Mapping[str, Any]]:
    """By file, each in the form of a model's config."""
    configs: dict[str, Mapping[str, Any]] = {}
    if (file := folder / "config.json").is_file():
        configs[str(file)] = read_json(file)
    if (file := folder / "hf_quant_config.json").is_file():  # ModelOpt's
        configs[str(file)] = {"quantization_config": read_json(file)}
    return configs


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file}: not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file}: expected a JSON object, got {type(content).__name__}")
    return content


def find_files(path: Path) -> tuple[list[Path], dict[str, Path]]:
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
