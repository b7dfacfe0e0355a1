"""Which of a checkpoint's tensors make up each quantized weight, and in which convention."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, ParamSpec, TypeVar

import torch

from api_base import checks
from gemm_amax._api.tensor import BlockScaledTensor
from gemm_amax.nn import _foreign, _readers, _stored
from gemm_amax.nn._checkpoint import Checkpoint, Part
from gemm_amax.nn._readers import E8M0, FP4, FP8, WIDE, Reader
from gemm_amax.nn._settings import Settings
from gemm_amax_kernels.common.formats import MXFP4, MXFP8

_MODELOPT_GLOBAL, _INVERSE_GLOBAL = "weight_scale_2", "weight_global_scale"
# What DeepSeek, its followers and Mistral call `weight_scale`. All of them multiply.
_OTHER_SCALES = ("weight_scale_inv", "scale", "qscale_weight")
_ZERO_POINT, _RECORDED_SHAPE = "weight_zero_point", "weight_shape"
_LINEAR_PARTS = ("weight_packed", "weight_scale", "weight_scale_inv", _MODELOPT_GLOBAL, _INVERSE_GLOBAL)
_OWN = re.compile(f"(weight|gate_up|down)({'|'.join(_stored.SUFFIXES)})")
_GPT_OSS = re.compile(r"(.+)([._])(blocks|scales)")
_FUSED = re.compile(r"(.*proj)_(weight_scale|weight_scale_2|scale_inv)")

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Source(NamedTuple):
    """A quantized weight that has been checked and not yet read."""

    key: str  # the dense tensor's name in this checkpoint; in our own format, the stem
    names: tuple[str, ...]  # all of its tensors that are present, used or harmless, but not the bias
    format: str | None  # None for FP8 with block scales that MXFP8 cannot hold
    shape: tuple[int, ...]  # (N, K) or (E, N, K), however the checkpoint has it turned
    read: Callable[[], BlockScaledTensor | torch.Tensor]  # on the CPU; float32 if there is no format
    layer: str  # what `load_quantized` calls it


class _Names(NamedTuple):
    """Of one weight's tensors, present or not, and the function that makes sense of them."""

    key: str
    layer: str
    describe: Callable[[Checkpoint, Settings, "_Names"], Reader]
    parts: tuple[str, ...]  # elements, scales and global scale, where the convention has those
    prefix: str | None = None  # of the calibration that may lie beside them


