"""What `save_pretrained` writes in our own format, which is the layers' state (`_checkpoint/stored.py`).

Its config says nothing of the layers, so the headers in its files do. A linear layer's tensors are renamed on
their way to vLLM's loaders. Experts are fused and interleaved, which those do not expect, so we load them.
"""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import MethodType
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf
from vllm.model_executor.models.utils import WeightsMapper

from api_base import checks
from gemm_amax._checkpoint import stored
from gemm_amax._checkpoint.checkpoint import Checkpoint
from gemm_amax._core import formats
from gemm_amax.vllm._entry import GemmAmaxConfig
from gemm_amax.vllm._experts import GemmAmaxExperts
from gemm_amax.vllm._methods import Served
from gemm_amax.vllm._schemes import NVFP4, Scheme
from gemm_amax.vllm._settings import Settings
from gemm_amax.vllm._weights import stored_dtype
from gemm_amax_kernels.config.formats import FORMATS

Stream = Iterable[tuple[str, Tensor]]

_STEMS = {"gate_up": "w13_", "down": "w2_"}
# ModelOpt's names, since some of vLLM's models reorder the rows of tensors that are called so.
_NAMES = {stored.ELEMENTS: NVFP4.elements, stored.SCALES: NVFP4.blocks, stored.GLOBAL_SCALE: NVFP4.whole}
_KEY = re.compile(rf"(.*)\.(weight|gate_up|down)({'|'.join(stored.SUFFIXES)}|_bias)")


def is_ours(section: dict[str, Any]) -> bool:
    return section.get("stored_by") == "gemm-amax"


class GemmAmaxSavedExperts(GemmAmaxExperts):
    def __init__(self, moe: FusedMoEConfig, schemes: list[Scheme], settings: Settings) -> None:
        super().__init__(moe, schemes, settings)
        self._has_halves, self._pads_to_blocks = False, True

    def _loader(self, layer: Any) -> Any:
        return MethodType(_load_share, layer)


def _load_share(layer: Any, param: Tensor, loaded_weight: Tensor, dim: int | None) -> None:
    """This rank's experts, and its part of the intermediate size, which is along `dim`."""
    if layer.use_ep:
        loaded_weight = loaded_weight[(layer.expert_map >= 0).cpu()]
    if dim is not None:  # The last ranks' parts may be short, and are padded.
        size, whole = param.shape[dim], loaded_weight.shape[dim]
        start = min(layer.moe_config.tp_rank * size, whole)
        length = min(size, whole - start)
        param, loaded_weight = param.narrow(dim, 0, length), loaded_weight.narrow(dim, start, length)
    param.data.copy_(loaded_weight)


