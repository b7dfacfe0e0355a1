"""Which layers get eight bits, under a budget for the mean."""

import math

import torch
from torch import Tensor, nn

from api_base import checks
from gemm_amax._calibrate import batches, sensitivity
from gemm_amax.nn import _convert, _dense
from gemm_amax.nn._calibration import Weights
from gemm_amax.nn._choose import Choice
from gemm_amax.nn._joined import joined_sets
from gemm_amax_kernels.config.formats import FORMATS

_WIDER = "mxfp8"
# Sensitivities differ by orders of magnitude, so this many tokens rank them. Each needs a backward pass.
_TOKENS = 4096


def choose_formats(
    model: nn.Module, calibration: batches.Batches, *, bits: float, format: str = "nvfp4"
) -> dict[str, str]:
    """A `format` for `quantize_model`, with "mxfp8" for the layers where it saves the most loss for each bit.

    `bits` limits the mean over the quantized weights, with their scales. The loss is the KL divergence that
    is left after calibration, so this takes a calibration's time. Joined projections get one format. The
    model must return logits, and does not change.
    """
    checks.require(isinstance(model, nn.Module), "model", "an nn.Module", type(model).__name__)
    check_budget(bits, format)
    data, choice = batches.read("calibration", calibration), _convert.plan(model, format, None, False)
    checks.require(bool(choice.chosen), "model", "layers that can be quantized", "none")
    sizes = {group: sum(map(_size, group)) for group in _groups(model, choice)}
    room = sum(sizes.values()) * (bits - bits_of(format)) / (bits_of(_WIDER) - bits_of(format))
    losses = dict.fromkeys(choice.chosen, 0.0)
    if min(sizes.values()) <= room < sum(sizes.values()):
        losses = _losses(model, _convert.quantized(model, choice, "mse", data), data)
    for group in sorted(sizes, key=lambda group: -sum(losses[each] for each in group) / max(sizes[group], 1)):
        if sizes[group] <= room:
            room -= sizes[group]
            choice.formats.update(dict.fromkeys(group, _WIDER))
    return {choice.chosen[module][0]: each for module, each in choice.formats.items()}


def bits_of(format: str) -> float:
    blocking = FORMATS[format].blocking
    return blocking.bits + blocking.scale.bits / blocking.size


def check_budget(bits: float, format: str) -> None:
    checks.require(format in ("nvfp4", "mxfp4"), "format", "'nvfp4' or 'mxfp4' to go with bits", repr(format))
    is_enough = isinstance(bits, int | float) and bits >= bits_of(format)
    checks.require(is_enough, "bits", f"at least the {bits_of(format)} of {format}", repr(bits))


def _size(module: nn.Module) -> int:
    return sum(getattr(module, mount.attribute).numel() for mount in _dense.mounts(module))


def _groups(model: nn.Module, choice: Choice) -> list[tuple[nn.Module, ...]]:
    groups: dict[nn.Module, tuple[nn.Module, ...]] = {module: (module,) for module in choice.chosen}
    for names in joined_sets(model):
        members = [groups[each] for each in map(model.get_submodule, names) if each in groups]
        joined = tuple(dict.fromkeys(each for group in members for each in group))
        groups |= dict.fromkeys(joined, joined)
    return list(dict.fromkeys(groups.values()))


def _losses(
    model: nn.Module, weights: dict[nn.Module, Weights], data: list[batches.Batch]
) -> dict[nn.Module, float]:
    def perturb(module: nn.Module, factors: list[Tensor]) -> None:
        for mount, factor in zip(_dense.mounts(module), factors, strict=True):
            dense = getattr(module, mount.attribute).detach()
            error = weights[module][mount.stem].to(dense.device).dequantize() - mount.arrange(dense)
            change = factor.to(dense.device, dense.dtype) * error.to(dense.dtype)
            module._parameters[mount.attribute] = dense + mount.disarrange(change)

    with torch.inference_mode(False):
        factors = {
            module: [
                torch.zeros(*each.shape[:-1], 1, device="cpu", requires_grad=True) for each in own.values()
            ]
            for module, own in weights.items()
        }
    tokens = sum(0 if each.tokens is None else each.tokens.numel() for each in data)
    losses = sensitivity.measure(model, factors, perturb, data[:: max(1, tokens // _TOKENS)])
    if not all(map(math.isfinite, losses.values())):
        raise ValueError(
            "calibration: gives gradients that are not finite. If the model is float16, try bfloat16"
        )
    return losses
