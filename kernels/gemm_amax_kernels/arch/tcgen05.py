"""The fifth-generation tensor core's instructions and descriptors (PTX ISA, "tcgen05").

`ctas` is 1, or 2 where a pair of CTAs works as one. An address in tensor memory is lane << 16 | column.
"""

from cutlass import Boolean, Float32, Int32, Int64, Uint16

from gemm_amax_kernels.arch import ptx
from gemm_amax_kernels.config.formats import E8M0
from gemm_amax_kernels.config.tcgen05 import CHUNK_COLUMNS, TENSOR_MEMORY_COLUMNS, OperandTile, Tcgen05Config

LANE = 1 << 16
_SWIZZLE_CODES = {16: 0, 64: 4, 128: 2}  # by the bytes of a line; lines of 16 are not swizzled
_E2M1_CODE, _PADDED_E2M1_CODE = 1, 5  # for fp8, e4m3 is 0 and e5m2 is 1


def allocate(slot: Int32, ctas: int) -> None:
    """All of tensor memory. One whole warp of each CTA calls this."""
    group = f"cta_group::{ctas}.sync.aligned"
    ptx.emit(f"tcgen05.alloc.{group}.shared::cta.b32 [$0], {TENSOR_MEMORY_COLUMNS};", slot)
    ptx.emit(f"tcgen05.relinquish_alloc_permit.{group};")


def free(tmem: Int32, ctas: int) -> None:
    ptx.emit(f"tcgen05.dealloc.cta_group::{ctas}.sync.aligned.b32 $0, {TENSOR_MEMORY_COLUMNS};", tmem)


def fence_before_sync() -> None:
    """A barrier orders tensor-memory accesses only between this fence and the other thread's opposite one."""
    ptx.emit("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    ptx.emit("tcgen05.fence::after_thread_sync;")


def _matrix_descriptor(base: Int32, offset: int, line_bytes: int, panel_bytes: int) -> Int64:
    """A matrix in shared memory. Offsets count 16 bytes, and the hardware steps through lines by eights.

    The constant `offset` is added last, so that a stage's descriptors cost the issuer one addition each.
    """
    low = ((base & 0x3FFFF) >> 4) + ((offset >> 4) | (panel_bytes >> 4 << 16))
    high = (8 * line_bytes >> 4) | (1 << 14) | (_SWIZZLE_CODES[line_bytes] << 29)  # bit 14: the version
    return ptx.compute(Int64, f"mov.b64 $0, {{$1, {high:#x}}};", low)


def operand_descriptor(address: Int32, tile: OperandTile, k_block: int) -> Int64:
    # A swizzled K-major tile has no use for the offset between panels, and the ISA has it be 1.
    panel_bytes = 16 if tile.k_major else tile.panel_bytes
    return _matrix_descriptor(address, k_block * tile.bytes_per_mma, tile.line_bytes, panel_bytes)


def instruction_descriptor(config: Tcgen05Config, a_is_e5m2: Int32, b_is_e5m2: Int32) -> Int32:
    a_type, b_type = (
        _E2M1_CODE if config.blocking.bits == 4 else _PADDED_E2M1_CODE if tile.is_padded else is_e5m2
        for tile, is_e5m2 in ((config.a_tile, a_is_e5m2), (config.b_tile, b_is_e5m2))
    )
    transposed = (not config.a_k_major) << 15 | (not config.b_k_major) << 16
    shape = (config.tile_n >> 3) << 17 | (config.tile_m >> 7) << 27
    return Int32(a_type << 7 | b_type << 10 | transposed | shape | (config.blocking.scale == E8M0) << 23)


def with_scale_byte(instruction: Int32, byte: int) -> Int32:
    """Which of the four bytes in a column of scales, B's and A's, the instruction starts at."""
    return instruction | (byte << 4 | byte << 29)


def copy_scale_atom(tmem: Int32, scales: Int32, offset: int, ctas: int) -> None:
    """An atom is 32 lines of 16 bytes. Each quarter of the lanes gets a copy, in four columns."""
    source = _matrix_descriptor(scales, offset, line_bytes=16, panel_bytes=0)
    ptx.emit(f"tcgen05.cp.cta_group::{ctas}.32x128b.warpx4 [$0], $1;", tmem, source)


def mma(
    config: Tcgen05Config,
    acc: Int32,
    operands: tuple[Int64, Int64],
    scales: tuple[Int32, Int32],
    instruction: Int32,
    accumulate: Boolean,
) -> None:
    blocking = config.blocking
    kind = "mxf8f6f4" if blocking.bits == 8 else "mxf4" if blocking.size == 32 else "mxf4nvf4"
    name = f"tcgen05.mma.cta_group::{config.ctas_per_mma}.kind::{kind}.block_scale.block{blocking.size}"
    text = f"{{ .reg .pred add; setp.ne.b32 add, $6, 0; {name} [$0], $1, $2, $3, [$4], [$5], add; }}"
    ptx.emit(text, acc, *operands, instruction, *scales, Int32(accumulate))


def commit(barrier: Int32, receivers: Int32, ctas: int) -> None:
    """Arrive in each CTA of the bit mask `receivers`, once this thread's copies and MMAs are done."""
    name = f"tcgen05.commit.cta_group::{ctas}.mbarrier::arrive::one.shared::cluster"
    if ctas == 2:
        ptx.emit(f"{name}.multicast::cluster.b64 [$0], $1;", barrier, Uint16(receivers))
        return
    alone = (receivers & (receivers - 1)) == 0
    ptx.emit(f"{name}.b64 [$0];", barrier, when=alone)
    ptx.emit(f"{name}.multicast::cluster.b64 [$0], $1;", barrier, Uint16(receivers), when=~alone)


def load_chunk(tmem: Int32, columns: int = CHUNK_COLUMNS) -> list[Float32]:
    """Consecutive columns of each thread's own lane. The wait shares the block, so no use can precede it."""
    load = f"tcgen05.ld.sync.aligned.32x32b.x{columns}.b32 {ptx.operands(0, columns)}"
    text = f"{load}, [${columns}];\ntcgen05.wait::ld.sync.aligned;"
    return ptx.fetch([Float32] * columns, text, tmem)
