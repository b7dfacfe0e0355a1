"""The interpreter on kernels of a few lines: what it computes, and each kind of report."""

import struct
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support import oracle
from tools.ptx_interpreter import Fault, GlobalMemory, Kind, Launch, descriptors, floats, parse, run
from tools.ptx_interpreter.tensor_map import TensorMap

pytestmark = pytest.mark.interpreted

# `buffer` is 1 KiB of global memory, which `map` describes as one line, with boxes of 128 bytes.
KERNEL = """.version 8.8
.target sm_100a
.address_size 64
.extern .shared .align 1024 .b8 dynamic[];
.visible .entry test(.param .align 64 .b8 map_parameter[128], .param .u64 buffer_parameter)
{
.reg .pred p, lane0, thread0, warp0, cta0;
.reg .b16 h;
.reg .b32 a, b, c, smem, tid, lane, rank;
.reg .b64 buffer, map, w;
mov.u32 tid, %tid.x; mov.u32 lane, %laneid; mov.u32 rank, %cluster_ctarank; mov.b32 smem, dynamic;
setp.eq.u32 lane0, lane, 0; setp.eq.u32 thread0, tid, 0;
setp.lt.u32 warp0, tid, 32; setp.eq.u32 cta0, rank, 0;
ld.param.b64 buffer, [buffer_parameter]; mov.b64 map, map_parameter; cvta.param.u64 map, map;
BODY
ret;
}"""

CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
INIT = f"@thread0 mbarrier.init.shared.b64 [smem+512], 1; {CLUSTER_SYNC}"
WAIT = "{ again: mbarrier.try_wait.parity.shared.b64 p, [smem+512], 0; @!p bra again; }"
EXPECT = "@thread0 mbarrier.arrive.expect_tx.shared.b64 _, [smem+512], 128;"
LOAD = (
    "@thread0 cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes"
    " [smem], [map, {0}], [smem+512];"
)
FILL = "mad.lo.u32 a, lane, 4, smem; st.shared.u32 [a], lane;"
STORE = "@lane0 cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [map, {0}], [smem];"
DRAIN = "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
ALLOCATE = (
    "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [smem+600], 32; ld.shared.u32 c, [smem+600];"
)
FREE = "tcgen05.dealloc.cta_group::1.sync.aligned.b32 c, 32;"
TENSOR_LOAD = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {b}, [c];"
FILL_TENSOR = f"""{ALLOCATE} {INIT}
    mad.lo.u32 a, lane, 16, smem; st.shared.v4.u32 [a], {{lane, lane, lane, lane}}; fence.proxy.async;
    shr.u32 a, smem, 4; mov.b64 w, {{a, 0x4008}};
    @lane0 tcgen05.cp.cta_group::1.32x128b.warpx4 [c], w;
    @lane0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [smem+512];
    {WAIT} tcgen05.fence::after_thread_sync;"""
REMOTE_STORE = "mapa.shared::cluster.u32 a, smem, 1; @cta0 st.shared::cluster.u32 [a], 1;"


def interpret(body, seed=0, warps=1, ctas=1, earlier=(), **changes):
    """The `earlier` bodies are launched first, in the same way."""
    buffer = torch.zeros(256, dtype=torch.int32)
    memory = GlobalMemory()
    memory.allow(buffer.data_ptr(), 1024)
    parameters = TensorMap(buffer.data_ptr(), 0, (1024,), (), (128,), 0).encode()
    parameters += struct.pack("Q", buffer.data_ptr())
    launch = Launch((ctas, 1, 1), (32 * warps, 1, 1), parameters, (ctas, 1, 1), shared_bytes=1024)
    for each in (*earlier, body):
        run(parse(KERNEL.replace("BODY", each))["test"], replace(launch, **changes), memory, seed)
    return buffer.numpy().view(np.uint32)


def each_lane(body, seed=0):
    """The value that `body` leaves in the register `b`."""
    return interpret(f"{body} mad.wide.u32 w, lane, 4, buffer; st.global.u32 [w], b;", seed)[:32].tolist()


