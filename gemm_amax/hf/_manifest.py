"""Which modules become our layers as a checkpoint loads, and which parameters we load ourselves."""

import warnings
from typing import Any, NamedTuple

from torch import Tensor

from gemm_amax._api.leftovers import warn_of_leftovers
from gemm_amax.hf import _complete, _options, _patterns
from gemm_amax.hf._config import AsStored
from gemm_amax.hf._contents import Contents
from gemm_amax.nn import _dense
from gemm_amax.nn._choose import Choice, reason_to_keep
from gemm_amax.nn._dense import Mount
from gemm_amax.nn._origin import Origin

_BLOCKS = "FP8 whose scales are no powers of two stays quantized only as e4m3, in blocks 128 wide"
_NO_LAYER = "no block-scaled layer can take their place"


class Weight(NamedTuple):
    name: str  # of the dense parameter
    mount: Mount
    format: str
    rows: Tensor | None  # as from `Contents.rows`; None if we quantize it
    bias: str | None  # if it is ours to load. A Linear's keeps its name, so transformers loads that.


class Layer(NamedTuple):
    name: str
    origin: Origin
    weights: list[Weight]


class Manifest(NamedTuple):
    layers: list[Layer]
    options: _options.ByLayer
    dense: list[str]  # to be expanded, stored expert by expert, or in one tensor with a layer's weight

    @property
    def parameters(self) -> list[str]:
        return [*_parameters(self.layers), *self.dense]


def make(model: Any, contents: Contents, request: AsStored) -> Manifest:
    if not contents.sources and (request.dense is None or request.is_quantized):
        raise ValueError(
            f"{contents.folder}: has no FP8, MXFP8, MXFP4 or NVFP4 weight in a known convention. If it is "
            "dense, pass quantization_config=BlockScaledConfig(...)"
        )
    _complete.check(model, contents)
    choice = _patterns.choose(model, contents, request.dense) if request.dense else Choice({}, {}, set(), {})
    layers = []
    for name, module in model.named_modules():
        if weights := _weights(model, contents, name, choice.formats.get(module)):
            layers.append(Layer(name, Origin(module), weights))
    taken = set(_parameters(layers))
    begun = {contents.bundle(name) for name in taken}
    dense = [
        name
        for name, bundle in contents.bundles.items()
        if name not in taken and (bundle in begun or contents.needs_us(name))
    ]
    formats = {layer.name: {weight.format for weight in layer.weights} for layer in layers}
    manifest = Manifest(layers, _options.for_layers(model, formats, contents.options, request), dense)
    if request.dense:
        _warn_of_leftovers(model, manifest, choice)
    return manifest


def _parameters(layers: list[Layer]) -> list[str]:
    return [
        name for layer in layers for weight in layer.weights for name in (weight.name, weight.bias) if name
    ]


def _weights(model: Any, contents: Contents, layer: str, format: str | None) -> list[Weight]:
    """Empty unless the module can become a layer. `format` is for weights that we quantize."""
    module, parent = model.get_submodule(layer), model.get_submodule(layer.rpartition(".")[0])
    weights = []
    for mount in _dense.mounts(module):
        name, bias = f"{layer}.{mount.attribute}", f"{layer}.{mount.bias}"
        own_bias = bias if mount.stem != "weight" and bias in contents.parameters else None
        if contents.is_quantized(name) and not contents.is_converted_to(name, format):
            if reason_to_keep(module, [parent]) or (rows := contents.rows(name, mount)) is None:
                return []
            stored: Any = contents.sources_of(contents.bundle(name))[0].format
            weights.append(Weight(name, mount, stored, rows, own_bias))
        elif format and name in contents.bundles:
            weights.append(Weight(name, mount, format, None, own_bias))
        else:
            return []
    return weights


def warn_of_expansion(contents: Contents, dense: list[str]) -> None:
    if expanded := sorted(filter(contents.is_quantized, dense)):
        sources = [contents.sources_of(contents.bundle(name)) for name in expanded]
        causes = {_NO_LAYER if all(source.format for source in each) else _BLOCKS for each in sources}
        parameters = [contents.parameters[name] for name in expanded]
        megabytes = sum(each.nbytes for each in parameters) / 1e6
        warnings.warn(
            f"{len(expanded)} quantized weight(s), such as {expanded[0]}, are expanded to "
            f"{parameters[0].dtype} ({megabytes:,.1f} MB): {'; '.join(sorted(causes))}",
            stacklevel=2,
        )


def _warn_of_leftovers(model: Any, manifest: Manifest, choice: Choice) -> None:
    *_, settled, reasons = choice
    ours = {model.get_submodule(name.rpartition(".")[0]) for name in manifest.parameters}
    reasons = {module: reason for module, reason in reasons.items() if module not in ours}
    warn_of_leftovers(model, "BlockScaledConfig", settled | ours, reasons=reasons)
