"""The layouts of block scales: plain, blocked, and the atom view of the blocked bytes."""

import math

import torch

from api_base import checks
from gemm_amax._core.formats import pad
from gemm_amax_kernels.config.formats import ATOM_BLOCKS, ATOM_BYTES, ATOM_ROWS, ceil_div

ATOM_SHAPE = (32, ATOM_ROWS // 32, ATOM_BLOCKS)
# The atom view is the contiguous form, permuted so.
ATOM_VIEW = (3, 4, 1, 5, 2, 0)


def blocked_shape(batches: int, rows: int, blocks: int) -> tuple[int, ...]:
    """The contiguous form."""
    return (batches, ceil_div(rows, ATOM_ROWS), ceil_div(blocks, ATOM_BLOCKS), *ATOM_SHAPE)


def blocked_bytes(batches: int, rows: int, blocks: int) -> int:
    return batches * ceil_div(rows, ATOM_ROWS) * ceil_div(blocks, ATOM_BLOCKS) * ATOM_BYTES


def flat_bytes(scales: torch.Tensor) -> torch.Tensor:
    """In the order of memory, which is the same for the atom view and the contiguous form."""
    stored = scales.view(torch.uint8)
    return stored if stored.dim() == 1 else stored.as_strided((stored.numel(),), (1,))


def block(codes: torch.Tensor) -> torch.Tensor:
    """Flat blocked bytes, padded with zeros, from (batches, rows, blocks) bytes."""
    batches, rows, blocks = codes.shape
    _, atom_rows, atom_columns, lines, quarters, width = blocked_shape(batches, rows, blocks)
    padded = pad(codes, (atom_rows * ATOM_ROWS - rows, atom_columns * ATOM_BLOCKS - blocks))
    atoms = padded.reshape(batches, atom_rows, quarters, lines, atom_columns, width)
    return atoms.permute(0, 1, 4, 3, 2, 5).contiguous().flatten()


def unblock(scales: torch.Tensor, batches: int, rows: int, blocks: int) -> torch.Tensor:
    """(batches, rows, blocks) bytes, from the blocked ones that start where `scales` does."""
    shape = blocked_shape(batches, rows, blocks)
    atoms = flat_bytes(scales).view(shape)
    padded = atoms.permute(0, 1, 4, 3, 2, 5).reshape(batches, shape[1] * ATOM_ROWS, shape[2] * ATOM_BLOCKS)
    return padded[:, :rows, :blocks]


def regroup(scales: torch.Tensor, old: tuple[int, int], new: tuple[int, int], blocks: int) -> torch.Tensor:
    """The same rows as another (batches, rows). That takes a copy unless atoms start at the same rows."""
    if old == new or old[1] % ATOM_ROWS == new[1] % ATOM_ROWS == 0:
        return scales
    return block(unblock(scales, *old, blocks).reshape(*new, blocks))


def gather_rows(scales: torch.Tensor, rows: torch.Tensor, blocks: int) -> torch.Tensor:
    """The blocked scales of a matrix that is made of these rows of another. No other row is read."""
    if not blocks:
        return scales
    atoms = scales.view(-1, ceil_div(blocks, ATOM_BLOCKS), *ATOM_SHAPE)
    lines, quarters, _ = ATOM_SHAPE
    plain = atoms[rows // ATOM_ROWS, :, rows % lines, rows // lines % quarters]
    return block(plain.flatten(1)[None])


def _check_bytes(name: str, scales: torch.Tensor) -> None:
    is_bytes = isinstance(scales, torch.Tensor) and scales.element_size() == 1
    checks.require(is_bytes, name, "a tensor of one-byte scales", getattr(scales, "dtype", type(scales)))


def to_blocked(scales: torch.Tensor) -> torch.Tensor:
    """Plain (rows, cols) scales in the flat layout that tensor cores read, padded with zeros.

    Leading dimensions give one padded matrix after another.
    """
    _check_bytes("scales", scales)
    checks.require(scales.dim() >= 2, "scales", "at least 2 dimensions", scales.dim())
    *leading, rows, cols = scales.shape
    return block(scales.view(torch.uint8).reshape(math.prod(leading), rows, cols)).view(scales.dtype)


def from_blocked(blocked: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """The inverse of `to_blocked`: (rows, cols), or (L, rows, cols) if `blocked` holds several matrices."""
    _check_bytes("blocked", blocked)
    for name, size in (("rows", rows), ("cols", cols)):
        checks.require(isinstance(size, int) and size >= 0, name, "a count", size)
    each = blocked_bytes(1, rows, cols)
    batches = max(1, blocked.numel() // max(1, each))
    if blocked.numel() != batches * each:
        raise ValueError(
            f"blocked: expected a multiple of {each} scales for {rows} × {cols}, got {blocked.numel()}"
        )
    stored = blocked.view(torch.uint8)
    if stored.dim() == len(ATOM_VIEW) and stored.shape[3:] != ATOM_SHAPE:
        stored = stored.permute(5, 2, 4, 0, 1, 3)
    return unblock(stored.flatten(), batches, rows, cols).squeeze(0).contiguous().view(blocked.dtype)