# Each is a faulty kernel, then the same without the fault. The report names the line marked HERE.
REPORTS = {
    "instruction": (Kind.UNKNOWN, "\nHERE sin.approx.f32 a, a;", "neg.f32 a, a;"),
    "modifier": (Kind.UNKNOWN, "ret;\nHERE add.sat.s32 a, a, a;", "add.s32 a, a, a;"),
    "operand": (Kind.UNKNOWN, "\nHERE mov.u32 a, %clock;", "mov.u32 a, %ntid.x;"),
    "deadlock": (Kind.DEADLOCK, f"{INIT} {EXPECT}\nHERE {WAIT}", f"{INIT} {EXPECT} {LOAD} {WAIT}"),
    "global bounds": (
        Kind.OUT_OF_BOUNDS,
        "\nHERE ld.global.u32 a, [buffer+1024];",
        "ld.global.u32 a, [buffer+1020];",
    ),
    "shared bounds": (
        Kind.OUT_OF_BOUNDS,
        "\nHERE st.shared.u32 [smem+1024], 1;",
        "st.shared.u32 [smem+1020], 1;",
    ),
    "tensor bounds": (
        Kind.OUT_OF_BOUNDS,
        f"{ALLOCATE} add.u32 c, c, 32;\nHERE {TENSOR_LOAD}",
        f"{ALLOCATE} {FREE}",
    ),
    "another warp's lanes": (
        Kind.OUT_OF_BOUNDS,
        f"{FILL_TENSOR} add.u32 c, c, 0x200000;\nHERE {TENSOR_LOAD}",
        f"{FILL_TENSOR} {FREE}",
    ),
    "alignment": (Kind.MISALIGNED, "\nHERE st.shared.u64 [smem+4], 1;", "st.shared.u64 [smem+8], 1;"),
    "box alignment": (
        Kind.MISALIGNED,
        f"{INIT} {EXPECT}\nHERE {LOAD.replace('{0}', '{8}')}",
        f"{INIT} {EXPECT} {LOAD.replace('{0}', '{16}')} {WAIT}",
    ),
    "unwritten shared": (
        Kind.UNWRITTEN,
        f"{FILL}\nHERE ld.shared.u32 b, [smem+128];",
        f"{FILL} ld.shared.u32 b, [smem+124];",
    ),
    "unwritten tensor": (Kind.UNWRITTEN, f"{ALLOCATE}\nHERE {TENSOR_LOAD}", f"{ALLOCATE} {FREE}"),
    "unwritten barrier": (Kind.UNWRITTEN, f"\nHERE {EXPECT}", f"{INIT} {EXPECT}"),
    "load in flight": (
        Kind.RACE,
        f"{INIT} {EXPECT} {LOAD}\nHERE ld.shared.u32 b, [smem];",
        f"{INIT} {EXPECT} {LOAD} {WAIT} ld.shared.u32 b, [smem];",
    ),
    "another lane's bulk group": (
        Kind.RACE,
        f"{FILL} fence.proxy.async; {STORE} {DRAIN.replace('cp.', '@!lane0 cp.')}\nHERE {FILL}",
        f"{FILL} fence.proxy.async; {STORE} {DRAIN} {FILL}",
    ),
    "proxy fence": (
        Kind.PROXY_FENCE,
        f"fence.proxy.async; {FILL} fence.proxy.async.global;\nHERE {STORE}",
        f"{FILL} fence.proxy.async.shared::cta; {STORE} {DRAIN}",
    ),
    "early use": (
        Kind.EARLY_USE,
        f"{FILL_TENSOR} {TENSOR_LOAD}\nHERE add.u32 a, b, 1;",
        f"{FILL_TENSOR} {TENSOR_LOAD} tcgen05.wait::ld.sync.aligned; add.u32 a, b, 1; {FREE}",
    ),
    "exit under a store": (
        Kind.EARLY_EXIT,
        f"{FILL} fence.proxy.async;\nHERE {STORE}",
        f"{FILL} fence.proxy.async; {STORE} {DRAIN}",
    ),
    "leak": (Kind.LEAK, f"\nHERE {ALLOCATE}", f"{ALLOCATE} {FREE}"),
    "double free": (Kind.ILLEGAL, f"{ALLOCATE} {FREE}\nHERE {FREE}", f"{ALLOCATE} {FREE} {ALLOCATE} {FREE}"),
    "two CTA groups": (
        Kind.ILLEGAL,
        f"{ALLOCATE}\nHERE {FREE.replace('::1', '::2')}",
        f"{ALLOCATE} {FREE}",
    ),
    "too many arrivals": (
        Kind.ILLEGAL,
        f"{INIT}\nHERE @lane0 mbarrier.arrive.shared.b64 _, [smem+512], 2;",
        f"{INIT} @lane0 mbarrier.arrive.shared.b64 _, [smem+512], 1;",
    ),
    "a store over a barrier": (
        Kind.ILLEGAL,
        f"{INIT}\nHERE st.shared.u32 [smem+516], 1;",
        f"{INIT} st.shared.u32 [smem+520], 1;",
    ),
}


