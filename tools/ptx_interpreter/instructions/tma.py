"""Tiled tensor copies between global and shared memory."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from tools.ptx_interpreter import tensor_map
from tools.ptx_interpreter.faults import Kind, require, require_aligned
from tools.ptx_interpreter.instructions.barriers import shared_addresses
from tools.ptx_interpreter.instructions.loads import touch_global
from tools.ptx_interpreter.instructions.table import instruction, read_as
from tools.ptx_interpreter.machine import Cta, Task
from tools.ptx_interpreter.memory import PARAMETER_WINDOW, swizzle
from tools.ptx_interpreter.ordering import Cells
from tools.ptx_interpreter.parser import Address
from tools.ptx_interpreter.tensor_map import MAP_ALIGNMENT, MAP_BYTES, TensorMap
from tools.ptx_interpreter.warp import Op, Wait, Warp, constant

SHARED_ALIGNMENT = 128

_COPY = "cp.async.bulk.tensor.(<rank>[1-5])d"
_HINT = "(<hint>.L2::cache_hint)?"
_GROUP = "(.cta_group::[12])?"  # compilers put it in any of three places


def _find_map(warp: Warp, address: int) -> TensorMap:
    offset, parameters = address - PARAMETER_WINDOW, warp.cluster.parameters
    is_parameter = 0 <= offset <= len(parameters) - MAP_BYTES
    require(is_parameter, "a tensor map that is not the generic address of a parameter", Kind.UNKNOWN)
    require_aligned(offset, MAP_ALIGNMENT, "the tensor map's own address")
    return tensor_map.decode(parameters[offset : offset + MAP_BYTES])


def _map_operands(warp: Warp, op: Op, operand: Address) -> list[np.ndarray]:
    require(len(operand.coordinates) == int(op.fields["rank"]), "the wrong number of coordinates")
    return [warp.address(operand, 64), *(read_as(warp, c, "s32") for c in operand.coordinates)]


@functools.lru_cache(512)
def _placement(offset: int, size: int, span: int, is_padded: bool) -> tuple[np.ndarray, Cells]:
    require_aligned(offset, SHARED_ALIGNMENT, "the box's address in shared memory")
    places = np.arange(size, dtype=np.int32)
    offsets = swizzle(offset + (places + (places & -8) if is_padded else places), span)
    return offsets, Cells.of(offsets)


class _Box:
    """One box of a tensor, as bytes with the outermost axis first. `real` is the part inside the tensor."""

    def __init__(
        self, warp: Warp, map_address: int, corner: Sequence[int], offset: int, is_write: bool
    ) -> None:
        source = _find_map(warp, map_address)
        require(len(corner) == len(source.sizes), f"the tensor map has rank {len(source.sizes)}")
        before = corner[0] * source.bits
        require_aligned(
            before, 512 if source.is_padded else 128, "the number of bits before the box in its line"
        )
        starts, box, sizes = (
            [*reversed(axes[1:]), axes[0] * source.bits // 8] for axes in (corner, source.box, source.sizes)
        )
        self.shape, self.size = box, math.prod(box)
        self.offsets, self.cells = _placement(offset, self.size, source.span, source.is_padded)

        strides = [*reversed(source.strides), 1]
        firsts = [max(start, 0) for start in starts]
        counts = [max(min(s + b, n) - f, 0) for s, b, n, f in zip(starts, box, sizes, firsts, strict=True)]
        self.real = tuple(slice(f - s, f - s + n) for f, s, n in zip(firsts, starts, counts, strict=True))
        self.tensor = np.zeros(counts, np.uint8)
        if all(counts):
            first = source.address + sum(f * stride for f, stride in zip(firsts, strides, strict=True))
            reach = sum((count - 1) * stride for count, stride in zip(counts, strides, strict=True))
            memory = touch_global(warp, first, first + reach + 1, is_write)
            self.tensor = np.lib.stride_tricks.as_strided(memory, counts, strides)


def _deliver(warp: Warp, op: Op, box: _Box, target: Cta, signalled: Cta, barrier_offset: int) -> None:
    access = warp.access(op, asynchronous=True)
    barrier = signalled.mbarrier(barrier_offset, warp.knows)
    target.visit(warp.knows)
    target.shared.note(box.cells, access, is_write=True)
    signalled.signals.append((access.event, op.line))

    def perform() -> None:
        data = np.zeros(box.shape, np.uint8)
        data[box.real] = box.tensor
        target.shared.data[box.offsets] = data.ravel()
        barrier.count_bytes(-box.size, access.knows | access.event)

    warp.cluster.tasks.append(Task(access, 0, perform))


@instruction(
    f"{_COPY}{_GROUP}.(<space>shared::cluster|shared::cta).global(.tile)?.mbarrier::complete_tx::bytes"
    f"{_GROUP}(<multicast>.multicast::cluster)?{_GROUP}{_HINT}{_GROUP}",
    *(3, 4, 5),
)
def load_box(warp: Warp, op: Op) -> None:
    destination, source, barrier, *rest = op.operands
    multicast, space, cluster = bool(op.fields["multicast"]), op.fields["space"], warp.cluster
    require(len(rest) == multicast + bool(op.fields["hint"]), "the operands do not match the modifiers")
    require(not multicast or space == "shared::cluster", "a multicast into shared::cta")
    places = shared_addresses(warp, destination, space), shared_addresses(warp, barrier, "shared::cluster")
    masks = warp.read(rest[0] if multicast else 0, 16)
    lanes = warp.each_lane(*places, masks, *_map_operands(warp, op, source))
    for _, address, barrier_address, mask, map_address, *corner in lanes:
        (named, offset), (owner, barrier_offset) = cluster.locate(address), cluster.locate(barrier_address)
        paired = "cta_group::2" in op.opcode
        allowed = cluster.pair(named) if paired else [named]
        require(owner in allowed, f"the destination is in {named} and the mbarrier in {owner}")
        box = _Box(warp, map_address, corner, offset, is_write=False)
        for target in cluster.select(mask) if multicast else [named]:
            signalled = cluster.pair(target)[owner.rank & 1] if paired else target
            _deliver(warp, op, box, target, signalled, barrier_offset)


def _send(warp: Warp, op: Op, box: _Box) -> tuple[int, int]:
    """Start a store, and return the events of its read and of its write."""
    reading, writing = (warp.access(op, asynchronous=True) for _ in range(2))
    warp.cta.shared.note(box.cells, reading, is_write=False)
    data = np.zeros(box.shape, np.uint8)

    def read() -> None:
        data[...] = warp.cta.shared.data[box.offsets].reshape(box.shape)

    def write() -> None:
        box.tensor[...] = data[box.real]

    warp.cluster.tasks += [Task(reading, 0, read), Task(writing, reading.event, write)]
    return reading.event, writing.event


@instruction(f"{_COPY}.global.shared::cta(.tile)?.bulk_group{_HINT}", 2, 3)
def store_box(warp: Warp, op: Op) -> None:
    target, source, *rest = op.operands
    require(len(rest) == bool(op.fields["hint"]), "the operands do not match the modifiers")
    addresses = shared_addresses(warp, source, "shared::cta")
    copies = defaultdict(list)  # lanes that ask for the same copy share one
    for lane, *operands in warp.each_lane(addresses, *_map_operands(warp, op, target)):
        copies[tuple(operands)].append(warp.threads[lane])
    for (address, map_address, *corner), threads in copies.items():
        require(min(corner) >= 0, f"a store to the negative coordinates {corner}")
        box = _Box(warp, map_address, corner, warp.cluster.locate(address)[1], is_write=True)
        read, write = _send(warp, op, box)
        for thread in threads:
            thread.open_group = (thread.open_group[0] | read, thread.open_group[1] | write)


@instruction("cp.async.bulk.commit_group", 0)
def commit_group(warp: Warp, op: Op) -> None:
    for (lane,) in warp.each_lane():
        thread = warp.threads[lane]
        thread.groups.append(thread.open_group)
        thread.open_group = (0, 0)


@instruction("cp.async.bulk.wait_group(<read>.read)?", 1)
def wait_for_groups(warp: Warp, op: Op) -> Iterator[Wait]:
    events = 0
    for (lane,) in warp.each_lane():
        groups = warp.threads[lane].groups
        for reads, writes in groups[: max(len(groups) - op.operands[0], 0)]:
            events |= reads if op.fields["read"] else reads | writes
    yield Wait(lambda: warp.cluster.complete & events == events, "its bulk copies")
    warp.knows |= events


@instruction("createpolicy.fractional.L2::evict_(first|last|normal).b64", 1)
def create_policy(warp: Warp, op: Op) -> None:
    """No cache is modelled."""
    warp.write(op.operands[0], constant(0, 64))


@instruction("prefetch.tensormap", 1)
def prefetch_map(warp: Warp, op: Op) -> None:
    for address in {address for _, address in warp.each_lane(warp.address(op.operands[0], 64))}:
        _find_map(warp, address)


@instruction("cp.async.bulk.prefetch.tensor.(<rank>[1-5])d.L2.global(.tile)?", 1)
def prefetch_box(warp: Warp, op: Op) -> None:
    for _, address, *_ in warp.each_lane(*_map_operands(warp, op, op.operands[0])):
        _find_map(warp, address)
