"""What a checkpoint says about its weights outside its tensors: in JSON files and safetensors metadata."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from api_base import checks
from gemm_amax._checkpoint.files import Checkpoint, read_json

# Metadata: JSON from the name of a `weight_global_scale` to the factor of which it is the rounded inverse.
GLOBAL_SCALES = "gemm_amax.global_scales"

SECTIONS = ("quantization_config", "compression_config")
_ON_ACTIVATIONS = ("input", "output")
# The first two are folded into the weights. The others turn queries and keys alike, and cancel in attention.
_SAFE_LOCATIONS = ("weight_input", "weight_output", "q_attn", "k_cache")


class Settings:
    """Making one refuses settings under which the weights alone are not the layers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        for file, metadata in checkpoint.metadata.items():
            if "_quantization_metadata" in metadata:
                raise ValueError(f"{file}: was exported for ComfyUI, whose scales may be swizzled")
        self._config = checkpoint.folder / "config.json"
        self._sections = _find_sections(self._config)
        for section in self._sections:
            _check_transforms(self._config, section.get("transform_config"))
        self.global_scales: dict[str, float] = {}
        for file, metadata in checkpoint.metadata.items():
            self.global_scales |= _parse_global_scales(file, metadata.get(GLOBAL_SCALES, "{}"))

    @functools.cached_property
    def fp8_blocks(self) -> set[tuple[int, int]]:
        """Every size, in rows and columns, that the configuration gives to blocks of FP8 weights."""
        found = [(self._config, section) for section in self._sections]
        if (modelopt := self._config.with_name("hf_quant_config.json")).is_file():
            found.append((modelopt, read_json(modelopt)))
        return {
            _as_block(file, size)
            for file, section in found
            for fields in _objects(section)
            for size in _block_sizes(fields)
        }


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    """A JSON object and all those inside it."""
    if isinstance(value, dict):
        yield value
        for inner in value.values():
            yield from _objects(inner)


def _find_sections(config: Path) -> list[dict[str, Any]]:
    """At any depth, since a composite model may keep them with its text model, under a name of its own."""
    holders = _objects(read_json(config)) if config.is_file() else ()
    return [holder[key] for holder in holders for key in SECTIONS if isinstance(holder.get(key), dict)]


def _check_transforms(config: Path, transforms: Any) -> None:
    def field(holder: Any, key: str, kind: type) -> Any:
        fits = isinstance(holder, dict) and isinstance(holder.get(key), kind)
        checks.require(
            fits, f"{config}: transform_config", f"an object with the {kind.__name__} {key}", holder
        )
        return holder[key]

    for group in field(transforms, "config_groups", dict).values() if transforms else ():
        is_unused = isinstance(group, dict) and not group.get("apply")
        for step in () if is_unused else field(group, "apply", list):
            location = field(step, "location", str)
            if location in _ON_ACTIVATIONS:
                raise ValueError(
                    f"{config}: its transform_config rotates activations, so the weights alone are not the "
                    "layers"
                )
            checks.one_of(f"{config}: a location in transform_config", location, _SAFE_LOCATIONS)


def _block_sizes(fields: dict[str, Any]) -> Iterator[Any]:
    if fields.get("weight_block_size") is not None:  # transformers, DeepSeek and their followers
        yield fields["weight_block_size"]
    if fields.get("quant_algo") == "FP8_PB_WO" and fields.get("group_size"):  # ModelOpt
        yield [fields["group_size"]] * 2
    weights = fields.get("weights")  # compressed-tensors
    if isinstance(weights, dict) and (weights.get("type"), weights.get("num_bits")) == ("float", 8):
        if weights.get("block_structure") is not None:
            yield weights["block_structure"]
        elif weights.get("strategy") == "group":
            yield [1, weights.get("group_size")]


def _as_block(file: Path, size: Any) -> tuple[int, int]:
    fits = isinstance(size, list) and len(size) == 2 and all(type(side) is int and side > 0 for side in size)
    checks.require(fits, f"{file}: the size of FP8 blocks", "two positive integers", size)
    return size[0], size[1]


def _parse_global_scales(file: Path, text: str) -> dict[str, float]:
    try:
        return {name: float(factor) for name, factor in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(
            f"{file}: expected its metadata {GLOBAL_SCALES} to be a JSON object of numbers ({error})"
        ) from error
