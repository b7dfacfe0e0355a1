"""Loads and stores by byte address: 64 bits in global memory, 32 in shared memory."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint8, Uint32

from gemm_amax_kernels.arch import ptx
from gemm_amax_kernels.config.arguments import Strides
from gemm_amax_kernels.config.formats import ATOM_BLOCKS, ATOM_BYTES, ATOM_ROWS, ceil_div

# TMA's widest swizzle permutes the 16-byte chunks of a 128-byte line, and repeats every 8 lines.
LINE_BYTES = 128
CHUNK_BYTES = 16
SWIZZLE_BYTES = 8 * LINE_BYTES


def shared_base() -> Int32:
    """The start of dynamic shared memory, aligned for swizzled tiles."""
    return Int32(cute.arch.get_dyn_smem(Uint8, alignment=SWIZZLE_BYTES).toint())


def swizzled(line: Int32, byte: Any, line_bytes: int = LINE_BYTES) -> Int32:
    """Where a byte of a line lies in a swizzled tile."""
    start = line * line_bytes
    twist = (start >> 7) & (line_bytes // CHUNK_BYTES - 1)
    return start + (byte ^ (twist * CHUNK_BYTES))


def line_address(base: Int64, strides: Strides, line: Int32, batch: Int32) -> Int64:
    return base + Int64(line) * strides.line + Int64(batch) * strides.batch


def scale_offset(row: Int32, block: Int32) -> Int32:
    """Where the scale of (row, block) lies in the atoms that hold that row."""
    return (block >> 2) * ATOM_BYTES + (row & 31) * 16 + (row >> 5 & 3) * ATOM_BLOCKS + (block & 3)


def scale_address(base: Int64, rows: Int32, blocks: Int32, row: Int32, block: Int32, batch: Int32) -> Int64:
    """And where in the blocked layout of a batch of `rows` × `blocks` matrices."""
    atom_row = batch * ceil_div(rows, ATOM_ROWS) + Int32(Uint32(row) // ATOM_ROWS)
    atoms = Int64(atom_row) * Int64(ceil_div(blocks, ATOM_BLOCKS))
    return base + atoms * ATOM_BYTES + Int64(Uint32(scale_offset(row, block)))


def _access(size: int, first_operand: int) -> tuple[str, str]:
    """The type suffix and the register operand of a load or store of `size` bytes."""
    if size <= 4:
        return f"u{8 * size}", f"${first_operand}"
    return f"v{size // 4}.b32", ptx.operands(first_operand, size // 4)


def load(space: str, address: Any, size: int, when: Any = None) -> list[Uint32]:
    """`size` bytes as 32-bit words, or zeros unless `when` holds. Fewer than four are zero-extended."""
    suffix, registers = _access(size, 0)
    count = ceil_div(size, 4)
    text = f"ld.{space}.{suffix} {registers}, [${count}];"
    if when is None:
        return ptx.fetch([Uint32] * count, text, address)
    zeros = " ".join(f"mov.b32 ${index}, 0;" for index in range(count))
    text = f"{{ .reg .pred wanted; setp.ne.b32 wanted, ${count + 1}, 0; {zeros} @wanted {text} }}"
    return ptx.fetch([Uint32] * count, text, address, Int32(when))


def warm(address: Int64, when: Any = None) -> None:
    """Bring a line into L2. That is harmless even while another kernel is still writing it."""
    ptx.emit("prefetch.global.L2 [$0];", address, when=when)


def load_matrices(address: Int32, transposed: bool = False) -> list[Uint32]:
    """Four 8 × 8 matrices of 16-bit values. Lane i gives the address of row i, and gets a pair of each."""
    name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return ptx.fetch([Uint32] * 4, f"{name} {ptx.operands(0, 4)}, [$4];", address)


def load_factor(address: Int64, index: Any = 0) -> Float32:
    """An entry of a float32 array in global memory, or 1 if the array's address is null."""
    (word,) = load("global", address + Int64(index) * 4, 4, when=address != 0)
    return ptx.select(address != 0, word.bitcast(Float32), Float32(1))


def store(space: str, address: Any, words: list[Uint32], size: int, when: Any = None) -> None:
    """The low `size` bytes of `words`."""
    suffix, registers = _access(size, 1)
    ptx.emit(f"st.{space}.{suffix} [$0], {registers};", address, *words, when=when)
