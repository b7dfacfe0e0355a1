"""Stand-ins for vLLM's GPU kernels. They multiply by what vLLM's own methods have loaded and prepared."""

import importlib
from types import SimpleNamespace

import torch
from torch.nn import functional
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

from tests.support import quantized

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _values(elements, scales, whole=1):
    if elements.dtype == torch.uint8:
        elements = torch.cat([_MAGNITUDES, -_MAGNITUDES])[quantized.unpack(elements).long()]
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    return elements.float() * scales.repeat_interleave(elements.shape[-1] // scales.shape[-1], -1) * whole


class _Linear:
    def __init__(self, **_):
        pass

    def input_quant_key(self):
        return None

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        weight = _values(layer.weight.data, layer.weight_scale.data, getattr(layer, "weight_global_scale", 1))
        return functional.linear(x, weight.to(x.dtype), bias)


def _experts(method, layer, x, topk_weights, topk_ids, **_):
    gate_up = _values(
        layer.w13_weight.data, layer.w13_weight_scale.data, layer.w13_weight_scale_2[:, None, None]
    )
    down = _values(layer.w2_weight.data, layer.w2_weight_scale.data, layer.w2_weight_scale_2[:, None, None])
    gate, up = torch.einsum("th,tknh->tkn", x.float(), gate_up[topk_ids]).chunk(2, -1)
    return torch.einsum("tki,tkhi,tk->th", functional.silu(gate) * up, down[topk_ids], topk_weights).to(
        x.dtype
    )


def _unconverted(**parts):
    return [
        parts[name] for w in ("13", "2") for name in (f"w{w}", f"w{w}_scale", f"w{w}_scale_2", f"a{w}_scale")
    ]


def install():
    """In an engine's process, for compressed-tensors' linear layers, and its experts in NVFP4."""

    def module(name):
        return importlib.import_module(f"{compressed_tensors.__package__}.{name}")

    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = staticmethod(lambda *_, **__: True)
    for scheme, format in (("w4a4", "nvfp4"), ("w4a4", "mxfp4"), ("w8a8", "mxfp8")):
        setattr(
            module(f"schemes.compressed_tensors_{scheme}_{format}"), f"init_{format}_linear_kernel", _Linear
        )

    moe = module("compressed_tensors_moe.compressed_tensors_moe_w4a4_nvfp4")
    idle = SimpleNamespace(keep_constants=id, process_weights_after_loading=id)
    moe.select_nvfp4_moe_backend = lambda **_: (None, SimpleNamespace(is_monolithic=bool))
    moe.convert_to_nvfp4_moe_kernel_format = _unconverted
    moe.make_nvfp4_moe_quant_config = lambda **_: None
    moe.make_nvfp4_moe_kernel = lambda **_: SimpleNamespace(fused_experts=idle)
    method, prepare = (
        moe.CompressedTensorsW4A4Nvfp4MoEMethod,
        moe.CompressedTensorsW4A4Nvfp4MoEMethod.process_weights_after_loading,
    )

    def without_kernel(self, layer):
        prepare(self, layer)
        self.moe_kernel = None

    method.process_weights_after_loading, method.apply = without_kernel, _experts
