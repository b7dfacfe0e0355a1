"""The most memory that a call's ops hold at one time, counted on meta tensors.

An op of ours counts as its results alone, as where kernels serve it. Their workspaces are left out.
"""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(values):
    return [
        each.untyped_storage()
        for each in tree_leaves(values)
        if type(each) in (torch.Tensor, torch.nn.Parameter)
    ]


class _Counting(TorchDispatchMode):
    held = most = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for storage in _storages(results):
            if not any(storage is each for each in given):
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return results

    def _add(self, size):
        self.held += size
        self.most = max(self.most, self.held)


def peak_bytes(call):
    with _Counting() as counted:
        call()
    return counted.most
