"""Scratch memory from torch's allocator, on the current device, without the cost of making a tensor.

It may be freed as soon as the kernels that use it are queued: the allocator hands it out again only
to work that follows them on the same stream. These are the calls behind
`torch.cuda.caching_allocator_alloc`, less its switching of devices.
"""

import torch


def allocate(size: int, stream: int) -> int:
    return torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)


def free(address: int) -> None:
    torch._C._cuda_cudaCachingAllocator_raw_delete(address)