def _on_the_cpu(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Callers build their models with another default device, such as meta."""

    @functools.wraps(function)
    def wrapper(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        with torch.device("cpu"):
            return function(*arguments, **keywords)

    return wrapper


@_on_the_cpu
def find_sources(checkpoint: Checkpoint) -> list[Source]:
    """Every quantized weight, so none for a dense checkpoint. What would be misread is a ValueError."""
    settings = Settings(checkpoint)
    _foreign.check_not_sparse(checkpoint)
    found = {names: _present(checkpoint, names) for names in dict.fromkeys(_find_weights(checkpoint))}
    used = {name for present in found.values() for name in present}
    _foreign.check_leftovers(checkpoint, {names.layer for names in found}, used)
    sources: dict[str, Source] = {}
    for names, present in found.items():
        if other := sources.get(names.layer):
            raise ValueError(f"{present[0]}: unknown convention; {other.names[0]} holds the same weight")
        format, shape, read = names.describe(checkpoint, settings, names)
        _check_companions(checkpoint, names, shape)
        sources[names.layer] = Source(names.key, present, format, shape, _on_the_cpu(read), names.layer)
    from_modelopt = [names for names in found if f"{names.prefix}{_MODELOPT_GLOBAL}" in found[names]]
    _foreign.check_not_swizzled(
        Part(checkpoint, names.parts[1]) for names in from_modelopt if names.describe is _linear
    )
    return list(sources.values())


def _find_weights(checkpoint: Checkpoint) -> Iterator[_Names]:
    """Any one tensor gives a weight away, so that the error can name those that are missing."""
    for name in checkpoint:
        layer, dot, attribute = name.rpartition(".")
        prefix = layer + dot
        if match := _OWN.fullmatch(attribute):
            stem = prefix + match[1]
            parts = tuple(stem + suffix for suffix in _stored.SUFFIXES)
            yield _Names(stem, layer if match[1] == "weight" else stem, _own, parts, None)
        elif attribute in _LINEAR_PARTS or (attribute == "weight" and _is_narrow(checkpoint, prefix)):
            parts = tuple(prefix + part for part in _linear_parts(checkpoint, prefix))
            yield _Names(prefix + "weight", layer, _linear, parts, prefix)
        elif match := _FUSED.fullmatch(name):
            key, is_modelopt = match[1], match[2] != "scale_inv"
            parts = (
                key,
                f"{key}_{'weight_scale' if is_modelopt else 'scale_inv'}",
                f"{key}_{_MODELOPT_GLOBAL}",
            )
            yield _Names(key, key, _modelopt_experts if is_modelopt else _fp8_experts, parts, key + "_")
        elif (match := _GPT_OSS.fullmatch(name)) and checkpoint.dtype_name(name) in E8M0:
            stem = match[1] + match[2]
            yield _Names(match[1], match[1], _gpt_oss, (stem + "blocks", stem + "scales"))


def _is_narrow(checkpoint: Checkpoint, prefix: str) -> bool:
    dtype = checkpoint.dtype_name(prefix + "weight")
    return dtype in (*FP4, *FP8) or (dtype == "I8" and prefix + "scale" in checkpoint)


def _linear_parts(checkpoint: Checkpoint, prefix: str) -> tuple[str, str, str]:
    if prefix + "weight_packed" in checkpoint or prefix + _INVERSE_GLOBAL in checkpoint:
        return "weight_packed", "weight_scale", _INVERSE_GLOBAL
    scales = (name for name in ("weight_scale", *_OTHER_SCALES) if prefix + name in checkpoint)
    return "weight", next(scales, "weight_scale"), _MODELOPT_GLOBAL


def _present(checkpoint: Checkpoint, names: _Names) -> tuple[str, ...]:
    companions = (*_foreign.CALIBRATION, _ZERO_POINT, _RECORDED_SHAPE)
    beside = [] if names.prefix is None else [names.prefix + name for name in companions]
    return tuple(name for name in (*names.parts, *beside) if name in checkpoint)


def _check_companions(checkpoint: Checkpoint, names: _Names, shape: tuple[int, ...]) -> None:
    if names.prefix is None:
        return
    if names.prefix + _ZERO_POINT in checkpoint:
        _foreign.check_zero_point(Part(checkpoint, names.prefix + _ZERO_POINT))
    if names.prefix + _RECORDED_SHAPE in checkpoint:
        _foreign.check_recorded_shape(Part(checkpoint, names.prefix + _RECORDED_SHAPE), shape)


def _part(checkpoint: Checkpoint, name: str) -> Part:
    if name not in checkpoint:
        raise ValueError(f"{name}: missing, though the checkpoint has other parts of that quantized weight")
    return Part(checkpoint, name)


def _own(checkpoint: Checkpoint, settings: Settings, names: _Names) -> Reader:
    return _readers.own(checkpoint, names.key)


def _gpt_oss(checkpoint: Checkpoint, settings: Settings, names: _Names) -> Reader:
    return _readers.gpt_oss(*(_part(checkpoint, name) for name in names.parts))


def _linear(checkpoint: Checkpoint, settings: Settings, names: _Names, is_transposed: bool = False) -> Reader:
    """The dtypes tell the format. Only NVFP4 has a third part."""
    elements, scales = (_part(checkpoint, name) for name in names.parts[:2])
    if is_transposed:
        elements = elements._replace(is_transposed=True)
        scales = scales._replace(is_transposed=len(scales.shape) == 3)
    if elements.dtype in FP4 and scales.dtype == "F8_E4M3" and len(elements.shape) >= 2:
        whole = _global_scale(_part(checkpoint, names.parts[2]), settings, elements.shape[:-1])
        return _readers.block_scaled(elements, scales, "nvfp4", whole)
    reader = _without_global_scale(elements, scales, settings) if len(elements.shape) >= 2 else None
    if reader is None:
        raise ValueError(
            f"{scales.name}: unknown convention; {scales}, for {elements.name} in {elements}, is not FP8, "
            "MXFP8, MXFP4 or NVFP4"
        )
    expected = f"no global scale for {reader.format or 'FP8'}"
    checks.require(names.parts[2] not in checkpoint, names.parts[2], expected, "one")
    return reader


def _global_scale(part: Part, settings: Settings, rows: tuple[int, ...]) -> torch.Tensor:
    stored = _readers.nvfp4_global_scale(part, rows)
    if part.name.endswith(_INVERSE_GLOBAL):
        return _readers.inverted(part.name, stored, settings.global_scales.get(part.name))
    return _readers.check_scales(part.name, stored)


def _without_global_scale(elements: Part, scales: Part, settings: Settings) -> Reader | None:
    *rows, items = elements.shape
    is_deepseek = not scales.name.endswith("weight_scale")
    if elements.dtype in FP4 and scales.dtype in E8M0:
        return _readers.block_scaled(elements, scales, "mxfp4")
    if elements.dtype == "I8":  # pairs of fp4 for DeepSeek-V4, and integers for everyone else
        is_fp4 = is_deepseek and scales.shape == (*rows, 2 * items / MXFP4.size)
        return (
            _readers.block_scaled(elements, scales, "mxfp4")
            if is_fp4 and scales.dtype in E8M0 + WIDE
            else None
        )
    if elements.dtype not in FP8:
        return None
    if scales.dtype in E8M0 and (not is_deepseek or scales.shape == (*rows, items / MXFP8.size)):
        return _readers.block_scaled(elements, scales, FP8[elements.dtype])
    is_fp8 = scales.dtype in E8M0 + WIDE and len(rows) <= 2
    return _readers.fp8(elements, scales, settings.fp8_blocks) if is_fp8 else None


def _modelopt_experts(checkpoint: Checkpoint, settings: Settings, names: _Names) -> Reader:
    """ModelOpt leaves only gpt-oss's and Llama 4's experts fused, and those are (E, K, N)."""
    elements, scales = (_part(checkpoint, name) for name in names.parts[:2])
    checks.require(len(elements.shape) == 3, elements.name, "fused experts of shape (E, K, N)", elements)
    if len(scales.shape) == 3 and scales.dtype not in WIDE and scales.shape[1] == elements.shape[1]:
        raise ValueError(
            f"{scales.name}: its blocks run along the outputs of {elements.name}, and a product needs them "
            "along the inputs; export these experts as NVFP4 or FP8"
        )
    return _linear(checkpoint, settings, names, is_transposed=True)


def _fp8_experts(checkpoint: Checkpoint, settings: Settings, names: _Names) -> Reader:
    """Most models have (E, 2I, H) and (E, H, I). No such pair also passes for (E, H, 2I) and (E, I, H)."""
    elements = _part(checkpoint, names.key)
    checks.require(len(elements.shape) == 3, elements.name, "fused experts in three dimensions", elements)
    experts = "".join(names.key.rpartition(".")[:2])
    up, down = (
        checkpoint.shape(experts + name) if experts + name in checkpoint else ()
        for name in ("gate_up_proj", "down_proj")
    )
    is_transposed = elements.dtype in FP8 and len(down) == 3 and up[1:] == (down[2], 2 * down[1])
    return _linear(checkpoint, settings, names, is_transposed)
