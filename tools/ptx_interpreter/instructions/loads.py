"""Loads, stores and atomics of the generic proxy."""

from collections.abc import Iterator

import numpy as np

from tools.ptx_interpreter.faults import Kind, require, require_aligned
from tools.ptx_interpreter.instructions.control import REDUCTIONS
from tools.ptx_interpreter.instructions.table import as_list, instruction, integer_type, read_as
from tools.ptx_interpreter.memory import PARAMETER_WINDOW, RANK_SHIFT, SHARED_WINDOW
from tools.ptx_interpreter.ordering import EARLIER_GRIDS, Cells
from tools.ptx_interpreter.parser import Address
from tools.ptx_interpreter.warp import LANES, Op, Warp, lane_flags

_SPACE = "(.(<space>global|param|shared|shared::cta|shared::cluster))?"
_HINTS = "(.nc)?(.(ca|cg|cs|wb|wt))?(.L1::(no_allocate|evict_first|evict_last))?(.L2::(64|128|256)B)?"
_DATA = "(.v(<count>2|4|8))?.(<type>[bus](8|16|32|64)|f32)"
_ATOMIC = "(.relaxed)?(.gpu|.sys)?(.(<space>global))?.(<how>add|min|max|and|or|xor|exch).(<type>[bus](32|64))"


def resolve(warp: Warp, operand: Address, space: str | None) -> tuple[str, np.ndarray]:
    """The state space of an operand, and every lane's address in it."""
    addresses = warp.address(operand, 32 if space and space != "global" else 64).astype(np.int64)
    if space is None:
        windows = set((addresses[lane_flags(warp.lanes)] // SHARED_WINDOW * SHARED_WINDOW).tolist())
        require(len(windows) == 1, "one instruction that reaches several state spaces", Kind.UNKNOWN)
        window = windows.pop()
        if window not in (SHARED_WINDOW, PARAMETER_WINDOW):
            return "global", addresses
        return "param" if window == PARAMETER_WINDOW else "shared", addresses - window
    if space in ("shared", "shared::cta"):
        ranks = addresses[lane_flags(warp.lanes)] >> RANK_SHIFT
        require((ranks == warp.cta.rank).all(), "the address is not in this CTA", Kind.OUT_OF_BOUNDS)
    return space.partition("::")[0], addresses


def touch_global(warp: Warp, start: int, stop: int, is_write: bool) -> np.ndarray:
    warp.cluster.memory.overlap.touch(start, stop, is_write, bool(warp.knows & EARLIER_GRIDS))
    return warp.cluster.memory.view(start, stop)


def _places(
    warp: Warp, op: Op, operand: Address, size: int, is_write: bool
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each memory that is reached: the lanes, its bytes, and which of those each lane touches."""
    space, addresses = resolve(warp, operand, op.fields["space"])
    lanes = lane_flags(warp.lanes).nonzero()[0]
    addresses = addresses[lanes]
    require_aligned(int(addresses[(addresses % size).argmax()]), size, "the address")
    indices = addresses[:, None] + np.arange(size)
    if space == "param":
        data = np.frombuffer(warp.cluster.parameters, np.uint8)
        require(not is_write, "parameters cannot be written")
        require(indices.max() < len(data), "past the kernel's parameters", Kind.OUT_OF_BOUNDS)
        yield lanes, data, indices
    elif space == "global":
        for lane, address in zip(lanes[:, None], addresses.tolist(), strict=True):
            yield lane, touch_global(warp, address, address + size, is_write), np.arange(size)[None]
    else:
        ranks = addresses >> RANK_SHIFT
        for rank in sorted(set(ranks.tolist())):
            cta, _ = warp.cluster.locate(rank << RANK_SHIFT)
            offsets = indices[ranks == rank] - (rank << RANK_SHIFT)
            cta.visit(warp.knows)
            cta.shared.note(Cells.of(offsets), access := warp.access(op), is_write)
            warp.shared_loads |= 0 if is_write else access.event
            yield lanes[ranks == rank], cta.shared.data, offsets


def _vector(op: Op, operand: object) -> list:
    parts = as_list(operand)
    require(len(parts) == int(op.fields["count"] or 1), "a vector of the wrong length")
    return parts


@instruction(f"ld(.volatile)?{_SPACE}{_HINTS}{_DATA}", 2)
def load(warp: Warp, op: Op) -> None:
    results, (_, dtype) = _vector(op, op.operands[0]), integer_type(op.fields["type"])
    raw = np.zeros((LANES, len(results) * dtype.itemsize), np.uint8)
    for lanes, data, indices in _places(warp, op, op.operands[1], raw.shape[1], is_write=False):
        raw[lanes] = data[indices]
    for result, values in zip(results, raw.view(dtype).T, strict=True):
        warp.write(result, values.copy())


@instruction("prefetch.(<space>global).L2", 1)
def prefetch(warp: Warp, op: Op) -> None:
    """L2 is coherent, so it races with nothing. It must only be in bounds."""
    for _, address in warp.each_lane(warp.address(op.operands[0], 64)):
        warp.cluster.memory.view(address, address + 1)


@instruction(f"st(.volatile)?{_SPACE}{_HINTS}{_DATA}", 2)
def store(warp: Warp, op: Op) -> None:
    values = [read_as(warp, source, op.fields["type"]) for source in _vector(op, op.operands[1])]
    raw = np.stack(values, axis=1).view(np.uint8)
    for lanes, data, indices in _places(warp, op, op.operands[0], raw.shape[1], is_write=True):
        data[indices] = raw[lanes]
        require((data[indices] == raw[lanes]).all(), "lanes store different values to one place", Kind.RACE)


@instruction(f"atom{_ATOMIC}", 3)
@instruction(f"red{_ATOMIC}", 2)
def atomic(warp: Warp, op: Op) -> None:
    *results, address, source = op.operands
    space, _ = resolve(warp, address, op.fields["space"])
    require(space == "global", "atomics outside global memory", Kind.UNKNOWN)
    values, how = read_as(warp, source, op.fields["type"]), op.fields["how"]
    old = np.zeros_like(values)
    for lane, data, _ in _places(warp, op, address, values.itemsize, is_write=True):
        word = data.view(values.dtype)
        old[lane] = word
        word[:] = values[lane] if how == "exch" else REDUCTIONS[how](word, values[lane])
    for result in results:
        warp.write(result, old)
