"""What `save_pretrained` writes: compressed-tensors if every layer has that form, and otherwise our own."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter

from gemm_amax._api.tensor import BlockScaledTensor
from gemm_amax.hf import _compressed_config, _mapping, _options, _rows
from gemm_amax.nn import _compressed, _dense, _stored
from gemm_amax.nn._compressed import Compressed
from gemm_amax.nn._frozen import FrozenWeights
from gemm_amax.nn._settings import GLOBAL_SCALES

# transformers skips a `quant_method` that it does not know, and then draws the missing weights at random.
# With none at all, it raises.
OWN_FORMAT = {"stored_by": "gemm-amax", "load_with": "gemm_amax.hf.from_pretrained"}


def prepare(model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The state and the files' metadata. It sets the config and the rules that transformers then applies."""
    layers = {
        name: each
        for name, each in model.named_modules(remove_duplicate=False)
        if isinstance(each, FrozenWeights)
    }
    for name, layer in layers.items():
        if layer._shard:
            raise ValueError(
                f"{name}: holds only the shard of {layer._shard}. Its weight is frozen, so save a model "
                "that is loaded whole, or only the adapters."
            )
    state, metadata = _state_on_the_cpu(model, layers), _options.write(model, layers)
    _take_own_config(model)
    with torch.device("cpu"):
        compressed = _as_compressed_tensors(model, layers, state)
    if compressed is None:
        model.config.quantization_config = dict(OWN_FORMAT)
        _keep_rules_for(model, [[key for key in state if key.rpartition(".")[0] == name] for name in layers])
        return state, metadata
    for name, layer in layers.items():
        for key in (f"{name}.{stem}{suffix}" for stem in layer._kinds for suffix in _stored.SUFFIXES):
            state.pop(key, None)
    keys = {name: [f"{name}.{key}" for key in each.tensors] for name, each in compressed.items()}
    state |= {
        key: tensor
        for name, each in compressed.items()
        for key, tensor in zip(keys[name], each.tensors.values(), strict=True)
    }
    _keep_rules_for(model, [[*own, f"{name}.weight"] for name, own in keys.items()])
    rules = [rule.reverse_transform() for rule in model._weight_conversions[::-1]]
    names = _saved_names(rules)
    schemes = {name: each.scheme for name, each in compressed.items()}
    model.config.quantization_config = _compressed_config.describe(model, schemes, names)
    exact = {
        f"{saved}.{_compressed.INVERSE_GLOBAL}": each.global_scale
        for name, each in compressed.items()
        if each.global_scale and (1 / each.tensors[_compressed.INVERSE_GLOBAL]).item() != each.global_scale
        for saved in names(name)
    }
    return state, metadata | {GLOBAL_SCALES: json.dumps(exact)}


def _state_on_the_cpu(model: Any, layers: Mapping[str, FrozenWeights]) -> dict[str, Tensor]:
    """A layer's state is a copy, for which its GPU may have no room."""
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
) -> dict[str, Compressed] | None:
    """By the name of a Linear layer, which is what each projection of each expert is there."""
    converters = [
        rule.reverse_transform() for rule in _default_rules(model) if isinstance(rule, WeightConverter)
    ]
    result = {}
    for name, layer in layers.items():
        dense = layer._origin.module if layer._origin else None
        if isinstance(layer, nn.Linear) and (dense is None or isinstance(dense, nn.Linear)):
            weights = {name: _stored.read(state, f"{name}.weight")}
        elif dense is not None and _dense.is_experts(dense) and not dense.has_bias:
            weights = _one_by_one(model, name, _dense.slots(dense), state, converters)
        else:
            weights = {}
        written = {key: each for key, weight in weights.items() if (each := _compressed.write(weight))}
        if not weights or len(written) < len(weights):
            return None
        result |= written
    return result


def _one_by_one(
    model: Any, layer: str, slots: tuple[_dense.Slot, ...], state: Mapping[str, Tensor], converters: list[Any]
) -> dict[str, BlockScaledTensor]:
    """Empty unless the model's checkpoints keep a matrix for each expert."""
    weights = {}
    for slot in slots:
        weight = _stored.read(state, f"{layer}.{slot.stem}")
        (numbers,) = _rows.numbered([_rows.Piece(tuple(weight.shape), lambda: None)])
        (group,) = _mapping.group([f"{layer}.{slot.attribute}"], converters, None, {})
        try:
            results = group.convert(
                model, {group.keys[0]: slot.disarrange(_mapping.stand_in(numbers))}.__getitem__
            )
        except (RuntimeError, ValueError, KeyError):  # the rule needs other layers, or the real columns
            return {}
        rows: dict[str, Any] = {key: _mapping.rows_of(result) for key, result in results.items()}
        if not all(
            key.endswith(".weight") and each is not None and each.dim() == 1 for key, each in rows.items()
        ):
            return {}
        names = [key.removesuffix(".weight") for key in rows]
        weights |= dict(zip(names, _rows.split(weight, list(rows.values())), strict=True))
    return weights


def _default_rules(model: Any) -> list[Any]:
    return [
        rule
        for rule in get_model_conversion_mapping(model, add_legacy=False)
        if not isinstance(rule, PrefixChange)
    ]


def _keep_rules_for(model: Any, weights: list[list[str]]) -> None:
    """Drop those that would join quantized tensors as if dense, or part the keys of one weight.

    Their tensors are then saved under the model's own names, which transformers reads too.
    """

    def is_harmless(rule: Any) -> bool:
        reverse = rule.reverse_transform()
        for keys in weights:
            renamed = [reverse.rename_source_key(key) for key in keys]
            if isinstance(rule, WeightConverter) and any(pattern for _, pattern in renamed):
                return False
            parts = [new.rpartition(".") for new, _ in renamed]
            if len({layer for layer, _, _ in parts}) > 1 or [end for *_, end in parts] != [
                key.rpartition(".")[2] for key in keys
            ]:
                return False
        return True

    rules = getattr(model, "_weight_conversions", None)
    model._weight_conversions = list(filter(is_harmless, _default_rules(model) if rules is None else rules))


def _saved_names(rules: list[Any]) -> Any:
    """From a module's name to that and, if it differs, its name in the files."""
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]

    def names(name: str) -> list[str]:
        (group,) = _mapping.group([f"{name}.weight"], renamings, None, {})
        return list(dict.fromkeys([name, group.target.rpartition(".")[0]]))

    return names
