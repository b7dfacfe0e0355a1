"""One call that allocates the outputs and runs the operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from api_base import checks, streams, tensors
from api_base.device import Device
from api_base.tensors import TensorDesc
from gemm_amax import _formats, _validation
from gemm_amax._operators import GemmAmax, GemmAmaxSm100, _Operator

_CACHED_OPERATORS = 1024
_INPUTS = _validation.NAMES[:4]
_KEYS = ("c_tensor", "amax_tensor")


class Result(tuple):
    """`(c, amax)`, which also answers as a mapping with the keys "c_tensor" and "amax_tensor"."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        return dict(self.items())[key] if isinstance(key, str) else tuple.__getitem__(self, key)

    def __contains__(self, key: object) -> bool:
        return key in _KEYS

    def get(self, key: str, default: Any = None) -> Any:
        return dict(self.items()).get(key, default)

    def keys(self) -> tuple[str, ...]:
        return _KEYS

    def values(self) -> tuple[torch.Tensor, ...]:
        return tuple(self)

    def items(self) -> tuple[tuple[str, torch.Tensor], ...]:
        return tuple(zip(_KEYS, self, strict=True))


def _describe_c(a: TensorDesc, b: TensorDesc, c_major: Any, c_dtype: Any) -> TensorDesc:
    c_dtype = _formats.as_torch_dtype(c_dtype)
    checks.one_of("c_dtype", c_dtype, _formats.OUTPUTS)
    per_item = _formats.per_item(_formats.OUTPUTS[c_dtype])
    checks.one_of("c_major", c_major, ("n", "m") if per_item == 1 else ("n",), f"for a c of {c_dtype}, ")
    m, n, _, l = _validation.check_sizes(a, b)
    n //= per_item
    return TensorDesc((m, n, l), (n, 1, m * n) if c_major == "n" else (1, m, m * n), c_dtype, a.device)


@functools.lru_cache(_CACHED_OPERATORS)
def _prepare(
    kind: type[_Operator], inputs: tuple[tuple, ...], c_major: Any, c_dtype: Any, *options: Any
) -> tuple[Device, Callable[[Sequence[torch.Tensor], int], Result]]:
    c_desc = _describe_c(tensors.describe(inputs[0]), tensors.describe(inputs[1]), c_major, c_dtype)
    c_shape, c_stride, c_dtype, where = c_desc
    signature = (*inputs, c_desc, TensorDesc((1, 1, 1), (1, 1, 1), torch.float32, where))
    operator = kind(*map(tensors.describe, signature), *options)  # type: ignore[arg-type]
    launch = operator._launch_with_fresh_amax()

    def run(operands: Sequence[torch.Tensor], stream: int) -> Result:
        c = torch.empty_strided(c_shape, c_stride, dtype=c_dtype, device=where)
        amax = torch.empty(1, 1, 1, dtype=torch.float32, device=where)
        launch((*operands, c, amax), stream)
        return Result((c, amax))

    return operator._device, run


def _call(kind: type[_Operator], operands: Sequence[torch.Tensor], stream: Any, *options: Any) -> Result:
    inputs = tensors.signature(operands, _INPUTS)
    _validation.check_addresses(operands)
    try:
        device, run = _prepare(kind, inputs, *options)
    except TypeError:  # an option that cannot be a key, such as a tile given as a list
        device, run = _prepare.__wrapped__(kind, inputs, *options)
    return streams.run_on(device, stream, run, operands)


def gemm_amax_wrapper(
    a_tensor: torch.Tensor,
    b_tensor: torch.Tensor,
    sfa_tensor: torch.Tensor,
    sfb_tensor: torch.Tensor,
    c_major: str = "n",
    c_dtype: torch.dtype = torch.float32,
    acc_dtype: torch.dtype = torch.float32,
    mma_tiler_mn: tuple[int, int] | None = None,
    cluster_shape_mn: tuple[int, int] | None = None,
    sf_vec_size: int = 32,
    stream: Any = None,
) -> Result:
    """Run `GemmAmax`, and return a new C (M, N, L) and a new amax (1, 1, 1)."""
    operands = (a_tensor, b_tensor, sfa_tensor, sfb_tensor)
    return _call(
        GemmAmax, operands, stream, c_major, c_dtype, acc_dtype, mma_tiler_mn, cluster_shape_mn, sf_vec_size
    )


def gemm_amax_wrapper_sm100(
    a_tensor: torch.Tensor,
    b_tensor: torch.Tensor,
    sfa_tensor: torch.Tensor,
    sfb_tensor: torch.Tensor,
    c_major: str = "n",
    c_dtype: torch.dtype = torch.float32,
    acc_dtype: torch.dtype = torch.float32,
    mma_tiler_mn: tuple[int, int] = (128, 128),
    cluster_shape_mn: tuple[int, int] = (1, 1),
    sf_vec_size: int = 32,
    stream: Any = None,
) -> Result:
    """Run `GemmAmaxSm100`, and return a new C (M, N, L) and a new amax (1, 1, 1)."""
    operands = (a_tensor, b_tensor, sfa_tensor, sfb_tensor)
    options = (c_major, c_dtype, acc_dtype, mma_tiler_mn, cluster_shape_mn, sf_vec_size)
    return _call(GemmAmaxSm100, operands, stream, *options)
