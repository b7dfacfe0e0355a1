"""A layer of experts as its plans in a row, with no tensor and no check between them.

Its tensors are the input, the router's indices and weights, and then for each product the elements, the
scales, the global scale and the bias. The caller has checked them.
"""

import contextlib
import itertools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from api_base import torch_compat
from api_base.gate import Passed, Signature
from api_base.tensors import describe
from gemm_amax._api.experts import layer
from gemm_amax._api.experts.planning import FIRST_GIVEN, Choosing, Sorting, UnplannableError, Value
from gemm_amax._core.plan import bounds_ahead, remember
from gemm_amax._routes.gemv import MOST_GROUPED_ROWS

_APART = 256  # bytes: each intermediate result starts a line of L2
_BOUND_BITS = 4  # So a bound on the tokens is at most an eighth too high.


class Chain:
    def __init__(self, planned: Sorting) -> None:
        *between, y = planned.results
        sizes = (each.numel * each.dtype.itemsize for each in between)
        *self._offsets, total = itertools.accumulate((size + -size % _APART for size in sizes), initial=0)
        self._steps, self._width, place = planned.steps, y.shape[1], (y.device, y.device.index)
        self._y, self._scratch = (y.stride, y.dtype, *place), ((total,), (1,), torch.uint8, *place)

    def run(self, passed: Passed) -> Tensor:
        given, _, at = passed
        tokens, k = given[1].shape
        y, scratch = torch_compat.empty((tokens, self._width), *self._y), torch_compat.empty(*self._scratch)
        start, tensors = scratch.data_ptr(), (*given, y, scratch)
        numbers = (0, tokens, tokens * k, *at, *[start + offset for offset in self._offsets], y.data_ptr())
        for plan, buffers in self._steps:
            plan.run(tensors, 1.0, buffers(numbers))
        return y


def find(signature: Any, formats: Sequence[str], settings: layer.Settings) -> Chain | None:
    """One chain serves a range of token counts."""
    call = list(map(describe, signature[:3]))
    if not all(each.is_contiguous and each.numel for each in call) or call[0].misalignment:
        return None
    bound, chains = (
        _bound_of(call[0].shape[0]),
        remember(_plan_ahead, _with_tokens(signature, 1), formats, settings),
    )
    return (
        chains[bound]
        if bound in chains
        else remember(_plan, _with_tokens(signature, bound), formats, settings)
    )


def _bound_of(tokens: int) -> int:
    return tokens + -tokens % (1 << max(tokens.bit_length() - _BOUND_BITS, 0))


def _plan_ahead(signature: Signature, *others: Any) -> dict[int, Chain | None]:
    if not _plan(signature, *others):
        return {}
    return {bound: _plan(_with_tokens(signature, bound), *others) for bound in bounds_ahead(_bound_of)}


def _with_tokens(signature: Any, tokens: int) -> Signature:
    call = [((tokens, shape[1]), (shape[1], 1), *others) for shape, _, *others in signature[:3]]
    return *call, *signature[3:]


def _plan(signature: Signature, formats: Sequence[str], settings: layer.Settings) -> Chain | None:
    given = list(map(describe, signature))
    if given[0].dtype == torch.float32 or not all(
        each.is_contiguous and each.numel for each in given if each
    ):
        return None
    x, index, weights, *parts = (Value(each, place) for place, each in enumerate(given, FIRST_GIVEN))
    gate_up, down, ways = (formats[0], parts[:4]), (formats[1], parts[4:]), []
    are_few = given[1].numel <= MOST_GROUPED_ROWS and not settings.activations
    for way in (Sorting, Choosing)[: 1 + are_few]:
        with contextlib.suppress(UnplannableError):
            steps = way(given, settings)
            layer.run(steps, x, index, weights, gate_up, down, settings.activation, x.desc.dtype)
            ways.append(steps)
    return Chain(min(ways, key=attrgetter("microseconds"))) if ways else None
