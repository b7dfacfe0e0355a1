"""The rules that a problem must pass, each stated once for all routes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from api_base import checks
from api_base.tensors import TensorDesc
from gemm_amax._core import formats, layouts
from gemm_amax._core.problem import Amax, Epilogue, GemmProblem, Operand, ProductStrides, Tiling
from gemm_amax_kernels.config.arguments import Bytes, Sizes, Strides
from gemm_amax_kernels.config.formats import BLOCKINGS, E2M1, K_GRANULE, Blocking, Format, Number, ceil_div

NAMES = ("a", "b", "sfa", "sfb", "c", "amax")
TILE_SIDES = (128, 256)
CLUSTER_SIDES = (1, 2, 4)
# TMA's coordinates are 32-bit and count bytes.
LARGEST_SIZE = 2**28


def check_tiling(mma_tiler_mn: Any, cluster_shape_mn: Any) -> Tiling:
    tile = None if mma_tiler_mn is None else checks.pair("mma_tiler_mn", mma_tiler_mn, TILE_SIDES)
    cluster = (
        None if cluster_shape_mn is None else checks.pair("cluster_shape_mn", cluster_shape_mn, CLUSTER_SIDES)
    )
    if tile and cluster and tile[0] == 256:
        expected = "an even first entry, as two CTAs share an mma_tiler_mn with M = 256"
        checks.require(cluster[0] % 2 == 0, "cluster_shape_mn", expected, cluster)
    return Tiling(tile, cluster)


def check_problem(
    tensors: Sequence[TensorDesc], acc_dtype: Any, sf_vec_size: Any
) -> tuple[GemmProblem, bool]:
    """The operator's problem, and whether A and B are swapped in it.

    Cᵀ = B·Aᵀ has the same bytes as C and the other major, so routes need only write N-major.
    """
    a, b, sfa, sfb, c, amax = tensors
    checks.one_of("acc_dtype", formats.as_torch_dtype(acc_dtype), [torch.float32])
    sizes = check_sizes(a, b)
    blocking = _check_blocking(a, sfa, sfb, sf_vec_size)
    sides = [_check_operand("a", a, "M", blocking), _check_operand("b", b, "N", blocking)]
    _check_scales("sfa", sfa, sizes.m, sizes, blocking)
    _check_scales("sfb", sfb, sizes.n, sizes, blocking)
    output, c_major = _check_output(c, sizes, blocking)
    checks.dtype("amax", amax, [torch.float32])
    checks.require(
        amax.numel == 1 and len(amax.shape) <= 3, "amax", "one element, in up to 3 dimensions", amax.shape
    )
    checks.same_device(dict(zip(NAMES, tensors, strict=True)))
    for name, tensor in zip(NAMES[:5], tensors, strict=False):  # amax is one word, and may lie anywhere
        checks.address(name, tensor)
    check_limits(sizes)
    if swapped := c_major == 0:
        sizes, sides = sizes._replace(m=sizes.n, n=sizes.m), sides[::-1]
    (left, left_strides), (right, right_strides) = sides
    strides = ProductStrides(left_strides, right_strides, _byte_strides(c, c_major))
    return GemmProblem(sizes, strides, left, right, Epilogue(output, Amax.MERGED)), swapped


def check_limits(sizes: Sequence[int]) -> None:
    if max(sizes) > LARGEST_SIZE:
        raise NotImplementedError(f"M, N, K and L can each be up to {LARGEST_SIZE}, got {tuple(sizes)}")


def check_sizes(a: TensorDesc, b: TensorDesc) -> Sizes:
    for name, operand in (("a", a), ("b", b)):
        checks.dtype(name, operand, formats.ELEMENTS)
        checks.rank(name, operand, 3)
    element = formats.ELEMENTS[a.dtype]
    same_width = formats.ELEMENTS[b.dtype].bits == element.bits
    checks.require(same_width, "b", f"fp{element.bits} elements, as a has", b.dtype)
    (m, stored_k, l), n = a.shape, b.shape[0]
    checks.require(b.shape[1:] == a.shape[1:], "b", f"the K and L of a, so shape {(n, stored_k, l)}", b.shape)
    return Sizes(m, n, stored_k * formats.per_item(element), l)


def _check_blocking(a: TensorDesc, sfa: TensorDesc, sfb: TensorDesc, sf_vec_size: Any) -> Blocking:
    bits = formats.ELEMENTS[a.dtype].bits
    fitting = [blocking for blocking in BLOCKINGS if blocking.bits == bits]
    checks.one_of("sf_vec_size", sf_vec_size, sorted({b.size for b in fitting}), f"for fp{bits} elements ")
    by_scale = {blocking.scale: blocking for blocking in fitting if blocking.size == sf_vec_size}
    dtypes = [dtype for dtype, scale in formats.SCALES.items() if scale in by_scale]
    checks.one_of("sfa", sfa.dtype, dtypes, f"for fp{bits} elements with sf_vec_size {sf_vec_size}, dtype ")
    scale = formats.SCALES[sfa.dtype]
    checks.require(
        formats.SCALES.get(sfb.dtype) == scale, "sfb", f"the scale type of sfa, {sfa.dtype}", sfb.dtype
    )
    return by_scale[scale]


def _check_operand(name: str, operand: TensorDesc, rows: str, blocking: Blocking) -> tuple[Operand, Strides]:
    element = formats.ELEMENTS[operand.dtype]
    major = checks.contiguous_dimension(name, operand, {1: "K"} if element == E2M1 else {1: "K", 0: rows})
    return Operand(element, blocking, k_major=major == 1), _byte_strides(operand, major)


def _check_scales(name: str, scales: TensorDesc, rows: int, sizes: Sizes, blocking: Blocking) -> None:
    """Kernels take only the address, so the bytes must lie exactly as in the contiguous form."""
    shape = layouts.blocked_shape(sizes.l, rows, ceil_div(sizes.k, blocking.size))
    strides = tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))
    view_shape, view_strides = (tuple(values[d] for d in layouts.ATOM_VIEW) for values in (shape, strides))
    expected = f"shape {view_shape} or {shape}, for {rows} rows of K = {sizes.k} in blocks of {blocking.size}"
    checks.require(scales.shape in (view_shape, shape), name, expected, scales.shape)
    if scales.shape == view_shape:
        checks.strides(name, scales, view_strides, f"a contiguous {shape} permuted by {layouts.ATOM_VIEW}")
    else:
        checks.strides(name, scales, strides, "contiguous")


def _check_output(c: TensorDesc, sizes: Sizes, blocking: Blocking) -> tuple[Number, int]:
    checks.dtype("c", c, formats.C_DTYPES)
    output = formats.number_of(c.dtype)
    if output == E2M1:
        checks.require(blocking.bits == 4, "c", "a wider dtype, as fp4 output needs fp4 inputs", c.dtype)
        checks.require(sizes.n % 2 == 0, "c", "an even N for packed fp4", sizes.n)
    checks.shape("c", c, (sizes.m, sizes.n // formats.per_item(output), sizes.l))
    major = checks.contiguous_dimension("c", c, {1: "N"} if output == E2M1 else {1: "N", 0: "M"})
    checks.distinct_elements("c", c)
    return output, major


def _byte_strides(matrix: TensorDesc, major: int) -> Strides:
    """A dimension of size 1 may have any stride, but TMA wants a valid one.

    It gets the dense one, since some drivers' small tensor maps fault on Blackwell if they are not dense.
    """
    lines = matrix.shape[1 - major]
    line = matrix.stride[1 - major] if lines > 1 else matrix.shape[major]
    batch = matrix.stride[2] if matrix.shape[2] > 1 else lines * line
    return Strides(Bytes(line * matrix.dtype.itemsize), Bytes(batch * matrix.dtype.itemsize))


def overlap_check(descs: Sequence[TensorDesc]) -> Callable[[Sequence[int]], None]:
    """A quick check of their addresses: the C of tensors so described must overlap none of the others."""
    # The bytes that are surely a tensor's own. A view may have other tensors in its gaps.
    solid = [desc.span * desc.dtype.itemsize if desc.span <= desc.numel else 1 for desc in descs]
    c_bytes = solid[4]
    others = [(index, size) for index, size in enumerate(solid) if index != 4 and size and c_bytes]

    def check(addresses: Sequence[int]) -> None:
        c = addresses[4]
        for index, size in others:
            if -size < addresses[index] - c < c_bytes:
                raise ValueError(f"c: expected memory of its own, got an overlap with {NAMES[index]}")

    return check


def check_parts(
    name: str, format: Format, elements: TensorDesc, scales: TensorDesc, whole: TensorDesc | None
) -> tuple[int, int]:
    """Of a quantized tensor's elements, scales and global scale. Returns its rows, and K with its padding.

    A tensor's or a layer's parts can be replaced one by one, and a kernel would read whatever it is given.
    """
    rows, k = math.prod(elements.shape[:-1]), elements.shape[-1] * formats.per_item(format.element)
    if elements.dtype != torch.uint8 or k % K_GRANULE:
        raise ValueError(f"{name}: expected elements that `quantize` or `from_plain` made, got {elements}")
    shape = (layouts.blocked_bytes(1, rows, format.blocking.scale_bytes(k)),)
    if (scales.shape, scales.dtype, scales.device) != (shape, torch.uint8, elements.device):
        raise ValueError(f"{name}: expected {shape[0]} bytes of scales on {elements.device}, got {scales}")
    if whole and not (
        whole.dtype in (torch.float32, torch.int32)  # a layer keeps the bits as an integer
        and whole.device == elements.device
        and (whole.numel == 1 or broadcasts_to_rows(whole.shape, elements.shape))
    ):
        expected = f"float32 on {elements.device} that broadcasts to {(*elements.shape[:-1], 1)}"
        raise ValueError(f"{name}: expected a global_scale of {expected}, got {whole}")
    return rows, k


def broadcasts_to_rows(shape: Sequence[int], of: Sequence[int]) -> bool:
    """Whether `shape` broadcasts to (..., rows, 1), for a tensor whose shape is `of`."""
    target = (*of[:-1], 1)
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size == 1 or size == wanted for size, wanted in pairs)