@pytest.mark.parametrize("name", REPORTS)
def test_reports(name):
    kind, faulty, sound = REPORTS[name]
    number = KERNEL.replace("BODY", faulty).partition("HERE")[0].count("\n") + 1
    for seed in range(4):
        interpret(sound, seed)
        with pytest.raises(Fault, match=f"line {number} ") as caught:
            interpret(faulty.replace("HERE", ""), seed)
        assert (caught.value.kind, caught.value.line.number) == (kind, number)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("kind", "options", "faulty", "sound"),
    [
        (
            Kind.RACE,
            {"warps": 2},
            "st.shared.u32 [smem], 1;",
            "@warp0 st.shared.u32 [smem], 1; bar.sync 0; @!warp0 st.shared.u32 [smem], 1;",
        ),
        (Kind.DEADLOCK, {"warps": 2}, "bar.sync 1, 96;", "bar.sync 1, 64;"),
        (
            Kind.EARLY_EXIT,
            {"ctas": 2},
            f"{CLUSTER_SYNC} {REMOTE_STORE}",
            f"{CLUSTER_SYNC} {REMOTE_STORE} {CLUSTER_SYNC}",
        ),
        (
            Kind.RACE,
            {"ctas": 2},
            f"{REMOTE_STORE} {CLUSTER_SYNC}",
            f"{CLUSTER_SYNC} {REMOTE_STORE} {CLUSTER_SYNC}",
        ),
        (
            Kind.RACE,
            {"warps": 2},
            INIT.replace("arrive;", "arrive.relaxed;") + EXPECT + LOAD + WAIT,
            INIT.replace(
                "barrier.cluster.arrive;",
                "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;",
            )
            + (EXPECT + LOAD + WAIT),
        ),
        (
            Kind.RACE,
            {"starts_early": True},
            "ld.global.u32 a, [buffer];",
            "griddepcontrol.wait; ld.global.u32 a, [buffer];",
        ),
    ],
    ids=["two writers", "barrier count", "peer gone", "peer not started", "relaxed arrival", "early start"],
)
def test_reports_between_warps_on_every_schedule(kind, options, faulty, sound, seed):
    interpret(sound, seed, **options)
    with pytest.raises(Fault) as caught:
        interpret(faulty, seed, **options)
    assert caught.value.kind is kind


HOLD, LET_START = "griddepcontrol.wait;", "griddepcontrol.launch_dependents;"
READ, WRITE = "ld.global.u32 a, [buffer];", "st.global.u32 [buffer], 1;"
WRITE_BESIDE = "st.global.u32 [buffer+4], 1;"


@pytest.mark.parametrize(
    ("before", "early", "is_sound"),
    [
        (HOLD + LET_START + WRITE_BESIDE, READ, True),
        (HOLD + WRITE_BESIDE, READ, True),
        (HOLD + LET_START + WRITE_BESIDE, WRITE, False),
        (HOLD + LET_START + WRITE, READ, False),
        (HOLD + FILL + "fence.proxy.async;" + STORE + DRAIN, READ, False),
        (LET_START + HOLD + WRITE_BESIDE, READ, False),
        ("", READ, False),
    ],
)
def test_an_early_launch_may_read_what_no_unfinished_one_writes(before, early, is_sound):
    options = {"earlier": [HOLD + WRITE, before], "starts_early": True}
    interpret(HOLD + early, **options)
    if is_sound:
        assert interpret(early, **options)[:2].tolist() == [1, 1]
    else:
        with pytest.raises(Fault, match=r"before griddepcontrol\.wait"):
            interpret(early, **options)


def test_an_endless_loop_is_reported(monkeypatch):
    monkeypatch.setattr("tools.ptx_interpreter.launch.MAX_STEPS", 1000)
    with pytest.raises(Fault, match="does not end"):
        interpret("again: bra again;")


def test_the_seed_decides_the_schedule():
    body = "shr.u32 a, tid, 5; @lane0 atom.global.exch.b32 b, [buffer], a;"
    last_warps = [[interpret(body, seed, warps=4)[0] for seed in range(24)] for _ in range(2)]
    assert last_warps[0] == last_warps[1]
    assert set(last_warps[0]) == {0, 1, 2, 3}


