"""Faults planted in the kernel's PTX. A check that missed them would say little by passing."""

import re

import pytest
import torch

from gemm_amax import GemmAmaxSm100
from tests.interpreted.edits import WAIT, drop, drop_wait, editing, replace, splice, waits_before
from tests.support.calls import run
from tests.support.cases import Case
from tools.ptx_interpreter import Fault, Kind

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]

# Both rings wrap: in one CTA, and in a pair with overlapping accumulators.
SETUPS = {
    "single": (Case(128, 128, 512, 3), (128, 128), (1, 1)),
    "pair": (Case(256, 256, 1024, 2, "nvfp4"), (256, 256), (2, 1)),
}


@pytest.fixture(params=SETUPS)
def setup(request):
    return request.param


def run_edited(blackwell, setup, edit):
    case, tile, cluster = SETUPS[setup]
    blackwell.edit, blackwell.sm_count = editing(edit), cluster[0]
    return run(case.build("cpu"), GemmAmaxSm100, mma_tiler_mn=tile, cluster_shape_mn=cluster)


def drop_the_loaders_last_waits(ptx):
    start = ptx.rindex("mbarrier::complete_tx")
    stop = min(found for name in ("elect.sync", "tcgen05") if (found := ptx.find(name, start)) > 0)
    return ptx[:start] + re.sub(WAIT, r"mov.pred \1, 1;", ptx[start:stop]) + ptx[stop:]


def expect_other_bytes(change):
    pattern = r"(expect_tx[^;]*, )(\d+);"
    return lambda ptx: re.sub(pattern, lambda match: f"{match[1]}{int(match[2]) + change};", ptx)


def set_descriptor_bit(bit):
    """In the shared memory descriptor of every MMA's A."""
    pattern = r"(tcgen05\.mma\S* \[%r\d+\]), (%rd\d+)"
    return lambda ptx: re.sub(pattern, rf".reg .b64 a; xor.b64 a, \2, {1 << bit}; \1, a", ptx)


RACE, DEADLOCK = {Kind.RACE}, {Kind.DEADLOCK}
# Without a wait, an arrival may come while its barrier still counts the bytes of the last phase.
OVERRUN = {Kind.RACE, Kind.ILLEGAL}
REPORTED = {
    "no wait for an empty stage": (drop_wait("mbarrier.arrive.expect_tx"), OVERRUN),
    "no wait for a full stage": (drop_wait("tcgen05.cp"), {Kind.RACE, Kind.UNWRITTEN}),
    "no wait for an empty accumulator": (drop_wait("tcgen05.cp", skip=1), RACE),
    "no wait for a full accumulator": (drop_wait("tcgen05.ld"), {Kind.RACE, Kind.UNWRITTEN}),
    "no wait for tcgen05.ld": (drop("tcgen05.wait::ld"), {Kind.EARLY_USE}),
    "no wait for a staging buffer": (drop("cp.async.bulk.wait_group", 2), RACE),
    "no wait for the last store": (drop("cp.async.bulk.wait_group", -1), {Kind.EARLY_EXIT}),
    "no wait for the allocation": (drop("bar.sync"), {Kind.RACE, Kind.UNWRITTEN}),
    "no wait before freeing": (
        drop("barrier.cluster.wait", -1),
        {Kind.RACE, Kind.OUT_OF_BOUNDS, Kind.UNWRITTEN},
    ),
    "too many bytes": (expect_other_bytes(+16), DEADLOCK),
    "too few bytes": (expect_other_bytes(-512), {Kind.DEADLOCK, *OVERRUN}),
    "no proxy fence": (drop("fence.proxy.async"), {Kind.PROXY_FENCE}),
    "one proxy fence missing": (drop("fence.proxy.async", -1), {Kind.PROXY_FENCE}),
    "no fence before releases": (drop("tcgen05.fence::before_thread_sync"), RACE),
    "no fence after waits": (drop("tcgen05.fence::after_thread_sync"), RACE),
    "no dealloc": (drop("tcgen05.dealloc"), {Kind.LEAK}),
    "a scale atom not copied": (drop("tcgen05.cp", -1), {Kind.UNWRITTEN}),
    "no descriptor version": (set_descriptor_bit(46), {Kind.ILLEGAL}),
}


