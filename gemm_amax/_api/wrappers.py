"""One call that allocates the outputs and runs the operator."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from api_base import checks, gate, streams, torch_compat
from api_base.gate import Signature
from api_base.tensors import TensorDesc, describe
from gemm_amax._api import gradients
from gemm_amax._api.operators import GemmAmax, GemmAmaxSm100, _Operator, prepare
from gemm_amax._core import formats, validation
from gemm_amax._core.plan import remember
from gemm_amax._core.problem import Amax

_INPUTS = validation.NAMES[:4]


class Result(dict[Any, Any]):
    """A dict of "c_tensor" and "amax_tensor" that unpacks, iterates and takes indices as `(c, amax)` does."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self.values())

    def __getitem__(self, key: Any) -> Any:
        return tuple(self.values())[key] if isinstance(key, (int, slice)) else super().__getitem__(key)


def _describe_c(a: TensorDesc, b: TensorDesc, c_major: Any, c_dtype: Any) -> TensorDesc:
    c_dtype = formats.as_torch_dtype(c_dtype)
    checks.one_of("c_dtype", c_dtype, formats.C_DTYPES)
    per_item = formats.per_item(formats.number_of(c_dtype))
    checks.one_of("c_major", c_major, ("n", "m") if per_item == 1 else ("n",), f"for a c of {c_dtype}, ")
    m, n, _, l = validation.check_sizes(a, b)
    n //= per_item
    return TensorDesc((m, n, l), (n, 1, m * n) if c_major == "n" else (1, m, m * n), c_dtype, a.device)


def _prepare(
    signature: Signature, kind: type[_Operator], c_major: Any, c_dtype: Any, *options: Any
) -> Callable[..., Result]:
    inputs = list(map(describe, signature))
    for name, tensor in zip(_INPUTS, inputs, strict=True):
        checks.require(tensor is not None, name, "a torch.Tensor", "NoneType")
    c = _describe_c(inputs[0], inputs[1], c_major, c_dtype)
    samples = (*inputs, c, TensorDesc((1, 1, 1), (1, 1, 1), torch.float32, c.device))
    operator = kind(*samples, *options)  # type: ignore[arg-type]
    if any(each.device.type == "meta" for each in inputs):  # which the operator takes, as samples
        raise RuntimeError("the wrapper needs tensors with values, but got one on the meta device")
    operator.check_support()
    prepared = prepare(samples, operator._settings, Amax.FRESH)

    ordinal = operator._settings.device.ordinal

    def run(operands: Sequence[torch.Tensor], addresses: Sequence[int]) -> Result:
        new_c = torch_compat.empty(c.shape, c.stride, c.dtype, c.device, ordinal)
        amax = torch_compat.empty((1, 1, 1), (1, 1, 1), torch.float32, c.device, ordinal)
        prepared.run((*operands, new_c, amax), (*addresses, new_c.data_ptr(), amax.data_ptr()))
        return Result(c_tensor=new_c, amax_tensor=amax)

    return run


def _call(kind: type[_Operator], operands: Sequence[torch.Tensor], stream: Any, *options: Any) -> Result:
    operands, signature, addresses = gate.admit(_INPUTS, operands)
    try:
        run = remember(_prepare, signature, kind, *options)
    except TypeError:  # an option that cannot be a key, such as a tile given as a list
        run = _prepare(signature, kind, *options)
    result = run(operands, addresses) if stream is None else streams.run_on(stream, run, operands, addresses)
    a, b, sfa, sfb = operands
    if a.requires_grad or b.requires_grad or sfa.requires_grad or sfb.requires_grad:
        sources = gradients.sources(a=a, b=b, sfa=sfa, sfb=sfb)
        return Result({key: gradients.refusing(each, sources, kind.__name__) for key, each in result.items()})
    return result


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