def test_asynchronous_work_completes_late():
    peek = (
        f"{INIT} {EXPECT} {LOAD} mbarrier.test_wait.parity.shared.b64 p, [smem+512], 0; selp.u32 b, 1, 0, p;"
    )
    assert 0 in {each_lane(peek + WAIT, seed)[0] for seed in range(4)}


@pytest.mark.parametrize(
    "changes",
    [
        {"block": (1056, 1, 1)},
        {"grid": (0, 1, 1)},
        {"grid": (3, 1, 1), "cluster": (2, 1, 1)},
        {"grid": (16, 1, 1), "cluster": (16, 1, 1)},
        {"grid": (32, 1, 1), "cluster": (32, 1, 1), "large_clusters": True},
        {"shared_bytes": 48 * 1024 + 1},
        {"shared_bytes": 227 * 1024 + 1, "shared_limit": 2**20},
    ],
    ids=str,
)
def test_launch_limits(changes):
    with pytest.raises(Fault) as caught:
        interpret("", **changes)
    assert caught.value.kind is Kind.ILLEGAL


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("mul.hi.u32 b, -1, 16;", 15),
        ("mul.hi.s32 b, -1, 16;", -1),
        ("div.s32 b, -7, 2;", -3),
        ("rem.s32 b, -7, 2;", -1),
        ("div.u32 b, -7, 2;", 2**31 - 4),
        ("shr.s32 b, -8, 40;", -1),
        ("shr.u32 b, -8, 32;", 0),
        ("shl.b32 b, 1, 256;", 0),
        ("min.s32 b, -1, 1;", -1),
        ("min.relu.s32 b, -1, 1;", 0),
        ("min.relu.s32 b, 3, 2;", 2),
        ("max.relu.s32 b, -3, -2;", 0),
        ("max.relu.s32 b, -3, 2;", 2),
        ("min.u32 b, -1, 1;", 1),
        ("bfind.u32 b, 0x14;", 4),
        ("bfind.u32 b, 0;", -1),
        ("bfe.s32 b, 0xF0, 4, 4;", -1),
        ("bfi.b32 b, 0xAB, 0x1001, 4, 4;", 0x10B1),
        ("prmt.b32 b, 0x83020100, 0x07060504, 0xB741;", 0xFF070401),
        ("lop3.b32 b, 0xF0, 0xCC, 0xAA, 0x6A;", 0x6A),
        ("shf.r.wrap.b32 b, 0x10, 1, 36;", 0x10000001),
        ("mov.b16 h, 0x80; cvt.s32.s8 b, h;", -128),
        ("mul.wide.s32 w, -2, 3; mov.b64 {a, b}, w;", -1),
        ("max.f32 b, 0f7FC00000, 0f3F800000;", 0x3F800000),
        ("max.NaN.f32 b, 0f3F800000, 0f40000000, 0fFFC00000;", 0x7FFFFFFF),
        ("min.f32 b, 0f00000000, 0f80000000;", 0x80000000),
        ("setp.ne.f32 p, 0f7FC00000, 0f00000000; selp.u32 b, 1, 0, p;", 0),
        ("setp.ltu.f32 p, 0f7FC00000, 0f00000000; selp.u32 b, 1, 0, p;", 1),
        # (1 + 2^-12)² is a tie, which the tiny addend breaks. Rounding twice would lose it.
        ("fma.rn.f32 b, 0f3F800800, 0f3F800800, 0f00800000;", 0x3F801001),
        ("mul.rn.bf16x2 b, 0x40004040, 0x40004040;", 0x40804110),
        ("mov.b16 h, 0xC040; cvt.f32.bf16 b, h;", 0xC0400000),
        ("cvt.rn.f16x2.f32 b, 0f7F000000, 0f3F800000;", 0x7C003C00),
        ("cvt.rn.satfinite.e4m3x2.f32 h, 0fFF800000, 0f7FC00000; cvt.u32.u16 b, h;", 0xFE7F),
        ("mov.b16 h, 0x7E80; cvt.rn.scaled::n2::ue8m0.bf16x2.e2m1x2 b, 0xA3, h;", 0xBF004040),
        ("cvt.rzi.s32.f32 b, 0fC0300000;", -2),
        ("redux.sync.add.u32 b, lane, -1;", 496),
        ("vote.sync.ballot.b32 b, !lane0, -1;", -2),
    ],
)
def test_scalar_instructions(body, expected):
    assert each_lane(body) == [expected % 2**32] * 32


