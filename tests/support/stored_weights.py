"""One small weight in each writer's convention, built from the oracle's bytes."""

import torch
from safetensors.torch import save_file

from gemm_amax.nn import BlockScaledLinear
from tests.support import quantized
from tests.support.quantized import normal, varied

N, K = 24, 96
E4M3 = torch.float8_e4m3fn
NVFP4 = quantized.quantize(varied(N, K), "nvfp4")
EXPERTS = quantized.quantize(varied(3, N, K), "mxfp4")


def modelopt(plain=NVFP4, layer="up"):
    return {
        f"{layer}.weight": plain.data,
        f"{layer}.weight_scale": plain.scales.view(E4M3),
        f"{layer}.weight_scale_2": torch.tensor(plain.global_scale),
        f"{layer}.input_scale": torch.tensor(0.5),
        f"{layer}.bias": normal(len(plain.data)),
    }


def compressed():
    return {
        "up.weight_packed": NVFP4.data,
        "up.weight_scale": NVFP4.scales.view(E4M3),
        "up.weight_global_scale": torch.tensor([4.0]),
        "up.input_global_scale": torch.tensor([3.0]),
    }


def gpt_oss(stem="experts.down_proj_"):
    return {stem + "blocks": EXPERTS.data.unflatten(-1, (-1, 16)), stem + "scales": EXPERTS.scales}


def own(prefix):
    return BlockScaledLinear(NVFP4.tensor()).state_dict(prefix=prefix)


def uint8(*shape):
    return torch.ones(shape, dtype=torch.uint8)


def save(tensors, folder, name="model.safetensors", **options):
    kept = {key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / name, **options)
    return folder / name
