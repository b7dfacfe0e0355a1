"""What `save_pretrained` writes: a usual convention if every layer has that form, and otherwise our own."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from api_base import checks
from gemm_amax._checkpoint import compressed, stored
from gemm_amax._checkpoint.compressed import Compressed
from gemm_amax._checkpoint.conventions import INVERSE_GLOBAL
from gemm_amax._checkpoint.settings import GLOBAL_SCALES
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax.hf import _compressed_config, _fp8_config, _mapping, _options, _rows, _saved_names
from gemm_amax.nn import _dense
from gemm_amax.nn._frozen import FrozenWeights
from gemm_amax.nn._joined import joined_sets
from gemm_amax_kernels.config.formats import FP8_BLOCK

# transformers skips a `quant_method` that it does not know, and then draws the missing weights at random.
# With none at all, it raises.
OWN_FORMAT = {"stored_by": "gemm-amax", "load_with": "gemm_amax.hf.from_pretrained"}


def layers_of(model: nn.Module) -> dict[str, FrozenWeights]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: each for name, each in modules if isinstance(each, FrozenWeights)}


def prepare(model: Any, given: Mapping[str, Tensor] | None) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The state and the files' metadata. It sets the config and the rules that transformers then applies."""
    layers = layers_of(model)
    _check_no_adapters(model)
    state, metadata = _state_on_the_cpu(model, layers, given), _options.write(model, layers)
    if not layers:
        vars(model.config).pop("quantization_config", None)
        return state, metadata
    stems = [f"{name}.{stem}" for name, layer in layers.items() for stem in layer._BIASES]
    own_keys = [[stem + suffix for suffix in stored.SUFFIXES] for stem in stems]
    with torch.device("cpu"):
        written = _as_compressed_tensors(model, layers, state)
    is_fp8 = any(each.scheme == FP8_BLOCK.name for each in written.values())
    if (
        not written
        or (is_fp8 and not _fp8_config.can_hold(model, layers, written))
        or not _agree_where_joined(model, written)
        or _is_rebuilt_by_transformers(model, written, "fp8" if is_fp8 else "compressed-tensors")
    ):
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
    model.config.quantization_config = (
        _fp8_config.describe(model, names) if is_fp8 else _compressed_config.describe(model, schemes, names)
    )
    exact = {
        f"{saved}.{INVERSE_GLOBAL}": each.global_scale
        for name, each in written.items()
        if each.global_scale and (1 / each.tensors[INVERSE_GLOBAL]).item() != each.global_scale
        for saved in names(name)
    }
    return state, metadata | {GLOBAL_SCALES: json.dumps(exact)}


def _check_no_adapters(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if hasattr(module, "adapter_layer_names"):
            raise ValueError(
                f"{name}: has an adapter of peft's, under which no reader would find its weight. Save the "
                "adapter with the PeftModel's save_pretrained, and the base model after unload()."
            )


def _state_on_the_cpu(
    model: Any, layers: Mapping[str, FrozenWeights], given: Mapping[str, Tensor] | None
) -> dict[str, Tensor]:
    """A layer's state is a copy, for which its GPU may have no room."""
    for name, layer in layers.items():
        if layer._shard:
            raise ValueError(
                f"{name}: holds only the shard of {layer._shard}. Its weight is frozen, so save a model "
                "that is loaded whole, or only the adapters."
            )
    if given is not None:
        return _checked(given, layers)
    try:
        for layer in layers.values():
            layer._state_device = "cpu"
        return model.state_dict()
    finally:
        for layer in layers.values():
            layer._state_device = None


def _checked(given: Mapping[str, Tensor], layers: Mapping[str, FrozenWeights]) -> dict[str, Tensor]:
    """The config describes the model's layers, so the user's state must have each of those whole."""
    checks.require(isinstance(given, Mapping), "state_dict", "a mapping of tensors", type(given).__name__)
    state = dict(given)
    for name, layer in layers.items():
        for stem in layer._BIASES:
            key, own = f"{name}.{stem}", layer._weight(stem)
            if key + stored.HEADER not in state:
                raise ValueError(
                    f"state_dict: has no {key}{stored.HEADER}; expected the keys of this model's "
                    "state_dict(). Load dense weights before quantizing."
                )
            state |= {each: state[each].cpu() for each in stored.names(state, key, False) if each in state}
            expected, got = (f"{each.format} {tuple(each.shape)}" for each in (own, stored.read(state, key)))
            checks.require(got == expected, f"state_dict: {key}", expected, got)
    return state


def take_own_config(model: Any) -> None:
    """A dense model may have been built from the same object."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    replaced = [layer._origin.module for layer in layers_of(model).values() if layer._origin]
    for module in (*model.modules(), *replaced):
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
        if len(written) < len(weights) or len({each.scheme for each in written.values()}) != 1:
            return {}
        result |= written
    return result


def _one_by_one(
    model: Any, layer: str, mounts: tuple[_dense.Mount, ...], state: Mapping[str, Tensor]
) -> dict[str, BlockScaledTensor]:
    weights: dict[str, BlockScaledTensor] = {}
    for mount in mounts:
        weight = stored.read(state, f"{layer}.{mount.stem}")
        if weight.format == "nvfp4" and not _has_one_scale_an_expert(weight):
            return {}
        numbers = torch.arange(weight.shape[:-1].numel()).view(weight.shape[:-1])
        stand_in = mount.disarrange(_mapping.stand_in(numbers))
        if not (rows := _saved_names.matrices(model, f"{layer}.{mount.attribute}", stand_in)):
            return {}
        weights |= dict(zip(rows, _rows.split(weight, list(rows.values())), strict=True))
    return weights


def _has_one_scale_an_expert(weight: BlockScaledTensor) -> bool:
    """vLLM gives the gate's global scale to the up projection."""
    whole = weight.global_scale
    return whole is None or whole.dim() == 0 or bool((whole == whole[..., :1, :]).all())


def _agree_where_joined(model: nn.Module, written: Mapping[str, Compressed]) -> bool:
    """vLLM reads the layers that it joins with the first one's scheme and the largest global scale."""
    sets = ([written[name] for name in names if name in written] for names in joined_sets(model))
    return all(len({(each.scheme, each.global_scale) for each in joined}) <= 1 for joined in sets)


def _is_rebuilt_by_transformers(model: Any, written: Mapping[str, Compressed], method: str) -> bool:
    """It ties what the config declares tied. And it swaps some modules, whose weights it draws at random."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    if any(key.removesuffix(".weight") in written for key in (*ties, *ties.values())):
        return True
    swaps = (MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__) for module in model.modules())
    return any(swap and method in swap["quantization_methods"] for swap in swaps)