def test_lanes_meet_again_after_a_branch():
    """The block of lane 0 lies below the shuffle, where a compiler may well put it."""
    body = """mov.u32 a, lane; @lane0 bra cold;
        back: shfl.sync.bfly.b32 b, a, 1, 31, -1; bra done;
        cold: mov.u32 a, 99; bra back;
        done:"""
    assert each_lane(body) == [1, 99, *(lane ^ 1 for lane in range(2, 32))]


def test_data_passes_through_tensor_memory():
    assert each_lane(f"{FILL_TENSOR} {TENSOR_LOAD} tcgen05.wait::ld.sync.aligned; {FREE}") == [*range(32)]


def test_a_store_stops_at_the_edge_of_its_tensor():
    words = interpret(f"{FILL} fence.proxy.async; {STORE.replace('{0}', '{1008}')} {DRAIN}")
    assert words.tolist() == [0] * 252 + [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("name", "dtype"),
    {
        "f16": torch.float16,
        "bf16": torch.bfloat16,
        "e4m3": oracle.E4M3,
        "e5m2": oracle.E5M2,
        "e2m1": oracle.E2M1,
    }.items(),
)
def test_rounding_agrees_with_the_oracle(name, dtype):
    exact = floats.decode(np.arange(floats.FORMATS[name].largest + 1), name)
    ties = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate([exact, ties, ties * (1 - 2**-23), ties * (1 + 2**-23), [3.4e38, np.nan]])
    values = np.append(values, -values)
    rounded = floats.decode(floats.encode(values, name, saturate=name.startswith("e")), name)
    np.testing.assert_array_equal(rounded, oracle.round_to(torch.from_numpy(values), dtype).numpy())


MXFP8 = 1 << 27 | 1 << 23 | 16 << 17  # 128 × 128, with ue8m0 scales
FP4 = MXFP8 | 1 << 10 | 1 << 7


@pytest.mark.parametrize(
    ("descriptor", "kind", "block", "ctas", "complaint"),
    [
        *((MXFP8 | 1 << bit, "mxf8f6f4", 32, 1, "reserved") for bit in (0, 1, 3, 6, 24, 25, 26, 31)),
        (MXFP8 | 1 << 2, "mxf8f6f4", 32, 1, "sparse"),
        (MXFP8 ^ 1 << 23, "mxf8f6f4", 32, 1, "ue4m3"),
        (MXFP8, "mxf8f6f4", 16, 1, "blocks of 16"),
        (MXFP8 ^ 3 << 27, "mxf8f6f4", 32, 1, "shape"),
        (MXFP8 ^ 3 << 27 | 1 << 17, "mxf8f6f4", 32, 2, "shape"),
        (MXFP8 | 1 << 22, "mxf8f6f4", 32, 1, "shape"),
        (MXFP8, "mxf4", 32, 1, "element type"),
        (FP4 | 1 << 15, "mxf4", 32, 1, "transposes"),
        (FP4 | 1 << 4, "mxf4", 32, 1, "scale ID"),
        (FP4 | 2 << 29, "mxf4nvf4", 16, 1, "scale ID"),
        (FP4 ^ 1 << 23, "mxf4nvf4", 32, 1, "ue4m3"),
    ],
)
def test_illegal_instruction_descriptors(descriptor, kind, block, ctas, complaint):
    with pytest.raises(Fault, match=complaint):
        descriptors.block_scaled_mma(descriptor, kind, block, ctas)


@pytest.mark.parametrize(
    ("flip", "complaint"),
    [
        (1 << 46, "0b001"),
        (1 << 14, "reserved"),
        (1 << 53, "reserved"),
        (1 << 61, "swizzle mode"),
        (1 << 49, "base offset"),
        (7, "swizzle pattern"),
        (8, "swizzle pattern"),
    ],
)
def test_illegal_matrix_descriptors(flip, complaint):
    sound = 2 << 61 | 1 << 46 | 64 << 32 | 64
    assert descriptors.matrix_bytes(sound, 8, 32, False)[0][1, :17:16].tolist() == [1168, 1152]
    with pytest.raises(Fault, match=complaint):
        descriptors.matrix_bytes(sound ^ flip, 8, 32, False)
