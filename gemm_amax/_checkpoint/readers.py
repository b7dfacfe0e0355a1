"""From the parts of a stored weight to its values. Each function checks now, and reads elements later."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from api_base import checks
from gemm_amax._checkpoint import stored
from gemm_amax._checkpoint.checkpoint import Checkpoint, Part
from gemm_amax._checkpoint.scales import check_block_scales, check_scales
from gemm_amax._core import formats
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax_kernels.config.formats import FORMATS, FP8_BLOCK, MXFP4, MXFP8, ceil_div

# Dtypes, as safetensors spells them.
WIDE = ("F64", "F32", "F16", "BF16")
E8M0 = ("U8", "F8_E8M0")
FP4 = ("U8", "F4")
FP8 = {"F8_E4M3": "mxfp8", "F8_E5M2": "mxfp8_e5m2"}

E8M0_ONE = 127
_E8M0_LARGEST = 254
_GPT_OSS_BLOCK_BYTES = MXFP4.size // 2
_USUAL_FP8_BLOCK = (128, 128)


class Reader(NamedTuple):
    format: str | None
    shape: tuple[int, ...]
    read: Callable[[], BlockScaledTensor | torch.Tensor]
    as_fp8_block: "Reader | None" = None  # for block FP8 that MXFP8 holds too


def own(checkpoint: Checkpoint, stem: str) -> Reader:
    """The header is held against the tensors before anything is sized by it."""
    header = stored.read_header(checkpoint, stem)
    elements, scales, whole = (
        stem + suffix for suffix in (stored.ELEMENTS, stored.SCALES, stored.GLOBAL_SCALE)
    )
    state = {name: checkpoint[name] for name in (scales, whole) if name in checkpoint}
    if elements in checkpoint:  # of which only the shape matters yet
        is_bytes = checkpoint.dtype_name(elements) == "U8"
        unread = torch.empty(checkpoint.shape(elements), dtype=torch.uint8, device="meta")
        state[elements] = unread if is_bytes else checkpoint[elements]
    stored.checked_parts(state, stem, header)
    return Reader(header.format, header.shape, lambda: stored.read(checkpoint, stem))


def gpt_oss(blocks: Part, scales: Part) -> Reader:
    fits = blocks.dtype == "U8" and len(blocks.shape) >= 3 and blocks.shape[-1] == _GPT_OSS_BLOCK_BYTES
    checks.require(fits, blocks.name, f"U8 of shape (..., N, K/32, {_GPT_OSS_BLOCK_BYTES})", blocks)
    fits = scales.dtype in E8M0 and scales.shape == blocks.shape[:-1]
    checks.require(fits, scales.name, f"U8 of shape {blocks.shape[:-1]}", scales)
    check_block_scales(scales.name, scales.read(), "mxfp4")
    shape = (*scales.shape[:-1], scales.shape[-1] * MXFP4.size)
    return Reader(
        "mxfp4",
        shape,
        lambda: BlockScaledTensor.from_plain(blocks.read().flatten(-2), scales.read(), "mxfp4"),
    )


def block_scaled(elements: Part, scales: Part, format: str, whole: torch.Tensor | None = None) -> Reader:
    """Parts that are already what the format prescribes."""
    *rows, items = elements.shape
    k, block = items * formats.per_item(FORMATS[format].element), FORMATS[format].blocking.size
    checks.require(k % block == 0, elements.name, f"whole blocks of {block} for {format}", f"K = {k}")
    shape = (*rows, k // block)
    expected = f"shape {shape}, a plain (not swizzled) {format} scale for every {block} elements"
    checks.require(scales.shape == shape, scales.name, expected, scales.shape)
    if scales.dtype in WIDE and _codes(scales) is None:
        raise ValueError(f"{scales.name}: unknown convention; {format} needs scales that are powers of two")
    if scales.dtype not in WIDE:
        check_block_scales(scales.name, scales.read(), format)
    return Reader(
        format,
        (*rows, k),
        lambda: BlockScaledTensor.from_plain(elements.read(), _bytes(scales), format, whole),
    )


def _halves(elements: Part) -> int | None:
    """The rows of the gate, if these are fused experts in which those of the up projection follow."""
    is_joined = "gate_up_proj" in elements.name and len(elements.shape) == 3 and not elements.is_transposed
    return elements.shape[1] // 2 if is_joined and elements.shape[1] % 2 == 0 else None


def global_scale(scales: Part, elements: Part) -> torch.Tensor | None:
    """These scales in float32, if there is one in all, or one for each expert, projection or row."""
    shape, given = elements.shape, scales.shape
    if scales.dtype not in WIDE:
        return None
    if math.prod(given) == 1:
        return scales.read().float().reshape(())
    padded = given + (1,) * (len(shape) - len(given))
    if padded in stored.global_scale_shapes(shape):
        return scales.read().float().reshape(padded)
    if padded == (shape[0], 2, 1) and (rows := _halves(elements)):
        return scales.read().float().reshape(padded).repeat_interleave(rows, dim=1)
    return None


def inverted(name: str, stored: torch.Tensor, exact: float | None) -> torch.Tensor:
    """1 / (1 / g) need not be g in float32, so `exact` is preferred if `stored` is its inverse."""
    if stored.is_meta:
        return stored
    if exact is not None and torch.equal(1 / (factor := torch.tensor(exact, dtype=torch.float32)), stored):
        return check_scales(name, factor)
    factor = 1 / check_scales(name, stored)
    checks.require(bool(factor.isfinite().all()), name, "a scale with a finite inverse", stored.min().item())
    return factor


def fp8(elements: Part, scales: Part, declared: set[tuple[int, int]]) -> Reader:
    """A scale for the tensor, for each expert or row, or for each block of a size in `declared`."""
    *experts, n, k = shape = elements.shape
    # ModelOpt keeps a dimension of size 1 for each side of a block.
    is_interleaved = not experts and len(scales.shape) == 4 and scales.shape[1::2] == (1, 1)
    grid = scales.shape[::2] if is_interleaved else scales.shape
    sizes = {size[::-1] if elements.is_transposed else size for size in declared}
    if blocks := _fitting(sizes, shape, grid):
        checks.require(len(blocks) == 1, scales.name, "one block size that fits", f"{sorted(blocks)}")
        return _fp8_by_block(elements, scales, grid, blocks.pop())
    if (whole := global_scale(scales, elements)) is not None:
        return _fp8_by_row(elements, check_scales(scales.name, whole))
    if not declared and (blocks := _fitting({_USUAL_FP8_BLOCK}, shape, grid)):
        return _fp8_by_block(elements, scales, grid, blocks.pop())
    # transformers 5.17 squeezes the scales of an expert that is one block high or wide.
    for unsqueezed in ((1, *grid), (*grid, 1)) if len(grid) == 1 else ():
        if len(blocks := _fitting(sizes, shape, unsqueezed)) == 1:
            return _fp8_by_block(elements, scales, unsqueezed, blocks.pop())
    known = " or ".join(f"{rows}×{columns}" for rows, columns in sorted(declared or {_USUAL_FP8_BLOCK}))
    origin = "as configured" if declared else "as no config.json gives another size"
    raise ValueError(
        f"{scales.name}: expected one scale for the {n}×{k} weight, for each row, or for each block of "
        f"{known} ({origin}), got {scales}"
    )


def _fitting(
    sizes: set[tuple[int, int]], shape: tuple[int, ...], grid: tuple[int, ...]
) -> set[tuple[int, int]]:
    """The block sizes that give this grid of scales, each cut down to the weight's own size."""
    *experts, n, k = shape
    return {
        (min(rows, n), min(columns, k))
        for rows, columns in sizes
        if grid == (*experts, ceil_div(n, rows), ceil_div(k, columns))
    }