class _Dense(GemmAmaxConfig):
    """What is left for a layer that `Served` has not taken."""

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class Saved(Served, _Dense):
    def __init__(self) -> None:
        super().__init__()
        self._mappers: list[WeightsMapper] = []
        # Both by the names in the files.
        self._linear: set[str] = set()
        self._experts: dict[str, Any] = {}
        self._dense_blocks: set[tuple[str, ...]] = set()  # the numbers of those with dense experts

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: Any = None) -> None:
        self._model, self._revision = model_name, revision

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        self._mappers.append(hf_to_vllm_mapper)
        self.__dict__.pop("_in_files", None)

    @functools.cached_property
    def _schemes(self) -> dict[str, Scheme]:
        """By a weight's name in the files, such as `lm_head.weight` or `mlp.experts.down`."""
        folder = self._model
        if not Path(folder).is_dir():
            cache = get_current_vllm_config().load_config.download_dir
            folder = download_weights_from_hf(folder, cache, ["*.safetensors"], self._revision)
        with contextlib.ExitStack() as stack:
            checkpoint = Checkpoint.from_path(Path(folder), stack)
            stems = (name.removesuffix(stored.HEADER) for name in checkpoint if name.endswith(stored.HEADER))
            return {stem: _scheme(checkpoint, stem) for stem in stems}

    @functools.cached_property
    def _in_files(self) -> dict[str, str]:
        """From the name of a quantized layer in vLLM to its name there."""
        layers = {layer: layer for layer, _, _ in (stem.rpartition(".") for stem in self._schemes)}
        for mapper in self._mappers:  # Their patterns may end in a dot.
            layers = {(mapper.map_name(f"{name}.") or ".")[:-1]: own for name, own in layers.items()}
        return layers

    def scheme(self, layer: Any, prefix: str) -> Scheme | None:
        parent, dot, child = prefix.rpartition(".")
        parts = [child] if prefix in self._in_files else self.packed_modules_mapping.get(child, [child])
        names = [self._in_files.get(parent + dot + part) for part in parts]
        first, *others = (self._schemes[f"{name}.weight"] if name else None for name in names)
        if any(other != first for other in others):
            raise ValueError(f"{prefix}: vLLM joins {', '.join(parts)}, and their formats differ")
        self._linear.update(filter(None, names))
        return first

    def experts_method(self, layer: Any, prefix: str, settings: Settings) -> Any:
        if not (name := self._in_files.get(prefix)):
            self._dense_blocks.add(_block(prefix))
            return None
        self._experts[name] = layer
        return GemmAmaxSavedExperts(
            layer.moe_config, [self._schemes[f"{name}.{stem}"] for stem in _STEMS], settings
        )

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)
        if method is None and isinstance(layer, RoutedExperts) and prefix in self._in_files:
            raise ValueError(f"{prefix}: we cannot serve it, for the reason above, and vLLM lacks its format")
        return method

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:
        return WeightsMapper(weights_transforms=[self._translate])

    def _translate(self, weights: Stream) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in weights:
            name, stem, suffix = match.groups() if (match := _KEY.fullmatch(key)) else ("", "", "")
            if suffix == stored.HEADER:
                continue
            if scheme := self._schemes.get(f"{name}.{stem}"):  # It is all bytes, and loaders check dtypes.
                format = FORMATS[scheme.format]
                number = {stored.ELEMENTS: format.element, stored.SCALES: format.blocking.scale}.get(suffix)
                tensor = formats.viewed(tensor, stored_dtype(number)) if number else tensor
            if name in self._experts:
                _load_experts(self._experts[name], key, stem, suffix, tensor)
            elif name in self._linear:
                yield f"{name}.{_NAMES[suffix]}", tensor
            elif stem not in _STEMS:
                yield key, tensor
            elif _block(name) in self._dense_blocks:  # Any others are for another stage of a pipeline.
                raise ValueError(f"{key}: vLLM's model has these experts under a name that we cannot tell")


def _block(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\.(\d+)\.", name))


def _scheme(checkpoint: Checkpoint, stem: str) -> Scheme:
    header = stored.read_header(checkpoint, stem)
    if not header.has_global_scale:
        return Scheme(header.format, unread=())
    shape, are_experts = checkpoint.shape(stem + stored.GLOBAL_SCALE), len(header.shape) == 3
    checks.require(are_experts or not shape, stem, "one global scale, to be served", f"shape {shape}")
    return Scheme(header.format, whole=NVFP4.whole, by_row=are_experts, unread=())


def _load_experts(layer: Any, key: str, stem: str, suffix: str, tensor: Tensor) -> None:
    name = _STEMS[stem] + (_NAMES.get(suffix) or "bias")
    checks.require(hasattr(layer, name), key, "a tensor that vLLM's model has", "another")
    param, moe, is_first = getattr(layer, name), layer.moe_config, stem == "gate_up"
    if suffix == stored.GLOBAL_SCALE:
        rows = moe.w13_num_shards * moe.intermediate_size if is_first else moe.hidden_dim
        tensor = tensor.expand(moe.num_experts, rows, 1)
    elif suffix == "_bias" and not is_first and moe.tp_rank:  # the ranks' outputs are added
        tensor = tensor.new_zeros(tensor.shape)
    has_columns = suffix in (stored.ELEMENTS, stored.SCALES)
    param.weight_loader(param, tensor, 1 if is_first else 2 if has_columns else None)
