"""`matmul_fp8` on Hopper, by the streaming route or the dense one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from api_base import cache, workspace
from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.tensors import ALIGNMENT, DLPACK_HAS_NARROW_FLOATS, padded_line
from gemm_amax import _heuristics, _terms
from gemm_amax._backends.sm90 import costs, dense
from gemm_amax._problem import Tiling
from gemm_amax_kernels.common.arguments import Bytes, Sizes, Strides
from gemm_amax_kernels.common.formats import BF16, F16, OUTPUTS, Number
from gemm_amax_kernels.sm90.dense.config import DecodeGroupwiseConfig, GemmConfig
from gemm_amax_kernels.sm90.streaming.config import TILE_TOKENS, GroupwiseWeights, StreamConfig, Work

# Called with (inp, weight, scale, c), all contiguous. The rows of inp are padded to 16 bytes.
Launch = Callable[[Sequence[Any], int], None]
_CACHED_PLANS = 1024


def _kernels(number: Number, is_e4m3fn: bool) -> list[KernelConfig]:
    return [
        DecodeGroupwiseConfig(is_e4m3fn, number),
        *(GemmConfig(number, tile_n, number) for _, tile_n in _heuristics.SM90_TILES),
        *(StreamConfig(GroupwiseWeights(is_e4m3fn), tile, number) for tile in TILE_TOKENS),
    ]


def all_kernels() -> list[KernelConfig]:
    return [config for number in (BF16, F16) for code in (False, True) for config in _kernels(number, code)]


def serves(sizes: Sizes) -> bool:
    """The kernels count the weight's bytes in sixteens, with 32 bits."""
    return sizes.n % ALIGNMENT == 0 and 0 not in sizes and sizes.k * sizes.n < 2**35


def _strides(line: int) -> Strides:
    padded = Bytes(padded_line(line))
    return Strides(padded, padded)


@functools.lru_cache(_CACHED_PLANS)
def prepare(device: Device, sizes: Sizes, number: Number, is_e4m3fn: bool, group: int) -> Launch:
    kernels = {config: cache.load(config, device.arch) for config in _kernels(number, is_e4m3fn)}
    dlpack, no_terms = DLPACK_HAS_NARROW_FLOATS, _terms.as_argument(None)
    k_major, c_strides = _strides(2 * sizes.k), _strides(2 * sizes.n)
    time, tile, splits = costs.streaming(sizes, device, costs.GROUPWISE_DECODING)
    if time < costs.dense(sizes, sizes.n, 8, 2, Tiling(), device.sm_count):
        work = Work(splits, 1, group, OUTPUTS.index(number), k_major, _strides(sizes.n), c_strides)
        streamed = kernels[StreamConfig(GroupwiseWeights(is_e4m3fn), tile, number)].bind(dlpack, sizes, work)
        return lambda tensors, stream: streamed((*tensors, None, no_terms), stream)

    decode = kernels[DecodeGroupwiseConfig(is_e4m3fn, number)].bind(dlpack, sizes, group, k_major)
    gemm = dense.bind_gemm(sizes, number, number, (k_major, k_major, c_strides), Tiling(), device, dlpack)

    def launch(tensors: Sequence[Any], stream: int) -> None:
        inp, weight, scale, c = tensors
        decoded = workspace.allocate(sizes.n * k_major.line, stream)
        try:
            decode((weight, scale, decoded), stream)
            gemm((inp, decoded, None, None, c, None, no_terms), stream)
        finally:
            workspace.free(decoded)

    return launch
