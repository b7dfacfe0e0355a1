"""Which of a checkpoint's tensors make up each quantized weight, and in which convention."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, ParamSpec, TypeVar

import torch

from gemm_amax._checkpoint import configs, conventions, foreign, stored, swizzling
from gemm_amax._checkpoint.checkpoint import Checkpoint, Part
from gemm_amax._checkpoint.conventions import INVERSE_GLOBAL, Names
from gemm_amax._checkpoint.readers import E8M0, FP4, FP8, Reader
from gemm_amax._checkpoint.settings import Settings
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax_kernels.config.formats import FP8_BLOCK

_MODELOPT_GLOBAL = "weight_scale_2"
# What DeepSeek, its followers and Mistral call `weight_scale`. All of them multiply.
_OTHER_SCALES = ("weight_scale_inv", "scale", "qscale_weight")
_ZERO_POINT, _RECORDED_SHAPE = "weight_zero_point", "weight_shape"
_LINEAR_PARTS = ("weight_packed", "weight_scale", "weight_scale_inv", _MODELOPT_GLOBAL, INVERSE_GLOBAL)
# By the stem of a weight in our own format, what a dense model may call it.
_DENSE_NAMES = {"weight": ("weight",), "gate_up": ("gate_up_proj", "up_proj"), "down": ("down_proj",)}
_OWN = re.compile(f"({'|'.join(_DENSE_NAMES)})({'|'.join(stored.SUFFIXES)})")
_GPT_OSS = re.compile(r"(.+)([._])(blocks|scales)")
_FUSED = re.compile(r"(.*proj)_(weight_scale|weight_scale_2|scale_inv)")
# The layers of one expert that make up a fused tensor, in each of their spellings.
_PIECES = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Source(NamedTuple):
    """A quantized weight that has been checked and not yet read."""

    key: str  # the dense tensor's name in this checkpoint; in our own format, the stem
    names: tuple[str, ...]  # all of its tensors that are present, used or harmless, but not the bias
    format: str | None  # None for FP8 with block scales that no format can hold
    shape: tuple[int, ...]  # (N, K) or (E, N, K), however the checkpoint has it turned
    read: Callable[[], BlockScaledTensor | torch.Tensor]  # on the CPU; float32 if there is no format
    layer: str  # what `load_quantized` calls it
    is_block_fp8: bool = False  # of the usual kind, whichever format holds it


def _on_the_cpu(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Callers build their models with another default device, such as meta."""

    @functools.wraps(function)
    def wrapper(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        with torch.device("cpu"):
            return function(*arguments, **keywords)

    return wrapper


@_on_the_cpu
def find_sources(checkpoint: Checkpoint, prefers_fp8_block: bool = False) -> list[Source]:
    """Every quantized weight, so none for a dense checkpoint. What would be misread is a ValueError."""
    settings = Settings(checkpoint)
    foreign.check_not_sparse(checkpoint)
    weights = dict.fromkeys(_find_weights(checkpoint))
    pieces = {piece for names in weights for piece in names.pieces}
    guards = {guard for names in weights for guard in names.guards}
    found = {
        names: _present(checkpoint, names)
        for names in weights
        if names.key not in pieces and (names.guards or names.key not in guards)
    }
    used = {name for present in found.values() for name in present}
    fused = {names.key for names in found if names.prefix == names.key + "_"}
    foreign.check_leftovers(checkpoint, {names.layer for names in found}, fused, used)
    readers: dict[Names, Reader] = {}
    holders: dict[str, str] = {}  # a tensor of each layer
    for names, present in found.items():
        if other := holders.get(names.layer):
            raise ValueError(f"{present[0]}: unknown convention; {other} holds the same weight")
        readers[names], holders[names.layer] = names.convention(checkpoint, settings, names), present[0]
        _check_companions(checkpoint, names, readers[names].shape)
    from_modelopt = [names for names in found if f"{names.prefix}{_MODELOPT_GLOBAL}" in found[names]]
    swizzling.check_not_swizzled(
        (Part(checkpoint, names.parts[0]), Part(checkpoint, names.parts[1]))
        for names in from_modelopt
        if names.convention is conventions.linear
    )
    for origin, section in settings.sections:
        configs.check_element_types(origin, section)
    # A weight whose few scales happen to be powers of two, such as an expert of zeros, goes with the others.
    prefers_fp8_block |= any(each.format == FP8_BLOCK.name for each in readers.values())
    return [_source(names, found[names], reader, prefers_fp8_block) for names, reader in readers.items()]


def _source(names: Names, present: tuple[str, ...], reader: Reader, prefers_fp8_block: bool) -> Source:
    format, shape, read, _ = reader.as_fp8_block if prefers_fp8_block and reader.as_fp8_block else reader
    is_block_fp8 = format in (None, FP8_BLOCK.name) or reader.as_fp8_block is not None
    return Source(names.key, present, format, shape, _on_the_cpu(read), names.layer, is_block_fp8)


def _find_weights(checkpoint: Checkpoint) -> Iterator[Names]:
    """Any one tensor gives a weight away, so that the error can name those that are missing."""
    for name in checkpoint:
        layer, dot, attribute = name.rpartition(".")
        prefix = layer + dot
        if match := _OWN.fullmatch(attribute):
            stem = prefix + match[1]
            parts = tuple(stem + suffix for suffix in stored.SUFFIXES)
            dense = [prefix + each for each in _DENSE_NAMES[match[1]] if prefix + each in checkpoint]
            guards = tuple(each for each in dense if 0 in checkpoint.shape(each))
            yield Names(stem, layer if match[1] == "weight" else stem, conventions.own, parts, guards=guards)
        elif attribute in _LINEAR_PARTS or (attribute == "weight" and _is_narrow(checkpoint, prefix)):
            parts = tuple(prefix + part for part in _linear_parts(checkpoint, prefix))
            yield Names(prefix + "weight", layer, conventions.linear, parts, prefix)
        elif match := _FUSED.fullmatch(name):
            yield _fused_names(checkpoint, match[1], is_modelopt=match[2] != "scale_inv")
        elif (match := _GPT_OSS.fullmatch(name)) and checkpoint.dtype_name(name) in E8M0:
            stem = match[1] + match[2]
            yield Names(match[1], match[1], conventions.gpt_oss, (stem + "blocks", stem + "scales"))


def _is_narrow(checkpoint: Checkpoint, prefix: str) -> bool:
    dtype = checkpoint.dtype_name(prefix + "weight")
    return dtype in (*FP4, *FP8) or (dtype == "I8" and prefix + "scale" in checkpoint)


def _linear_parts(checkpoint: Checkpoint, prefix: str) -> tuple[str, str, str]:
    if prefix + "weight_packed" in checkpoint or prefix + INVERSE_GLOBAL in checkpoint:
        return "weight_packed", "weight_scale", INVERSE_GLOBAL
    scales = (name for name in ("weight_scale", *_OTHER_SCALES) if prefix + name in checkpoint)
    return "weight", next(scales, "weight_scale"), _MODELOPT_GLOBAL


def _fused_names(checkpoint: Checkpoint, key: str, is_modelopt: bool) -> Names:
    prefix = key + "_"
    parts = (key, prefix + ("weight_scale" if is_modelopt else "scale_inv"), prefix + _MODELOPT_GLOBAL)
    if is_modelopt:
        return Names(key, key, conventions.modelopt_experts, parts, prefix)
    foreign.check_not_empty(Part(checkpoint, parts[1]))
    pieces = () if key in checkpoint else _pieces(checkpoint, key, checkpoint.shape(parts[1]))
    return Names(key, key, conventions.transformers_experts, parts, prefix, pieces)


def _pieces(checkpoint: Checkpoint, key: str, scales_shape: tuple[int, ...]) -> tuple[str, ...]:
    """transformers saves the FP8 experts that it has quantized one by one, yet leaves their scales fused."""
    experts, _, projection = key.rpartition(".")
    for layers in _PIECES.get(projection, ()):
        if scales_shape and f"{experts}.0.{layers[0]}.weight" in checkpoint:
            return tuple(f"{experts}.{e}.{layer}.weight" for e in range(scales_shape[0]) for layer in layers)
    return ()


def _present(checkpoint: Checkpoint, names: Names) -> tuple[str, ...]:
    companions = (*foreign.CALIBRATION, _ZERO_POINT, _RECORDED_SHAPE)
    beside = [] if names.prefix is None else [names.prefix + name for name in companions]
    return tuple(name for name in (*names.parts, *names.pieces, *names.guards, *beside) if name in checkpoint)


def _check_companions(checkpoint: Checkpoint, names: Names, shape: tuple[int, ...]) -> None:
    if names.prefix is None:
        return
    if names.prefix + _ZERO_POINT in checkpoint:
        foreign.check_zero_point(Part(checkpoint, names.prefix + _ZERO_POINT))
    if names.prefix + _RECORDED_SHAPE in checkpoint:
        foreign.check_recorded_shape(Part(checkpoint, names.prefix + _RECORDED_SHAPE), shape)
