"""tcgen05: copies into tensor memory, block-scaled MMAs, and the commits that report their completion.

Scales lie in tensor memory as 32 lanes, repeated in all four quarters: that of row r is in lane r % 32 of
column r // 32. In a CTA pair, each CTA has its own 128 rows of A and D, half of B's rows, and all of B's
scales.
"""

import numpy as np

from tools.ptx_interpreter import descriptors, floats
from tools.ptx_interpreter.descriptors import K_BYTES, Factor, Mma
from tools.ptx_interpreter.faults import Kind, Relaxed, require
from tools.ptx_interpreter.instructions.barriers import shared_addresses
from tools.ptx_interpreter.instructions.table import instruction
from tools.ptx_interpreter.instructions.tensor_memory import GROUP, group_of, tensor_access
from tools.ptx_interpreter.machine import Cta, Task
from tools.ptx_interpreter.memory import QUARTERS, TENSOR_LANES
from tools.ptx_interpreter.ordering import Access
from tools.ptx_interpreter.warp import LANES, Op, Thread, Warp

_SCALE_COLUMNS = 4  # of one 32x128b copy


def _issuer(warp: Warp, *operands: np.ndarray) -> tuple[Thread, list[int]]:
    (lane, *values), *others = warp.each_lane(*operands)
    require(not others, "several lanes issue this, and each would start an operation of its own")
    return warp.threads[lane], values


def _column(address: int) -> int:
    require(address >> 16 == 0, f"the tensor memory address {address:#x} is not in lane 0")
    return address


def _read_matrix(
    warp: Warp, cta: Cta, access: Access, descriptor: int, rows: int, width: int, factor: Factor | None = None
) -> np.ndarray:
    layout = (factor.mn_major, factor.is_padded) if factor else (False, False)
    from_any_line = Relaxed.SWIZZLE_FROM_ANY_LINE in warp.cluster.relaxed
    offsets, cells = descriptors.matrix_bytes(descriptor, rows, width, *layout, from_any_line)
    cta.visit(warp.knows)
    cta.shared.note(cells, access._replace(knows=warp.knows), is_write=False)
    return offsets


@instruction(f"tcgen05.cp.{GROUP}.32x128b.warpx4", 2)
def copy(warp: Warp, op: Op) -> None:
    thread, (address, source) = _issuer(warp, warp.address(op.operands[0], 32), warp.read(op.operands[1], 64))
    after = thread.up_to_last_mma if Relaxed.COPY_AFTER_MMA in warp.cluster.relaxed else 0
    column, ctas, access = _column(address), group_of(warp, op), tensor_access(warp, op, after)
    require(column % _SCALE_COLUMNS == 0, "a copy to a column that is no multiple of 4", Kind.UNKNOWN)
    for cta in ctas:
        offsets = _read_matrix(warp, cta, access, source, LANES, 4 * _SCALE_COLUMNS)
        cta.tensor.ledger.write(cta.tensor.cells(column, _SCALE_COLUMNS), access)

    def perform() -> None:
        for cta in ctas:
            words = cta.shared.data[offsets].view(np.uint32)
            cta.tensor.data[:, column : column + _SCALE_COLUMNS] = np.tile(words, (QUARTERS, 1))

    thread.copies |= access.event
    warp.cluster.tasks.append(Task(access, after, perform))


def _block_size(op: Op) -> int:
    kind, block, vector = (op.fields[name] for name in ("kind", "block", "vector"))
    require(block or vector or kind != "mxf4nvf4", "kind::mxf4nvf4 needs a scale vector size")
    return (32 if kind == "mxf8f6f4" else 64) // int(vector) if vector else int(block or 32)


def _scale_column(warp: Warp, address: int, factor: Factor) -> int:
    if Relaxed.SCALE_ID_IN_ADDRESS in warp.cluster.relaxed:
        address ^= factor.scale_id << 30
    require(address % _SCALE_COLUMNS == 0, "scales at a column that is no multiple of 4", Kind.UNKNOWN)
    return _column(address)


