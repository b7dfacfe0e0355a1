"""The layouts of block scales: plain, blocked, and the atom view of the blocked bytes."""

import torch

from gemm_amax_kernels.common.formats import ATOM_BLOCKS, ATOM_ROWS, ceil_div

ATOM_SHAPE = (32, ATOM_ROWS // 32, ATOM_BLOCKS)
# The atom view is the contiguous form, permuted so.
ATOM_VIEW = (3, 4, 1, 5, 2, 0)


def blocked_shape(batches: int, rows: int, blocks: int) -> tuple[int, ...]:
    """The contiguous form."""
    return (batches, ceil_div(rows, ATOM_ROWS), ceil_div(blocks, ATOM_BLOCKS), *ATOM_SHAPE)


def _flat_bytes(scales: torch.Tensor) -> torch.Tensor:
    """In the order of memory, which is the same for the atom view and the contiguous form."""
    return scales.view(torch.uint8).as_strided((scales.numel(),), (1,))


def unblock(scales: torch.Tensor, batches: int, rows: int, blocks: int) -> torch.Tensor:
    """(batches, rows, blocks) bytes, from the blocked ones that start where `scales` does."""
    shape = blocked_shape(batches, rows, blocks)
    atoms = _flat_bytes(scales).view(shape)
    padded = atoms.permute(0, 1, 4, 3, 2, 5).reshape(batches, shape[1] * ATOM_ROWS, shape[2] * ATOM_BLOCKS)
    return padded[:, :rows, :blocks]


def with_clear_padding(scales: torch.Tensor, blocks: int) -> torch.Tensor:
    """A flat copy of blocked scales, with zeros where their rows go on past `blocks`."""
    copy = _flat_bytes(scales).clone()
    atoms = copy.view(-1, ceil_div(blocks, ATOM_BLOCKS), ATOM_ROWS, ATOM_BLOCKS)
    atoms[:, -1, :, (blocks - 1) % ATOM_BLOCKS + 1 :].zero_()
    return copy
