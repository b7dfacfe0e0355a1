"""Tensors that give away a scheme which would be misread. Each check raises a ValueError."""

import re
from collections.abc import Collection

from gemm_amax._checkpoint.checkpoint import Checkpoint, Part

# Calibration of activations and of the KV cache, which leaves the weight's meaning alone.
CALIBRATION = (
    "qscale_act",
    "input_scale_ub",
    *(
        f"{tensor}_{statistic}"
        for tensor in ("input", "output", "activation", "q", "k", "v", "kv")
        for statistic in ("scale", "global_scale", "zero_point", "bias")
    ),
)
_HARMLESS = {"bias", *CALIBRATION}
_QUANTIZED_NAME = re.compile(
    r"(weight_(scale|scale_2|scale_inv|global_scale|packed|zero_point)|pre_quant_scale|qweight|qzeros)$"
)
_BESIDE_FUSED = re.compile(r"(.*proj)_(\w+)")


def check_not_sparse(checkpoint: Checkpoint) -> None:
    """compressed-tensors kept a pruned weight as its nonzero values and a mask."""
    for name in checkpoint:
        if name.endswith(".bitmask") and name.removesuffix("bitmask") + "compressed" in checkpoint:
            raise ValueError(
                f"{name}: unknown convention; this weight is stored sparse, so decompress it first"
            )


def check_leftovers(
    checkpoint: Checkpoint, layers: Collection[str], fused: Collection[str], used: Collection[str]
) -> None:
    """A tensor that no weight has used must not change one, nor be a quantized weight of another kind.

    What belongs to one of `layers` follows its name and a dot; what belongs to one of `fused`, an underscore.
    """
    for name in checkpoint:
        layer, _, attribute = name.rpartition(".")
        if name in used or attribute in _HARMLESS:
            continue
        beside = _BESIDE_FUSED.fullmatch(name)
        if layer in layers or (beside and beside[1] in fused and beside[2] != "bias"):
            raise ValueError(
                f"{name}: unknown convention; this tensor may change what the layer's weight means, "
                "as AWQ pre-scales, zero points and reordered groups do"
            )
        dtype = checkpoint.dtype_name(name)
        is_narrow = dtype.startswith(("F8", "F6", "F4")) or (attribute == "weight" and dtype[0] in "IU")
        if is_narrow or _QUANTIZED_NAME.search(name):
            raise ValueError(
                f"{name}: unknown convention; this {dtype} tensor is no part of an FP8, MXFP8, MXFP4 or "
                "NVFP4 weight in a convention that is known"
            )


def check_not_empty(part: Part) -> None:
    """Such a tensor takes no room in a file, however large its other dimensions claim to be."""
    if 0 in part.shape:
        raise ValueError(f"{part.name}: expected a tensor with elements, got {part}")


def check_zero_point(zero_point: Part) -> None:
    """Some writers save one of zeros for a symmetric scheme."""
    if zero_point.read().any():
        raise ValueError(f"{zero_point.name}: unknown convention; zero points shift the weight's values")


def check_recorded_shape(record: Part, shape: tuple[int, ...]) -> None:
    check_not_empty(record)
    if (recorded := record.read().tolist()) != list(shape):
        raise ValueError(f"{record.name}: expected {list(shape)}, as the elements have, got {recorded}")
