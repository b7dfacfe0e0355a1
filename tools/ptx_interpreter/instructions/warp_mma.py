"""The MMAs whose sums are in registers: a warp's `mma.sync`, and Hopper's `wgmma` of four warps.

Of a warp's 16 rows, lane i has rows i // 4 and i // 4 + 8. Of every 16 bytes of K it has word i % 4, and of
every 8 columns of sums 2·(i % 4) and the next. Sums are made in float64, and rounded once.

A wgmma's sums appear at once. Only its reads of shared memory last until the wait.
"""

import numpy as np

from tools.ptx_interpreter import descriptors, floats
from tools.ptx_interpreter.descriptors import K_BYTES
from tools.ptx_interpreter.faults import Kind, require, require_aligned
from tools.ptx_interpreter.instructions.barriers import shared_addresses
from tools.ptx_interpreter.instructions.table import as_list, instruction
from tools.ptx_interpreter.ordering import Cells
from tools.ptx_interpreter.parser import Address
from tools.ptx_interpreter.warp import LANES, Op, Warp

WARP_ROWS, GROUP_WARPS = 16, 4
_MATRIX = "sync.aligned.m8n8.x(<count>[124])(<transposed>.trans)?(.(<space>shared|shared::cta))?.b16"


def _decode(raw: np.ndarray, name: str) -> np.ndarray:
    codes = np.ascontiguousarray(raw).view(f"u{floats.FORMATS[name].bits // 8}")
    return floats.decode(codes, name)


def _words(warp: Warp, registers: list) -> np.ndarray:
    """As (register, row, lane of the row)."""
    return np.stack([warp.read(register, 32) for register in registers]).reshape(-1, 8, 4)


def _rows_in_registers(warp: Warp, registers: list) -> np.ndarray:
    require(len(registers) == 4, "the first operand takes four registers")
    return _words(warp, registers).reshape(2, WARP_ROWS, 4).transpose(1, 0, 2).reshape(WARP_ROWS, 8)


def _columns_in_registers(warp: Warp, registers: list) -> np.ndarray:
    require(len(registers) == 2, "the second operand takes two registers")
    return _words(warp, registers).transpose(1, 0, 2).reshape(8, 8)


def _accumulate(warp: Warp, results: list, sums: list | None, a: np.ndarray, b: np.ndarray) -> None:
    require(2 * len(results) == len(b), "the wrong number of accumulators")
    product = np.einsum("mk,nk->mn", a, b).reshape(2, 8, -1, 4, 2)  # half, row, columns, lane, column
    product = product.transpose(2, 0, 4, 1, 3).reshape(-1, LANES)
    if sums is not None:
        product += floats.decode(_words(warp, sums), "f32").reshape(-1, LANES)
    for register, values in zip(results, floats.encode(product, "f32"), strict=True):
        warp.write(register, values)


@instruction("mma.sync.aligned.m16n8k16.row.col.f32.(<a>f16|bf16).(<b>f16|bf16).f32", 4, together="warp")
def multiply_in_warp(warp: Warp, op: Op) -> None:
    results, a, b, sums = op.operands
    require(op.fields["a"] == op.fields["b"], "the operands must have one type")
    operands = _rows_in_registers(warp, a), _columns_in_registers(warp, b)
    _accumulate(warp, results, sums, *(_decode(each, op.fields["a"]) for each in operands))


def _unpack(words: np.ndarray, name: str, kind: str) -> np.ndarray:
    """Beside fp8, e2m1 has the middle of a byte. The ISA does not say what its padding may hold."""
    raw: np.ndarray = np.ascontiguousarray(words).view(np.uint8)
    if name == "e2m1" and kind == "mxf8f6f4":
        require(not (raw & 0xC3).any(), "e2m1 with bits set in its padding")
        raw = raw >> 2
    elif name == "e2m1":
        raw = np.stack([raw & 0xF, raw >> 4], axis=2).reshape(len(raw), -1)
    return floats.decode(raw, name)