@pytest.mark.parametrize("name", REPORTED)
def test_the_interpreter_reports(name, setup, blackwell):
    edit, kinds = REPORTED[name]
    with pytest.raises(Fault) as caught:
        run_edited(blackwell, setup, edit)
    assert caught.value.kind in kinds, caught.value
    assert caught.value.line.number > 1


def test_a_cta_that_exits_before_its_neighbours_signal(blackwell):
    """The cluster's last barrier does not cover a commit, which is asynchronous."""
    blackwell.edit = drop_the_loaders_last_waits
    with pytest.raises(Fault, match=r"tcgen05\.commit") as caught:
        run(Case(256, 128, 128).build("cpu"), GemmAmaxSm100, cluster_shape_mn=(2, 1))
    assert caught.value.kind is Kind.EARLY_EXIT


def release_after(loads):
    """Move the accumulator's release to just after that many of a tile's loads."""

    def edit(ptx):
        release = re.search(r"mapa[^;]*;[^;]*(@%p\d+ mbarrier\.arrive\.shared::cluster[^;]*;)", ptx)
        ptx = ptx.replace(release[1], "")
        full = waits_before(ptx, "tcgen05.ld")[0][2]
        to_empty = 8 if "cta_group::2" in ptx else 16  # one pair of barriers, or two
        place = list(re.finditer(r"tcgen05\.(fence::after[^;]*;(?=[^@]*tcgen05\.ld)|wait::ld[^;]*;)", ptx))[
            loads
        ]
        moved = f"""{{
            .reg .b32 empty, leader; .reg .pred first;
            tcgen05.fence::before_thread_sync;
            add.u32 empty, {full}, {to_empty};
            mapa.shared::cluster.u32 leader, empty, 0;
            elect.sync _|first, -1;
            @first mbarrier.arrive.shared::cluster.b64 _, [leader];
        }}"""
        return splice(ptx, place, place[0] + moved)

    return edit


def test_an_early_accumulator_release(setup, blackwell):
    """One load too early. In the pair's case that is before the last of the overlapping columns."""
    loads = {"single": 4, "pair": 2}[setup]
    run_edited(blackwell, setup, release_after(loads)).check()
    with pytest.raises(Fault, match=r"(?s)(?=.*tcgen05\.ld)(?=.*tcgen05\.mma)") as caught:
        run_edited(blackwell, setup, release_after(loads - 1))
    assert caught.value.kind is Kind.RACE


def wrong_scale_index(setup):
    """The last MMA of a stage takes another step's scales of B: another byte, or another column."""

    def edit(ptx):
        first, *_, last = re.finditer(r"(tcgen05\.mma[^;]*), (%r\d+), (\[%r\d+\]), (\[%r\d+\])", ptx)
        if setup == "pair":
            return splice(ptx, last, f"{last[1]}, {last[2]}, {last[3]}, {first[4]}")
        return splice(ptx, last, f".reg .b32 i; xor.b32 i, {last[2]}, 16; {last[1]}, i, {last[3]}, {last[4]}")

    return edit


def test_a_wrong_scale_index_gives_a_wrong_c(setup, blackwell):
    problem = run_edited(blackwell, setup, wrong_scale_index(setup))
    with pytest.raises(AssertionError, match="differ"):
        problem.check()


def test_a_wrong_swizzle_gives_a_wrong_c(blackwell):
    problem = run_edited(blackwell, "single", set_descriptor_bit(62))
    with pytest.raises(AssertionError, match="differ"):
        problem.check()


def test_a_plain_max_loses_a_nan(blackwell):
    blackwell.edit = lambda ptx: ptx.replace("max.NaN.f32", "max.f32")
    problem = Case(8, 8, 32).build("cpu")
    problem.fill("a", torch.nan)
    run(problem, GemmAmaxSm100)
    assert problem.c.isnan().all()
    assert problem.amax.item() == 0


def test_scale_padding_that_is_not_cleared_gives_a_wrong_c(blackwell):
    blackwell.edit = editing(
        replace(r"shr\.u32\s+(%r\d+), %r\d+, %r\d+;", r"mov.b32 \1, -1;"), "clear_scale_padding"
    )
    problem = run(Case(8, 40, 96, 1, "mxfp4").build("cpu"), GemmAmaxSm100)
    assert problem.c.isnan().any()


def test_barriers_that_are_not_released_to_the_cluster(blackwell):
    with pytest.raises(Fault, match="mbarrier") as caught:
        run_edited(blackwell, "pair", drop("fence.mbarrier_init"))
    assert caught.value.kind is Kind.RACE
