"""A checkpoint, seen as the parameters of the model that it is for."""

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gemm_amax._checkpoint.checkpoint import Checkpoint
from gemm_amax._checkpoint.files import read_configs
from gemm_amax._checkpoint.sources import Source, find_sources
from gemm_amax.hf import _mapping, _matrices, _options, _rows
from gemm_amax.hf._mapping import Bundle
from gemm_amax.nn import _dense
from gemm_amax.nn._dense import Mount
from gemm_amax.nn._model_experts import halved
from gemm_amax_kernels.config.formats import FP8_BLOCK


class _AsBuilt:
    """For the rules that look up a parameter's shape, after its module may have become a layer."""

    def __init__(self, model: Any, parameters: Mapping[str, Tensor]) -> None:
        self._model, self.get_parameter = model, parameters.__getitem__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class Contents:
    """Making one reads only headers and scales. The files stay open until `close`."""

    def __init__(self, model: Any, files: list[str], rules: list[Any], asked_for: set[str | None]) -> None:
        self.folder, self.parameters = Path(files[0]).parent, model.state_dict()
        self._model, self._rules, self._stack = (
            _AsBuilt(model, self.parameters),
            rules,
            contextlib.ExitStack(),
        )
        self._open(files, asked_for)
        used = {name for source in self.sources.values() for name in source.names}
        keys = [*self.sources, *(name for name in self._tensors if name not in used)]
        aliases = dict(_aliases(model))
        found = _mapping.bundle(keys, rules, model.base_model_prefix, self.parameters | aliases)
        by_name = {aliases.get(target, target): each for each in found for target in each.targets}
        self.bundles = {name: each for name, each in by_name.items() if name in self.parameters}
        homeless = [each for name, each in by_name.items() if name not in self.parameters]
        for matrices in _matrices.bundle(model, {key for each in homeless for key in each.keys}, rules):
            if matrices.target in self.parameters:
                self.bundles.setdefault(matrices.target, matrices)
        placed = {key for each in self.bundles.values() for key in each.keys}
        self.homeless = [each for each in homeless if placed.isdisjoint(each.keys)]

    def _open(self, files: list[str], asked_for: set[str | None]) -> None:
        if files[0].endswith(".safetensors"):
            self._tensors = Checkpoint.from_files([Path(file) for file in files], self._stack)
        else:
            states = [torch.load(file, "cpu", mmap=True, weights_only=True) for file in files]
            tensors = {name: each for name, each in ChainMap(*states).items() if isinstance(each, Tensor)}
            self._tensors = Checkpoint(tensors)
            self._tensors.configs = read_configs(self.folder)
        self.options = _options.read(self._tensors.metadata)
        formats = [*asked_for, *(each["activations"] for each in self.options.values())]
        self.sources = {each.key: each for each in find_sources(self._tensors, FP8_BLOCK.name in formats)}

    def close(self) -> None:
        self._stack.close()

    def bundle(self, name: str) -> Bundle:
        if name not in self.bundles:
            raise ValueError(f"{name}: missing, though the checkpoint has other parts of that layer")
        return self.bundles[name]

    def sources_of(self, bundle: Bundle | None) -> list[Source]:
        return [self.sources[key] for key in (bundle.keys if bundle else ()) if key in self.sources]

    def is_quantized(self, name: str) -> bool:
        return bool(self.sources_of(self.bundles.get(name)))

    def is_converted_to(self, name: str, format: str | None) -> bool:
        """Many models are published only in block FP8, so that stands for their dense weights."""
        sources = self.sources_of(self.bundles.get(name))
        return bool(format) and any(each.is_block_fp8 and each.format != format for each in sources)

    def needs_us(self, name: str) -> bool:
        """Whether transformers would not find this parameter's values."""
        return self.is_quantized(name) or isinstance(self.bundles.get(name), _matrices.Matrices)

    def renamed_tensors(self, names: list[str]) -> set[str]:
        """What transformers will call the tensors behind these parameters, having no place for them."""
        keys = {key for name in names for key in self.bundle(name).keys}
        tensors = {
            name for key in keys for name in (self.sources[key].names if key in self.sources else [key])
        }
        return {target for each in _mapping.bundle(tensors, self._rules, None, {}) for target in each.targets}

    def supplies(self, name: str) -> list[_rows.Supply]:
        return [_rows.Supply(source.shape, source.read) for source in self.sources_of(self.bundle(name))]

    def rows(self, name: str, mount: Mount) -> Tensor | None:
        """Which rows of its `supplies` a parameter has, in its own order. None if they make no one weight."""
        bundle, supplies = self.bundle(name), self.supplies(name)
        kinds = {(source.format, source.shape[-1]) for source in self.sources_of(bundle)}
        if len(supplies) < len(bundle.keys) or len(kinds) > 1 or (kind := kinds.pop())[0] is None:
            return None
        if any(0 in supply.shape for supply in supplies):  # the file's size puts no bound on such rows
            return None
        numbers = dict(zip(bundle.keys, _rows.numbered(supplies), strict=True))
        rows = numbers[bundle.keys[0]] if bundle.only_turns else self._follow(name, mount, numbers)
        if rows is None:
            return None
        self._check_shape(name, (*rows.shape, kind[1]), mount.arrange(self.parameters[name]).shape)
        return halved(rows, -1) if mount.has_halves and _is_in_our_order(bundle) else rows

    def _follow(self, name: str, mount: Mount, numbers: dict[str, Tensor]) -> Tensor | None:
        try:
            result = self.bundle(name).convert(self._model, lambda key: _mapping.stand_in(numbers[key]))[name]
        except (RuntimeError, ValueError, KeyError):  # the rule needs the real columns
            return None
        return _mapping.rows_of(result.mT if mount.is_transposed else result)

    def read_dense(self, name: str) -> Tensor:
        """On the CPU, as the dense model would have it."""
        bundle, expected = self.bundle(name), self.parameters[name]

        def read(key: str) -> Tensor:
            stored = self.sources[key].read() if key in self.sources else self._tensors[key]
            return (stored if isinstance(stored, Tensor) else stored.dequantize()).to(expected.dtype)

        if not bundle.patterns or (bundle.only_turns and self.sources_of(bundle)):
            tensor = self._as_in_the_model(read(bundle.keys[0]), name, bundle)
        else:
            try:
                tensor = bundle.convert(self._model, read)[name]
            except RuntimeError as error:
                raise ValueError(
                    f"{name}: its {len(bundle.keys)} stored part(s) do not fit: {error}"
                ) from error
        self._check_shape(name, tensor.shape, expected.shape)
        return tensor

    def _as_in_the_model(self, tensor: Tensor, name: str, bundle: Bundle) -> Tensor:
        """Quantized weights come as (..., N, K), and our own format has gate and up interleaved."""
        parent, _, attribute = name.rpartition(".")
        module = self._model.get_submodule(parent)
        mount = next(
            (each for each in _dense.mounts(module) if attribute in (each.attribute, each.bias)), None
        )
        is_weight = bool(self.sources_of(bundle))
        if mount and mount.has_halves and _is_in_our_order(bundle):
            tensor = halved(tensor, -2 if is_weight else -1)
        is_transposed = mount.is_transposed if mount else _matrices.has_transposed_experts(module)
        return tensor.mT.contiguous() if is_weight and is_transposed else tensor

    def _check_shape(self, name: str, got: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if tuple(got) != tuple(expected):
            key = self.bundle(name).keys[0]
            raise ValueError(f"{key}: expected to give {name} the shape {tuple(expected)}, got {tuple(got)}")


def _aliases(model: Any) -> Iterator[tuple[str, str]]:
    """Other names for the experts' parameters: our stored format's, and compressed-tensors' for a stack."""
    for name, module in model.named_modules():
        for mount in _dense.mounts(module) if _dense.is_experts(module) else ():
            yield f"{name}.{mount.stem}", f"{name}.{mount.attribute}"
            yield f"{name}.{mount.stem}_bias", f"{name}.{mount.bias}"
            yield f"{name}.{mount.attribute}.weight", f"{name}.{mount.attribute}"


def _is_in_our_order(bundle: Bundle) -> bool:
    return bundle.target.endswith((".gate_up", ".gate_up_bias"))