def _chosen_scales(warp: Warp, word: object, selector: list, blocks: int, lanes: int) -> np.ndarray:
    """As (row, block). So many `lanes` of each quad give a row each. A's second has the lower one."""
    byte, thread = (warp.uniform(warp.read(each, 16)) for each in selector)
    require(byte in range(0, 4, blocks), f"the byte selector {byte} for {blocks} scales")
    require(thread < 4 // lanes, f"the thread selector {thread}")
    given = _words(warp, [word])[0, :, thread * lanes : (thread + 1) * lanes]
    return given.T.copy().view(np.uint8).reshape(-1, 4)[:, byte : byte + blocks]


_SCALED = "kind::(<kind>mxf8f6f4|mxf4|mxf4nvf4).block_scale.scale_vec::(<blocks>[124])X"
_TYPES = "f32.(<a>e4m3|e5m2|e2m1).(<b>e4m3|e5m2|e2m1).f32.(<scale>ue8m0|ue4m3)"
# Each kind's K, and its scales to a row with their type.
_FORMS = {
    "mxf8f6f4": (32, {(1, "ue8m0")}),
    "mxf4": (64, {(2, "ue8m0")}),
    "mxf4nvf4": (64, {(2, "ue8m0"), (4, "ue8m0"), (4, "ue4m3")}),
}


@instruction(f"mma.sync.aligned.m16n8k(<k>32|64).row.col.{_SCALED}.{_TYPES}", 8, together="warp")
def multiply_with_scales(warp: Warp, op: Op) -> None:
    results, a, b, sums, *scales = op.operands
    kind, blocks, scale = op.fields["kind"], int(op.fields["blocks"]), op.fields["scale"]
    k, allowed = _FORMS[kind]
    require(int(op.fields["k"]) == k and (blocks, scale) in allowed, f"kind::{kind} has no such form")
    require(k == 32 or op.fields["a"] == op.fields["b"] == "e2m1", f"kind::{kind} takes only e2m1")

    def scaled(side: str, words: np.ndarray, word: object, selector: list) -> np.ndarray:
        factors = floats.decode(_chosen_scales(warp, word, selector, blocks, len(words) // 8), scale)
        return _unpack(words, op.fields[side], kind) * factors.repeat(k // blocks, axis=1)

    left = scaled("a", _rows_in_registers(warp, a), *scales[:2])
    _accumulate(warp, results, sums, left, scaled("b", _columns_in_registers(warp, b), *scales[2:]))


_GROUP_MMA = "wgmma.mma_async.sync.aligned.m64n(<n>\\d+)"


@instruction(f"{_GROUP_MMA}k16.f32.(<a>f16|bf16).(<b>f16|bf16)", 7, 8, together="warp")
@instruction(f"{_GROUP_MMA}k32.f32.(<a>e4m3|e5m2).(<b>e4m3|e5m2)", 6, together="warp")
def multiply_in_warpgroup(warp: Warp, op: Op) -> None:
    sums, a, b, keep, *options = op.operands
    require(options[:2] == [1, 1] and not any(options[2:]), "negated or transposed operands", Kind.UNKNOWN)
    require(warp.wgmma_fenced, "a wgmma with no wgmma.fence before it")
    access = warp.access(op, asynchronous=True)
    warp.wgmma_open |= access.event

    def read(descriptor: object, rows: int, own: slice = slice(None)) -> np.ndarray:
        offsets, cells = descriptors.wgmma_bytes(warp.uniform(warp.read(descriptor, 64)), rows)
        warp.cta.shared.note(cells, access, is_write=False)
        return warp.cta.shared.data[offsets[own]]

    first = warp.index % GROUP_WARPS * WARP_ROWS
    if isinstance(a, list):
        rows = _rows_in_registers(warp, a)
    else:
        rows = read(a, GROUP_WARPS * WARP_ROWS, slice(first, first + WARP_ROWS))
    operands = _decode(rows, op.fields["a"]), _decode(read(b, int(op.fields["n"])), op.fields["b"])
    _accumulate(warp, sums, sums if warp.uniform(warp.read(keep, 1)) else None, *operands)


@instruction("wgmma.fence.sync.aligned", 0, together="warp")
def fence_registers(warp: Warp, op: Op) -> None:
    warp.wgmma_fenced = True


@instruction("wgmma.commit_group.sync.aligned", 0, together="warp")
def commit_group(warp: Warp, op: Op) -> None:
    warp.wgmma_groups.append(warp.wgmma_open)
    warp.wgmma_open = 0


@instruction("wgmma.wait_group.sync.aligned", 1, together="warp")
def wait_for_groups(warp: Warp, op: Op) -> None:
    while len(warp.wgmma_groups) > op.operands[0]:
        warp.knows |= warp.wgmma_groups.pop(0)


def _matrix_bytes(warp: Warp, op: Op, operand: Address, is_write: bool) -> np.ndarray:
    """As (matrix, row, element, byte). Lane i gives the address of row i."""
    count = int(op.fields["count"])
    addresses = shared_addresses(warp, operand, op.fields["space"])[: 8 * count]
    require_aligned(int(addresses[(addresses % 16).argmax()]), 16, "a row's address")
    starts = np.array([warp.cluster.locate(address)[1] for address in addresses.tolist()])
    offsets = starts[:, None] + np.arange(K_BYTES // 2)
    warp.cta.shared.note(Cells.of(offsets), warp.access(op), is_write)
    offsets = offsets.reshape(count, 8, 8, 2)
    return offsets.transpose(0, 2, 1, 3) if op.fields["transposed"] else offsets


@instruction(f"ldmatrix.{_MATRIX}", 2, together="warp")
def load_matrices(warp: Warp, op: Op) -> None:
    raw = np.ascontiguousarray(warp.cta.shared.data[_matrix_bytes(warp, op, op.operands[1], is_write=False)])
    for result, words in zip(as_list(op.operands[0]), raw.reshape(len(raw), -1).view(np.uint32), strict=True):
        warp.write(result, words)


@instruction(f"stmatrix.{_MATRIX}", 2, together="warp")
def store_matrices(warp: Warp, op: Op) -> None:
    offsets = _matrix_bytes(warp, op, op.operands[0], is_write=True)
    warp.cta.shared.data[offsets] = (
        _words(warp, as_list(op.operands[1])).view(np.uint8).reshape(offsets.shape)
    )
