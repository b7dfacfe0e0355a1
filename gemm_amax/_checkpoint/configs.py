"""Configs under which tensors that look like ours mean something else. Each check raises a ValueError."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from api_base import checks

SECTIONS = ("quantization_config", "compression_config")
# The writers whose tensors we know the meaning of. Our own format names none.
_METHODS = (
    *("auto-round", "compressed-tensors", "fbgemm_fp8", "fp8", "gemm_amax", "mxfp4", "mxfp8"),
    *("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed", "modelopt_mxfp8"),
)
# AutoRound's names for our formats, with those of its ways to round. Its "mx_int", and its "nvfp4_v2" with
# e5m3 scales, can have the names, dtypes and shapes of MXFP4.
_DATA_TYPE = re.compile(
    r"(opt_)?(rtn_)?(mx_fp(4(e2m1)?|8(e4m3|e5m2)?)?(_rceil(_v2)?)?|nv_fp4?(_rtn|_with_static_gs)?"
    r"|(block_)?fp8?(_e4m3|_e5m2|_sym)?(_unit_scale)?|float)"
)
_UNQUANTIZED_BITS = (16, 32)
_ROTATIONS = ("rotation_config", "spinquant_config")  # AutoRound's, which need store no tensor
_ON_ACTIVATIONS = ("input", "output")
# The first two are folded into the weights. The others turn queries and keys alike, and cancel in attention.
_SAFE_LOCATIONS = ("weight_input", "weight_output", "q_attn", "k_cache")


def objects(value: Any) -> Iterator[Mapping[str, Any]]:
    """A JSON object and all those inside it."""
    if isinstance(value, Mapping):
        yield value
        for inner in value.values():
            yield from objects(inner)


def sections(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """At any depth, since a composite model may keep them with its text model, under a name of its own."""
    return [each[key] for each in objects(config) for key in SECTIONS if isinstance(each.get(key), Mapping)]


def check(origin: str, config: Mapping[str, Any]) -> None:
    """`config` is a model's, and `origin` is where it comes from."""
    for holder in (config, *sections(config)):
        for key in _ROTATIONS:
            if holder.get(key):
                raise ValueError(
                    f"{origin}: its {key} rotates activations, so the weights alone are not the layers"
                )
    for section in sections(config):
        if (method := section.get("quant_method")) is not None:
            checks.one_of(f"{origin}: quant_method", method, _METHODS)
        _check_data_types(origin, section)
        _check_transforms(origin, section.get("transform_config"))


def check_element_types(origin: str, section: Mapping[str, Any]) -> None:
    """Of compressed-tensors' groups. Packed integers or codes need not differ from fp4 in dtype or shape."""
    for group in objects(section.get("config_groups")):
        if isinstance(weights := group.get("weights"), Mapping) and "type" in weights:
            checks.one_of(f"{origin}: the type of weights in config_groups", weights["type"], ("float",))


def _check_data_types(origin: str, section: Mapping[str, Any]) -> None:
    """An entry of `extra_config` has what differs for some layers."""
    extra = section.get("extra_config") or {}
    fits = isinstance(extra, Mapping) and all(isinstance(each, Mapping) for each in extra.values())
    checks.require(fits, f"{origin}: extra_config", "an object for each layer", extra)
    schemes = {"": section} | {f" of {layer} in extra_config": each for layer, each in extra.items()}
    for place, scheme in schemes.items():
        data_type, bits = (scheme.get(key) or section.get(key) for key in ("data_type", "bits"))
        if data_type is not None and bits not in _UNQUANTIZED_BITS:
            checks.require(
                bool(_DATA_TYPE.fullmatch(str(data_type))) and bits in (None, 4, 8),
                f"{origin}: the data_type{place}",
                "FP8, MXFP8, MXFP4 or NVFP4",
                f"{data_type!r}" + (f" with {bits} bits" if bits else ""),
            )


def _check_transforms(origin: str, transforms: Any) -> None:
    def field(holder: Any, key: str, kind: type) -> Any:
        fits = isinstance(holder, dict) and isinstance(holder.get(key), kind)
        checks.require(
            fits, f"{origin}: transform_config", f"an object with the {kind.__name__} {key}", holder
        )
        return holder[key]

    for group in field(transforms, "config_groups", dict).values() if transforms else ():
        is_unused = isinstance(group, dict) and not group.get("apply")
        for step in () if is_unused else field(group, "apply", list):
            location = field(step, "location", str)
            if location in _ON_ACTIVATIONS:
                raise ValueError(
                    f"{origin}: its transform_config rotates activations, so the weights alone are not the "
                    "layers"
                )
            checks.one_of(f"{origin}: a location in transform_config", location, _SAFE_LOCATIONS)
