"""Branches, and what the lanes of a warp do together."""

import functools

import numpy as np

from tools.ptx_interpreter import floats
from tools.ptx_interpreter.faults import require
from tools.ptx_interpreter.instructions.table import as_list, instruction, read_as
from tools.ptx_interpreter.ordering import EARLIER_GRIDS
from tools.ptx_interpreter.warp import LANES, Op, Warp, constant, lane_flags, lane_mask

REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@instruction("bra(<uniform>.uni)?", 1)
def branch(warp: Warp, op: Op) -> None:
    require(not op.fields["uniform"] or warp.lanes == warp.path.lanes, "bra.uni diverges")
    warp.jump(op.operands[0].position)


@instruction("ret|exit", 0)
def leave(warp: Warp, op: Op) -> None:
    warp.exit()


@instruction("trap", 0)
def trap(warp: Warp, op: Op) -> None:
    require(False, "the kernel traps")


@instruction("bar.warp.sync", 1, together="mask")
@instruction("setmaxnreg.(inc|dec).sync.aligned.u32", 1, together="warp")
@instruction("nanosleep.u32", 1)
def no_effect(warp: Warp, op: Op) -> None:
    """These change when things happen, and nothing else that is modelled."""


@instruction("griddepcontrol.wait", 0)
def wait_for_earlier_grids(warp: Warp, op: Op) -> None:
    warp.knows |= EARLIER_GRIDS
    warp.cluster.memory.overlap.wait()


@instruction("griddepcontrol.launch_dependents", 0)
def let_later_grids_start(warp: Warp, op: Op) -> None:
    warp.cluster.memory.overlap.let_start(bool(warp.knows & EARLIER_GRIDS))


@instruction("elect.sync", 2, together="mask")
def elect(warp: Warp, op: Op) -> None:
    leader = next(lane for lane in warp.leader_order if warp.lanes >> lane & 1)
    number, elected = op.operands[0]
    warp.write(number, constant(leader, 32))
    warp.write(elected, lane_flags(1 << leader))


@instruction("shfl.sync.(<mode>idx|up|down|bfly).b32", 5, together="mask")
def shuffle(warp: Warp, op: Op) -> None:
    values, b, c = (warp.read(source, 32).astype(np.int64) for source in op.operands[1:4])
    lane, b, segment = np.arange(LANES), b & 31, c >> 8 & 31
    limit = lane & segment | c & 31 & ~segment
    mode = op.fields["mode"]
    source = {"idx": lane & segment | b & ~segment, "up": lane - b, "down": lane + b, "bfly": lane ^ b}[mode]
    valid = source >= limit if mode == "up" else source <= limit
    source, active = np.where(valid, source, lane), lane_flags(warp.lanes)
    require(active[source[active]].all(), "a shuffle reads a lane that takes no part")
    for result, outcome in zip(as_list(op.operands[0]), (values[source], valid), strict=False):
        warp.write(result, outcome)


@instruction("vote.sync.((<mode>all|any).pred|ballot.b32)", 3, together="mask")
def vote(warp: Warp, op: Op) -> None:
    ayes = lane_mask(warp.read(op.operands[1], 1)) & warp.lanes
    outcome = {"all": ayes == warp.lanes, "any": ayes != 0, None: ayes}[op.fields["mode"]]
    warp.write(op.operands[0], constant(int(outcome), 32))


@instruction("redux.sync.(<how>add|min|max).(<type>u32|s32)", 3, together="mask")
@instruction("redux.sync.(<how>and|or|xor).(<type>b32)", 3, together="mask")
def reduce_integers(warp: Warp, op: Op) -> None:
    values = read_as(warp, op.operands[1], op.fields["type"])[lane_flags(warp.lanes)]
    warp.write(op.operands[0], constant(int(REDUCTIONS[op.fields["how"]].reduce(values)), 32))


@instruction("redux.sync.(<how>min|max)(<abs>.abs)?(<nan>.NaN)?.f32", 3, together="mask")
def reduce_floats(warp: Warp, op: Op) -> None:
    values = floats.decode(warp.read(op.operands[1], 32), "f32")[lane_flags(warp.lanes), None]
    sign = 1 if op.fields["how"] == "max" else -1
    larger = functools.partial(floats.maximum, keep_nan=bool(op.fields["nan"]))
    extreme = sign * functools.reduce(larger, sign * (np.abs(values) if op.fields["abs"] else values))
    warp.write(op.operands[0], floats.encode(extreme, "f32").repeat(LANES))