def _scaled(raw: np.ndarray, factor: Factor, mma: Mma, cta: Cta, column: int) -> np.ndarray:
    """A or B as float64 (rows, K), from its bytes and the scales that `cta` holds."""
    rows = len(raw)
    codes = np.stack([raw & 0xF, raw >> 4], axis=2) if factor.element == "e2m1" else raw
    elements = floats.decode(codes, factor.element).reshape(rows, mma.blocks, -1)
    words = cta.tensor.data[:, column : column + -(-rows // LANES)].reshape(QUARTERS, LANES, -1)
    require((words == words[0]).all(), "the four quarters of tensor memory hold different scales")
    by_row = words[0].T.copy().view(np.uint8).reshape(-1, 4)
    scales = floats.decode(by_row[:rows, factor.scale_id : factor.scale_id + mma.blocks], mma.scale)
    return (elements * (-scales if factor.negated else scales)[:, :, None]).reshape(rows, -1)


@instruction(
    f"tcgen05.mma.{GROUP}.kind::(<kind>mxf8f6f4|mxf4|mxf4nvf4).block_scale"
    "(.block(<block>16|32)|.scale_vec::(<vector>[124])X)?(.collector::a::discard)?",
    7,
)
def multiply(warp: Warp, op: Op) -> None:
    """Each MMA is summed in float64 and rounded once. The ISA does not say how the hardware rounds."""
    d, a, b, descriptor, a_scales, b_scales, keep = op.operands
    thread, (d, a_scales, b_scales, a, b, descriptor, keep) = _issuer(
        warp,
        *(warp.address(operand, 32) for operand in (d, a_scales, b_scales)),
        *(warp.read(*sized) for sized in ((a, 64), (b, 64), (descriptor, 32), (keep, 1))),
    )
    ctas = group_of(warp, op)
    mma = descriptors.block_scaled_mma(descriptor, op.fields["kind"], _block_size(op), len(ctas))
    d = _column(d)
    a_scales, b_scales = _scale_column(warp, a_scales, mma.a), _scale_column(warp, b_scales, mma.b)

    chain = (d, mma.m, mma.n)
    after = thread.copies | thread.mmas.get(chain, 0)
    access = tensor_access(warp, op, after)
    for cta in ctas:
        a_offsets = _read_matrix(warp, cta, access, a, TENSOR_LANES, K_BYTES, mma.a)
        b_offsets = _read_matrix(warp, cta, access, b, mma.n // len(ctas), K_BYTES, mma.b)
        tensor = cta.tensor
        accumulator = tensor.cells(d, mma.n)
        for column, rows in ((a_scales, TENSOR_LANES), (b_scales, mma.n)):
            scales = tensor.cells(column, -(-rows // LANES))
            require(not scales.bits & accumulator.bits, "the accumulator overlaps the scales")
            tensor.ledger.read(scales, access)
        if keep:
            tensor.ledger.read(accumulator, access)
        tensor.ledger.write(accumulator, access._replace(knows=access.knows | access.event))

    def perform() -> None:
        b_raw = np.concatenate([cta.shared.data[b_offsets] for cta in ctas])
        for cta in ctas:
            left = _scaled(cta.shared.data[a_offsets], mma.a, mma, cta, a_scales)
            right = _scaled(b_raw, mma.b, mma, cta, b_scales).T.copy()
            # Eight rows at a time is too little for BLAS to start threads, which cost more than they save.
            product = (left.reshape(-1, 8, len(right)) @ right).reshape(TENSOR_LANES, mma.n)
            sums = cta.tensor.data[:, d : d + mma.n].view(np.float32)
            if keep:
                product += sums
            sums[...] = product

    thread.mmas[chain] = thread.mmas.get(chain, 0) | access.event
    thread.up_to_last_mma |= after | access.event
    warp.cluster.tasks.append(Task(access, after, perform))


def _signal(warp: Warp, op: Op, thread: Thread, target: Cta, offset: int) -> None:
    barrier, access = target.mbarrier(offset, warp.knows), warp.access(op, asynchronous=True)
    after = thread.copies | thread.up_to_last_mma | thread.commits.get(target.rank, 0)
    thread.commits[target.rank] = thread.commits.get(target.rank, 0) | access.event
    target.signals.append((access.event, op.line))
    knows = access.knows | after | access.event
    warp.cluster.tasks.append(Task(access, after, lambda: barrier.arrive(1, knows, knows)))


_COMMIT = f"tcgen05.commit.{GROUP}.mbarrier::arrive::one(.(<space>shared::cluster))?"


@instruction(f"{_COMMIT}.b64", 1)
@instruction(f"{_COMMIT}.multicast::cluster.b64", 2)
def commit(warp: Warp, op: Op) -> None:
    addresses = shared_addresses(warp, op.operands[0], op.fields["space"])
    for lane, address, *masks in warp.each_lane(addresses, *(warp.read(m, 16) for m in op.operands[1:])):
        named, offset = warp.cluster.locate(address)
        for target in warp.cluster.select(*masks) if masks else [named]:
            _signal(warp, op, warp.threads[lane], target, offset)
