"""Loading the parameters of a `Manifest`, around transformers' own work on the others.

    transformers                              we
    builds the dense model on meta
                                              make the manifest
    shards it, and chooses devices
    asks for its state_dict                   withdraw the manifest's parameters
    loads the rest, and adds offload hooks
                                              read each layer, and turn its module into it

The modules change in place, because the hooks for sharding and offloading hold them.
"""

import dataclasses
import functools
import re
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from api_base import torch_compat
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax.hf import _manifest, _offload, _options, _rows, _shards
from gemm_amax.hf._config import AsStored
from gemm_amax.hf._contents import Contents
from gemm_amax.hf._manifest import Layer, Weight
from gemm_amax.nn import _dense
from gemm_amax.nn._joined import shared_amax
from gemm_amax.nn._model_experts import halved, interleaved
from gemm_amax_kernels.config.formats import FORMATS

# An empty buffer. It goes to the module's device, and makes accelerate give the module its hook.
_MARKER = "_device_marker"
# The scales of a quantized KV cache or of activations, which we do not use.
_CALIBRATION = r"[._]([qkv]_(scale|bias|zero_point)|input_(global_)?scale)$"


def _forward_of_its_class(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    """Hooks wrap whatever `forward` they find, which would otherwise stay the dense class's."""
    return type(module).forward(module, *arguments, **keywords)


class Loader:
    def __init__(self, model: Any, files: list[str], rules: list[Any], request: AsStored) -> None:
        self._model, self._request = model, request
        self._contents = Contents(model, files, rules, _options.formats_in(request))
        self._manifest = _manifest.make(model, self._contents, request)
        self.formats = {
            weight.name: weight.format for layer in self._manifest.layers for weight in layer.weights
        }
        self._withdrawn: dict[str, Any] = {}  # on meta, and DTensors if the model is sharded
        for layer in self._manifest.layers:
            module = model.get_submodule(layer.name)
            module.forward = functools.partial(_forward_of_its_class, module)
        names = self._contents.renamed_tensors(self._manifest.parameters)
        patterns = {re.sub(r"\d+", r"\\d+", re.escape(name)) + "$" for name in names}
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *(*patterns, _CALIBRATION),
        }
        self._hook = model.register_state_dict_pre_hook(lambda *_: self._withdraw())

    def _owner(self, name: str) -> tuple[Any, str]:
        parent, _, attribute = name.rpartition(".")
        return self._model.get_submodule(parent), attribute

    def _withdraw(self) -> None:
        self._hook.remove()
        _shards.check_supported(self._model)
        for name in self._manifest.parameters:
            module, attribute = self._owner(name)
            self._withdrawn[name] = module._parameters.pop(attribute)
            vars(module)[attribute] = self._contents.parameters[name]  # for the model's initializer to find
            module.register_buffer(_MARKER, torch.empty(0, device="meta"), persistent=False)

    @torch.inference_mode(False)  # or the layers would be unfit for gradients
    @torch.no_grad()
    def finish(self) -> None:
        owners = [self._owner(name) for name in self._withdrawn]
        devices = {module: module.get_buffer(_MARKER).device for module, _ in owners}
        try:
            with torch.device("cpu"):
                for module in devices:
                    del module._buffers[_MARKER]
                    module._non_persistent_buffers_set.discard(_MARKER)
                    _offload.forget(module, _MARKER)
                self._shared_amax = self._find_shared_amax()
                for name in self._manifest.dense:
                    self._load_dense(name, devices[self._owner(name)[0]])
                for layer in tqdm(self._manifest.layers, "Loading layers", unit="layer", disable=None):
                    self._load_layer(layer, devices[self._model.get_submodule(layer.name)])
        finally:
            self._contents.close()
        _manifest.warn_of_expansion(self._contents, self._manifest.dense)

    def _find_shared_amax(self) -> dict[str, float]:
        """It reads these weights one more time, where keeping a set's would raise the peak of memory."""
        names = {
            layer.name
            for layer in self._manifest.layers
            if layer.weights[0].rows is None and FORMATS[layer.weights[0].format].has_global_scale
        }
        return shared_amax(self._model, names, lambda name: self._contents.read_dense(f"{name}.weight"))

    def _load_dense(self, name: str, device: torch.device) -> None:
        (module, attribute), like = self._owner(name), self._withdrawn[name]
        own = _shards.own_part(self._contents.read_dense(name), like).to(device)
        tensor = _shards.as_like(own, like)
        del vars(module)[attribute]
        module._parameters[attribute] = nn.Parameter(tensor, like.requires_grad)
        _offload.parameter(self._model, name)

    def _load_layer(self, layer: Layer, device: torch.device) -> None:
        module = self._model.get_submodule(layer.name)
        weights, dtype = {}, self._contents.parameters[layer.weights[0].name].dtype
        for each in layer.weights:
            weight = dataclasses.replace(self._read_weight(each, device).to(device), dtype=dtype)
            weights[each.mount.stem] = _shards.with_agreed_global_scale(weight, self._withdrawn[each.name])
        biases = {each.mount.stem: self._read_bias(each, device) for each in layer.weights}
        built = _dense.build(layer.origin, weights, biases, **self._manifest.options[layer.name])
        if isinstance(built, nn.Linear):
            built._parameters["bias"] = module._parameters["bias"]
            built.out_features, built.in_features = layer.weights[0].mount.arrange(module.weight).shape
        for each in layer.weights:
            for name in filter(None, (each.name, each.bias)):
                del vars(module)[name.rpartition(".")[2]]
                _shards.place(built, each.mount, self._withdrawn[name], is_bias=name == each.bias)
        torch_compat.become(module, built)
        if getattr(module.forward, "func", None) is _forward_of_its_class:
            del module.forward
        module._hf_quantized_needs_local_tp = True  # transformers' hooks then pass it plain tensors
        for each in layer.weights:
            if each.bias:
                _offload.parameter(self._model, f"{layer.name}.{each.mount.stem}_bias")
        _offload.weights(self._model, layer.name)

    def _read_bias(self, weight: Weight, device: torch.device) -> Tensor | None:
        if weight.bias is None:
            return None
        like = self._withdrawn[weight.bias]
        bias = _shards.own_part(self._contents.read_dense(weight.bias), like)
        return nn.Parameter(bias.to(device), like.requires_grad)

    def _read_weight(self, weight: Weight, device: torch.device) -> BlockScaledTensor:
        like, mount = self._withdrawn[weight.name], weight.mount
        if weight.rows is not None:
            supplies, rows = self._contents.supplies(weight.name), weight.rows
        else:
            rounding = self._request.dense.rounding if self._request.dense else "rceil"
            dense = self._contents.read_dense(weight.name).to(device)
            amax = self._shared_amax.get(weight.name.rpartition(".")[0])
            # Whole, so that the bits do not depend on the number of ranks.
            whole = mount.quantize(weight.name, dense, weight.format, rounding, amax)
            if not torch_compat.is_dtensor(like):
                return whole
            supplies = [_rows.Supply(tuple(whole.shape), whole.cpu)]
            (rows,) = _rows.numbered(supplies)
            rows = halved(rows, -1) if mount.has_halves else rows
        block = FORMATS[weight.format].blocking.size
        rows, columns = _shards.own_rows_and_columns(weight.name, rows, like, mount, block)
        gathered = _rows.gather(supplies, interleaved(rows, -1) if mount.has_halves else rows)
        return gathered if columns is None else gathered[..., columns]
