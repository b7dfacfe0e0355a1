"""What the tensors of one stored weight mean. Names tell the writer, and dtypes and shapes the format."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from api_base import checks
from gemm_amax._checkpoint import foreign, readers
from gemm_amax._checkpoint.checkpoint import Checkpoint, Gathered, Part
from gemm_amax._checkpoint.readers import E8M0, FP4, FP8, WIDE, Reader
from gemm_amax._checkpoint.scales import check_scales
from gemm_amax._checkpoint.settings import Settings
from gemm_amax_kernels.config.formats import MXFP4, MXFP8

INVERSE_GLOBAL = "weight_global_scale"
_MXFP6_BLOCK_BYTES = 24


class Names(NamedTuple):
    """Of one weight's tensors, present or not, and the convention that makes sense of them."""

    key: str
    layer: str
    convention: Callable[[Checkpoint, Settings, "Names"], Reader]
    parts: tuple[str, ...]  # elements, scales and global scale, where the convention has those
    prefix: str | None = None  # of the calibration that may lie beside them
    pieces: tuple[str, ...] = ()  # the elements expert by expert, if only the scales are fused
    guards: tuple[str, ...] = ()  # empty, under the dense weight's name, so that other loaders raise


def own(checkpoint: Checkpoint, settings: Settings, names: Names) -> Reader:
    return readers.own(checkpoint, names.key)


def gpt_oss(checkpoint: Checkpoint, settings: Settings, names: Names) -> Reader:
    return readers.gpt_oss(*_parts(checkpoint, *names.parts))


def linear(checkpoint: Checkpoint, settings: Settings, names: Names) -> Reader:
    elements, scales = _parts(checkpoint, *names.parts[:2])
    return _by_dtypes(elements, scales, names.parts[2], settings)


def modelopt_experts(checkpoint: Checkpoint, settings: Settings, names: Names) -> Reader:
    """ModelOpt leaves only gpt-oss's and Llama 4's experts fused, and those are (E, K, N)."""
    elements, scales = _parts(checkpoint, *names.parts[:2])
    checks.require(len(elements.shape) == 3, elements.name, "fused experts of shape (E, K, N)", elements)
    is_the_other_way = elements.dtype in FP8 and _has_inputs_first(checkpoint, names.key, if_turned=True)
    checks.require(not is_the_other_way, elements.name, "fused experts of shape (E, K, N)", "(E, N, K)")
    if len(scales.shape) == 3 and scales.dtype not in WIDE and scales.shape[1] == elements.shape[1]:
        raise ValueError(
            f"{scales.name}: its blocks run along the outputs of {elements.name}, and a product needs them "
            "along the inputs; export these experts as NVFP4 or FP8"
        )
    if len(scales.shape) > 3 and math.prod(scales.shape) > 1:
        raise ValueError(
            f"{scales.name}: ModelOpt finds the block scales of fused experts in one order and applies them "
            "in another; export these experts as NVFP4, or as FP8 by tensor or channel"
        )
    return _by_dtypes(_transposed(elements), _transposed(scales), names.parts[2], settings)


def transformers_experts(checkpoint: Checkpoint, settings: Settings, names: Names) -> Reader:
    scales = Part(checkpoint, names.parts[1])
    if names.pieces:
        first, *others = _parts(checkpoint, *names.pieces)
        checks.require(len(first.shape) == 2, first.name, "a matrix", first)
        for piece in others:
            checks.require(str(piece) == str(first), piece.name, f"{first}, as {first.name} is", piece)
        elements: Part = Gathered(checkpoint, names.key, pieces=names.pieces, experts=scales.shape[0])
    else:
        [elements] = _parts(checkpoint, names.key)
        checks.require(len(elements.shape) == 3, elements.name, "fused experts in three dimensions", elements)
        if elements.dtype in FP8 and _has_inputs_first(checkpoint, names.key):
            elements, scales = _transposed(elements), _transposed(scales)
    return _by_dtypes(elements, scales, names.parts[2], settings)