def _check_no_seam(elements: Part, scales: Part, block_rows: int) -> None:
    """Some writers cut gate and up into blocks together. Others join the scales that each had alone."""
    rows = _halves(elements)
    if rows and rows % block_rows and scales.shape[1] == 2 * ceil_div(rows, block_rows):
        raise ValueError(
            f"{scales.name}: the gate's {rows} rows end inside a block of {block_rows}, and nothing says "
            "whether the up projection starts a new one; save the experts one by one"
        )


def _fp8_by_row(elements: Part, whole: torch.Tensor) -> Reader:
    format, (*rows, k) = FP8[elements.dtype], elements.shape

    def read() -> BlockScaledTensor:
        data = elements.read()
        ones = data.new_full((*rows, ceil_div(k, MXFP8.size)), E8M0_ONE)
        return BlockScaledTensor.from_plain(data, ones, format, whole)

    return Reader(format, elements.shape, read)


def _fp8_by_block(elements: Part, scales: Part, grid: tuple[int, ...], block: tuple[int, int]) -> Reader:
    format, (n, k), (rows, columns) = FP8[elements.dtype], elements.shape[-2:], block
    _check_no_seam(elements, scales, rows)
    if scales.dtype in E8M0:
        check_block_scales(scales.name, scales.read(), format)

    def along_rows(values: torch.Tensor, step: int) -> torch.Tensor:
        """For each row of blocks, the scale of every `step`th element."""
        return values.reshape(grid)[..., torch.arange(0, k, step) // columns]

    def as_mx() -> BlockScaledTensor:
        codes = along_rows(_bytes(scales), MXFP8.size)[..., torch.arange(n) // rows, :]
        return BlockScaledTensor.from_plain(elements.read(), codes, format)

    def floats() -> torch.Tensor:
        return (scales.read() if scales.dtype in WIDE else scales.read().view(torch.float8_e8m0fnu)).float()

    def as_fp8_block() -> BlockScaledTensor:
        factors = along_rows(floats(), FP8_BLOCK.size)[..., torch.arange(n) // rows, :]
        return BlockScaledTensor.from_plain(elements.read(), factors, FP8_BLOCK.name)

    def expanded() -> torch.Tensor:
        values = formats.widen(elements.read(), FORMATS[format].element, torch.float32)
        factors = along_rows(floats(), 1)
        for band, factor in zip(values.split(rows, -2), factors.split(1, -2), strict=True):
            band.mul_(factor)  # in place, as fused experts may fill much of the memory
        return values

    are_powers_of_two = scales.dtype in E8M0 or _codes(scales) is not None
    is_mx = are_powers_of_two and (columns % MXFP8.size == 0 or columns == k)
    fits = elements.dtype == "F8_E4M3" and (columns % FP8_BLOCK.size == 0 or columns == k)
    kept = Reader(FP8_BLOCK.name, elements.shape, as_fp8_block) if fits else None
    if is_mx:
        return Reader(format, elements.shape, as_mx, kept)
    return kept or Reader(None, elements.shape, expanded)


def _codes(scales: Part) -> torch.Tensor | None:
    """Floating-point scales as E8M0 bytes, if that holds every one of them."""
    fractions, exponents = check_scales(scales.name, scales.read()).double().frexp()
    codes = exponents - 1 + E8M0_ONE
    is_exact = (fractions == 0.5) & (codes >= 0) & (codes <= _E8M0_LARGEST)
    return codes.to(torch.uint8) if is_exact.all() else None


def _bytes(scales: Part) -> torch.Tensor:
    codes = _codes(scales) if scales.dtype in WIDE else scales.read()
    assert codes is not None
    return codes
