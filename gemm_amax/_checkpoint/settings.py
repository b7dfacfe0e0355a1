"""What a checkpoint says about its weights outside its tensors: in its config and its metadata."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from api_base import checks
from gemm_amax._checkpoint import configs
from gemm_amax._checkpoint.checkpoint import Checkpoint

# Metadata: JSON from the name of a `weight_global_scale` to the factor of which it is the rounded inverse.
GLOBAL_SCALES = "gemm_amax.global_scales"


class Settings:
    """Making one refuses settings under which the weights alone are not the layers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.global_scales: dict[str, float] = {}
        for origin, metadata in checkpoint.metadata.items():
            if "_quantization_metadata" in metadata:
                raise ValueError(f"{origin}: was exported for ComfyUI, whose scales may be swizzled")
            self.global_scales |= _parse_global_scales(origin, metadata.get(GLOBAL_SCALES, "{}"))
        self.sections: list[tuple[str, Mapping[str, Any]]] = []  # each with where it comes from
        for origin, config in checkpoint.configs.items():
            configs.check(origin, config)
            self.sections += [(origin, section) for section in configs.sections(config)]

    @functools.cached_property
    def fp8_blocks(self) -> set[tuple[int, int]]:
        """Every size, in rows and columns, that the configuration gives to blocks of FP8 weights."""
        return {
            _as_block(origin, size)
            for origin, section in self.sections
            for fields in configs.objects(section)
            for size in _block_sizes(fields)
        }


def _block_sizes(fields: Mapping[str, Any]) -> Iterator[Any]:
    if fields.get("weight_block_size") is not None:  # transformers, DeepSeek and their followers
        yield fields["weight_block_size"]
    if fields.get("quant_algo") == "FP8_PB_WO" and fields.get("group_size"):  # ModelOpt
        yield [fields["group_size"]] * 2
    weights = fields.get("weights")  # compressed-tensors
    if isinstance(weights, Mapping) and (weights.get("type"), weights.get("num_bits")) == ("float", 8):
        if weights.get("block_structure") is not None:
            yield weights["block_structure"]
        elif weights.get("strategy") == "group":
            yield [1, weights.get("group_size")]


def _as_block(origin: str, size: Any) -> tuple[int, int]:
    fits = isinstance(size, list | tuple) and [type(side) for side in size] == [int, int] and min(size) > 0
    checks.require(fits, f"{origin}: the size of FP8 blocks", "two positive integers", size)
    return size[0], size[1]


def _parse_global_scales(origin: str, text: str) -> dict[str, float]:
    try:
        return {name: float(factor) for name, factor in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(
            f"{origin}: expected its metadata {GLOBAL_SCALES} to be a JSON object of numbers ({error})"
        ) from error