def have_inputs_first(shape_of: Callable[[str], tuple[int, ...]]) -> bool:
    """Of fused experts, whose tensors' shapes are asked for by name, and are () if there is none.

    Most models have (E, 2I, H) and (E, H, I). No such pair also passes for (E, H, 2I) and (E, I, H).
    """
    up, down = map(shape_of, ("gate_up_proj", "down_proj"))
    return len(down) == 3 and up[1:] == (down[2], 2 * down[1])


def _has_inputs_first(checkpoint: Checkpoint, key: str, if_turned: bool = False) -> bool:
    def shape_of(projection: str) -> tuple[int, ...]:
        name = "".join(key.rpartition(".")[:2]) + projection
        if name not in checkpoint:
            return ()
        return (_transposed(Part(checkpoint, name)) if if_turned else Part(checkpoint, name)).shape

    return have_inputs_first(shape_of)


def _parts(checkpoint: Checkpoint, *names: str) -> list[Part]:
    for name in names:
        if name not in checkpoint:
            raise ValueError(
                f"{name}: missing, though the checkpoint has other parts of that quantized weight"
            )
        foreign.check_not_empty(Part(checkpoint, name))
    return [Part(checkpoint, name) for name in names]


def _transposed(part: Part) -> Part:
    """Scales of fewer dimensions are for the tensor, for each expert, or for each of its outputs."""
    return dataclasses.replace(part, is_transposed=len(part.shape) == 3)


def _by_dtypes(elements: Part, scales: Part, global_name: str, settings: Settings) -> Reader:
    if elements.dtype in FP4 and scales.dtype == "F8_E4M3" and len(elements.shape) >= 2:
        [whole] = _parts(elements.checkpoint, global_name)
        return readers.block_scaled(elements, scales, "nvfp4", _global_scale(whole, elements, settings))
    reader = _without_global_scale(elements, scales, settings) if len(elements.shape) >= 2 else None
    if reader is None:
        raise ValueError(
            f"{scales.name}: unknown convention; {scales}, for {elements.name} in {elements}, is not FP8, "
            "MXFP8, MXFP4 or NVFP4"
        )
    expected = f"no global scale for {reader.format or 'FP8'}"
    checks.require(global_name not in elements.checkpoint, global_name, expected, "one")
    return reader


def _global_scale(part: Part, elements: Part, settings: Settings) -> torch.Tensor:
    stored = readers.global_scale(part, elements)
    if stored is None:
        expected = "one floating-point number, or one for each expert or row"
        raise ValueError(f"{part.name}: expected {expected}, got {part}")
    if part.name.endswith(INVERSE_GLOBAL):
        return readers.inverted(part.name, stored, settings.global_scales.get(part.name))
    return check_scales(part.name, stored)


def _without_global_scale(elements: Part, scales: Part, settings: Settings) -> Reader | None:
    *rows, items = elements.shape

    def has_a_scale_every(block_bytes: int) -> bool:
        return items > 0 and scales.shape == (*rows, items / block_bytes)

    if elements.dtype in FP4 and scales.dtype in E8M0 and not has_a_scale_every(_MXFP6_BLOCK_BYTES):
        return readers.block_scaled(elements, scales, "mxfp4")
    if scales.dtype not in E8M0 + WIDE:
        return None
    # Under DeepSeek's names, int8 holds pairs of fp4, and E8M0 may scale blocks of any size.
    is_deepseek = not scales.name.endswith("weight_scale")
    if elements.dtype == "I8" and is_deepseek and has_a_scale_every(MXFP4.size // 2):
        return readers.block_scaled(elements, scales, "mxfp4")
    if elements.dtype not in FP8:
        return None
    if scales.dtype in E8M0 and (not is_deepseek or has_a_scale_every(MXFP8.size)):
        return readers.block_scaled(elements, scales, FP8[elements.dtype])
    return readers.fp8(elements, scales, settings.fp8_blocks) if len(rows) <= 2 else None
