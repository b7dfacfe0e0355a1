"""Each layer's `activations` and `precision`. A saved model keeps them in its files' metadata."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

from gemm_amax._core.formats import PARTNERS
from gemm_amax.hf._config import AsStored

ByLayer = dict[str, dict[str, Any]]

KEY = "gemm_amax.options"
VERSION = 1
_DEFAULTS = {"activations": None, "precision": "exact"}


def _in_base_model(model: Any, name: str) -> str:
    """So that a model with another head finds them."""
    return name.removeprefix(model.base_model_prefix + ".")


def write(model: Any, layers: Mapping[str, Any]) -> dict[str, str]:
    chosen = {
        name: {option: getattr(layer, option) for option in _DEFAULTS} for name, layer in layers.items()
    }
    unusual = {_in_base_model(model, name): each for name, each in chosen.items() if each != _DEFAULTS}
    return {KEY: json.dumps({"version": VERSION, "layers": unusual})}


def read(metadata: Mapping[str, Mapping[str, str]]) -> ByLayer:
    """Every file of a checkpoint has the same."""
    for file, fields in metadata.items():
        if KEY not in fields:
            continue
        try:
            stored = json.loads(fields[KEY])
            if (version := stored["version"]) == VERSION:
                return {
                    name: {key: each[key] for key in _DEFAULTS} for name, each in stored["layers"].items()
                }
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{file}: expected a version and layers in its {KEY} ({error!r})") from error
        raise ValueError(f"{file}: expected version 1 of {KEY}, got {version}, which needs a newer gemm-amax")
    return {}


def formats_in(request: AsStored) -> set[str | None]:
    """All that it names, for weights or for activations."""
    dense, named = request.dense, {request.overrides.get("activations")}
    if dense is None:
        return named
    return named | {
        dense.activations,
        *([dense.format] if isinstance(dense.format, str) else dense.format.values()),
    }


def for_layers(model: Any, formats: Mapping[str, set[str]], saved: ByLayer, request: AsStored) -> ByLayer:
    """`formats` are those of each layer's weights. What the user asks for comes before what was saved."""
    asked = {option: getattr(request.dense, option) for option in _DEFAULTS} if request.dense else _DEFAULTS
    options = {
        name: asked | saved.get(_in_base_model(model, name), {}) | request.overrides for name in formats
    }
    unfit = [
        name
        for name, each in options.items()
        if each["activations"]
        and any(each["activations"] not in PARTNERS[format] for format in formats[name])
    ]
    if unfit:
        activations, format = options[unfit[0]]["activations"], min(formats[unfit[0]])
        cause = f"{activations} activations do not go with {format} weights, such as those of {unfit[0]}"
        if len(unfit) == len(formats):
            raise ValueError(f"activations: {cause}")
        warnings.warn(f"{len(unfit)} layer(s) take their input as it is: {cause}", stacklevel=2)
    return options | {name: options[name] | {"activations": None} for name in unfit}
