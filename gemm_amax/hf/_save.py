"""What `save_pretrained` writes: compressed-tensors if every layer has that form, and otherwise our own."""

import copy
import json
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gemm_amax._api.tensor import BlockScaledTensor
from gemm_amax._checkpoint import compressed, stored
from gemm_amax._checkpoint.compressed import Compressed
from gemm_amax._checkpoint.conventions import INVERSE_GLOBAL
from gemm_amax._checkpoint.settings import GLOBAL_SCALES
from gemm_amax.hf import _compressed_config, _mapping, _options, _rows, _saved_names
from gemm_amax.nn import _dense
from gemm_amax.nn._frozen import FrozenWeights

# transformers skips a `quant_method` that it does not know, and then draws the missing weights at random.
# With none at all, it raises.
OWN_FORMAT = {"stored_by": "gemm-amax", "load_with": "gemm_amax.hf.from_pretrained"}
_JOINED_BY_VLLM = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def prepare(model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The state and the files' metadata. It sets the config and the rules that transformers then applies."""
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: each for name, each in modules if isinstance(each, FrozenWeights)}
    state, metadata = _state_on_the_cpu(model, layers), _options.write(model, layers)
    stems = [f"{name}.{stem}" for name, layer in layers.items() for stem in layer._kinds]
    own_keys = [[stem + suffix for suffix in stored.SUFFIXES] for stem in stems]
    _take_own_config(model)
    with torch.device("cpu"):
        written = _as_compressed_tensors(model, layers, state)
    if not written:
        _saved_names.keep_rules_for(model, own_keys)
        model.config.quantization_config = dict(OWN_FORMAT)
        return state, metadata

    for keys in own_keys:
        for key in keys:
            state.pop(key, None)
    state |= {f"{name}.{key}": part for name, each in written.items() for key, part in each.tensors.items()}
    weights = [[f"{name}.{key}" for key in ("weight", *each.tensors)] for name, each in written.items()]
    _saved_names.keep_rules_for(model, weights)
    names, schemes = _saved_names.Names(model), {name: each.scheme for name, each in written.items()}
    model.config.quantization_config = _compressed_config.describe(model, schemes, names)
    _warn_of_vllm(written)
    exact = {
        f"{saved}.{INVERSE_GLOBAL}": each.global_scale
        for name, each in written.items()
        if each.global_scale and (1 / each.tensors[INVERSE_GLOBAL]).item() != each.global_scale
        for saved in names(name)
    }
    return state, metadata | {GLOBAL_SCALES: json.dumps(exact)}


def _state_on_the_cpu(model: Any, layers: Mapping[str, FrozenWeights]) -> dict[str, Tensor]:
    """A layer's state is a copy, for which its GPU may have no room."""
    for name, layer in layers.items():
        if layer._shard:
            raise ValueError(
                f"{name}: holds only the shard of {layer._shard}. Its weight is frozen, so save a model "
                "that is loaded whole, or only the adapters."
            )
    try:
        for layer in layers.values():
            layer._state_device = "cpu"
        return model.state_dict()
    finally:
        for layer in layers.values():
            layer._state_device = None


def _take_own_config(model: Any) -> None:
    """A dense model may have been built from the same object."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if (own := copies.get(id(vars(module).get("config")))) is not None:
            vars(own).pop("quantization_config", None)
            module.config = own


def _as_compressed_tensors(
    model: Any, layers: Mapping[str, FrozenWeights], state: Mapping[str, Tensor]
) -> dict[str, Compressed]:
    """By Linear layer, which each projection of each expert is there. Empty if any has no such form."""
    result: dict[str, Compressed] = {}
    for name, layer in layers.items():
        dense, weights = layer._origin.module if layer._origin else None, {}
        if isinstance(layer, nn.Linear) and (dense is None or isinstance(dense, nn.Linear)):
            weights = {name: stored.read(state, f"{name}.weight")}
        elif dense is not None and _dense.is_experts(dense) and not dense.has_bias:
            weights = _one_by_one(model, name, _dense.mounts(dense), state)
        written = {key: each for key, weight in weights.items() if (each := compressed.write(weight))}
        if not weights or len(written) < len(weights):
            return {}
        result |= written
    return result


def _one_by_one(
    model: Any, layer: str, mounts: tuple[_dense.Mount, ...], state: Mapping[str, Tensor]
) -> dict[str, BlockScaledTensor]:
    weights: dict[str, BlockScaledTensor] = {}
    for mount in mounts:
        weight = stored.read(state, f"{layer}.{mount.stem}")
        numbers = torch.arange(weight.shape[:-1].numel()).view(weight.shape[:-1])
        stand_in = mount.disarrange(_mapping.stand_in(numbers))
        if not (rows := _saved_names.matrices(model, f"{layer}.{mount.attribute}", stand_in)):
            return {}
        weights |= dict(zip(rows, _rows.split(weight, list(rows.values())), strict=True))
    return weights


def _warn_of_vllm(written: Mapping[str, Compressed]) -> None:
    for name, each in written.items():
        parent, _, child = name.rpartition(".")
        first = written.get(f"{parent}.{_JOINED_BY_VLLM.get(child)}")
        if first and each.global_scale and first.global_scale not in (None, each.global_scale):
            logging.getLogger(__name__).warning(
                "Do not serve this checkpoint with vLLM: it gives one NVFP4 global scale to layers that "
                f"it joins, and those of {name} and {_JOINED_BY_VLLM[child]} differ. MX formats have none."
            )
            return
