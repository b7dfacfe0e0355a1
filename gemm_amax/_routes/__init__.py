"""The table of routes for each architecture, and the choice among them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from api_base import cache, device
from api_base.device import CPU, Device
from api_base.kernel import KernelConfig
from gemm_amax._core.plan import Plan, remember
from gemm_amax._core.problem import AnyProblem
from gemm_amax._core.route import NEVER, Route
from gemm_amax._routes.dequantizing import Dequantizing
from gemm_amax._routes.in_place import StreamingInPlace
from gemm_amax._routes.quantize import Dequantize, Quantize
from gemm_amax._routes.ragged import RaggedFast, RaggedInPlace, RaggedNarrow, RaggedWide
from gemm_amax._routes.reference.groupwise import ReferenceGroupwise
from gemm_amax._routes.reference.product import ReferenceProduct
from gemm_amax._routes.reference.quantize import ReferenceDequantize, ReferenceQuantize
from gemm_amax._routes.reference.routing import ReferenceCombine, ReferenceScatter
from gemm_amax._routes.routing import Combine, Scatter
from gemm_amax._routes.sm90.dense import Dense
from gemm_amax._routes.sm90.folding import Folding
from gemm_amax._routes.sm90.fused import FusedFast, FusedFolding, FusedWide
from gemm_amax._routes.sm90.groupwise import GroupwiseDense, GroupwiseStreaming
from gemm_amax._routes.sm90.wide import Wide, WideFast
from gemm_amax._routes.sm100.dense import Tcgen05
from gemm_amax._routes.sm100.ragged import RaggedTcgen05
from gemm_amax._routes.sm100.swapped import Swapped
from gemm_amax._routes.streaming import PortableStreaming, Streaming


class Backend(NamedTuple):
    name: str
    routes: Sequence[Route[Any]]


_REFERENCE: list[Route[Any]] = [
    ReferenceProduct(),
    ReferenceGroupwise(),
    ReferenceQuantize(),
    ReferenceDequantize(),
    ReferenceScatter(),
    ReferenceCombine(),
]
_ROUTING: list[Route[Any]] = [Scatter(), Combine(), ReferenceScatter(), ReferenceCombine()]
_HOPPER: list[Route[Any]] = [
    Dense(),
    Folding(),
    Streaming(),
    StreamingInPlace(),
    Wide(),
    WideFast(),
    RaggedInPlace(),
    RaggedNarrow(),
    RaggedWide(),
    RaggedFast(),
    FusedWide(),
    FusedFast(),
    FusedFolding(),
    GroupwiseDense(),
    GroupwiseStreaming(),
    ReferenceGroupwise(),
    Quantize(native_fp4=False),
    Dequantize(),
    *_ROUTING,
]
_BLACKWELL: list[Route[Any]] = [
    Swapped(),
    Tcgen05(),
    PortableStreaming(same_widths=False),
    StreamingInPlace(portable=True),
    Dequantizing(same_widths=False),
    RaggedTcgen05(),
    RaggedNarrow(portable=True),
    ReferenceGroupwise(),
    Quantize(native_fp4=True),
    Dequantize(),
    *_ROUTING,
]
# RTX 50, RTX PRO 6000 and DGX Spark, which have neither wgmma nor tensor memory.
_SMALL_BLACKWELL: list[Route[Any]] = [
    PortableStreaming(same_widths=True),
    StreamingInPlace(portable=True),
    Dequantizing(same_widths=True),
    ReferenceProduct(),  # for many rows of the operator's E8M0 blocks of 16, which no format has
    RaggedNarrow(portable=True),
    ReferenceGroupwise(),
    Quantize(native_fp4=True),
    Dequantize(),
    *_ROUTING,
]
TABLE = {
    CPU: Backend("reference", _REFERENCE),
    "sm_90a": Backend("sm90", _HOPPER),
    "sm_100a": Backend("sm100", _BLACKWELL),
    "sm_103a": Backend("sm100", _BLACKWELL),
    "sm_120a": Backend("sm120", _SMALL_BLACKWELL),
    "sm_121a": Backend("sm120", _SMALL_BLACKWELL),
}
ADVICE = "Move them to a supported GPU, or to the CPU for the reference."


def supported_device(where: torch.device, who: str) -> Device:
    found = device.inspect(where)
    device.require_arch(found, TABLE, who, ADVICE)
    return found


def all_kernels(arch: str) -> list[KernelConfig]:
    return list(dict.fromkeys(config for route in TABLE[arch].routes for config in route.all_kernels()))


@contextlib.contextmanager
def only(arch: str, route: Route[Any]) -> Iterator[None]:
    """For checks and benchmarks: the whole process sends every problem of its type through this route."""
    backend = TABLE[arch]
    others = [each for each in backend.routes if each.problem_type is not route.problem_type]
    TABLE[arch] = backend._replace(routes=[route, *others])
    remember.cache_clear()
    try:
        yield
    finally:
        TABLE[arch] = backend
        remember.cache_clear()


def serving(arch: str, problem_type: Any, *kind: Any) -> list[Route[Any]]:
    """The routes for problems of this kind, whatever their sizes and strides."""
    routes = [route for route in TABLE[arch].routes if route.problem_type is problem_type]
    return [route for route in routes if route.serves(problem_type(None, None, *kind))]


def load(arch: str, problem_type: Any, *kind: Any) -> list[Route[Any]]:
    """The same, with every kernel that they may need."""
    routes = serving(arch, problem_type, *kind)
    for route in routes:
        for config in route.kernels(problem_type(None, None, *kind)):
            cache.load(config, arch)
    return routes


def plan(problem: AnyProblem, target: Device, routes: Sequence[Route[Any]] | None = None) -> Plan:
    """By the one that is estimated to be quickest, among those that `load` gives. Of equals, the first."""
    if routes is None:
        routes = remember(load, target.arch, type(problem), *problem[2:])
    if 0 in problem.sizes:  # no kernel ever gets an empty problem
        routes = [route for route in _REFERENCE if route.problem_type is type(problem)]
    least, chosen = NEVER, None
    for route in routes:
        if (time := route.estimate(problem, target)) < least:
            least, chosen = time, route
    if chosen is None:
        raise NotImplementedError(f"the sizes {tuple(problem.sizes)} are beyond the kernels for {target}")
    return chosen.plan(problem, target)
