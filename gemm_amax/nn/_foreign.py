"""Signs of quantization schemes that `load_quantized` would misread. Each check raises a ValueError."""

import math
import re
from collections.abc import Collection, Mapping

import torch

from gemm_amax._api.tensor import BlockScaledTensor
from gemm_amax._core import layouts
from gemm_amax.nn._checkpoint import Checkpoint, read_json
from gemm_amax_kernels.common.formats import ATOM_BLOCKS, ATOM_ROWS

# What may sit beside a weight without changing its meaning: the bias, and the scales of other tensors.
_HARMLESS = re.compile(r"bias|(input|output|[qkv])_(global_scale|scale|zero_point|bias)")
_QUANTIZED_NAME = re.compile(
    r"(weight_(scale|scale_2|scale_inv|global_scale|packed|zero_point)|pre_quant_scale|qweight|qzeros)$"
)
# In standard deviations of the evidence that scales without any pattern would give.
_CERTAINTY = 10


def check_settings(checkpoint: Checkpoint) -> None:
    for file, metadata in checkpoint.metadata.items():
        if "_quantization_metadata" in metadata:
            raise ValueError(f"{file}: was exported for ComfyUI, whose scales may be swizzled")
    config = checkpoint.folder / "config.json"
    settings = read_json(config).get("quantization_config") if config.is_file() else None
    transforms = settings.get("transform_config") if isinstance(settings, dict) else None
    for group in (transforms or {}).get("config_groups", {}).values():
        if any(step.get("location") in ("input", "output") for step in group.get("apply", ())):
            raise ValueError(
                f"{config}: its transform_config rotates activations, so the weights alone are not the layers"
            )


def check_leftovers(checkpoint: Checkpoint, layers: Collection[str], used: Collection[str]) -> None:
    """A tensor that no weight has used must not change one, nor be a quantized weight of another kind."""
    for name in checkpoint:
        if name in used:
            continue
        layer, _, attribute = name.rpartition(".")
        if layer in layers and not _HARMLESS.fullmatch(attribute):
            raise ValueError(
                f"{name}: unknown convention; this tensor may change what the layer's weight means, "
                "as AWQ pre-scales, zero points and reordered groups do"
            )
        dtype = checkpoint.dtype_name(name)
        is_narrow = dtype.startswith(("F8", "F6", "F4")) or (attribute == "weight" and dtype[0] in "IU")
        if _QUANTIZED_NAME.search(name) or (is_narrow and not _HARMLESS.fullmatch(attribute)):
            raise ValueError(
                f"{name}: unknown convention; this {dtype} tensor is no part of an MXFP8, MXFP4 or NVFP4 "
                "weight as ModelOpt, compressed-tensors or gpt-oss write them"
            )


def _unexplained(codes: torch.Tensor) -> float:
    """The sum of squares left when each row and each column has a level of its own."""
    codes = codes.float()
    codes = codes - codes.mean(0)
    return (codes - codes.mean(1, keepdim=True)).square().sum().item()


def _evidence_of_swizzling(weight: BlockScaledTensor) -> float:
    codes = weight.scales.view(torch.uint8).flatten(0, -2)
    rows, blocks = codes.shape
    if rows % ATOM_ROWS or blocks % ATOM_BLOCKS or not codes.numel():
        return 0.0  # swizzling would have padded these
    plain = _unexplained(codes)
    swizzled = _unexplained(layouts.unblock(codes.flatten(), 1, rows, blocks)[0])
    variance = max(plain, swizzled) / codes.numel()
    return (plain - swizzled) / (2 * variance * math.sqrt(rows + blocks)) if variance else 0.0


def check_not_swizzled(weights: Mapping[str, BlockScaledTensor]) -> None:
    """ModelOpt can save scales in the blocked order with the plain shape, and records that nowhere.

    The rows and columns of a trained weight differ in size, which shows in the right order alone. A
    checkpoint has one order throughout, so its layers are judged together. Keys name the scale tensors.
    """
    evidence = {name: _evidence_of_swizzling(weight) for name, weight in weights.items()}
    if sum(evidence.values()) > _CERTAINTY * math.sqrt(len(evidence)):
        raise ValueError(
            f"{max(evidence, key=evidence.__getitem__)}: expected scales in the plain layout, but their "
            "pattern is that of swizzled ones; export without enable_swizzle_layout"
        )
