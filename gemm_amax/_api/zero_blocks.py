"""The scales of blocks of zeros, in parts that someone else has quantized.

Such a block is zero under any scale, and some quantizers give it 1. But `precision="fast"` folds every block
to the largest scale around it, and would push the small ones out of e4m3's range.
"""

import torch
from torch import Tensor

from api_base.gate import Passed
from gemm_amax_kernels.config.formats import FORMATS

_NAN_CODE = 255
# Of a word of elements, by their width: every bit but the signs.
_MAGNITUDES = {8: 0x7F7F7F7F7F7F7F7F, 4: 0x7777777777777777}
_SLAB_BYTES = 2**24  # of elements at a time, of which the search takes up to half as much again


def lower_scales(passed: Passed, format: str) -> Tensor:
    """From (elements, plain E8M0 scales): the scales, with the least of its row for each block of zeros.

    So a row whose scales are all alike, as those of FP8 with one scale for each row are, stays as it is.
    """
    (elements, codes), _, _ = passed
    lowered = codes.clone(memory_format=torch.contiguous_format)
    if not lowered.numel():
        return lowered
    bits, rows = FORMATS[format].element.bits, max(1, _SLAB_BYTES // elements.shape[-1])
    slabs = (part.reshape(-1, part.shape[-1]).split(rows) for part in (elements, lowered))
    for slab, own in zip(*slabs, strict=True):
        is_lowered = _are_zero(slab, own.shape, bits) & (own != _NAN_CODE)
        own.copy_(own.amin(-1, keepdim=True).where(is_lowered, own))
    return lowered


def _are_zero(elements: Tensor, blocks: torch.Size, bits: int) -> Tensor:
    """Eight bytes at a time, as torch goes item by item."""
    flat = elements.flatten()
    if flat.storage_offset() % 8 or flat.data_ptr() % 8:
        flat = flat.clone()
    first, second, *others = flat.view(torch.int64).view(*blocks, -1).unbind(-1)
    joined = first | second
    for words in others:
        joined |= words
    return joined.bitwise_and_(_MAGNITUDES[bits]) == 0
