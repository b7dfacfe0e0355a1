"""A model's peak memory, on a GPU that holds other models too."""

import itertools

import torch
from torch import nn

from benchmarks.timing import Call


def peak_bytes(model: nn.Module, call: Call, device: torch.device) -> int:
    """Its parameters and buffers, and the most that the call has allocated at one time.

    A CUDA graph allocates nothing when it is replayed, so the call must not be one.
    """
    tensors = itertools.chain(model.parameters(), model.buffers())
    held = sum(tensor.nbytes for tensor in tensors)
    if device.type != "cuda":
        return held
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return held + torch.cuda.max_memory_allocated(device) - before
